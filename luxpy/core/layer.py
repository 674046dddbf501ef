"""The layer contract, and how a layer finds its children."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

import jax

from luxpy.core.calls import guarded
from luxpy.core.display import tree_text
from luxpy.core.errors import StructureError
from luxpy.core.modes import Mode
from luxpy.core.node import Node
from luxpy.core.trees import Path, Tree, describe, dotted

Initializer: TypeAlias = Callable[[jax.Array, tuple[int, ...], Any], jax.Array]


class Layer(Node):
    """A function of an input, params and state, which holds no arrays itself.

    Subclass it with annotated fields and a `__call__`. The subclass is a frozen dataclass, equal and hashable by
    value, and a pytree without leaves, so it passes through `jax.jit` as an ordinary argument.

    A field that is a layer is a child, with its params and state under the field's name. In a tuple of layers the
    children are `layer_1`, `layer_2`, ... under that name, and in a dict they have its keys. Layers nest up to 100
    deep.

    Examples:
        >>> class Residual(lux.Layer):
        ...     inner: lux.Layer
        ...
        ...     def __call__(self, x, params, state):
        ...         y, inner = self.inner(x, params["inner"], state["inner"])
        ...         return x + y, {"inner": inner}
        >>> model = Residual(lux.Dense(3, 3, lux.tanh))
        >>> y, state = model(jnp.ones((5, 3)), *lux.setup(0, model))
        >>> y.shape
        (5, 3)
    """

    _lux_children: ClassVar[dict[Path, "Layer"]]  # type: ignore[assignment]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        type.__setattr__(cls, "__call__", guarded(cls.__call__))

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        """Return the output and the new state, which has the structure and dtypes of the old."""
        raise StructureError("expects its class to define `__call__(self, x, params, state)`, but it does not.")

    def __repr__(self) -> str:
        return tree_text(self)

    def _lux_cuts(self, x: Any) -> list[Tree]:
        """Tell `predict` how `x` may be cut into pieces.

        Entry k is for axis k of the output. As `in_axes` does for `jax.vmap`, it gives the matching axis of each
        input, or None.
        """
        return [0]

    def _lux_seal(self, fields: Mapping[str, Any]) -> None:
        super()._lux_seal(fields)
        for name, field in self.__dataclass_fields__.items():
            value, hint = self._lux_fields.get(name), str(field.type)
            if not any(word in hint for word in ("type", "Type", "Callable")):
                for entry in value if isinstance(value, tuple) else (value,):
                    if isinstance(entry, type) and issubclass(entry, Layer):
                        check_layer_given(entry, name)

        if stuck := next((name for name, value in self._lux_fields.items() if isinstance(value, Mode)), None):
            raise StructureError(
                f"expects a Mode in the state, where testmode can change it, but got one in the field `{stuck}`. "
                'Return `super().init_state(key, dtype) | {"mode": lux.Mode()}` from `init_state`.'
            )


class Wrapper(Layer):
    """A layer with one child, whose params and state are the child's own."""

    def _lux_place(self, address: Path) -> Path:
        return ()


def check_layer_given(value: Any, name: str | Path = "model") -> Layer:
    """Return `value` if it is a layer, and raise if not."""
    if isinstance(value, Layer):
        return value
    if isinstance(value, type):
        fix = f"Call it to make a layer: {value.__name__}(...)."
    elif isinstance(value, tuple | list):
        fix = "Unpack several layers with *, as in Chain(*layers)."
    elif callable(value):
        fix = "Wrap a function in WrappedFunction."
    else:
        fix = "Check the order of the arguments."
    name = name if isinstance(name, str) else dotted(name)
    raise StructureError(f"expects a layer for `{name}`, but got {describe(value)}. {fix}")
