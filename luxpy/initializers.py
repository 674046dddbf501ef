"""The initializers that `jax.nn.initializers` lacks. Like those, each is called to make an `f(key, shape, dtype)`."""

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
    """Name a maker of initializers in its errors, and notice when it is used as an initializer itself."""

    @functools.wraps(make)
    @naming(make.__name__)
    def checked(*args: Any, **kwargs: Any) -> Initializer:
        if len(args) > 1 and isinstance(args[1], tuple):
            raise ArgumentError(
                f"expects its settings, but got a key and a shape. Call it to make the initializer: "
                f"{make.__name__}(...)."
            )
        return make(*args, **kwargs)

    return cast(_F, checked)


@_maker
def sparse(sparsity: float, stddev: float = 0.01) -> Initializer:
    """Return an initializer that connects each output to a few inputs, chosen at random (Martens, 2010).

    The weight is `(in, out)` or a kernel `(*kernel, in, out)`. Of each output's incoming weights, the fraction
    `sparsity` is zero, rounded up but leaving at least one. The others are normal with deviation `stddev`.

    Examples:
        >>> weight = lux.initializers.sparse(0.7)(jax.random.key(0), (10, 3))
        >>> (weight == 0).sum(axis=0).tolist()
        [7, 7, 7]
    """
    sparsity, stddev = check_number("sparsity", sparsity, "[0, 1)"), check_number("stddev", stddev, "(0, inf)")
    return functools.partial(_sparse, sparsity=sparsity, stddev=stddev)  # layers compare partials by value


@_maker
def identity(gain: float = 1.0, *, groups: int = 1) -> Initializer:
    """Return an initializer under which a layer passes its input on, times `gain`.

    A weight `(in, out)` is the identity matrix, cut or padded with zeros. A kernel `(*kernel, in / groups, out)` has
    that matrix at its centre for each of the convolution's `groups`, and is zero elsewhere: with `padding="same"`
    and no dilation of an even kernel, the convolution is then the identity.

    Examples:
        >>> lux.initializers.identity()(jax.random.key(0), (2, 3)).tolist()
        [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """
    return functools.partial(_identity, gain=check_number("gain", gain), groups=check_size("groups", groups))


def _weight_shape(shape: Any) -> tuple[int, ...]:
    if len(shape := check_shape("shape", shape)) < 2:
        raise ShapeError(f"expects a weight's shape, (..., in, out), but got {shape}. Use another for a bias.")
    return shape


@naming("sparse")
def _sparse(key: jax.Array, shape: Any, dtype: DTypeLike = jnp.float32, *, sparsity: float, stddev: float) -> jax.Array:
    shape, dtype = _weight_shape(shape), check_dtype(dtype)
    fan_in = math.prod(shape[:-1])
    zeros = min(math.ceil(round(sparsity * fan_in, 6)), fan_in - 1)  # 0.07 * 100 is a little over 7
    value_key, place_key = jax.random.split(key)
    kept = jnp.broadcast_to(jnp.arange(fan_in)[:, None] >= zeros, (fan_in, shape[-1]))
    kept = jax.random.permutation(place_key, kept, independent=True).reshape(shape)
    values = stddev * jax.random.normal(value_key, shape, jnp.promote_types(dtype, jnp.float32))
    return jnp.where(kept, values, 0).astype(dtype)


@naming("identity")
def _identity(key: jax.Array, shape: Any, dtype: DTypeLike = jnp.float32, *, gain: float, groups: int) -> jax.Array:
    shape, dtype = _weight_shape(shape), check_dtype(dtype)
    *kernel, inputs, outputs = shape
    if outputs % groups:
        raise ShapeError(f"expects `groups` to divide the {outputs} outputs, but got {groups}. Give the layer's own.")
    matrix = jnp.tile(gain * jnp.eye(inputs, outputs // groups, dtype=dtype), (1, groups))
    return jnp.zeros(shape, dtype).at[tuple((size - 1) // 2 for size in kernel)].set(matrix)
