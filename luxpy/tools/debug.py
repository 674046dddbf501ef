"""Finding the layer in which a NaN or an infinity begins.

Every array that enters or leaves a layer passes through a probe: a JAX primitive that is the identity and looks at
the numbers. Its derivatives are probes too, so it works in both modes, to any order, and under `vmap` and Remat.
"""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from luxpy.backend.leaves import is_concrete
from luxpy.core.calls import Call, Frame, intercepting, subject
from luxpy.core.errors import DivergenceError, naming, warn
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.padded import Padded, where
from luxpy.core.trees import Tree, dotted
from luxpy.layers.wrappers import Transparent


@naming("debug")
def debug(model: Layer) -> Layer:
    """Return a model with the same params and state, which raises where a value first fails to be finite.

    Called eagerly, also under `jax.grad`, `jax.jvp` or `jax.vmap`, it raises `DivergenceError` at the first layer
    whose output or gradient holds a NaN or an infinity. The message tells whether that layer made it, or got it from
    its input, its params or the loss. The masked steps of a `Padded` do not count.

    It is slow, and compiled code cannot be checked: there it warns. Run such code within `with jax.disable_jit():`.

    Examples:
        >>> model = lux.debug(lux.Chain(lux.NoOp(), jnp.log, lux.Dense(1, 1)))
        >>> try:
        ...     model(-jnp.ones((4, 1)), *lux.setup(0, model))
        ... except lux.DivergenceError as error:
        ...     print(error.path)
        layer_2
    """
    return model if isinstance(model, Debug) else Debug(check_layer_given(model))


class Debug(Transparent):
    """The layer that `debug` makes."""

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        is_eager = is_concrete(jnp.negative(0))  # else scans would be unrolled into the compiled code, for nothing
        with intercepting(_watch), jax.disable_jit() if is_eager else contextlib.nullcontext():
            return self.layer(x, params, state)


@dataclasses.dataclass(eq=False)
class _Visit:
    """One call of a layer, with the first bad array that came into it in each pass."""

    subject: str
    path: str
    received: dict[tuple[bool, bool], tuple[str, str]] = dataclasses.field(default_factory=dict)


class _Spot(NamedTuple):
    """What a probe looks at."""

    visit: _Visit
    role: str  # input, params, state or output
    name: str
    derivative: bool = False
    backward: bool = False


def _watch(frame: Frame, call: Call) -> tuple[Any, Tree]:
    x, params, state = frame.x, frame.params, frame.state
    visit = _Visit(subject(frame.layer, frame.path), dotted(frame.path))
    x, probed = _probed(x, visit, "input"), _probed(params, visit, "params")
    _probed(state, visit, "state")
    if frame.parent is not None and () in frame.parent.layer._lux_children:
        frame.params = params = probed
    else:  # a child that stands in several places is told apart by the very dict that it gets
        children = {place[0] for place in frame.layer._lux_children if place}
        params = {name: params[name] if name in children else probed[name] for name in params}
    frame.x = x
    result = call(x, params, state)
    if not (isinstance(result, tuple) and len(result) == 2):
        return result  # the guard around this call says what is wrong
    return _probed(result[0], visit, "output"), result[1]


def _probed(tree: Tree, visit: _Visit, role: str) -> Tree:
    def probe(path: tuple[Any, ...], leaf: Any) -> Any:
        if isinstance(leaf, Padded):
            return Padded(where(leaf.mask, probe(path, where(leaf.mask, leaf.values)), leaf.values), mask=leaf.mask)
        if not (isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.inexact)):
            return leaf
        return _probe.bind(jnp.asarray(leaf), spot=_Spot(visit, role, dotted((role, *path))))

    return jax.tree.map_with_path(probe, tree, is_leaf=lambda node: isinstance(node, Padded))


_ORIGINS = {
    "input": "The fault is before this layer: check the data, and any code that prepares this input.",
    "params": "Go back to finite params; if training made them so, lower the learning rate or clip the gradients.",
    "state": "Go back to a finite state.",
    "output": "The fault is after this layer: check the loss, and any code that uses this output.",
}


def _look(array: jax.Array, *, spot: _Spot) -> jax.Array:
    """Note a bad array on its way into a layer, which may yet cope with it, and raise at one on its way out."""
    values = np.asarray(array)
    bad = ~np.isfinite(values)
    if not bad.any():
        return array
    visit, role, name, derivative, backward = spot
    what = f"the {'gradient' if backward else 'derivative'} of `{name}`" if derivative else f"`{name}`"
    found = f"{values[bad][0]} in {what} ({bad.sum()} of {bad.size} entries)"
    if (role == "output") == backward:
        visit.received.setdefault((derivative, backward), (role, found))
        return array
    if cause := visit.received.get((derivative, backward)):
        reason = f"It was given {cause[1]}. {_ORIGINS[cause[0]]}"
    elif derivative:
        reason = "This layer made it from finite values: look for a sqrt, norm or power at 0, also in a `where`."
    else:
        reason = (
            "This layer made it from finite values: look for an overflow, a division by 0, or a log or sqrt below 0."
        )
    error = DivergenceError(f"{visit.subject} expects to give finite values, but got {found}. {reason}")
    error.path, vars(error)["_located"] = visit.path, True
    raise error


def _jvp(primals: Any, tangents: Any, *, spot: _Spot) -> tuple[Any, Any]:
    return _probe.bind(*primals, spot=spot), _probe.bind(*tangents, spot=spot._replace(derivative=True))


def _transpose(cotangent: Any, _: Any, *, spot: _Spot) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [cotangent]
    return [_probe.bind(cotangent, spot=spot._replace(derivative=True, backward=not spot.backward))]


def _lower(_: Any, array: Any, *, spot: _Spot) -> list[Any]:
    warn(
        "lux.debug cannot check compiled code, such as that of jax.jit, lux.apply, lux.fit or a scan around the "
        "model. Call the model directly, or run that code within `with jax.disable_jit():`."
    )
    return [array]


_probe = Primitive("luxpy_probe")
_probe.def_impl(_look)
_probe.def_abstract_eval(lambda array, *, spot: array)
ad.primitive_jvps[_probe] = _jvp
ad.primitive_transposes[_probe] = _transpose
batching.defvectorized(_probe)
mlir.register_lowering(_probe, _lower)
