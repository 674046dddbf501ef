"""Multi-head attention."""

import functools
import operator
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from luxpy.core.checks.attention import (
    Causal,
    check_causal,
    check_cudnn_inputs,
    check_cudnn_options,
    check_head_size,
    check_mask,
    check_real,
    check_sequences,
    warn_if_keys_are_hidden,
)
from luxpy.core.checks.dropout import check_rate
from luxpy.core.checks.inputs import UNPACK_FIRST, as_inexact, is_layer_result, with_axes, with_features
from luxpy.core.checks.settings import check_flag, check_size
from luxpy.core.errors import ArgumentError, StructureError
from luxpy.core.layer import Layer
from luxpy.core.padded import Padded, with_mask, zero_padding
from luxpy.core.trees import Tree, describe
from luxpy.core.value import checked
from luxpy.kernels.attention import attend, attend_with_cudnn, padding_mask
from luxpy.layers.dropout import next_key, random_state
from luxpy.layers.linear import Dense


class MultiHeadAttention(Layer):
    """Attention in `heads` runs of adjacent features, between four dense projections (Vaswani et al., 2017).

    The input is `x`, `(q, kv)`, `(q, k, v)` or `(q, k, v, mask)`. The queries are `(batch, q, features)`, the keys and
    the values are `(batch, kv, kv_features)`, and the output has the shape of the queries.

    The mask is None, or booleans that are true where a query may see a key. It broadcasts to `(batch, heads, q, kv)`
    from the right: pass `real[:, None, None]` for padding `real (batch, kv)`, and `mask[:, None]` for a mask
    `(batch, q, kv)`. A 2-D mask is `(q, kv)`, and warns if it could also be `(batch, kv)`. Masked steps must be finite.
    A query that may see no key has scores of zero and takes nothing from the values.

    Any of the sequences may be a `Padded`. Each sample then gets what it would get with its masked steps left out, and
    the output is a `Padded` if the queries are.

    Args:
        kv_heads: The number of heads of the keys and the values, by default `heads`. Each serves `heads / kv_heads`
            adjacent heads of the queries, as in grouped-query attention. The mask and the scores still have `heads`.
        kv_features: The number of features of the keys and the values that come in, by default `features`.
        causal: `True` lets query i see only the keys up to i, and warns if there are fewer queries than keys. `"end"`
            aligns the last query with the last key, so query i sees the keys up to `i + kv - q`.
        use_bias: Whether the projections have a bias.
        dropout: The probability of dropping each score in train mode.
        return_scores: Give `(y, scores)`, with the weights `(batch, heads, q, kv)` that were applied, after dropout.
        cudnn: On an NVIDIA GPU, use cuDNN's fused kernel, which has a first-order reverse gradient only. It needs
            float16 or bfloat16, a multiple of 8 features up to 128 in each head, and neither `dropout` nor
            `return_scores`. Other devices use the plain formula. Params and state are the same either way.

    Params: `q_proj` and `out_proj`, each those of a `Dense(features, features)`; `k_proj` and `v_proj`, each those of a
    `Dense(kv_features, kv_heads * features / heads)`.

    State: an empty entry for each projection and, with `dropout`, `key` and `mode`.

    Examples:
        >>> model = lux.MultiHeadAttention(8, 2, causal=True, return_scores=True)
        >>> (y, scores), state = model(jnp.ones((3, 5, 8)), *lux.setup(0, model))
        >>> y.shape, scores.shape
        ((3, 5, 8), (3, 2, 5, 5))
    """

    features: int = checked(check_size)
    heads: int = checked(check_size)
    _: KW_ONLY
    kv_heads: int | None = checked(check_size, default=None)
    kv_features: int | None = checked(check_size, default=None)
    causal: Causal = checked(check_causal, default=False)
    use_bias: bool = checked(check_flag, default=False)
    dropout: float = checked(check_rate, default=0.0)
    return_scores: bool = checked(check_flag, default=False)
    cudnn: bool = checked(check_flag, default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.features % self.heads:
            raise ArgumentError(
                f"expects `heads` to divide the {self.features} features, but got {self.heads}. "
                "Give a number that does: `features` counts all heads together."
            )
        kv_heads, kv_features = self.kv_heads or self.heads, self.kv_features or self.features
        if self.heads % kv_heads:
            raise ArgumentError(
                f"expects `kv_heads` to divide the {self.heads} heads, but got {kv_heads}. "
                "Pass a number that does: each head of the keys serves an equal group of the queries' heads."
            )
        head_size = self.features // self.heads
        if self.cudnn:
            check_cudnn_options(self.dropout, self.return_scores)
            check_head_size(head_size)
        # A default that is spelled out gives an equal layer.
        self.kv_heads = None if kv_heads == self.heads else kv_heads
        self.kv_features = None if kv_features == self.features else kv_features
        whole, grouped = (self.features, self.features), (kv_features, kv_heads * head_size)
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            Dense(*sizes, use_bias=self.use_bias) for sizes in (whole, grouped, grouped, whole)
        )

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        own_key, key = jax.random.split(key)
        return super().init_state(key, dtype) | (random_state(own_key) if self.dropout else {})

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        if self.kv_features and not isinstance(x, tuple):
            raise StructureError(
                f"expects queries of {self.features} features and keys of {self.kv_features}, but got one sequence "
                "for both. Pass (q, kv), or leave `kv_features` out for self-attention."
            )
        *sequences, mask = _unpack(x)
        real_queries, *real_keys = (x.mask if isinstance(x, Padded) else None for x in sequences)
        q = _sequence(sequences[0], self.features, "features")
        noun = "features of keys and values (`kv_features`)"
        k, v = (_sequence(x, self.kv_features or self.features, noun) for x in sequences[1:])
        check_sequences(q, k, v)
        mask, causal = check_mask(mask, (q.shape[0], self.heads, q.shape[1], k.shape[1])), self.causal
        if causal is True:
            warn_if_keys_are_hidden(q.shape[1], k.shape[1])
        if any(isinstance(x, Padded) for x in sequences):
            allowed = padding_mask(_all_real(q, [real_queries]), _all_real(k, real_keys), causal)
            mask, causal = allowed if mask is None else mask & allowed, False
        key, state = next_key(self.dropout, state)
        state = dict(state)

        def project(name: str, x: jax.Array) -> jax.Array:
            y, state[name] = getattr(self, name)(x, params[name], state[name])
            return y

        def in_heads(name: str, x: jax.Array) -> jax.Array:
            y = as_inexact(project(name, x)).reshape(*x.shape[:2], -1, self.features // self.heads)
            return y if y.shape[2] == self.heads else jnp.repeat(y, self.heads // y.shape[2], axis=2)

        queries, keys, values = in_heads("q_proj", q), in_heads("k_proj", k), in_heads("v_proj", v)
        check_real(queries, keys, values)
        keys = jnp.where(jnp.isinf(keys), jnp.nan, keys)  # or a key that overflows could get a weight of zero
        options: dict[str, Any] = {"causal": causal, "scale": queries.shape[-1] ** -0.5}
        if self.cudnn:
            check_cudnn_inputs(queries, keys, values, options["scale"])
            y, scores = attend_with_cudnn(queries, keys, values, mask, **options), None
        else:
            rate = 0.0 if key is None else self.dropout
            y, scores = attend(queries, keys, values, mask, key, rate=rate, return_scores=self.return_scores, **options)
        y = project("out_proj", y.reshape(q.shape))
        y = y if real_queries is None else with_mask(y, real_queries)
        return ((y, scores) if self.return_scores else y), state


def _sequence(x: Any, features: int, noun: str) -> jax.Array:
    x = zero_padding(x) if isinstance(x, Padded) else x
    return with_features(with_axes(x, "batch", "time", "features"), features, noun)


def _all_real(x: jax.Array, masks: list[jax.Array | None]) -> jax.Array:
    """Return `(batch, time)` booleans, true for the steps of `x` that none of the masks hides."""
    return functools.reduce(operator.and_, (mask for mask in masks if mask is not None), jnp.ones(x.shape[:2], bool))


def _unpack(x: Any) -> tuple[Any, Any, Any, Any]:
    """Return the queries, keys, values and mask."""
    if not isinstance(x, tuple):
        return x, x, x, None
    expected = "expects x, (q, kv), (q, k, v) or (q, k, v, mask), but got"
    if is_layer_result(x) or not 2 <= len(x) <= 4:
        fix = UNPACK_FIRST if is_layer_result(x) else "Pass one of those."
        raise StructureError(f"{expected} {describe(x)}. {fix}")
    if len(x) < 4 and getattr(x[-1], "dtype", None) == "bool":
        raise StructureError(f"{expected} a mask as input {len(x)}. It comes fourth, as in (x, x, x, mask).")
    return x if len(x) == 4 else (x[0], x[1], x[-1], None)
