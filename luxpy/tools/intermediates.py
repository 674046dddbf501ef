"""The output of every layer within a model.

A value made inside a JAX transform, such as `jax.vmap` or `jax.checkpoint`, cannot be kept in a list. So the model
is traced with a mark beside each layer's output, and the marked values are collected while the traced program runs.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from luxpy.autodiff.taylor import bind
from luxpy.backend.jaxprs import all_equations, body_of
from luxpy.backend.programs import trace
from luxpy.core.calls import Call, Frame, intercepting
from luxpy.core.errors import naming
from luxpy.core.inputs import as_input
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.node import walk
from luxpy.core.trees import Path, Tree, dotted

# The operations that run their one inner program once. The marks in any other, such as a loop, cannot be read.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}


class _Label(NamedTuple):
    """Whose output a mark has, and how its arrays make that output."""

    path: Path
    structure: Any


@naming("intermediates")
def intermediates(model: Layer, x: Any, params: Tree, state: Tree) -> dict[str, Any]:
    """Run a model, and return the output of each layer in it.

    It runs in the mode that `state` has, and works under `jax.jit` and `jax.grad`. A layer inside a compiled loop or
    branch, such as the cell of a `Recurrence` or the field of a `NeuralODE`, is left out. So may be one in a function
    that you gave to `jax.jit` and that JAX has traced before.

    Args:
        model: Any layer.
        x: Its input.
        params: Its params.
        state: Its state. Pass `lux.testmode(state)` for the outputs without dropout.

    Returns:
        The outputs by path, in the order of `lux.summary(model)`. The path `""` has the model's own output. A layer
        that is called several times has a list of its outputs.

    Examples:
        >>> model = lux.MLP((2, 16, 1))
        >>> outputs = lux.intermediates(model, jnp.ones((32, 2)), *lux.setup(0, model))
        >>> {path: y.shape for path, y in outputs.items()}
        {'': (32, 1), 'layer_1': (32, 16), 'layer_2': (32, 1)}
    """
    check_layer_given(model)
    # Only arrays are traced. Whatever else is in the input, such as a flag, reaches the model as it is.
    leaves, structure = jax.tree.flatten((as_input(x), params, state))
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

    def marked(arrays: dict[int, jax.Array]) -> None:
        with intercepting(_mark_output):
            model(*jax.tree.unflatten(structure, [arrays.get(index, leaf) for index, leaf in enumerate(leaves)]))

    program = trace(marked, arrays)
    found: dict[Path, list[Any]] = collections.defaultdict(list)
    hidden: set[Path] = set()
    _run(program.code.jaxpr, [*program.constants, *arrays.values()], found, hidden)
    paths = [path for path, _ in walk(model) if path in found and path not in hidden]
    return {dotted(path): found[path][0] if len(found[path]) == 1 else found[path] for path in paths}


def _mark_output(frame: Frame, call: Call) -> tuple[Any, Tree]:
    result = call(frame.x, frame.params, frame.state)
    is_outermost = frame.parent is None or frame.path != frame.parent.path  # a wrapper shares its child's path
    if isinstance(result, tuple) and result and is_outermost and _has_path(frame):
        leaves, structure = jax.tree.flatten(result[0])
        _mark.bind(*map(jnp.asarray, leaves), label=_Label(frame.path, structure))
    return result


def _has_path(frame: Frame) -> bool:
    """Tell whether a call is that of a part of the model, and not of a layer that was made within a call."""
    if frame.parent is None:
        return True
    return any(child is frame.layer for child in frame.parent.layer._lux_children.values()) and _has_path(frame.parent)


def _run(program: Any, inputs: Sequence[Any], found: dict[Path, list[Any]], hidden: set[Path]) -> list[Any]:
    """Return a program's results. Add the marked outputs to `found`, and the paths of unreadable ones to `hidden`."""
    body = body_of(program)
    known = dict(zip([*body.constvars, *body.invars], [*getattr(program, "consts", ()), *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else known[atom] for atom in atoms]

    for eqn in body.eqns:
        values, inside = read(eqn.invars), _paths_inside(eqn)
        if eqn.primitive is _mark:
            path, structure = eqn.params["label"]
            found[path].append(structure.unflatten(map(jnp.asarray, values)))
        elif inside and eqn.primitive.name in _CALLS:
            inner = eqn.params[_CALLS[eqn.primitive.name]]
            known.update(zip(eqn.outvars, _run(inner, values, found, hidden), strict=True))
        else:
            hidden |= inside
            with eqn.ctx.manager:
                known.update(zip(eqn.outvars, bind(eqn, values), strict=True))
    return read(body.outvars)


def _paths_inside(eqn: JaxprEqn) -> set[Path]:
    inner = (inner for program in jaxprs_in_params(eqn.params) for inner in all_equations(program))
    return {mark.params["label"].path for mark in inner if mark.primitive is _mark}


def _batched(arrays: Sequence[Any], axes: Sequence[int | None], *, label: _Label) -> tuple[list[Any], list[Any]]:
    """Under `jax.vmap`, mark the outputs with the mapped axis first."""
    moved = [array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes, strict=True)]
    return _mark.bind(*moved, label=label), []


# A mark takes arrays and gives nothing, so it changes no result, and the compiler drops it.
_mark = Primitive("luxpy_mark")
_mark.multiple_results = True
_mark.def_impl(lambda *arrays, label: [])
_mark.def_abstract_eval(lambda *arrays, label: [])
ad.primitive_jvps[_mark] = lambda primals, tangents, *, label: (_mark.bind(*primals, label=label), [])
batching.primitive_batchers[_mark] = _batched
mlir.register_lowering(_mark, lambda context, *arrays, label: [])
