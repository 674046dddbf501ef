"""Attention in half precision through cuDNN's fused kernel, which never stores the scores."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from luxpy.backend.platforms import exporting
from luxpy.core.checks.values import poison
from luxpy.core.errors import DeviceError

# JAX passes a mask to cuDNN as a finite number that is added to the logits: -2**15 in float16 and -2**41 in
# bfloat16. That hides a key completely only while the absolute value of every logit is below these limits.
_LARGEST_MASKED_LOGIT = {"float16": 1.6e4, "bfloat16": 1e12}

# With a mask, sequences are padded to a multiple of this length. That makes them even, and aligns the mask's rows.
_LENGTH_MULTIPLE = 8


def on_cuda(fused: Callable[[], jax.Array], plain: Callable[[], jax.Array]) -> jax.Array:
    """Return `fused()` where the program is compiled for an NVIDIA GPU, and `plain()` on any other device."""
    if exporting.value:  # JAX does not export cuDNN's call, nor trace it for a symbolic batch size
        return plain()
    try:
        jax.eval_shape(fused)
    except RuntimeError as error:
        # Without cuDNN, JAX cannot even trace the call.
        if jax.default_backend() != "gpu":
            return plain()
        raise DeviceError(
            f"expects a GPU on which cuDNN's attention works, because cudnn=True, but JAX reports: {error} "
            "Install luxpy's [cuda12] or [cuda13] extra, or pass cudnn=False."
        ) from error
    return jax.lax.platform_dependent(cuda=fused, default=plain)


def takes_lengths(queries: int, keys: int) -> bool:
    """Tell whether `attend` accepts these sequence lengths. JAX refuses cuDNN's gradient for an odd length."""
    return queries % 2 == 0 and keys % 2 == 0


def attend(q: jax.Array, k: jax.Array, v: jax.Array, *, causal: bool, scale: float) -> jax.Array:
    """Attend to all keys or, with `causal`, let query i see the keys up to i."""
    return jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=causal, implementation="cudnn")


def attend_masked(q: jax.Array, k: jax.Array, v: jax.Array, allowed: jax.Array | None, *, scale: float) -> jax.Array:
    """Attend to the keys where the 4-D mask `allowed` is true, or to all keys if it is None.

    Any sequence length is accepted. A query whose keys are all masked gives zeros.
    """
    queries, keys = q.shape[1], k.shape[1]
    if allowed is None:
        allowed = jnp.ones((1, 1, 1, 1), bool)
    allowed = jnp.broadcast_to(allowed, (*allowed.shape[:2], queries, keys))

    # A softmax over no keys would put NaN in the gradient. So a query whose keys are all masked attends to every
    # key here, and its result is set to 0 below.
    sees_a_key = allowed.any(axis=-1, keepdims=True)
    allowed = allowed | ~sees_a_key

    allowed = _lengthen(allowed, 3, False)  # the added keys are masked
    allowed = _lengthen(allowed, 2, True)  # the added queries see every key, and their results are discarded
    q, k, v = (_lengthen(x, 1, 0) for x in (q, k, v))
    y = jax.nn.dot_product_attention(q, k, v, mask=allowed, scale=scale, implementation="cudnn")[:, :queries]

    # With very large logits, a masked key could get a nonzero score. A query gives NaN if that is possible, according
    # to the Cauchy-Schwarz bound |q · k| <= ‖q‖ ‖k‖.
    largest_logit = scale * _norms(q[:, :queries]) * _norms(k).max(axis=1, keepdims=True)
    sees_a_key = sees_a_key.transpose(0, 2, 1, 3)
    is_safe = (largest_logit < _LARGEST_MASKED_LOGIT[q.dtype.name]) | ~sees_a_key
    return jnp.where(sees_a_key, poison(y, is_safe), 0)


def _lengthen(x: jax.Array, axis: int, value: int) -> jax.Array:
    """Pad the end of an axis with `value`, up to a multiple of `_LENGTH_MULTIPLE`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % _LENGTH_MULTIPLE)
    return jnp.pad(x, widths, constant_values=value)


def _norms(x: jax.Array) -> jax.Array:
    """Return the Euclidean norm of each vector of features, in float32."""
    return jnp.linalg.norm(jax.lax.stop_gradient(x).astype(jnp.float32), axis=-1, keepdims=True)
