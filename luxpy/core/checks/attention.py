"""Checks of attention's inputs, masks and options."""

from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from luxpy.core.checks.inputs import as_array, fits
from luxpy.core.checks.settings import check_flag
from luxpy.core.errors import ArgumentError, DTypeError, ShapeError, warn

Causal: TypeAlias = bool | Literal["end"]


def check_sequences(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    """Require queries, keys and values of one batch size, with as many values as keys."""
    if not (q.shape[0] == k.shape[0] == v.shape[0] and k.shape[1] == v.shape[1]):
        raise ShapeError(
            f"expects q, k and v of one batch size, and k and v of one length, but got shapes {q.shape}, {k.shape} "
            f"and {v.shape}. Put the batch first and time second, and pass them in that order."
        )


def check_real(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    """Require real queries, keys and values."""
    if jnp.issubdtype(dtype := jnp.result_type(q, k, v), jnp.complexfloating):
        raise DTypeError(f"expects real numbers, but got {dtype}. Make the real and imaginary parts separate features.")


def check_causal(value: Any, name: str = "causal") -> Causal:
    """Require True, False or "end"."""
    if not isinstance(value, str):
        return check_flag(name, value)
    if value != "end":
        raise ArgumentError(f'expects True, False or "end" for `{name}`, but got {value!r}. Pass one of those.')
    return "end"


def warn_if_keys_are_hidden(queries: Any, keys: Any) -> None:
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


def check_cudnn_options(dropout: float, return_scores: bool) -> None:
    """Refuse the options that need the scores."""
    if dropout:
        raise ArgumentError(
            f"expects no `dropout` with cudnn=True, but got {dropout}. cuDNN cannot draw from a JAX key. "
            "Pass dropout=0 or cudnn=False."
        )
    if return_scores:
        raise ArgumentError(
            "expects return_scores=False with cudnn=True, since cuDNN does not store the scores. "
            "Pass cudnn=False to get them."
        )


def check_head_size(features: int) -> None:
    """Require a size of head that cuDNN has a kernel for on every GPU that it supports."""
    if features % 8 or features > 128:
        raise ShapeError(
            f"expects a multiple of 8 features in each head, and at most 128, with cudnn=True, but got {features}. "
            "Change the number of heads or of features, or pass cudnn=False."
        )


def check_cudnn_inputs(q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> None:
    """Require what cuDNN can compute. The same holds on a CPU, so that a mistake shows before the move to a GPU."""
    if (dtype := jnp.result_type(q, k, v)) not in (jnp.float16, jnp.bfloat16):
        raise DTypeError(
            f"expects float16 or bfloat16 with cudnn=True, but q, k and v together are {dtype}. Cast the inputs and "
            "params with `lux.bf16`, wrap the layer in `lux.MixedPrecision(layer, jnp.bfloat16)`, or pass cudnn=False."
        )
    check_head_size(q.shape[-1])
    if v.shape[-1] != q.shape[-1]:
        raise ShapeError(
            f"expects q and v with as many features with cudnn=True, but got {q.shape[-1]} and {v.shape[-1]}. "
            "Make them equal, or pass cudnn=False."
        )
    if not 1e-9 <= scale <= 1e9:
        raise ArgumentError(
            f"expects a `scale` from 1e-9 to 1e9 with cudnn=True, but got {scale}. "
            "Multiply q by it yourself and pass scale=1, or pass cudnn=False."
        )
