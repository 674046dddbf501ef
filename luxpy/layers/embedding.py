"""Layers that turn indices, positions and coordinates into features."""

import math
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from luxpy.core.checks.inputs import as_array, as_inexact, as_tuple, not_empty, with_axes, with_features
from luxpy.core.checks.settings import check_flag, check_number, check_size
from luxpy.core.checks.values import check_values, poison
from luxpy.core.dtypes import inexact, widened
from luxpy.core.errors import ArgumentError, DTypeError, ShapeError
from luxpy.core.layer import Initializer, Layer
from luxpy.core.padded import stepwise
from luxpy.core.trees import Tree
from luxpy.core.value import checked
from luxpy.layers.weights import check_initializer, draw

_BITS = 12  # the product of two numbers with this many bits is exact in float32
_MAX_TURNS = 2.0**30  # beyond it, the rounding of a float64 frequency shows in a float32 result


def _normal(deviation: float) -> Initializer:
    # Drawn in float32 at least: half precision has too few random bits for the tails.
    return lambda key, shape, dtype: deviation * jax.random.normal(key, shape, jnp.promote_types(dtype, jnp.float32))


def _check_even(name: str, value: Any) -> int:
    if (size := check_size(name, value)) % 2:
        raise ArgumentError(f"expects an even `{name}`, since features come in pairs, but got {size}. Use {size + 1}.")
    return size


def _angles(positions: jax.Array, frequencies: np.ndarray) -> jax.Array:
    """Return `positions[..., None] * frequencies`, up to whole turns, in float32 at least."""
    wide = widened(positions)
    if wide.dtype != jnp.float32:
        return wide[..., None] * jax.lax.broadcast_to_rank(frequencies.astype(wide.dtype), wide.ndim + 1)
    is_integer = jnp.issubdtype(positions.dtype, jnp.integer)
    return _reduced_angles(positions if is_integer else wide, _constant_parts(frequencies / math.tau))


def _constant_parts(numbers: np.ndarray) -> np.ndarray:
    """Split float64 numbers into four float32 parts that add up to them. The first three have `_BITS` bits."""
    parts = []
    for _ in range(3):
        mantissa, exponent = np.frexp(numbers)
        parts.append(np.ldexp(np.round(mantissa * 2**_BITS), exponent - _BITS))
        numbers = numbers - parts[-1]
    return np.stack([*parts, numbers]).astype(np.float32)


def _position_parts(positions: jax.Array) -> list[jax.Array]:
    """Split integers or float32 numbers into float32 parts of `_BITS` bits that add up to them."""
    if jnp.issubdtype(positions.dtype, jnp.integer):
        positions = positions.astype(jnp.int32) if positions.dtype.itemsize < 4 else positions
        low, both = positions % 2**_BITS, positions % 2 ** (2 * _BITS)
        return [part.astype(jnp.float32) for part in (positions - both, both - low, low)]
    high = jax.lax.stop_gradient(jax.lax.reduce_precision(positions, exponent_bits=8, mantissa_bits=_BITS - 1))
    return [high, positions - high]


@jax.jit
def _reduced_angles(positions: jax.Array, rates: jax.Array) -> jax.Array:
    """Return angles from -pi to pi, for the parts of frequencies that are in turns per unit of position.

    A plain float32 product is off by 0.03 at an angle of 1e6. Here each product of two parts is exact, and its whole
    turns are taken off before it is added (Cody and Waite's range reduction).
    """

    def fraction(turns: jax.Array) -> jax.Array:
        return turns - jnp.round(turns)

    parts = jnp.stack(_position_parts(positions), axis=-1)[..., None, None]
    turns = fraction(parts * jax.lax.broadcast_to_rank(rates, parts.ndim))  # (..., position part, rate part, frequency)
    turns = fraction(fraction(turns.sum(axis=-2)).sum(axis=-2))
    whole = positions.astype(jnp.float32)[..., None] * jax.lax.broadcast_to_rank(rates[0], turns.ndim)
    return math.tau * turns * jnp.where(jnp.abs(whole) <= _MAX_TURNS, 1.0, jnp.nan)


def _waves(angles: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


class Embedding(Layer):
    """A table of `count` vectors: it maps integers `(...)` to their rows, `(..., features)`.

    Indices run from 0 to `count - 1`. Any other, a negative one too, raises `RangeError`; under `jax.jit` its row and
    the gradient are NaN. A `Padded` of indices gives a `Padded`, and its masked steps may hold any integer.

    Params: `weight (count, features)`, standard normal. No state.

    Examples:
        >>> model = lux.Embedding(10, 4)
        >>> y, state = model([[1, 9, 0]], *lux.setup(0, model))
        >>> y.shape
        (1, 3, 4)
    """

    count: int = checked(check_size)
    features: int = checked(check_size)
    _: KW_ONLY
    init_weight: Initializer | None = checked(check_initializer, default=None)

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return draw(key, dtype, weight=(self.init_weight or _normal(1.0), (self.count, self.features)))

    @stepwise(scalar_steps=True)
    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        x = not_empty(as_array(x))
        if not jnp.issubdtype(x.dtype, jnp.integer):
            raise DTypeError(
                f"expects integer indices, but got {x.dtype}. Convert them with `x.astype(int)`, or one-hot vectors "
                "with `x.argmax(-1)`."
            )
        x = x.astype(jnp.int32) if x.dtype.itemsize < 4 else x  # or `count` would overflow in the comparison
        expected, fix = f"indices from 0 to {self.count - 1}", "Count them from 0, or raise `count`."
        valid = check_values(x, lambda index: (index >= 0) & (index < self.count), expected, fix)
        return poison(jnp.take(params["weight"], x, axis=0, mode="clip"), valid), state


class SinusoidalPositionalEmbedding(Layer):
    """Maps positions `(...)` to `scale * [sin(x * w), cos(x * w)]`, `(..., features)` (Vaswani et al., 2017).

    The output has the positions' dtype, or JAX's default floating one for integers. The angles keep their
    accuracy at large positions. Below float64, an angle of more than 2³⁰ turns gives NaN.

    Args:
        features: An even number. The `features / 2` frequencies `w` fall geometrically from `max_freq` to `min_freq`.
        scale: By default `sqrt(2 / features)`, which gives vectors of length 1.
        full_turns: Multiply the frequencies by 2 pi.

    No params and no state.

    Examples:
        >>> model = lux.SinusoidalPositionalEmbedding(4, scale=1)
        >>> model(0, *lux.setup(0, model))[0].tolist()
        [0.0, 0.0, 1.0, 1.0]
    """

    features: int = checked(_check_even)
    _: KW_ONLY
    min_freq: float = 1e-4
    max_freq: float = checked(check_number, default=1.0, interval="(0, inf)")
    scale: float | None = checked(check_number, default=None)
    full_turns: bool = checked(check_flag, default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.min_freq = check_number("min_freq", self.min_freq, f"(0, {self.max_freq}]")

    @stepwise(scalar_steps=True)
    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        x = as_array(x)
        frequencies = np.geomspace(self.max_freq, self.min_freq, self.features // 2)
        scale = math.sqrt(2 / self.features) if self.scale is None else self.scale
        angles = _angles(x, frequencies * (math.tau if self.full_turns else 1))
        return (scale * _waves(angles)).astype(inexact(x)), state


class RotaryPositionalEmbedding(Layer):
    """Turns pairs of features by angles that grow with the position (Su et al., 2021).

    The product of a turned query and a turned key then depends on their positions only through the difference. At
    position t, the features i and `i + features / 2` turn by `t * base ** (-2 * i / features)`.

    It maps `x (batch, time, heads, features)` or `(x, positions)` to the shape of `x`. The positions are `(time,)` or
    `(batch, time)`, and by default 0, 1, 2, ... Below float64, an angle of more than 2³⁰ turns gives NaN.

    No params and no state.
    """

    features: int = checked(_check_even)
    _: KW_ONLY
    base: float = checked(check_number, default=10000.0, interval="(0, inf)")

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        x, positions = as_tuple(x, "x", "positions") if isinstance(x, tuple) else (x, None)
        x = as_inexact(with_features(with_axes(x, "batch", "time", "heads", "features"), self.features))
        batch, time = x.shape[:2]
        positions = jnp.arange(time) if positions is None else as_array(positions)
        if positions.shape not in ((time,), (1, time), (batch, time)):
            raise ShapeError(
                f"expects positions of shape {(time,)} or {(batch, time)}, but got {positions.shape}. "
                "Give one a time step."
            )
        wide = widened(x)
        frequencies = self.base ** (-np.arange(0, self.features, 2) / self.features)
        if jnp.finfo(wide.dtype).bits > 32:
            positions = positions.astype(jnp.result_type(wide, positions))
        angles = _angles(positions.reshape(-1, time, 1), frequencies)
        sin, cos = jnp.sin(angles).astype(wide.dtype), jnp.cos(angles).astype(wide.dtype)
        a, b = jnp.split(wide, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype), state


class FourierFeatures(Layer):
    """Random Fourier features, which help a network learn fine detail in its coordinates (Tancik et al., 2020).

    It maps `(..., in_features)` to `[sin(a), cos(a)]`, `(..., out_features)`, for `a = 2 * pi * x @ frequencies`.

    Args:
        out_features: An even number.
        scale: The standard deviation of the frequencies, in cycles per unit of `x`.

    No params. State: `frequencies (in_features, out_features / 2)`, drawn from a normal distribution by `setup` and
    never trained.

    Examples:
        >>> model = lux.FourierFeatures(2, 16, scale=3)
        >>> y, state = model(jnp.ones((5, 2)), *lux.setup(0, model))
        >>> y.shape, state["frequencies"].shape
        ((5, 16), (2, 8))
    """

    in_features: int = checked(check_size)
    out_features: int = checked(_check_even)
    _: KW_ONLY
    scale: float = checked(check_number, interval="(0, inf)")

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        def init(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
            return _normal(self.scale)(key, shape, jnp.finfo(dtype).dtype)  # real in a complex model too

        return draw(key, dtype, frequencies=(init, (self.in_features, self.out_features // 2)))

    @stepwise
    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        x, frequencies = with_features(x, self.in_features), as_array(state["frequencies"])
        y = _waves(math.tau * (widened(x) @ widened(frequencies)))
        return y.astype(jnp.result_type(x, frequencies)), state
