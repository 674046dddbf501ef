"""The cache of compiled code for `fit`, `minimize` and `least_squares`.

`jax.jit` finds compiled code by the identity of a function, so it misses changes in what the function closes over.
Here the user's code is traced at each call instead, and the cache key is the resulting `Program`: a jaxpr, with the
arrays that the code closes over as separate constants. The constants are inputs of the executable, so the cache keeps
no arrays alive. It holds at most `MAX_PROGRAMS` executables.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from luxpy.backend.forms import Form, flatten
from luxpy.backend.programs import Program, is_jit_disabled, is_same, snapshot
from luxpy.core.trees import Tree
from luxpy.data.placement import Placement, placed
from luxpy.training.tuning import compile_tuned

MAX_PROGRAMS = 32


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
        self._current: set[Form] = set()  # the forms whose program is sure to compute what `f` computes now
        self._executables: dict[Any, Callable[..., Tree]] = {}

    def program(self, *arguments: Tree) -> Program:
        """Return `f` traced for arguments of this form."""
        _, form = flatten(arguments)
        return self._program(form, arguments)

    def refresh(self) -> None:
        """Trace `f` again at its next use, since a value that it closes over may have changed."""
        self._current.clear()

    def _program(self, form: Form, arguments: Tree) -> Program:
        if form not in self._current:
            program = snapshot(self._f, *arguments)
            if form not in self._programs or not is_same(program, self._programs[form]):
                replaced = self._programs.get(form)
                self._executables = {key: code for key, code in self._executables.items() if key[0] is not replaced}
                self._programs[form] = placed(program, self._placement)
            self._current.add(form)
        return self._programs[form]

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
