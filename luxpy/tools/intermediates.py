"""Collecting the output of every layer in a model.

A tracer from inside a JAX transform, such as `jax.vmap` or `jax.checkpoint`, cannot be kept in a Python list. So the
model is traced to a jaxpr in which each layer's output is passed to a *mark*, a primitive that does nothing. The jaxpr
is then interpreted, and the arguments of the marks are collected.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from luxpy.backend.jaxprs import all_equations, bind, body_of
from luxpy.backend.programs import trace
from luxpy.core.calls import Call, Frame, intercepting
from luxpy.core.errors import naming
from luxpy.core.inputs import as_input
from luxpy.core.layer import Layer, check_layer_given
from luxpy.core.node import walk
from luxpy.core.trees import Path, Tree, dotted

# The primitives that run an inner jaxpr exactly once, each with the parameter that holds the jaxpr. Marks inside any
# other primitive, such as a loop, cannot be read.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}


class _Label(NamedTuple):
    """The path of the layer that a mark belongs to, and the pytree structure of that layer's output."""

    path: Path
    structure: Any


@naming("intermediates")
def intermediates(model: Layer, x: Any, params: Tree, state: Tree) -> dict[str, Any]:
    """Run a model, and return the output of each layer in it.

    The model runs in the mode that `state` has. This function works under `jax.jit` and `jax.grad`.

    Layers inside a compiled loop or branch are left out, such as the cell of a `Recurrence` or the vector field of a
    `NeuralODE`. A layer inside your own `jax.jit` function may be left out too, if JAX has traced that function before.

    Args:
        model: Any layer.
        x: The model's input.
        params: The model's params.
        state: The model's state. Pass `lux.testmode(state)` to get the outputs without dropout.

    Returns:
        A dict from each layer's path to its output, in the order of `lux.summary(model)`. The path `""` holds the
        output of the whole model. For a layer that is called several times, the entry is a list of outputs.

    Examples:
        >>> model = lux.MLP((2, 16, 1))
        >>> outputs = lux.intermediates(model, jnp.ones((32, 2)), *lux.setup(0, model))
        >>> {path: y.shape for path, y in outputs.items()}
        {'': (32, 1), 'layer_1': (32, 16), 'layer_2': (32, 1)}
    """
    check_layer_given(model)
    # Only arrays are traced. Other leaves, such as a Python flag, reach the model unchanged.
    leaves, structure = jax.tree.flatten((as_input(x), params, state))
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

    def marked(arrays: dict[int, jax.Array]) -> None:
        traced_leaves = [arrays.get(index, leaf) for index, leaf in enumerate(leaves)]
        with intercepting(_mark_output):
            model(*jax.tree.unflatten(structure, traced_leaves))

    program = trace(marked, arrays)
    found: dict[Path, list[Any]] = collections.defaultdict(list)
    hidden: set[Path] = set()
    _run(program.code.jaxpr, [*program.constants, *arrays.values()], found, hidden)

    outputs = {}
    for path, _ in walk(model):
        if path in found and path not in hidden:
            calls = found[path]
            outputs[dotted(path)] = calls[0] if len(calls) == 1 else calls
    return outputs


def _mark_output(frame: Frame, call: Call) -> tuple[Any, Tree]:
    """Call one layer, and pass its output to a mark."""
    result = call(frame.x, frame.params, frame.state)
    is_outermost = frame.parent is None or frame.path != frame.parent.path  # a wrapper shares its child's path
    if isinstance(result, tuple) and result and is_outermost and _has_path(frame):
        leaves, structure = jax.tree.flatten(result[0])
        _mark.bind(*map(jnp.asarray, leaves), label=_Label(frame.path, structure))
    return result


def _has_path(frame: Frame) -> bool:
    """Tell whether the called layer is part of the model, and was not created during another layer's call."""
    if frame.parent is None:
        return True
    is_child = any(child is frame.layer for child in frame.parent.layer._lux_children.values())
    return is_child and _has_path(frame.parent)


def _run(program: Any, inputs: Sequence[Any], found: dict[Path, list[Any]], hidden: set[Path]) -> list[Any]:
    """Interpret a jaxpr and return its results.

    The marked outputs are added to `found`. The paths of the marks that cannot be read are added to `hidden`.
    """
    body = body_of(program)
    constants = getattr(program, "consts", ())
    environment = dict(zip([*body.constvars, *body.invars], [*constants, *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else environment[atom] for atom in atoms]

    for eqn in body.eqns:
        values = read(eqn.invars)
        inner_paths = _paths_inside(eqn)
        if eqn.primitive is _mark:
            path, structure = eqn.params["label"]
            found[path].append(structure.unflatten(map(jnp.asarray, values)))
            continue
        if inner_paths and eqn.primitive.name in _CALLS:
            inner_program = eqn.params[_CALLS[eqn.primitive.name]]
            results = _run(inner_program, values, found, hidden)
        else:
            hidden |= inner_paths
            with eqn.ctx.manager:
                results = list(bind(eqn, values))
        environment.update(zip(eqn.outvars, results, strict=True))
    return read(body.outvars)


def _paths_inside(eqn: JaxprEqn) -> set[Path]:
    """Return the paths of all marks in the inner jaxprs of an equation, at any depth."""
    paths = set()
    for program in jaxprs_in_params(eqn.params):
        for inner in all_equations(program):
            if inner.primitive is _mark:
                paths.add(inner.params["label"].path)
    return paths


def _batched(arrays: Sequence[Any], axes: Sequence[int | None], *, label: _Label) -> tuple[list[Any], list[Any]]:
    """The batching rule of a mark: record the outputs with the mapped axis first."""
    moved = [array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes, strict=True)]
    return _mark.bind(*moved, label=label), []


# A mark has no results, so it cannot change the model's output, and it compiles to nothing.
_mark = Primitive("luxpy_mark")
_mark.multiple_results = True
_mark.def_impl(lambda *arrays, label: [])
_mark.def_abstract_eval(lambda *arrays, label: [])
ad.primitive_jvps[_mark] = lambda primals, tangents, *, label: (_mark.bind(*primals, label=label), [])
batching.primitive_batchers[_mark] = _batched
mlir.register_lowering(_mark, lambda context, *arrays, label: [])
