"""Layers that are hardly layers: a function, nothing at all, and a learnable constant."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.typing import DTypeLike

from luxpy.activations import identity, resolve
from luxpy.core.checks.inputs import as_array, is_layer_result
from luxpy.core.checks.settings import check_number, check_shape
from luxpy.core.errors import LuxError, StructureError
from luxpy.core.layer import Initializer, Layer, check_layer_given
from luxpy.core.padded import Padded
from luxpy.core.trees import Tree, describe
from luxpy.core.value import checked
from luxpy.layers.weights import draw

LayerLike: TypeAlias = Layer | Callable[[Any], Any]
Child: TypeAlias = Layer | Any  # a field that takes a LayerLike, and holds a layer once `as_layer` has seen it


class WrappedFunction(Layer):
    """The layer `f(x)`, with no params and no state. Containers wrap a bare function in it themselves."""

    f: Callable[[Any], Any]

    def __post_init__(self) -> None:
        if not _is_function(self.f):
            raise StructureError(
                f"expects a function of one input, but got {describe(self.f)}. A layer needs no wrapping."
            )
        self.f = resolve(self.f) or identity

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        try:
            return self.f(x), state
        except TypeError as error:
            if not isinstance(error, LuxError) and (isinstance(x, Padded) or is_layer_result(x)):
                as_array(x, "an input that its function can take")  # raises, with the fix
            raise


class NoOp(Layer):
    """The layer that returns its input, whatever that is. It has no params and no state."""

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        return x, state


def _check_start(name: str, value: Any) -> Any:
    return value if callable(value) else check_number(name, value)


class Parameter(Layer):
    """A learnable constant: the layer that ignores its input and gives `params["value"]`.

    Args:
        shape: The constant's shape; `()` for a scalar.
        init: An initializer `f(key, shape, dtype)`, or a number to start from.

    Params: `value`, of `shape`. No state.
    """

    shape: int | tuple[int, ...] = checked(check_shape)
    init: Initializer | float = checked(_check_start)

    def init_params(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        init = self.init if callable(self.init) else jax.nn.initializers.constant(self.init)
        return draw(key, dtype, value=(init, check_shape("shape", self.shape)))

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        return params["value"], state


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, Layer | type)


def as_layer(value: Any, name: str) -> Layer:
    """Return a layer as it is and a bare function wrapped, and refuse anything else."""
    return WrappedFunction(value) if _is_function(value) else check_layer_given(value, name)
