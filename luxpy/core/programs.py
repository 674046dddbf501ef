"""Tracing a user's code as it is now.

`jax.jit` knows a function by its identity, so it misses a change in what the function closes over. `fit` and `minimize`
trace the user's code at each call instead, and know compiled code by the traced program.
"""

import dataclasses
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import Jaxpr

from luxpy.core.fingerprint import fingerprint
from luxpy.core.jaxprs import body_of
from luxpy.core.trees import Tree, structure_of

F = TypeVar("F", bound=Callable[..., Any])

_tracing: ContextVar[bool] = ContextVar("tracing", default=False)


@dataclasses.dataclass(frozen=True)
class Code:
    """The operations of a traced function. Two are equal if they compute the same thing.

    Attributes:
        key: What it is compared by, which holds no array.
        jaxpr: It takes the constants, and then the leaves of the function's arguments.
        outputs: The function's result, with a `jax.ShapeDtypeStruct` for each array.
    """

    key: Any
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    outputs: Tree = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A traced function, as a pytree whose leaves are the arrays that the function closed over."""

    code: Code = dataclasses.field(metadata={"static": True})
    constants: list[Any]

    def __call__(self, *arguments: Tree) -> Tree:
        results = jax.core.eval_jaxpr(self.code.jaxpr, [], *self.constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(structure_of(self.code.outputs), results)


def trace(f: Callable[..., Tree], *arguments: Tree) -> Program:
    """Trace `f` now, whether or not it was traced before. Only the shapes and dtypes of the arguments count."""
    # JAX's caches hold on to the structure of the arguments, and a model or an optimizer may be part of that.
    leaves, structure = jax.tree.flatten(arguments)

    def on_leaves(*leaves: Any) -> Tree:
        return f(*jax.tree.unflatten(structure, leaves))

    token = _tracing.set(True)
    try:
        traced, outputs = jax.make_jaxpr(on_leaves, return_shape=True)(*leaves)
    finally:
        _tracing.reset(token)
    body = body_of(traced)
    inputs, names = [*body.constvars, *body.invars], body.debug_info.with_unknown_names()
    jaxpr = Jaxpr([], inputs, body.outvars, body.eqns, body.effects, names, body.is_high)
    return Program(Code((fingerprint(jaxpr), structure_of(outputs)), jaxpr, outputs), list(traced.consts))


def jit_for_users_code(f: F, **options: Any) -> F:
    """Compile a function that calls a user's code. Within `trace` it is traced again, where `jax.jit` would not be."""
    jitted = jax.jit(f, **options)

    @functools.wraps(f)
    def call(*arguments: Tree) -> Tree:
        return trace(f, *arguments)(*arguments) if _tracing.get() else jitted(*arguments)

    return cast(F, call)


def result_shapes(f: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Return `jax.eval_shape(f, *arguments)`. JAX's cache of earlier answers is used only outside `trace`."""
    return trace(f, *arguments).code.outputs if _tracing.get() else _jitted(f).eval_shape(*arguments)


_jitted = functools.cache(jax.jit)
