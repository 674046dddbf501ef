"""Scaled dot-product attention.

The logits are the scaled products of queries and keys, and the scores are their softmax. In the subscripts of `einsum`,
b is the batch, q the query, k the key, h the head, f the feature and n the block of keys.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.backend.precision import full_precision
from luxpy.core.checks.attention import Causal
from luxpy.kernels import cudnn as with_cudnn
from luxpy.kernels.masks import drop

_HUGE = 2.0**32  # a power of two, so that dividing by it is exact
_BLOCK = 256  # the number of keys in each partial sum of a long sequence


def _causal_mask(queries: int, keys: int, causal: Causal) -> jax.Array:
    """Return the mask `(1, 1, q, kv)` that shows query i the keys up to i, or up to `i + kv - q` for "end"."""
    last_seen = jnp.arange(queries) + (keys - queries if causal == "end" else 0)
    return (jnp.arange(keys)[None, :] <= last_seen[:, None])[None, None]


def padding_mask(real_queries: jax.Array, real_keys: jax.Array, causal: Causal) -> jax.Array:
    """Return the attention mask `(batch, 1, q, kv)` for padded sequences.

    The two arguments are true at the real (unpadded) steps. The causal order counts only those steps.
    """
    allowed = real_queries[:, :, None] & real_keys[:, None, :]
    if causal:
        query_positions = jnp.cumsum(real_queries, axis=1)
        key_positions = jnp.cumsum(real_keys, axis=1)
        if causal == "end":
            query_positions += key_positions[:, -1:] - query_positions[:, -1:]
        allowed &= key_positions[:, None, :] <= query_positions[:, :, None]
    return allowed[:, None]


def _allowed(mask: Any, queries: int, keys: int, causal: Causal) -> Any:
    """Combine the user's mask with the causal mask. Return None if there is neither."""
    if not causal:
        return mask
    causal_mask = _causal_mask(queries, keys, causal)
    return causal_mask if mask is None else mask & causal_mask


def _logits(q: jax.Array, k: jax.Array, scale: float) -> jax.Array:
    """Return `scale * q @ k.T` in the shape `(batch, heads, q, kv)`, in at least float32."""
    wide = jnp.promote_types(q.dtype, jnp.float32)
    if not 1 / _HUGE < abs(scale) < _HUGE:
        # An extreme scale means that q and k are very large or very small, so their unscaled product may be out of
        # range. Each of them is multiplied by the square root of the scale first.
        root = math.sqrt(abs(scale))
        q = root * q.astype(wide)
        k = root * k.astype(wide)
        scale = math.copysign(1, scale)

    # A very large key is divided by `_HUGE` before the product, and its logits are multiplied by it afterwards. Then
    # the partial sums within the product overflow less easily.
    key_sizes = jnp.abs(jax.lax.stop_gradient(k)).max(axis=-1, keepdims=True).astype(wide)
    is_huge = jnp.isfinite(key_sizes) & (key_sizes > _HUGE)
    divisors = jnp.where(is_huge, _HUGE, jnp.ones_like(key_sizes))
    products = jnp.einsum("bqhf,bkhf->bhqk", q, k / divisors.astype(k.dtype), preferred_element_type=wide)
    key_sizes = key_sizes.transpose(0, 2, 3, 1)
    divisors = divisors.transpose(0, 2, 3, 1)

    # If a partial sum still overflows to -inf, the true logit is unknown. It becomes NaN, since -inf would silently
    # give its key a score of 0.
    has_overflowed = jnp.isneginf(products) & jnp.isfinite(key_sizes)
    return scale * divisors * jnp.where(has_overflowed, jnp.nan, products)


def _weighted_sum(scores: jax.Array, v: jax.Array) -> jax.Array:
    """Return `scores @ v` in the shape `(batch, q, heads, features)`, in at least float32."""
    wide = jnp.promote_types(v.dtype, jnp.float32)
    keys = v.shape[1]  # a symbol during an export
    if not isinstance(keys, int) or keys <= 4 * _BLOCK:
        return jnp.einsum("bkhf,bhqk->bqhf", v, scores, preferred_element_type=wide)  # v first is faster on a CPU

    # A matrix product may add its terms sequentially, which loses three digits over 70,000 keys. So each block of keys
    # gets its own partial sum, and the partial sums are then added.
    padding = -keys % _BLOCK
    blocks = (keys + padding) // _BLOCK
    scores = jnp.pad(scores, [(0, 0), (0, 0), (0, 0), (0, padding)]).reshape(*scores.shape[:3], blocks, _BLOCK)
    v = jnp.pad(v, [(0, 0), (0, padding), (0, 0), (0, 0)]).reshape(v.shape[0], blocks, _BLOCK, *v.shape[2:])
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
    """Return `(y, scores)` for q, k and v of shape `(batch, time, heads, features)`.

    `key` is the random key for dropout with the probability `rate`. `scores` is None unless `return_scores` is true.
    """
    dtype = jnp.result_type(q, k, v)
    q, k, v = q.astype(dtype), k.astype(dtype), v.astype(dtype)
    allowed = _allowed(mask, q.shape[1], k.shape[1], causal)
    sees_a_key = None
    if allowed is not None and (mask is not None or causal == "end"):
        # A softmax over no keys would put NaN in the gradient. So a query whose keys are all masked attends to every
        # key here, and its result is set to 0 below.
        sees_a_key = allowed.any(axis=-1, keepdims=True)
        allowed = allowed | ~sees_a_key

    with full_precision():
        logits = _logits(q, k, scale)
        if allowed is not None:
            # `jax.nn.dot_product_attention` masks with a finite number, so a masked key would get the weight if the
            # other logits were even lower. Masking with -inf rules that out.
            logits = jnp.where(allowed, logits, -jnp.inf)
        scores = jax.nn.softmax(logits)
        if sees_a_key is not None:
            scores = jnp.where(sees_a_key, scores, 0)
        if rate:
            scores = drop(key, scores, rate, scores.shape)
        # The small scores of a long sequence would underflow in float16. bfloat16 has the range of float32.
        product_dtype = logits.dtype if dtype == jnp.float16 else dtype
        y = _weighted_sum(scores.astype(product_dtype), v.astype(product_dtype))
    return y.astype(dtype), (scores.astype(dtype) if return_scores else None)


@functools.partial(jax.jit, static_argnames=("causal", "scale"))
def attend_with_cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Any, *, causal: Causal, scale: float
) -> jax.Array:
    """Compute the attention with cuDNN's kernel on an NVIDIA GPU, and with `attend` on any other device."""
    dtype = jnp.result_type(q, k, v)
    q, k, v = q.astype(dtype), k.astype(dtype), v.astype(dtype)
    queries, keys = q.shape[1], k.shape[1]

    def fused() -> jax.Array:
        # With equally many queries and keys, causal=True and causal="end" both equal cuDNN's built-in causal mask,
        # which lets it skip the masked blocks.
        needs_mask = mask is not None or (causal and queries != keys)
        if not needs_mask and with_cudnn.takes_lengths(queries, keys):
            return with_cudnn.attend(q, k, v, causal=bool(causal), scale=scale)
        return with_cudnn.attend_masked(q, k, v, _allowed(mask, queries, keys, causal), scale=scale)

    def plain() -> jax.Array:
        return attend(q, k, v, mask, None, causal=causal, scale=scale, rate=0.0, return_scores=False)[0]

    return with_cudnn.on_cuda(fused, plain)
