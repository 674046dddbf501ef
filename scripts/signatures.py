"""Gives the API reference the members that it cannot find by reading a class's source."""

import inspect
from typing import Any

import griffe

from luxpy.core.value import Value, show


class Signatures(griffe.Extension):
    """Adds an `__init__` with the arguments that the imported class takes."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        if "__init__" in cls.members or cls.name.startswith("_"):
            return
        real = griffe.dynamic_import(cls.path)
        if issubclass(real, Value):
            parameters = griffe.Parameters(*map(_parameter, inspect.signature(real.__init__).parameters.values()))
            cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


class LayerMethods(griffe.Extension):
    """Lists under `Layer` the methods that it gets from its private base class."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        layer = pkg["core.layer.Layer"]
        for name in ("init_params", "init_state"):
            layer.set_member(name, pkg["core.node.Node"][name])


def _parameter(real: inspect.Parameter) -> griffe.Parameter:
    default = None if real.default is real.empty else show(real.default)
    return griffe.Parameter(real.name, kind=griffe.ParameterKind[real.kind.name.lower()], default=default)
