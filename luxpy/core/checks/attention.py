"""Checks of attention's inputs, masks and options."""

from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from luxpy.core.checks.inputs import as_array, fits
from luxpy.core.checks.settings import check_flag
from luxpy.core.errors import ArgumentError, DTypeError, ShapeError

Causal: TypeAlias = bool | Literal["end"]


def check_sequences(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    """Require that q, k and v have the same batch size, and that k and v have the same length."""
    if not (q.shape[0] == k.shape[0] == v.shape[0] and k.shape[1] == v.shape[1]):
        raise ShapeError(
            "expects q, k and v with the same batch size, and k and v with the same length, but got shapes "
            f"{q.shape}, {k.shape} and {v.shape}. Put the batch on axis 0 and the time on axis 1, and pass the arrays "
            "in the order q, k, v."
        )


def check_real(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    """Require real queries, keys and values."""
    dtype = jnp.result_type(q, k, v)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise DTypeError(
            f"expects real numbers, but got {dtype}. Pass the real and imaginary parts as separate features."
        )


def check_causal(value: Any, name: str = "causal") -> Causal:
    """Require True, False or "end"."""
    if not isinstance(value, str):
        return check_flag(name, value)
    if value != "end":
        raise ArgumentError(
            f'expects True, False or "end" for `{name}`, but got {value!r}. Pass True to align the first query with '
            'the first key, or "end" to align the last query with the last key.'
        )
    return "end"


def refuse_hidden_keys(queries: Any, keys: Any) -> None:
    """Raise if `causal=True` hides the last keys from every query, as it does when there are fewer queries than keys.

    During an export the lengths may be symbols. Then it raises unless they are known to be equal.
    """
    are_known = isinstance(queries, int) and isinstance(keys, int)
    may_hide_keys = queries < keys if are_known else queries != keys
    if may_hide_keys:
        raise ShapeError(
            f"expects at least as many queries as keys with causal=True, but got {queries} queries and {keys} keys, so "
            'no query would see the last keys. Pass causal="end" if the queries are the newest steps. If they are the '
            "first steps, pass only as many keys and values as queries."
        )


def check_mask(mask: Any, shape: tuple[int, ...]) -> jax.Array | None:
    """Require None, or a boolean mask that broadcasts to `shape`, and return the mask with four axes.

    `shape` is the shape of the scores, `(batch, heads, queries, keys)`.
    """
    if mask is None:
        return None
    batch, _, _, keys = shape
    mask = as_array(mask, "an array as the mask")
    if mask.dtype != bool:
        raise DTypeError(
            f"expects a boolean mask, True where a query may see a key, but got {mask.dtype}. "
            "Pass `mask == 1` if the mask holds ones and zeros, or `mask == 0` if it is an additive mask."
        )
    if not fits(mask.shape, shape):
        raise ShapeError(
            f"expects a mask that broadcasts to (batch, heads, q, kv) = {shape}, but got {mask.shape}. Pass "
            "`mask[:, None, None]` for a mask of shape (batch, kv), or `mask[:, None]` for (batch, q, kv)."
        )
    if mask.ndim == 3 and mask.shape[0] > 1 and mask.shape[0] == batch:
        raise ShapeError(
            f"expects an unambiguous mask, but the first axis of the shape {mask.shape} could be the batch or the "
            "heads. Pass `mask[:, None]` for one mask per sample, or `mask[None]` for one mask per head."
        )
    if mask.shape == (batch, keys) and batch != 1:
        raise ShapeError(
            f"expects an unambiguous mask, but the shape {mask.shape} could be (batch, keys) or (queries, keys). "
            "Pass `mask[:, None, None]` for (batch, keys), or `mask[None, None]` for (queries, keys)."
        )
    return jax.lax.broadcast_to_rank(mask, 4)


def check_cudnn_options(dropout: float, return_scores: bool) -> None:
    """Refuse dropout and `return_scores`, which cuDNN's attention cannot provide."""
    if dropout:
        raise ArgumentError(
            f"expects no `dropout` with cudnn=True, but got {dropout}. cuDNN cannot use a JAX random key. "
            "Pass dropout=0 or cudnn=False."
        )
    if return_scores:
        raise ArgumentError(
            "expects return_scores=False with cudnn=True, since cuDNN does not store the scores. "
            "Pass cudnn=False to get the scores."
        )


def check_head_size(features: int) -> None:
    """Require a number of features per head that cuDNN accepts on every GPU that it supports."""
    if features % 8 or features > 128:
        raise ShapeError(
            f"expects a multiple of 8 features in each head, and at most 128, with cudnn=True, but got {features}. "
            "Change the number of heads or of features, or pass cudnn=False."
        )


def check_cudnn_inputs(q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> None:
    """Require inputs that cuDNN's attention accepts.

    The check also runs on a CPU, so that the user sees a mistake before moving to a GPU.
    """
    dtype = jnp.result_type(q, k, v)
    if dtype not in (jnp.float16, jnp.bfloat16):
        raise DTypeError(
            f"expects float16 or bfloat16 with cudnn=True, but q, k and v promote to {dtype}. Cast the inputs and "
            "params with `lux.bf16`, wrap the layer in `lux.MixedPrecision(layer, jnp.bfloat16)`, or pass cudnn=False."
        )
    check_head_size(q.shape[-1])
    if v.shape[-1] != q.shape[-1]:
        raise ShapeError(
            f"expects q and v with the same number of features when cudnn=True, but got {q.shape[-1]} and "
            f"{v.shape[-1]}. Make the two sizes equal, or pass cudnn=False."
        )
    if not 1e-9 <= scale <= 1e9:
        raise ArgumentError(
            f"expects a `scale` from 1e-9 to 1e9 with cudnn=True, but got {scale}. "
            "Multiply q by the scale yourself and pass scale=1, or pass cudnn=False."
        )
