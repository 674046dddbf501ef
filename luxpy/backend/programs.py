"""Tracing a user's code as it is now.

`jax.jit` knows a function by its identity, so it misses a change in what the function closes over. `fit` and `minimize`
trace the user's code at each call instead, and know compiled code by the traced program.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import Jaxpr

from luxpy.backend.fingerprint import fingerprint
from luxpy.backend.jaxprs import body_of
from luxpy.backend.leaves import Tree, is_concrete, structure_of

F = TypeVar("F", bound=Callable[..., Any])

_tracing: ContextVar[bool] = ContextVar("tracing", default=False)


@dataclasses.dataclass(frozen=True)
class Code:
    """The operations of a traced function. Two are equal if they compute the same thing.

    Attributes:
        key: What it is compared by, which holds no array.
        jaxpr: It takes the constants, and then the leaves of the function's arguments.
        outputs: The function's result, with a `jax.ShapeDtypeStruct` for each array.
        eager: Under `jax.disable_jit`, the function itself, so that the user's code runs on real numbers.
    """

    key: Any
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    outputs: Tree = dataclasses.field(compare=False)
    eager: Callable[..., Tree] | None = None

    def is_sure_to_differ(self, other: "Code") -> bool:
        """Compare the operations alone. A callback may be a new object at each trace, and still do the same."""
        return fingerprint(self.jaxpr).operations != fingerprint(other.jaxpr).operations


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A traced function, as a pytree whose leaves are the arrays that the function closed over."""

    code: Code = dataclasses.field(metadata={"static": True})
    constants: list[Any]

    def __call__(self, *arguments: Tree) -> Tree:
        if self.code.eager:
            return self.code.eager(*jax.tree.leaves(arguments))
        results = jax.core.eval_jaxpr(self.code.jaxpr, [], *self.constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(structure_of(self.code.outputs), results)


def is_jit_disabled() -> bool:
    """Tell whether this runs within `jax.disable_jit`."""
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


@contextlib.contextmanager
def tracing_afresh() -> Iterator[None]:
    """Have luxpy's own compiled functions, such as `apply` and `solve`, trace the user's code again at each call."""
    token = _tracing.set(True)
    try:
        yield
    finally:
        _tracing.reset(token)


def trace(f: Callable[..., Tree], *arguments: Tree) -> Program:
    """Trace `f` now, whether or not it was traced before. Only the shapes and dtypes of the arguments count."""
    # JAX's caches hold on to the structure of the arguments, and a model or an optimizer may be part of that.
    leaves, structure = jax.tree.flatten(arguments)

    def on_leaves(*leaves: Any) -> Tree:
        return f(*jax.tree.unflatten(structure, leaves))

    with tracing_afresh():
        traced, outputs = jax.make_jaxpr(on_leaves, return_shape=True)(*leaves)
    body = body_of(traced)
    inputs, names = [*body.constvars, *body.invars], body.debug_info.with_unknown_names()
    jaxpr = Jaxpr([], inputs, body.outvars, body.eqns, body.effects, names, body.is_high)
    key, eager = (fingerprint(jaxpr), structure_of(outputs)), on_leaves if is_jit_disabled() else None
    return Program(Code(key, jaxpr, outputs, eager), list(traced.consts))


def jit_for_users_code(f: F, **options: Any) -> F:
    """Compile a function that calls a user's code. It is `jax.jit`, except within `tracing_afresh`."""
    jitted = jax.jit(f, **options)

    @functools.wraps(f)
    def call(*arguments: Tree) -> Tree:
        if not _tracing.get() or is_jit_disabled():
            return jitted(*arguments)
        program, leaves = trace(f, *arguments), jax.tree.leaves(arguments)
        # A program's key leaves out its custom rules, so compiled code is reused only where nothing is differentiated.
        return _run(program, leaves) if all(map(is_concrete, program.constants + leaves)) else program(leaves)

    return cast(F, call)


def result_shapes(f: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Return `jax.eval_shape(f, *arguments)`. JAX's cache of earlier answers is used only outside `tracing_afresh`."""
    return trace(f, *arguments).code.outputs if _tracing.get() else _jitted(f).eval_shape(*arguments)


_jitted = functools.cache(jax.jit)
_run = jax.jit(Program.__call__)
