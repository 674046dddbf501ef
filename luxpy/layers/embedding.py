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
_MAX_TURNS = 2.0**30  # beyond this many turns of 2 pi, the rounding of a float64 frequency shows in a float32 result


def _normal(deviation: float) -> Initializer:
    """Return an initializer that draws from a normal distribution with this standard deviation."""
    # The draw is in float32 or wider, because half precision has too few random bits for the tails.
    return lambda key, shape, dtype: deviation * jax.random.normal(key, shape, jnp.promote_types(dtype, jnp.float32))


def _check_even(name: str, value: Any) -> int:
    size = check_size(name, value)
    if size % 2:
        raise ArgumentError(f"expects an even `{name}`, since features come in pairs, but got {size}. Use {size + 1}.")
    return size


def _angles(positions: jax.Array, frequencies: np.ndarray) -> jax.Array:
    """Return `positions[..., None] * frequencies`, up to multiples of 2 pi, in float32 or a wider dtype."""
    wide = widened(positions)
    if wide.dtype != jnp.float32:
        return wide[..., None] * jax.lax.broadcast_to_rank(frequencies.astype(wide.dtype), wide.ndim + 1)
    is_integer = jnp.issubdtype(positions.dtype, jnp.integer)
    return _reduced_angles(positions if is_integer else wide, _constant_parts(frequencies / math.tau))


def _constant_parts(numbers: np.ndarray) -> np.ndarray:
    """Split float64 numbers into a sum of four float32 parts. The first three parts have `_BITS` significant bits."""
    parts = []
    for _ in range(3):
        mantissa, exponent = np.frexp(numbers)
        parts.append(np.ldexp(np.round(mantissa * 2**_BITS), exponent - _BITS))
        numbers = numbers - parts[-1]
    return np.stack([*parts, numbers]).astype(np.float32)


def _position_parts(positions: jax.Array) -> list[jax.Array]:
    """Split integers or float32 numbers into a sum of float32 parts, each with `_BITS` significant bits."""
    if jnp.issubdtype(positions.dtype, jnp.integer):
        positions = positions.astype(jnp.int32) if positions.dtype.itemsize < 4 else positions
        low = positions % 2**_BITS
        middle_and_low = positions % 2 ** (2 * _BITS)
        high = positions - middle_and_low
        middle = middle_and_low - low
        return [part.astype(jnp.float32) for part in (high, middle, low)]
    high = jax.lax.stop_gradient(jax.lax.reduce_precision(positions, exponent_bits=8, mantissa_bits=_BITS - 1))
    return [high, positions - high]


@jax.jit
def _reduced_angles(positions: jax.Array, rates: jax.Array) -> jax.Array:
    """Return the products of positions and frequencies as angles from -pi to pi.

    `rates` holds the frequencies in turns (multiples of 2 pi) per unit of position, split by `_constant_parts`.

    A plain float32 product can be wrong by 0.03 at an angle of 1e6. Here the product of two parts is exact, and its
    whole turns are subtracted before the products are added. This is the range reduction of Cody and Waite.
    """

    def fraction(turns: jax.Array) -> jax.Array:
        return turns - jnp.round(turns)

    parts = jnp.stack(_position_parts(positions), axis=-1)[..., None, None]
    turns = fraction(parts * jax.lax.broadcast_to_rank(rates, parts.ndim))  # (..., position part, rate part, frequency)
    turns = fraction(fraction(turns.sum(axis=-2)).sum(axis=-2))
    total_turns = positions.astype(jnp.float32)[..., None] * jax.lax.broadcast_to_rank(rates[0], turns.ndim)
    return math.tau * turns * jnp.where(jnp.abs(total_turns) <= _MAX_TURNS, 1.0, jnp.nan)


def _waves(angles: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


class Embedding(Layer):
    """A table of learnable vectors, which maps each integer index `i` to the row `weight[i]`.

    - Input: an integer array of any shape `(...)`, with indices from 0 to `count - 1`. A `Padded` is mapped at each
      time step, and its masked steps may hold any integer.
    - Output: an array `(..., features)`.
    - Params: `weight (count, features)`.
    - State: none.

    Args:
        count: The number of vectors, such as the size of a vocabulary.
        features: The length of each vector.
        init_weight: A function `(key, shape, dtype)` that draws the weight. By default the weight is standard normal.

    Raises:
        RangeError: If an index is negative or at least `count`. Under `jax.jit` the index cannot be checked, so its
            output row and the gradient are NaN instead.

    Examples:
        >>> model = lux.Embedding(10, 4)
        >>> params, state = lux.setup(0, model)
        >>> y, state = model(jnp.array([[1, 9, 0]]), params, state)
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
                f"expects integer indices, but got {x.dtype}. Convert indices with `x.astype(int)`, and convert "
                "one-hot vectors with `x.argmax(-1)`."
            )
        if x.dtype.itemsize < 4:
            x = x.astype(jnp.int32)  # `count` could overflow a narrower dtype in the comparison below
        expected = f"indices from 0 to {self.count - 1}"
        fix = "Number the indices from 0, or pass a larger `count`."
        valid = check_values(x, lambda index: (index >= 0) & (index < self.count), expected, fix)
        rows = jnp.take(params["weight"], x, axis=0, mode="clip")
        return poison(rows, valid), state


class SinusoidalPositionalEmbedding(Layer):
    """Encodes positions `x` as `scale * [sin(x * w), cos(x * w)]`, for fixed frequencies `w` (Vaswani et al., 2017).

    The angles stay accurate at large positions. In dtypes narrower than float64, an angle above `2 * pi * 2**30` gives
    NaN.

    - Input: an array of positions or times, of any shape `(...)`. A `Padded` is mapped at each time step.
    - Output: an array `(..., features)` with the dtype of the input. Integers give JAX's default floating dtype.
    - Params: none.
    - State: none.

    Args:
        features: The size of the output's last axis, an even number. There are `features / 2` frequencies, which
            decrease geometrically from `max_freq` to `min_freq`.
        min_freq: The lowest frequency, in radians per unit of `x`.
        max_freq: The highest frequency, in radians per unit of `x`.
        scale: The factor on the output. The default is `sqrt(2 / features)`, which gives vectors of length 1.
        full_turns: Whether to multiply the frequencies by `2 * pi`, so that they are in cycles per unit of `x`.

    Examples:
        >>> model = lux.SinusoidalPositionalEmbedding(4, scale=1)
        >>> y, state = model(0, {}, {})
        >>> y.tolist()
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
    """Rotates pairs of features by angles that are proportional to the position (Su et al., 2021).

    At position `t`, the features `i` and `i + features / 2` are rotated by the angle `t * base ** (-2 * i / features)`.
    The dot product of a rotated query and a rotated key then depends on their positions only through the difference. In
    dtypes narrower than float64, an angle above `2 * pi * 2**30` gives NaN.

    - Input: an array `x (batch, time, heads, features)`, or `(x, positions)`. The positions are `(time,)` or
      `(batch, time)`, and by default they are 0, 1, 2, and so on.
    - Output: an array with the shape of `x`.
    - Params: none.
    - State: none.

    Args:
        features: The number of features of each head, an even number.
        base: The base of the frequencies in the formula above. A larger base gives slower rotations.

    Examples:
        >>> model = lux.RotaryPositionalEmbedding(2)
        >>> x = jnp.array([1.0, 0.0]).reshape(1, 1, 1, 2)
        >>> y, state = model((x, jnp.array([1])), {}, {})
        >>> [round(value, 2) for value in y.ravel().tolist()]  # cos(1) and sin(1)
        [0.54, 0.84]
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
                "Pass one position per time step."
            )
        wide = widened(x)
        frequencies = self.base ** (-np.arange(0, self.features, 2) / self.features)
        if jnp.finfo(wide.dtype).bits > 32:
            positions = positions.astype(jnp.result_type(wide, positions))
        angles = _angles(positions.reshape(-1, time, 1), frequencies)
        sin = jnp.sin(angles).astype(wide.dtype)
        cos = jnp.cos(angles).astype(wide.dtype)
        first, second = jnp.split(wide, 2, axis=-1)
        rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
        return rotated.astype(x.dtype), state


class FourierFeatures(Layer):
    """Random Fourier features `[sin(a), cos(a)]`, with `a = 2 * pi * x @ frequencies` (Tancik et al., 2020).

    As the first layer of a network whose inputs are coordinates, it helps the network to learn fine detail.

    - Input: an array `(..., in_features)`. A `Padded` is mapped at each time step.
    - Output: an array `(..., out_features)`.
    - Params: none.
    - State: `frequencies (in_features, out_features / 2)`. `setup` draws them from a normal distribution, and they are
      never trained.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis, an even number.
        scale: The standard deviation of the frequencies, in cycles per unit of `x`.

    Examples:
        >>> model = lux.FourierFeatures(2, 16, scale=3)
        >>> params, state = lux.setup(0, model)
        >>> y, state = model(jnp.ones((5, 2)), params, state)
        >>> y.shape, state["frequencies"].shape
        ((5, 16), (2, 8))
    """

    in_features: int = checked(check_size)
    out_features: int = checked(_check_even)
    _: KW_ONLY
    scale: float = checked(check_number, interval="(0, inf)")

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        def init(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
            real_dtype = jnp.finfo(dtype).dtype  # the frequencies are real numbers, even in a complex model
            return _normal(self.scale)(key, shape, real_dtype)

        return draw(key, dtype, frequencies=(init, (self.in_features, self.out_features // 2)))

    @stepwise
    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        x = with_features(x, self.in_features)
        frequencies = as_array(state["frequencies"])
        y = _waves(math.tau * (widened(x) @ widened(frequencies)))
        return y.astype(jnp.result_type(x, frequencies)), state
