"""The layer contract: its call, and the hooks by which tools learn more of a layer."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

import jax

from luxpy.core.calls import guarded, unguarded
from luxpy.core.display import tree_text
from luxpy.core.errors import StructureError
from luxpy.core.modes import Mode
from luxpy.core.node import Node
from luxpy.core.trees import Path, Tree, describe, dotted

Initializer: TypeAlias = Callable[[jax.Array, tuple[int, ...], Any], jax.Array]

# The hooks that let a tool do without a layer's call. They are only true of the call that they were written for.
_SHORTCUTS = "lux_affine", "lux_scan"


class Layer(Node):
    """A function of an input, params and state, which holds no arrays itself.

    Subclass it with annotated fields and a `__call__`. The subclass is a frozen dataclass, equal and hashable by
    value, and a pytree without leaves, so it passes through `jax.jit` as an ordinary argument.

    A field that is a layer is a child, with its params and state under the field's name. In a tuple of layers the
    children are `layer_1`, `layer_2`, ... under that name, and in a dict they have its keys. Layers nest up to 100
    deep.

    The methods whose names start with `lux_` are optional hooks, which tell luxpy's tools more about the layer.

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
        for name in _SHORTCUTS:
            hook = getattr(cls, name)
            if hook is not getattr(Layer, name) and not hasattr(hook, "_for_call"):
                type.__setattr__(cls, name, _only_with_call(unguarded(cls.__call__), name, hook))

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        """Return the output and the new state, which has the structure and dtypes of the old."""
        raise StructureError("expects its class to define `__call__(self, x, params, state)`, but it does not.")

    def __repr__(self) -> str:
        return tree_text(self)

    def lux_affine(self, params: Tree, state: Tree) -> tuple[jax.Array, jax.Array | None] | None:
        """Return `(weight, bias)` if the output is `x @ weight + bias`, and else None. The bias may be None.

        A DeepONet whose trunk ends with such a layer applies it once for each function, not once for each point.
        A subclass that overrides `__call__` does not inherit this hook.
        """
        return None

    def lux_scan(
        self, x: jax.Array, mask: Any, carry: Tree, params: Tree, state: Tree, *, reverse: bool, return_sequence: bool
    ) -> tuple[Any, Tree] | None:
        """Run a cell over whole sequences `x (batch, time, ...)`, and return `(y, carry)` as `Recurrence` would.

        `mask` is None or `(batch, time)`, and a masked step must leave the carry as it is. The state cannot change.
        With None, the default, `Recurrence` calls the cell step by step. A subclass that overrides `__call__` does not
        inherit this hook.
        """
        return None

    def lux_sample_axes(self, x: Any) -> list[Tree]:
        """Say along which axes the input `x` holds separate samples, for `predict` and `export`.

        Entry k of the list is for axis k of the output. Like `in_axes` of `jax.vmap`, it has the matching axis of each
        input, or None. By default every input has the batch on axis 0. The tools find these axes by tracing where they
        can, so this matters mainly for a layer with a `while_loop`, such as an adaptive solver.
        """
        return [0]

    def lux_weight_by_output(self, name: str, weight: jax.Array) -> jax.Array:
        """Return the entries of the param `name`, rearranged so that the last axis counts the output features.

        `WeightNorm` goes by it. By default a weight is stored in that way.
        """
        return weight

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


def _only_with_call(call: Callable[..., Any], name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
    """Make a hook give None for a layer whose `__call__` is no longer the one that the hook was written for."""

    @functools.wraps(hook)
    def checked_hook(layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        is_through_super = getattr(type(layer), name) is not checked_hook
        has_that_call = getattr(type(layer).__call__, "__wrapped__", None) is call
        return hook(layer, *args, **kwargs) if has_that_call or is_through_super else None

    vars(checked_hook)["_for_call"] = call
    return checked_hook


def call_owner(cls: type) -> type:
    """Return the class that wrote the `__call__` which this one has."""
    owners = [base for base in cls.__mro__ if unguarded(vars(base).get("__call__")) is unguarded(cls.__call__)]
    return owners[-1]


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
