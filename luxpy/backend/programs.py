"""Tracing a user's function at every call, and caching compiled code by the resulting jaxpr.

`jax.jit` caches by the identity of a function, so it misses a change in the function's closure or globals. `fit` and
`minimize` instead trace the user's code at each call, and compile only if the jaxpr has a new fingerprint.
"""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from luxpy.backend.equality import key_of
from luxpy.backend.fingerprint import fingerprint
from luxpy.backend.jaxprs import body_of
from luxpy.backend.leaves import Tree, is_concrete, numbers_of, structure_of
from luxpy.backend.precision import full_precision, in_full_precision

F = TypeVar("F", bound=Callable[..., Any])

_tracing: ContextVar[bool] = ContextVar("tracing", default=False)


@dataclasses.dataclass(frozen=True)
class Code:
    """The static part of a `Program`. Two `Code` objects are equal only if they compute the same function.

    Attributes:
        key: The fingerprint of the jaxpr and the structure of the outputs. It holds no array.
        jaxpr: The jaxpr. Its inputs are the constants, followed by the leaves of the function's arguments.
        outputs: The function's result, with a `jax.ShapeDtypeStruct` in place of each array.
        eager: Under `jax.disable_jit`, the function itself, so that the user's code runs on concrete arrays.
    """

    key: Any
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    outputs: Tree = dataclasses.field(compare=False)
    eager: Callable[..., Tree] | None = None

    @property
    def operations(self) -> tuple[Any, ...]:
        """The description of the jaxpr's equations, without Python objects such as callbacks."""
        return self.key[0].operations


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

    def reads(self, outputs: int | None = None) -> list[bool]:
        """Tell for each leaf of the arguments whether the result, or its first `outputs` leaves, may depend on it."""
        jaxpr = self.code.jaxpr
        is_wanted = [outputs is None or index < outputs for index in range(len(jaxpr.outvars))]
        _, is_read = dce_jaxpr(jaxpr, is_wanted)
        return is_read[len(self.constants) :]


def is_jit_disabled() -> bool:
    """Return whether `jax.disable_jit` is active."""
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


@contextlib.contextmanager
def tracing_afresh() -> Iterator[None]:
    """Run a user's code at full precision, and make `apply`, `solve` and the like trace it again at each call."""
    token = _tracing.set(True)
    try:
        with full_precision():
            yield
    finally:
        _tracing.reset(token)


def trace(f: Callable[..., Tree], *arguments: Tree) -> Program:
    """Trace `f` without using JAX's cache of traces. Only the shapes and dtypes of the arguments are used."""
    # Pass only leaves: JAX's caches would keep the pytree structure alive, and it may contain a model or an optimizer.
    leaves, structure = jax.tree.flatten(arguments)

    def on_leaves(*leaves: Any) -> Tree:
        return f(*jax.tree.unflatten(structure, leaves))

    with tracing_afresh():
        traced, outputs = jax.make_jaxpr(on_leaves, return_shape=True)(*leaves)
    body = body_of(traced)
    # The constants become inputs, so that new values of them can reuse the compiled code.
    inputs = [*body.constvars, *body.invars]
    debug_info = body.debug_info.with_unknown_names()
    jaxpr = Jaxpr([], inputs, body.outvars, body.eqns, body.effects, debug_info, body.is_high)
    key = fingerprint(jaxpr), structure_of(outputs)
    eager = on_leaves if is_jit_disabled() else None
    return Program(Code(key, jaxpr, outputs, eager), list(traced.consts))


def snapshot(f: Callable[..., Tree], *arguments: Tree) -> Program:
    """Trace `f`, and copy the NumPy arrays that it closes over, so that later writes do not change the program."""
    program = trace(f, *arguments)
    return jax.tree.map(lambda array: array if isinstance(array, jax.Array | jax.Ref) else np.array(array), program)


def differs(a: Program, b: Program) -> bool:
    """Return whether two snapshots certainly differ, in their operations or in the values of their constants."""
    return a.code.operations != b.code.operations or not all(map(_is_same_constant, a.constants, b.constants))


def _is_same_constant(a: Any, b: Any) -> bool:
    if a is b or isinstance(a, jax.Ref):
        return a is b
    # The operations have shown that the dtypes are equal, as JAX sees them.
    first, second = numbers_of(a), numbers_of(b)
    dtype = jax.dtypes.canonicalize_dtype(first.dtype)
    return first.astype(dtype, copy=False).tobytes() == second.astype(dtype, copy=False).tobytes()


def is_same(a: Program, b: Program) -> bool:
    """Return whether two snapshots certainly give the same results. Debug callbacks give none, so they may differ."""

    def opaque_parts(program: Program) -> tuple[Any, ...]:
        found, structure = program.code.key
        return structure, [_by_contents(key) for primitive, key in found.objects if primitive != "debug_callback"]

    return not differs(a, b) and opaque_parts(a) == opaque_parts(b)


def _by_contents(key: Any) -> Any:
    """Replace the key of a callback with its code and the values that it closes over, since a trace may remake it."""
    function = getattr(key[1], "callback_func", None) if isinstance(key, tuple) else None
    if isinstance(function, types.FunctionType):
        return function.__code__, key_of([closure_of(function), function.__defaults__, function.__kwdefaults__])
    return key if function is None else key_of(function)


def closure_of(function: types.FunctionType) -> list[Any]:
    """Return the values of the variables that a function takes from the functions around it."""
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value
            values.append(cell.cell_contents)
    return values


def jit_for_users_code(f: F, **options: Any) -> F:
    """Return `jax.jit(f)`, except that inside `tracing_afresh` the function is traced again at each call."""
    jitted = jax.jit(in_full_precision(f), **options)

    @functools.wraps(f)
    def call(*arguments: Tree) -> Tree:
        if not _tracing.get() or is_jit_disabled():
            return jitted(*arguments)
        return call_program(trace(f, *arguments), jax.tree.leaves(arguments))

    return cast(F, call)


def call_program(program: Program, leaves: list[Any]) -> Tree:
    """Run a program, as compiled code if no input is a tracer."""
    # A fingerprint leaves out custom derivative rules, so compiled code must not be reused under a transform.
    if all(map(is_concrete, program.constants + leaves)):
        return run_program(program, leaves)
    return program(leaves)


run_program = jax.jit(Program.__call__)
