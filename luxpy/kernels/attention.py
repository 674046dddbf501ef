"""Scaled dot-product attention."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.core.checks.attention import Causal
from luxpy.core.dtypes import full_precision
from luxpy.kernels import cudnn as with_cudnn
from luxpy.kernels.masks import drop

_HUGE = 2.0**32  # a power of two, so that dividing by it is exact
_BLOCK = 256  # keys that are summed in one run


def _causal_mask(queries: int, keys: int, causal: Causal) -> jax.Array:
    last_seen = jnp.arange(queries) + (keys - queries if causal == "end" else 0)
    return (jnp.arange(keys)[None, :] <= last_seen[:, None])[None, None]


def padding_mask(real_queries: jax.Array, real_keys: jax.Array, causal: Causal) -> jax.Array:
    """Return the mask `(batch, 1, q, kv)` for padded sequences. The causal order counts only the real steps."""
    allowed = real_queries[:, :, None] & real_keys[:, None, :]
    if causal:
        query_ranks, key_ranks = jnp.cumsum(real_queries, axis=1), jnp.cumsum(real_keys, axis=1)
        if causal == "end":
            query_ranks += key_ranks[:, -1:] - query_ranks[:, -1:]
        allowed &= key_ranks[:, None, :] <= query_ranks[:, :, None]
    return allowed[:, None]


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
def attend(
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
    """Return the attention of `(batch, time, heads, features)` arrays, and the scores or None."""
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
def attend_with_cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Any, *, causal: Causal, scale: float
) -> jax.Array:
    """Return the attention by cuDNN's kernel on an NVIDIA GPU, and by `attend` elsewhere."""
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
        return attend(q, k, v, mask, None, causal=causal, scale=scale, rate=0.0, return_scores=False)[0]

    return with_cudnn.on_cuda(fused, plain)
