"""A bijector from any function of one number, with its log-determinant by autodiff."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_concrete
from luxpy.bijectors.base import Bijector, Pair, Result
from luxpy.core.caches import cached_by_layer
from luxpy.core.checks.inputs import as_array
from luxpy.core.checks.values import poison
from luxpy.core.errors import ArgumentError, ShapeError, StructureError
from luxpy.core.layer import Layer
from luxpy.core.trees import Tree, describe

Function: TypeAlias = Callable[[jax.Array], jax.Array]


class Elementwise(Bijector):
    """The bijector `y = f(x)`, for a strictly monotone `f` that maps each entry alone. No params and no state.

    The log-determinant comes from autodiff, so it is -inf where the slope underflows: in the tails, prefer `Tanh`,
    `Sigmoid` and `Softplus` to their functions. A function that is seen to mix entries, as softmax and cumsum do, is
    refused. Outside the domain of `f`, the output and the log-determinant are NaN.

    Args:
        f: A function from an array to one of the same shape. It may have its own constants for each feature.
        inverse: Its inverse, which `Inverse` and a `Flow`'s density need. Where `f(inverse(y))` misses `y` by more than
            about 0.1%, as it does outside the range of `f`, the results are NaN.

    Examples:
        >>> b = lux.bijectors.Elementwise(jnp.sinh, jnp.arcsinh)
        >>> y, logdet = lux.bijectors.with_logabsdet_jacobian(b, jnp.zeros((2, 3)))
        >>> logdet.tolist()
        [0.0, 0.0]
    """

    f: Function
    inverse: Function | None = None

    def __post_init__(self) -> None:
        for name, value in [("f", self.f)] + [("inverse", self.inverse)] * (self.inverse is not None):
            if not callable(value) or isinstance(value, Layer | type):
                raise ArgumentError(
                    f"expects a function of one array for `{name}`, but got {describe(value)}. "
                    "Pass one such as jnp.sinh, without calling it."
                )

    def with_logabsdet_jacobian(self, x: Any, params: Tree, state: Tree) -> Result:
        y, slopes = self._with_slopes("f", x)
        return _result(y, slopes, ~jnp.isnan(y)), state

    def inverse_with_logabsdet_jacobian(self, y: Any, params: Tree, state: Tree) -> Result:
        if self.inverse is None:
            raise StructureError("expects an `inverse` to run backwards, but has none. Write Elementwise(f, inverse).")
        x, slopes = self._with_slopes("inverse", y)
        # An inverse may well be defined beyond the range of f, as the square is for the square root.
        tolerance = max(1e-3, 8 * float(jnp.finfo(y.dtype).eps))
        size = 1 + jnp.abs(y) + jnp.where(x == 0, 0, jnp.abs(x / slopes))  # the last is how far rounding x moves f(x)
        return _result(x, slopes, jnp.abs(self._with_slopes("f", x)[0] - y) <= tolerance * size), state

    def _with_slopes(self, name: str, x: jax.Array) -> Pair:
        y, slopes = jax.jvp(lambda x: as_array(getattr(self, name)(x)), (x,), (jnp.ones_like(x),))
        if y.shape != x.shape or not jnp.issubdtype(y.dtype, jnp.floating):
            raise ShapeError(
                f"expects `{name}` to give real floats of its input's shape, {x.shape}, but got {y.dtype} of shape "
                f"{y.shape}. Use a function that maps each entry to one number."
            )
        if _mixes(self, name, (*(min(size, 2) for size in x.shape[:-1]), x.shape[-1])):
            raise StructureError(
                f"expects `{name}` to map each entry alone, but some of its outputs depend on other entries, so its "
                "slopes do not give the log-determinant. Write such a map as a subclass of Bijector."
            )
        return y, slopes


def _result(values: jax.Array, slopes: jax.Array, valid: jax.Array) -> Pair:
    return poison(values, valid), poison(jnp.log(jnp.abs(slopes)), valid).sum(-1)


@cached_by_layer
def _mixes(layer: Elementwise, name: str, shape: tuple[int, ...]) -> bool:
    """Tell whether changing some entries of a made-up input changes the outputs at others. This runs while tracing."""
    if (size := math.prod(shape)) < 2:
        return False
    # Any two entries differ in some bit of their index, so for each pair a probe changes the one and keeps the other.
    bits = (np.arange(size) >> np.arange((size - 1).bit_length())[:, None]) % 2 == 1
    changed = np.concatenate([np.zeros((1, size), bool), bits, ~bits])
    rng = np.random.default_rng(0)
    intervals = [(0.05, 0.95), (1.05, 4), (-4, -0.05), (-4, 4)]  # the domain is not known
    probes = np.stack([np.where(changed, *rng.uniform(low, high, (2, size))) for low, high in intervals])
    try:
        with jax.ensure_compile_time_eval():
            found = jax.jit(jax.vmap(getattr(layer, name)))(probes.reshape(-1, *shape))
    except (TypeError, ValueError):  # it needs the whole batch, or concrete numbers
        return False
    if not is_concrete(found) or found.size != probes.size:  # it closes over traced or batched arrays
        return False
    outputs = np.asarray(found, np.float64).reshape(probes.shape)
    return bool(np.any(~np.isclose(outputs, outputs[:, :1], 1e-5, 1e-6, equal_nan=True) & ~changed))
