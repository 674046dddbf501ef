"""Attention in half precision through cuDNN's fused kernel, which never stores the scores."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from luxpy.core.checks.values import poison
from luxpy.core.errors import DeviceError

# JAX gives cuDNN a mask as a finite number to add to the logits: -2**15 in float16 and -2**41 in bfloat16.
# That hides a key completely as long as no logit is larger in size than this.
_LARGEST_MASKED_LOGIT = {"float16": 1.6e4, "bfloat16": 1e12}

# Under a mask, sequences are padded to a multiple of this. That makes their lengths even, and aligns the mask's rows.
_LENGTH_MULTIPLE = 8


def on_cuda(fused: Callable[[], jax.Array], plain: Callable[[], jax.Array]) -> jax.Array:
    """Return `fused()` where the program is compiled for an NVIDIA GPU, and `plain()` on any other device."""
    try:
        jax.eval_shape(fused)
    except RuntimeError as error:
        # Without cuDNN, JAX cannot even trace the call.
        if jax.default_backend() != "gpu":
            return plain()
        raise DeviceError(
            f"expects a GPU on which cuDNN's attention works, as cudnn=True, but JAX says: {error} "
            "Install luxpy's [cuda12] or [cuda13] extra, or pass cudnn=False."
        ) from error
    return jax.lax.platform_dependent(cuda=fused, default=plain)


def takes_lengths(queries: int, keys: int) -> bool:
    """Tell whether `attend` works for these lengths. JAX refuses the gradient for an odd one."""
    return queries % 2 == 0 and keys % 2 == 0


def attend(q: jax.Array, k: jax.Array, v: jax.Array, *, causal: bool, scale: float) -> jax.Array:
    """Attend to all keys or, with `causal`, let query i see the keys up to i."""
    return jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=causal, implementation="cudnn")


def attend_masked(q: jax.Array, k: jax.Array, v: jax.Array, allowed: jax.Array | None, *, scale: float) -> jax.Array:
    """Attend to the keys that the 4-D mask `allowed` shows, or to all. A query that may see none gives zeros."""
    queries, keys = q.shape[1], k.shape[1]
    if allowed is None:
        allowed = jnp.ones((1, 1, 1, 1), bool)
    allowed = jnp.broadcast_to(allowed, (*allowed.shape[:2], queries, keys))

    # A query that may see no key sees them all here, which keeps NaN out of the gradient, and is zeroed below.
    sighted = allowed.any(axis=-1, keepdims=True)
    allowed = allowed | ~sighted

    # The added keys are hidden. The added queries see every key, and are cut off again.
    allowed = _lengthen(_lengthen(allowed, 3, False), 2, True)
    q, k, v = (_lengthen(x, 1, 0) for x in (q, k, v))
    y = jax.nn.dot_product_attention(q, k, v, mask=allowed, scale=scale, implementation="cudnn")[:, :queries]

    # A masked key could get weight among very large logits. A query whose logits can be that large gives NaN.
    largest_logit = scale * _norms(q[:, :queries]) * _norms(k).max(axis=1, keepdims=True)
    sighted = sighted.transpose(0, 2, 1, 3)
    is_safe = (largest_logit < _LARGEST_MASKED_LOGIT[q.dtype.name]) | ~sighted
    return jnp.where(sighted, poison(y, is_safe), 0)


def _lengthen(x: jax.Array, axis: int, value: int) -> jax.Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % _LENGTH_MULTIPLE)
    return jnp.pad(x, widths, constant_values=value)


def _norms(x: jax.Array) -> jax.Array:
    """Return the Euclidean norm of each vector of features, in float32."""
    return jnp.linalg.norm(jax.lax.stop_gradient(x).astype(jnp.float32), axis=-1, keepdims=True)
