"""Scaled dot-product attention."""

import functools
import math
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from luxpy.core.arrays import as_inexact, fits
from luxpy.core.checks import as_key, check_flag, check_number
from luxpy.core.dtypes import full_precision
from luxpy.core.errors import ArgumentError, DTypeError, ShapeError, naming, warn
from luxpy.core.inputs import as_array, with_axes
from luxpy.kernels import cudnn as with_cudnn
from luxpy.kernels.masks import check_rate, drop

Causal: TypeAlias = bool | Literal["end"]

_HUGE = 2.0**32  # a power of two, so that dividing by it is exact
_BLOCK = 256  # keys that are summed in one run


def check_sequences(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    """Require real queries, keys and values of one batch size, with as many values as keys."""
    if not (q.shape[0] == k.shape[0] == v.shape[0] and k.shape[1] == v.shape[1]):
        raise ShapeError(
            f"expects q, k and v of one batch size, and k and v of one length, but got shapes {q.shape}, {k.shape} "
            f"and {v.shape}. Put the batch first and time second, and pass them in that order."
        )
    if jnp.issubdtype(dtype := jnp.result_type(q, k, v), jnp.complexfloating):
        raise DTypeError(f"expects real numbers, but got {dtype}. Make the real and imaginary parts separate features.")


def check_causal(causal: Any) -> Causal:
    """Require True, False or "end"."""
    if not isinstance(causal, str):
        return check_flag("causal", causal)
    if causal != "end":
        raise ArgumentError(f'expects True, False or "end" for `causal`, but got {causal!r}. Pass one of those.')
    return "end"


def _warn_if_keys_are_hidden(queries: Any, keys: Any) -> None:
    """Warn if `causal=True` hides the last keys from every query. The free sizes of an export may do so."""
    are_known = isinstance(queries, int) and isinstance(keys, int)
    if queries < keys if are_known else queries != keys:
        warn(
            f"Attention with causal=True got fewer queries ({queries}) than keys ({keys}). It aligns the first query "
            'with the first key, so no query sees the last keys. Pass causal="end" if the queries are the newest '
            "steps. If they are the first steps, pass only as many keys and values as queries."
        )


def check_mask(mask: Any, shape: tuple[int, ...]) -> jax.Array | None:
    """Require None, or booleans that broadcast to the scores' `shape`."""
    if mask is None:
        return None
    mask = as_array(mask, "an array as the mask")
    if mask.dtype != bool:
        raise DTypeError(
            f"expects a boolean mask, True where a query may see a key, but got {mask.dtype}. "
            "Pass `mask == 1` for one of ones and zeros, or `mask == 0` for an additive one."
        )
    if not fits(mask.shape, shape):
        raise ShapeError(
            f"expects a mask that broadcasts to (batch, heads, q, kv) = {shape}, but got {mask.shape}. Pass "
            "`mask[:, None, None]` for one of shape (batch, kv), or `mask[:, None]` for (batch, q, kv)."
        )
    if mask.ndim == 3 and 1 < mask.shape[0] == shape[0]:
        raise ShapeError(
            f"expects a mask whose axes are clear, but the first of {mask.shape} could be the batch or the heads. "
            "Pass `mask[:, None]` for one a sample, or `mask[None]` for one a head."
        )
    if mask.shape == (shape[0], shape[3]) and shape[0] != 1:
        warn(
            f"The attention mask of shape {mask.shape} could be (batch, keys) or (queries, keys). It is read as "
            "(queries, keys). Pass `mask[:, None, None]` for (batch, keys), or `mask[None, None]` for (queries, keys)."
        )
    return jax.lax.broadcast_to_rank(mask, 4)


def _causal_mask(queries: int, keys: int, causal: Causal) -> jax.Array:
    last_seen = jnp.arange(queries) + (keys - queries if causal == "end" else 0)
    return (jnp.arange(keys)[None, :] <= last_seen[:, None])[None, None]


def _allowed(mask: Any, queries: int, keys: int, causal: Causal) -> Any:
    """Return the mask and the causal mask as one, or None if there is neither."""
    if not causal:
        return mask
    in_order = _causal_mask(queries, keys, causal)
    return in_order if mask is None else mask & in_order


def _logits(q: jax.Array, k: jax.Array, scale: float) -> jax.Array:
    """Return `scale * q @ k.T` as `(batch, heads, q, kv)`, in float32 at least."""
    wide = jnp.promote_types(q.dtype, jnp.float32)
    if not 1 / _HUGE < abs(scale) < _HUGE:
        # Such a scale makes up for the units of q and k, whose own product may be out of range.
        root = math.sqrt(abs(scale))
        q, k, scale = root * q.astype(wide), root * k.astype(wide), math.copysign(1, scale)
    sizes = jnp.abs(jax.lax.stop_gradient(k)).max(axis=-1, keepdims=True).astype(wide)
    units = jnp.where(jnp.isfinite(sizes) & (sizes > _HUGE), _HUGE, jnp.ones_like(sizes))  # of each key
    products = jnp.einsum("bqhf,bkhf->bhqk", q, k / units.astype(k.dtype), preferred_element_type=wide)
    sizes, units = sizes.transpose(0, 2, 3, 1), units.transpose(0, 2, 3, 1)
    # A sum that still overflows to -inf may truly have any value, so its key must not get a weight of zero in silence.
    has_overflowed = jnp.isneginf(products) & jnp.isfinite(sizes)
    return scale * units * jnp.where(has_overflowed, jnp.nan, products)


def _weighted_sum(scores: jax.Array, v: jax.Array) -> jax.Array:
    """Return `scores @ v` as `(batch, q, heads, features)`, in float32 at least."""
    wide, keys = jnp.promote_types(v.dtype, jnp.float32), v.shape[1]
    if not isinstance(keys, int) or keys <= 4 * _BLOCK:
        return jnp.einsum("bkhf,bhqk->bqhf", v, scores, preferred_element_type=wide)  # v first is faster on a CPU
    # A product may add its terms one by one, which loses three digits over 70,000 keys. So it is taken in blocks.
    spare = -keys % _BLOCK
    blocks = (keys + spare) // _BLOCK
    scores = jnp.pad(scores, [(0, 0), (0, 0), (0, 0), (0, spare)]).reshape(*scores.shape[:3], blocks, _BLOCK)
    v = jnp.pad(v, [(0, 0), (0, spare), (0, 0), (0, 0)]).reshape(v.shape[0], blocks, _BLOCK, *v.shape[2:])
    return jnp.einsum("bnkhf,bhqnk->nbqhf", v, scores, preferred_element_type=wide).sum(axis=0)


@functools.partial(jax.jit, static_argnames=("causal", "scale", "rate", "return_scores"))
def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Any,
    key: Any,
    *,
    causal: Causal,
    scale: float,
    rate: float,
    return_scores: bool,
) -> tuple[jax.Array, Any]:
    dtype = jnp.result_type(q, k, v)
    q, k, v = q.astype(dtype), k.astype(dtype), v.astype(dtype)
    allowed = _allowed(mask, q.shape[1], k.shape[1], causal)
    sighted = None
    if allowed is not None and (mask is not None or causal == "end"):
        # A query that may see no key sees them all here, which keeps NaN out of the gradient, and is zeroed below.
        sighted = allowed.any(axis=-1, keepdims=True)
        allowed = allowed | ~sighted

    # jax.nn.dot_product_attention masks with a finite number, so a masked key wins there if the logits are lower.
    with full_precision():
        logits = _logits(q, k, scale)
        scores = jax.nn.softmax(logits if allowed is None else jnp.where(allowed, logits, -jnp.inf))
        scores = scores if sighted is None else jnp.where(sighted, scores, 0)
        scores = drop(key, scores, rate, scores.shape) if rate else scores
        # The small weights of a long sequence would underflow in float16. bfloat16 has the range of float32.
        narrow = logits.dtype if dtype == jnp.float16 else dtype
        y = _weighted_sum(scores.astype(narrow), v.astype(narrow))
    return y.astype(dtype), scores.astype(dtype) if return_scores else None


@functools.partial(jax.jit, static_argnames=("causal", "scale"))
def _attend_with_cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Any, *, causal: Causal, scale: float
) -> jax.Array:
    dtype = jnp.result_type(q, k, v)
    q, k, v = q.astype(dtype), k.astype(dtype), v.astype(dtype)
    queries, keys = q.shape[1], k.shape[1]

    def fused() -> jax.Array:
        # With as many queries as keys, both kinds of causal mask are cuDNN's own, which skips the hidden blocks.
        needs_mask = mask is not None or (causal and queries != keys)
        if not needs_mask and with_cudnn.takes_lengths(queries, keys):
            return with_cudnn.attend(q, k, v, causal=bool(causal), scale=scale)
        return with_cudnn.attend_masked(q, k, v, _allowed(mask, queries, keys, causal), scale=scale)

    def plain() -> jax.Array:
        return _attend(q, k, v, mask, None, causal=causal, scale=scale, rate=0.0, return_scores=False)[0]

    return with_cudnn.on_cuda(fused, plain)


@naming("scaled_dot_product_attention")
def scaled_dot_product_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: Causal = False,
    scale: float | None = None,
    dropout: float = 0.0,
    key: Any = None,
    return_scores: bool = False,
    cudnn: bool = False,
) -> Any:
    """Return `softmax(scale * q @ k.T) @ v` for each sample and head (Vaswani et al., 2017).

    The result is `(batch, q, heads, value_features)`. The softmax and the sums are taken in float32 at least.
    A query whose largest logit overflows gives NaN.

    Args:
        q: The queries, `(batch, q, heads, features)`.
        k: The keys, `(batch, kv, heads, features)`.
        v: The values, `(batch, kv, heads, value_features)`. Masked ones must be finite too.
        mask: Booleans that broadcast to `(batch, heads, q, kv)`, true where a query may see a key. A query that may
            see none gives zeros, in the result and in the scores. A 2-D mask is `(q, kv)`, and warns if it could also
            be `(batch, kv)`.
        causal: `True` lets query i see only the keys up to i, and warns if there are fewer queries than keys. `"end"`
            aligns the last query with the last key, so query i sees the keys up to `i + kv - q`.
        scale: By default `1 / sqrt(features)`.
        dropout: The probability of dropping each score. It needs the random `key`.
        return_scores: Give `(y, scores)`, with the weights `(batch, heads, q, kv)` that were applied, after dropout.
        cudnn: On an NVIDIA GPU, use cuDNN's fused kernel, which has a first-order reverse gradient only. It needs
            float16 or bfloat16, a multiple of 8 features up to 128 in q, k and v alike, a positive `scale`, and
            neither `dropout` nor `return_scores`. With a mask or an odd length, a query whose logits could pass 1.6e4
            in float16, or 1e12 in bfloat16, gives NaN. Other devices use the plain formula.

    Examples:
        >>> q = k = jnp.zeros((1, 2, 1, 4))
        >>> v = jnp.array([2.0, 4.0]).reshape(1, 2, 1, 1)
        >>> lux.kernels.scaled_dot_product_attention(q, k, v, causal=True).ravel().tolist()
        [2.0, 3.0]
    """
    q, k, v = (as_inexact(with_axes(x, "batch", "time", "heads", "features")) for x in (q, k, v))
    check_sequences(q, k, v)
    if q.shape[2:] != k.shape[2:] or v.shape[2] != q.shape[2]:
        raise ShapeError(
            f"expects q, k and v with as many heads, and q and k with as many features, but got shapes {q.shape}, "
            f"{k.shape} and {v.shape}. Lay each out as (batch, time, heads, features)."
        )
    if (rate := check_rate(dropout, "dropout")) and key is None:
        raise ArgumentError("expects a random `key` for dropout, but got None. Pass one, or dropout=0 in test mode.")
    if (causal := check_causal(causal)) is True:
        _warn_if_keys_are_hidden(q.shape[1], k.shape[1])
    mask = check_mask(mask, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]))
    scale = q.shape[-1] ** -0.5 if scale is None else check_number("scale", scale)
    return_scores = check_flag("return_scores", return_scores)
    if check_flag("cudnn", cudnn):
        with_cudnn.check_options(rate, return_scores)
        with_cudnn.check_inputs(q, k, v, scale)
        return _attend_with_cudnn(q, k, v, mask, causal=causal, scale=scale)
    key = as_key(key) if rate else None
    y, scores = _attend(q, k, v, mask, key, causal=causal, scale=scale, rate=rate, return_scores=return_scores)
    return (y, scores) if return_scores else y
