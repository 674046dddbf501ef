"""Compiled code for `fit` and `minimize`, found by the program that the user's code traces to.

Only a bounded number of executables is kept. They hold no arrays, since what a program closes over is an input.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from luxpy.backend.leaves import numbers_of
from luxpy.backend.programs import Program, is_jit_disabled, trace
from luxpy.core.trees import Tree
from luxpy.training.placement import Placement
from luxpy.training.tuning import compile_tuned

MAX_PROGRAMS = 32


class Form(NamedTuple):
    """All that tracing sees of a tree: its structure, and the shape, dtype and weak type of each array."""

    structure: Any
    types: tuple[tuple[Any, ...], ...]

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in self.types)

    def example(self) -> Tree:
        """Return the tree with a `jax.ShapeDtypeStruct` for each array."""
        return self.structure.unflatten(
            jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak) for shape, dtype, is_weak in self.types
        )


def flatten(tree: Tree) -> tuple[list[Any], Form]:
    """Return the leaves of a tree, and its form."""
    leaves, structure = jax.tree.flatten(tree)
    return leaves, Form(structure, tuple(map(_type_of, leaves)))


def _type_of(leaf: Any) -> tuple[Any, ...]:
    if type(leaf) is np.ndarray:  # the usual leaf of a batch, for which `jax.typeof` is slow
        return leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), False
    typed = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return typed.shape, typed.dtype, typed.weak_type


def snapshot(f: Callable[..., Tree], *arguments: Tree) -> Program:
    """Trace `f`, and copy the NumPy arrays that it closes over, so that later writes to them cannot reach it."""
    program = trace(f, *arguments)
    return jax.tree.map(lambda array: array if isinstance(array, jax.Array | jax.Ref) else np.array(array), program)


def placed(program: Program, placement: Placement | None) -> Program:
    """Return a program with its constants on the device."""
    put = jax.device_put if placement is None else placement.put
    return jax.tree.map(lambda array: array if isinstance(array, jax.Ref) else put(array), program)


def differs(a: Program, b: Program) -> bool:
    """Tell whether two snapshots are sure to differ, in their operations or in their constants."""
    if a.code.is_sure_to_differ(b.code):
        return True
    pairs = zip(a.constants, b.constants, strict=True)
    return any(x is not y and numbers_of(x).tobytes() != numbers_of(y).tobytes() for x, y in pairs)


def is_debugging() -> bool:
    """Tell whether `jax.disable_jit`, `jax.debug_nans` or `jax.debug_infs` is on."""
    return is_jit_disabled() or jax.debug_nans.value or jax.debug_infs.value


def executable(
    f: Callable[..., Tree], donated: list[Any], *arguments: Tree, tuned: bool = False
) -> Callable[..., Tree]:
    """Return `f(donated, *arguments)` compiled, as a function of `donated` and of the leaves of `arguments`.

    `f` must close over nothing. A user's code and objects may come only as a `Program` among the arguments.
    With `tuned`, XLA's CPU compiler gets the options that suit the program.
    """
    leaves, structure = jax.tree.flatten(arguments)

    def describe(node: Any) -> Any:
        if isinstance(node, Program):
            return node.code.key, tuple(map(describe, node.constants))
        return jax.typeof(node), getattr(node, "sharding", None)

    def on_leaves(donated: list[Any], leaves: list[Any]) -> Tree:
        return f(donated, *jax.tree.unflatten(structure, leaves))

    if is_debugging():
        return jax.jit(on_leaves)  # JAX's aids to debugging do not work on an executable

    nodes, outline = jax.tree.flatten((donated, arguments), is_leaf=lambda node: isinstance(node, Program))
    slot = _slot((f, tuned, outline, tuple(map(describe, nodes))))
    if not slot:
        traced = jax.jit(on_leaves, donate_argnums=0).trace(donated, leaves)
        slot.append(compile_tuned(traced) if tuned else traced.lower().compile())
    return slot[0]


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _slot(key: Any) -> list[Callable[..., Tree]]:
    """Return the list that holds the executable for a key, or will hold it."""
    return []


class Compiled:
    """Like `jax.jit(f)` for one call of `fit` or `minimize`. A later call traces again, and reuses the executable."""

    def __init__(self, f: Callable[..., Tree], placement: Placement | None = None) -> None:
        self._f, self._placement = f, placement
        self._programs: dict[Form, Program] = {}
        self._executables: dict[Any, Callable[..., Tree]] = {}

    def program(self, *arguments: Tree) -> Program:
        """Return `f` traced for arguments like these."""
        return self._program(flatten(arguments)[1], arguments)

    def _program(self, form: Form, arguments: Tree) -> Program:
        if (program := self._programs.get(form)) is None:
            program = self._programs[form] = placed(snapshot(self._f, *arguments), self._placement)
        return program

    def compile(self, *arguments: Tree) -> Callable[[], Tree]:
        """Compile `f` if need be, and return the function that calls it on these arguments."""
        leaves, form = flatten(arguments)
        program = self._program(form, arguments)
        key = program, tuple(getattr(leaf, "sharding", None) for leaf in leaves)
        if key not in self._executables:
            self._executables[key] = executable(_run, [], program, leaves)
        return functools.partial(self._executables[key], [], program.constants + leaves)

    def __call__(self, *arguments: Tree) -> Tree:
        return self.compile(*arguments)()


def _run(_: list[Any], program: Program, leaves: list[Any]) -> Tree:
    return program(leaves)
