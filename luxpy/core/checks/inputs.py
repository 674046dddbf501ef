"""Checks of a layer's input. A check returns the input, converted to JAX arrays where it expects arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from luxpy.backend.host import to_jax
from luxpy.core.dtypes import inexact
from luxpy.core.errors import ShapeError, StructureError
from luxpy.core.inputs import as_host_array, is_stored
from luxpy.core.trees import describe

UNPACK_FIRST = (
    "This looks like the `(y, state)` pair of another layer: unpack it, as in `y, state = layer(...)`, and pass `y`."
)


def is_layer_result(x: Any) -> bool:
    """Return whether `x` looks like the `(y, state)` pair that a layer returns."""
    return isinstance(x, tuple) and len(x) == 2 and isinstance(x[1], Mapping)


def as_array(x: Any, what: str = "one array") -> jax.Array:
    """Convert `x` to one JAX array, or raise `StructureError`. `what` names the expected input in the message."""
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, list) or hasattr(x, "__array__") or is_stored(x):
        return to_jax(as_host_array(x))
    if isinstance(x, int | float | complex):
        return jnp.asarray(x)
    if is_layer_result(x):
        fix = UNPACK_FIRST
    elif isinstance(x, Mapping):
        fix = "Check the order of the arguments, and that you unpacked the `(y, state)` pair of the previous layer."
    elif isinstance(x, tuple):
        fix = "Join the arrays with lux.concatenate, or pass each array to a separate layer with lux.Parallel."
    elif hasattr(x, "mask"):
        fix = (
            "This operation cannot tell padding from data. Pass `.values` if the values at masked steps do no harm. "
            "If your own function or layer treats each time step independently, mark it with lux.stepwise."
        )
    else:
        fix = "Check the order of the arguments."
    raise StructureError(f"expects {what}, but got {describe(x)}. {fix}")


def as_tuple(x: Any, *names: str) -> tuple[Any, ...]:
    """Require a tuple of inputs, one for each name."""
    if isinstance(x, tuple) and len(x) == len(names) and not is_layer_result(x):
        return x
    fix = UNPACK_FIRST if is_layer_result(x) else "Pass the inputs as one tuple."
    raise StructureError(f"expects {len(names)} inputs, ({', '.join(names)}), but got {describe(x)}. {fix}")


def not_empty(x: jax.Array) -> jax.Array:
    """Require an array with no empty axis. A mean over an empty axis would give a NaN far from its cause."""
    if 0 in x.shape:
        raise ShapeError(
            f"expects at least one sample, but got shape {x.shape}, whose axis {x.shape.index(0)} is empty. "
            "Skip empty batches, and check how the data was split."
        )
    return x


def with_features(x: Any, features: int, noun: str = "features") -> jax.Array:
    """Require one array with `features` entries on its last axis."""
    x = as_array(x)
    if x.shape[-1:] == (features,):
        return not_empty(x)
    if features == 1 and x.ndim < 2:
        fix = "Add that axis with `x[..., None]`."
    elif features in x.shape:
        axis = x.ndim - 1 - x.shape[::-1].index(features)
        fix = (
            f"If axis {axis} holds the {noun}, move it last with `jnp.moveaxis(x, {axis}, -1)`. "
            "Otherwise change the layer's width."
        )
    else:
        fix = "Change the layer's width, or the input's, so that they match."
    error = ShapeError(f"expects {features} {noun} on the last axis, but got shape {x.shape}. {fix}")
    vars(error)["_is_about_features"] = True  # the guard then reports the width of the previous layer
    raise error


def with_axes(x: Any, *axes: str) -> jax.Array:
    """Require one array that has the named axes, none of them empty."""
    x = as_array(x)
    expected = f"expects shape ({', '.join(axes)}), but got {x.shape}."
    if x.ndim != len(axes):
        if x.ndim == len(axes) - 1:
            fix = "For one sample, add the batch axis with `x[None]`."
        else:
            fix = "Reshape the input so that it has these axes."
        raise ShapeError(f"{expected} {fix}")
    if 0 in x.shape:
        raise ShapeError(
            f"{expected} Its {axes[x.shape.index(0)]} axis is empty. Pass at least one entry on that axis."
        )
    return x


def as_inexact(x: Any) -> jax.Array:
    """Require one array, and convert integers and booleans to the default floating dtype."""
    x = as_array(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(inexact(x))


def fits(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Return whether `shape` broadcasts to `target` without enlarging `target`."""
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def with_trailing(x: Any, shape: tuple[int, ...], *, broadcast: bool = False) -> jax.Array:
    """Require one array whose last axes are `shape`. With `broadcast`, a 1 in `shape` matches any length."""
    x = as_array(x)
    matches = fits(shape, x.shape) if broadcast else x.shape[x.ndim - len(shape) :] == shape
    if matches:
        return not_empty(x)
    if len(shape) == 1:
        return with_features(x, shape[0])
    raise ShapeError(
        f"expects trailing axes {'that fit' if broadcast else 'of shape'} {shape}, but got shape {x.shape}. "
        "Move those axes to the end of the input, or change `shape`."
    )
