"""`compact`, which makes a layer from a function and passes the params and state to its children automatically."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.typing import DTypeLike

from luxpy.core.edits import nest
from luxpy.core.errors import StructureError, naming, suggestion
from luxpy.core.layer import Layer
from luxpy.core.modes import Mode
from luxpy.core.node import map_layers
from luxpy.core.stateful import Stateful
from luxpy.core.trees import Path, Tree, describe, subtree
from luxpy.layers.basic import as_layer


class _UnknownPart(StructureError, AttributeError):
    """The error for `m.name` when the compact layer has no part of that name."""


class _Parts:
    """The argument `m` of a compact layer's function, which has each part as an attribute."""

    def __init__(self, /, **parts: Any) -> None:
        vars(self).update(parts)

    def __getattr__(self, name: str) -> Any:
        fix = suggestion(name, vars(self)) or " Add a part of that name to compact(...)."
        if name in ("mode", "training"):
            fix = " Add `mode=lux.Mode()` to compact(...), and read `m.mode.training`."
        raise _UnknownPart(f"expects one of {list(vars(self))} after `m.`, but got {name!r}.{fix}")


class Compact(Layer):
    """The layer that `compact` makes."""

    f: Callable[[Any, Any], Any]
    parts: Mapping[str, Any]

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return super().init_state(key, dtype) | dict.fromkeys(self._modes(), Mode())

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        children = {
            path: Stateful(child, subtree(params, path), subtree(state, path))
            for path, child in self._lux_children.items()
        }
        parts = map_layers(lambda path, _: children[path], self.parts)
        modes = {name: state[name] for name in self._modes()}
        y = self.f(_Parts(**(parts | modes)), x)
        new_state = nest({path: child.state for path, child in children.items()})
        return y, new_state | modes

    def _modes(self) -> list[str]:
        """Return the names of the parts that are a `Mode`. The state holds their current values."""
        return [name for name, part in self.parts.items() if isinstance(part, Mode)]

    def _lux_place(self, address: Path) -> Path:
        return address[1:]

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return [(None, self.f), *self.parts.items()]

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Pickle stores a function by its name. After `@compact`, that name refers to the layer and not to the function.
        module = getattr(self.f, "__module__", "")
        name = getattr(self.f, "__qualname__", "")
        named = getattr(sys.modules.get(module), name, None)
        if isinstance(named, Compact) and named.f is self.f:
            return _from_name, (module, name, self.parts)
        return super().__reduce__()


def _from_name(module: str, name: str, parts: Mapping[str, Any]) -> Compact:
    """Unpickle a compact layer, taking its function from the layer that `module` defines under `name`."""
    __import__(module)
    return Compact(getattr(sys.modules[module], name).f, parts)


def compact(**parts: Any) -> Callable[[Callable[[Any, Any], Any]], Layer]:
    """Return a decorator that turns a function `f(m, x) -> y` into a layer.

    The function calls its child layers as `m.name(x)`, without passing params or state. Each child is a `Stateful`, so
    the function may call it several times, and `m.name.params` holds its params. The params and the state of the new
    layer have one entry per child, as they would for a `Layer` subclass with those fields.

    Args:
        **parts: The attributes of `m`. A part is a layer, a plain function, a list or dict of layers, or a plain
            setting such as a number. A part `mode=lux.Mode()` is stored in the state, and `m.mode.training` tells
            whether the layer is in train mode.

    Returns:
        A decorator that takes the function and returns the layer.

    Examples:
        >>> @lux.compact(hidden=lux.Dense(2, 8, lux.tanh), head=lux.Dense(8, 1), gain=lux.Parameter((), 1.0))
        ... def model(m, x):
        ...     return m.gain() * m.head(m.hidden(x))
        >>> params, state = lux.setup(0, model)
        >>> sorted(params)
        ['gain', 'head', 'hidden']
    """

    def decorate(f: Callable[[Any, Any], Any]) -> Layer:
        if not callable(f) or isinstance(f, Layer | type):
            raise StructureError(
                f"compact expects a function of (m, x), but got {describe(f)}. "
                "Write `@lux.compact(...)` above the function."
            )
        with naming("compact"):
            return Compact(f, {name: _wrap_functions(part, name) for name, part in parts.items()})

    return decorate


def _wrap_functions(part: Any, name: str) -> Any:
    """Convert the plain functions in a part to layers. A setting, such as a number or a dtype, is left unchanged."""
    if isinstance(part, list | tuple) and any(map(callable, part)):
        return tuple(as_layer(entry, name) for entry in part)
    is_dtype = isinstance(part, type) and not issubclass(part, Layer)
    return as_layer(part, name) if callable(part) and not is_dtype else part
