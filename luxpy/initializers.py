"""Initializers that `jax.nn.initializers` does not have.

Each function here takes settings and returns an initializer, which is a function `(key, shape, dtype)`. Pass the
initializer to a layer, as in `lux.Dense(10, 3, init_weight=lux.initializers.sparse(0.7))`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from luxpy.core.checks.settings import check_number, check_shape, check_size
from luxpy.core.dtypes import check_dtype
from luxpy.core.errors import ArgumentError, ShapeError, naming
from luxpy.core.layer import Initializer

__all__ = ["identity", "sparse"]

_F = TypeVar("_F", bound=Callable[..., Initializer])


def _maker(make: _F) -> _F:
    """Decorate a function that returns an initializer.

    The decorated function puts its name in its errors. It raises if it is called as if it were the initializer.
    """

    @functools.wraps(make)
    @naming(make.__name__)
    def checked(*args: Any, **kwargs: Any) -> Initializer:
        if len(args) > 1 and isinstance(args[1], tuple):
            raise ArgumentError(
                f"expects its settings, but got a key and a shape. Call it to make the initializer: "
                f"pass {make.__name__}(...) to the layer."
            )
        return make(*args, **kwargs)

    return cast(_F, checked)


@_maker
def sparse(sparsity: float, stddev: float = 0.01) -> Initializer:
    """Return an initializer that connects each output to a few inputs, chosen at random (Martens, 2010).

    Args:
        sparsity: The fraction of each output's incoming weights that are zero, in `[0, 1)`. The number of zeros is
            rounded up, but each output keeps at least one nonzero weight.
        stddev: The standard deviation of the other weights, which are normal with mean 0.

    Returns:
        A function `(key, shape, dtype)` that draws a weight `(in, out)` or a convolution kernel `(*kernel, in, out)`.

    Examples:
        >>> init = lux.initializers.sparse(0.7)
        >>> weight = init(jax.random.key(0), (10, 3))
        >>> (weight == 0).sum(axis=0).tolist()
        [7, 7, 7]
    """
    sparsity = check_number("sparsity", sparsity, "[0, 1)")
    stddev = check_number("stddev", stddev, "(0, inf)")
    # Layers compare partials by their contents, so equal settings give equal layers. A closure would not.
    return functools.partial(_sparse, sparsity=sparsity, stddev=stddev)


@_maker
def identity(gain: float = 1.0, *, groups: int = 1) -> Initializer:
    """Return an initializer whose weight passes the input through, multiplied by `gain`.

    A weight `(in, out)` is the identity matrix, cropped or padded with zeros if it is not square. A convolution kernel
    `(*kernel, in / groups, out)` has that matrix at its centre for each group, and is zero elsewhere. With
    `padding="same"`, the convolution is then the identity, unless a kernel of even length is dilated. The layer still
    adds its bias and applies its activation.

    Args:
        gain: The value on the diagonal.
        groups: The `groups` of the convolution that uses the initializer.

    Returns:
        A function `(key, shape, dtype)` that returns the weight. It does not use the key.

    Examples:
        >>> init = lux.initializers.identity()
        >>> init(jax.random.key(0), (2, 3)).tolist()
        [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """
    return functools.partial(_identity, gain=check_number("gain", gain), groups=check_size("groups", groups))


def _weight_shape(shape: Any) -> tuple[int, ...]:
    shape = check_shape("shape", shape)
    if len(shape) < 2:
        raise ShapeError(
            f"expects a weight's shape, (..., in, out), but got {shape}. Use another initializer for a bias."
        )
    return shape


@naming("sparse")
def _sparse(key: jax.Array, shape: Any, dtype: DTypeLike = jnp.float32, *, sparsity: float, stddev: float) -> jax.Array:
    shape, dtype = _weight_shape(shape), check_dtype(dtype)
    fan_in = math.prod(shape[:-1])
    # Round before the ceiling, because 0.07 * 100 is slightly more than 7 in floating point.
    zero_count = min(math.ceil(round(sparsity * fan_in, 6)), fan_in - 1)
    value_key, place_key = jax.random.split(key)
    kept = jnp.broadcast_to(jnp.arange(fan_in)[:, None] >= zero_count, (fan_in, shape[-1]))
    kept = jax.random.permutation(place_key, kept, independent=True).reshape(shape)
    values = stddev * jax.random.normal(value_key, shape, jnp.promote_types(dtype, jnp.float32))
    return jnp.where(kept, values, 0).astype(dtype)


@naming("identity")
def _identity(key: jax.Array, shape: Any, dtype: DTypeLike = jnp.float32, *, gain: float, groups: int) -> jax.Array:
    shape, dtype = _weight_shape(shape), check_dtype(dtype)
    *kernel, inputs, outputs = shape
    if outputs % groups:
        raise ShapeError(
            f"expects `groups` to divide the {outputs} outputs, but got {groups}. "
            "Pass the same `groups` as to the layer."
        )
    matrix = jnp.tile(gain * jnp.eye(inputs, outputs // groups, dtype=dtype), (1, groups))
    centre = tuple((size - 1) // 2 for size in kernel)
    return jnp.zeros(shape, dtype).at[centre].set(matrix)
