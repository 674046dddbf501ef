"""The cache of compiled code for `fit`, `minimize` and `least_squares`.

`jax.jit` finds compiled code by the identity of a function, so it misses changes in what the function closes over.
Here the user's code is traced at each call instead, and the cache key is the resulting `Program`: a jaxpr, with the
arrays that the code closes over as separate constants. The constants are inputs of the executable, so the cache keeps
no arrays alive. It holds at most `MAX_PROGRAMS` executables.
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
from luxpy.data.placement import Placement
from luxpy.training.tuning import compile_tuned

MAX_PROGRAMS = 32


class Form(NamedTuple):
    """Everything about a pytree that affects tracing.

    Attributes:
        structure: The treedef.
        types: The `(shape, dtype, weak_type)` of each leaf.
    """

    structure: Any
    types: tuple[tuple[Any, ...], ...]

    @property
    def nbytes(self) -> int:
        """The total size of the leaves in bytes."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in self.types)

    def example(self) -> Tree:
        """Return a pytree of this form whose leaves are `jax.ShapeDtypeStruct`s."""
        return self.structure.unflatten(
            jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak) for shape, dtype, is_weak in self.types
        )


def flatten(tree: Tree) -> tuple[list[Any], Form]:
    """Return the leaves of a pytree and its `Form`."""
    leaves, structure = jax.tree.flatten(tree)
    return leaves, Form(structure, tuple(map(_type_of, leaves)))


def _type_of(leaf: Any) -> tuple[Any, ...]:
    """Return the `(shape, dtype, weak_type)` that JAX gives a leaf."""
    if type(leaf) is np.ndarray:  # Most batches hold NumPy arrays, for which `jax.typeof` is slow.
        return leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), False
    typed = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return typed.shape, typed.dtype, typed.weak_type


def snapshot(f: Callable[..., Tree], *arguments: Tree) -> Program:
    """Trace `f`, and copy the NumPy arrays that it closes over, so that later writes do not change the program."""
    program = trace(f, *arguments)
    return jax.tree.map(lambda array: array if isinstance(array, jax.Array | jax.Ref) else np.array(array), program)


def placed(program: Program, placement: Placement | None) -> Program:
    """Return the program with its constants moved to the devices of `placement`, or to the default device."""
    put = jax.device_put if placement is None else placement.put
    return jax.tree.map(lambda array: array if isinstance(array, jax.Ref) else put(array), program)


def differs(a: Program, b: Program) -> bool:
    """Return whether two snapshots certainly differ, in their operations or in the values of their constants."""
    if a.code.is_sure_to_differ(b.code):
        return True
    for first, second in zip(a.constants, b.constants, strict=True):
        if first is not second and numbers_of(first).tobytes() != numbers_of(second).tobytes():
            return True
    return False


def is_debugging() -> bool:
    """Return whether `jax.disable_jit`, `jax.debug_nans` or `jax.debug_infs` is on."""
    return is_jit_disabled() or jax.debug_nans.value or jax.debug_infs.value


def executable(
    f: Callable[..., Tree], donated: list[Any], *arguments: Tree, tuned: bool = False
) -> Callable[..., Tree]:
    """Compile `f(donated, *arguments)`, or find it in the cache.

    Args:
        f: A function that closes over nothing, because the cache compares it by identity. A user's code and objects
            must come as a `Program` among the arguments.
        donated: The arrays whose memory the executable may reuse.
        *arguments: The other arguments of `f`.
        tuned: Whether to pass XLA's CPU compiler the options that `tuning` chooses for this program.

    Returns:
        A function of `donated` and of the list of the leaves of `arguments`.
    """
    leaves, structure = jax.tree.flatten(arguments)

    def describe(node: Any) -> Any:
        if isinstance(node, Program):
            return node.code.key, tuple(map(describe, node.constants))
        return jax.typeof(node), getattr(node, "sharding", None)

    def on_leaves(donated: list[Any], leaves: list[Any]) -> Tree:
        return f(donated, *jax.tree.unflatten(structure, leaves))

    if is_debugging():
        return jax.jit(on_leaves)  # JAX's debugging modes do not work with an ahead-of-time executable.

    nodes, outer_structure = jax.tree.flatten((donated, arguments), is_leaf=lambda node: isinstance(node, Program))
    cache_key = f, tuned, outer_structure, tuple(map(describe, nodes))
    slot = _slot(cache_key)
    if not slot:
        traced = jax.jit(on_leaves, donate_argnums=0).trace(donated, leaves)
        slot.append(compile_tuned(traced) if tuned else traced.lower().compile())
    return slot[0]


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _slot(key: Any) -> list[Callable[..., Tree]]:
    """Return the cache entry for a key: a list that holds the executable, or an empty list for the caller to fill."""
    return []


class Compiled:
    """A replacement for `jax.jit(f)` that lives for one call of `fit`, `minimize` or `least_squares`.

    An instance traces `f` once for each `Form` of its arguments. A new instance traces again, but reuses the cached
    executable if the program is the same.
    """

    def __init__(self, f: Callable[..., Tree], placement: Placement | None = None) -> None:
        self._f = f
        self._placement = placement
        self._programs: dict[Form, Program] = {}
        self._executables: dict[Any, Callable[..., Tree]] = {}

    def program(self, *arguments: Tree) -> Program:
        """Return `f` traced for arguments of this form."""
        _, form = flatten(arguments)
        return self._program(form, arguments)

    def _program(self, form: Form, arguments: Tree) -> Program:
        program = self._programs.get(form)
        if program is None:
            program = placed(snapshot(self._f, *arguments), self._placement)
            self._programs[form] = program
        return program

    def compile(self, *arguments: Tree) -> Callable[[], Tree]:
        """Compile `f` if necessary, and return a function without arguments that runs it on `arguments`."""
        leaves, form = flatten(arguments)
        program = self._program(form, arguments)
        shardings = tuple(getattr(leaf, "sharding", None) for leaf in leaves)
        key = program, shardings
        if key not in self._executables:
            self._executables[key] = executable(_run, [], program, leaves)
        return functools.partial(self._executables[key], [], program.constants + leaves)

    def __call__(self, *arguments: Tree) -> Tree:
        return self.compile(*arguments)()


def _run(_: list[Any], program: Program, leaves: list[Any]) -> Tree:
    """Call a program, with the signature that `executable` requires. Nothing is donated."""
    return program(leaves)
