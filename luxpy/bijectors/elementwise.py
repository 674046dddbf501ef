"""A bijector from any monotone elementwise function, whose log-determinant is computed by autodiff."""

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
    """The bijector `y = f(x)`, for a strictly monotone function `f` that acts on each entry separately.

    - Input: an array `(..., features)`.
    - Output: an array of the same shape. Outside the domain of `f`, the output and the log-determinant are NaN.
    - Params: none.
    - State: none.

    The log-determinant is computed by autodiff, so it is -inf where the derivative underflows. Prefer the bijectors
    `Tanh`, `Sigmoid` and `Softplus` to the corresponding functions, because they stay accurate for large inputs.

    `f` is tried on test inputs, and an error is raised if one entry affects another, as in a softmax or a cumulative
    sum. This test is skipped for a function that closes over traced arrays, or that fails on the test inputs.

    Args:
        f: A function from an array to an array of the same shape. It may use different constants for each feature.
        inverse: The inverse of `f`. It is needed by `Inverse` and for the density of a `Flow`. The inverse direction
            gives NaN where `f(inverse(y))` differs from `y` by more than about `0.001 * (1 + |y|)`, as it does outside
            the range of `f`.

    Examples:
        >>> b = lux.bijectors.Elementwise(jnp.sinh, jnp.arcsinh)
        >>> y, logdet = lux.bijectors.with_logabsdet_jacobian(b, jnp.zeros((2, 3)))
        >>> logdet.tolist()
        [0.0, 0.0]
    """

    f: Function
    inverse: Function | None = None

    def __post_init__(self) -> None:
        functions = {"f": self.f}
        if self.inverse is not None:
            functions["inverse"] = self.inverse
        for name, value in functions.items():
            if not callable(value) or isinstance(value, Layer | type):
                raise ArgumentError(
                    f"expects a function of one array for `{name}`, but got {describe(value)}. "
                    "Pass a function such as jnp.sinh, without calling it."
                )

    def with_logabsdet_jacobian(self, x: Any, params: Tree, state: Tree) -> Result:
        y, slopes = self._with_slopes("f", x)
        return _result(y, slopes, ~jnp.isnan(y)), state

    def inverse_with_logabsdet_jacobian(self, y: Any, params: Tree, state: Tree) -> Result:
        if self.inverse is None:
            raise StructureError(
                "expects an `inverse` function for the inverse direction, but has none. Write Elementwise(f, inverse)."
            )
        x, slopes = self._with_slopes("inverse", y)
        # `inverse` may be defined outside the range of `f`, as the square is for the square root. So check f(x) = y.
        tolerance = max(1e-3, 8 * float(jnp.finfo(y.dtype).eps))
        # The last term is |x f'(x)|. It allows for the change in f(x) that the rounding of x causes.
        scale = 1 + jnp.abs(y) + jnp.where(x == 0, 0, jnp.abs(x / slopes))
        round_trip, _ = self._with_slopes("f", x)
        is_in_range = jnp.abs(round_trip - y) <= tolerance * scale
        return _result(x, slopes, is_in_range), state

    def _with_slopes(self, name: str, x: jax.Array) -> Pair:
        """Return the values and the derivatives at `x` of the function `name`, which is "f" or "inverse"."""
        # The Jacobian is diagonal, so its product with a vector of ones gives all the derivatives.
        y, slopes = jax.jvp(lambda x: as_array(getattr(self, name)(x)), (x,), (jnp.ones_like(x),))
        if y.shape != x.shape or not jnp.issubdtype(y.dtype, jnp.floating):
            raise ShapeError(
                f"expects `{name}` to return real floats of its input's shape, {x.shape}, but got {y.dtype} of shape "
                f"{y.shape}. Use a function that maps each entry to one number."
            )
        small_batch = [min(size, 2) for size in x.shape[:-1]]
        if _mixes(self, name, (*small_batch, x.shape[-1])):
            raise StructureError(
                f"expects `{name}` to map each entry separately, but some of its outputs depend on other entries, so "
                "its Jacobian is not diagonal. Write such a map as a subclass of Bijector."
            )
        return y, slopes


def _result(values: jax.Array, slopes: jax.Array, valid: jax.Array) -> Pair:
    """Return the values and the log-determinant, with NaN where `valid` is false."""
    return poison(values, valid), poison(jnp.log(jnp.abs(slopes)), valid).sum(-1)


@cached_by_layer
def _mixes(layer: Elementwise, name: str, shape: tuple[int, ...]) -> bool:
    """Tell whether changing some entries of a test input changes the outputs of other entries.

    This is evaluated at trace time, so it adds nothing to a compiled program.
    """
    size = math.prod(shape)
    if size < 2:
        return False
    # Each row of `changed` selects the entries that one test input changes, and row 0 changes none. Any two indices
    # differ in some bit, so for every pair of entries there is a row that changes the first and keeps the second.
    bit_positions = np.arange((size - 1).bit_length())
    bits = (np.arange(size) >> bit_positions[:, None]) % 2 == 1
    changed = np.concatenate([np.zeros((1, size), bool), bits, ~bits])

    rng = np.random.default_rng(0)
    inputs = []
    for low, high in [(0.05, 0.95), (1.05, 4), (-4, -0.05), (-4, 4)]:  # several intervals, as the domain is unknown
        new_values, old_values = rng.uniform(low, high, (2, size))
        inputs.append(np.where(changed, new_values, old_values))
    probes = np.stack(inputs)
    try:
        with jax.ensure_compile_time_eval():
            found = jax.jit(jax.vmap(getattr(layer, name)))(probes.reshape(-1, *shape))
    except (TypeError, ValueError):  # the function needs the full batch size, or concrete values
        return False
    if not is_concrete(found) or found.size != probes.size:  # the function closes over traced or batched arrays
        return False
    outputs = np.asarray(found, np.float64).reshape(probes.shape)
    output_changed = ~np.isclose(outputs, outputs[:, :1], rtol=1e-5, atol=1e-6, equal_nan=True)
    return bool(np.any(output_changed & ~changed))
