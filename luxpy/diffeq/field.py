"""The user's vector field, jump and event function: checking their results, and tracing them for one real vector."""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.autodiff.dependence.outline import stand_in
from luxpy.backend.programs import trace
from luxpy.core.checks.inputs import UNPACK_FIRST, as_array, is_layer_result
from luxpy.core.errors import ArgumentError, DTypeError, ShapeError, StructureError
from luxpy.core.inputs import as_host_tree
from luxpy.core.layer import Layer
from luxpy.core.trees import Tree, describe, dotted, structure_of
from luxpy.diffeq.derivatives import as_real, from_real
from luxpy.diffeq.integration import Functions
from luxpy.diffeq.solution import Solution
from luxpy.diffeq.times import Times
from luxpy.diffeq.traced import TracedField


def check_order_of_parameters(name: str, function: Any, *passed: str) -> None:
    """Raise if a function calls a parameter `t` or `time` that does not receive the time, as in SciPy's order."""
    if function is None or isinstance(function, Layer):
        return
    try:
        parameters = list(inspect.signature(function).parameters)
    except ValueError:  # a function that is written in C may have no signature
        return
    for parameter, value in zip(parameters, passed, strict=False):
        if parameter in ("t", "time") and value != "t":
            raise ArgumentError(
                f"expects a function `{name}({', '.join(passed)})`, but got one whose parameter `{parameter}` would "
                f"receive `{value}`. If it has the order of SciPy, reorder its parameters. Otherwise rename that one."
            )


class Layout:
    """Converts between states like `u` and real vectors, for a solve in `dtype`."""

    def __init__(self, u: Tree, dtype: np.dtype) -> None:
        self._dtype = jnp.promote_types(dtype, jnp.float32)
        self._like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, self._dtype), u)
        parts = (2,) if jnp.issubdtype(dtype, jnp.complexfloating) else ()
        self._shapes = [parts + leaf.shape for leaf in jax.tree.leaves(u)]
        self.vector = jax.ShapeDtypeStruct((sum(map(math.prod, self._shapes)),), working_dtype(dtype))

    def vector_of(self, u: Tree) -> jax.Array:
        leaves = as_real([leaf.astype(self._dtype) for leaf in jax.tree.leaves(u)])
        return jnp.concatenate([leaf.ravel() for leaf in leaves])

    def state_of(self, y: jax.Array) -> Tree:
        ends = list(itertools.accumulate(map(math.prod, self._shapes)))
        parts = jnp.split(y, ends[:-1]) if len(ends) > 1 else [y]
        leaves = [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]
        return from_real(structure_of(self._like).unflatten(leaves), self._like)


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """The user's functions with their `p` and `args`."""

    f: Callable[..., Tree]
    p: Tree
    args: Mapping[str, Any]
    jump: Any = None
    event: Any = None

    @classmethod
    def of(
        cls, f: Callable[..., Tree], p: Tree, args: Mapping[str, Any], jump: Any = None, event: Any = None
    ) -> "Field":
        """Turn the arrays and floats into JAX arrays. A trace takes those as inputs, so new values compile nothing."""

        def convert(leaf: Any) -> Any:
            return jnp.asarray(leaf) if isinstance(leaf, np.ndarray | float | complex) else leaf

        with jax.ensure_compile_time_eval():
            return cls(*jax.tree.map(convert, (f, *as_host_tree((p, dict(args))), jump, event)))

    def __call__(self, u: Tree, t: jax.Array) -> Tree:
        return check_like_state(self.f(u, self.p, t, **self.args), u, "`f`")

    def jumped(self, u: Tree, t: jax.Array) -> Tree:
        new = check_like_state(self.jump(u, self.p, t), u, "`jump`", "new value")
        if any(map(jnp.iscomplexobj, jax.tree.leaves(new))) and not any(map(jnp.iscomplexobj, jax.tree.leaves(u))):
            raise DTypeError("expects `jump` to keep the state real, but got complex numbers. Pass a complex `u0`.")
        return new

    def event_value(self, u: Tree, t: jax.Array) -> jax.Array:
        return _check_event(self.event(u, self.p, t))

    def traced(self, u0: Tree, dtype: np.dtype) -> Functions:
        """Trace the functions, with the values that they close over now."""
        layout = Layout(u0, dtype)
        y, t = layout.vector, jax.ShapeDtypeStruct((), working_dtype(dtype))
        field = TracedField.of(lambda y, t: layout.vector_of(self(layout.state_of(y), t)), y, t)
        jump = event = None
        if self.jump is not None:
            # The time is like a Python float, so it equals the stop that the jump compares it with, in any dtype.
            stop = jax.ShapeDtypeStruct((), jnp.result_type(float), weak_type=True)
            jump = TracedField.of(lambda y, t: layout.vector_of(self.jumped(layout.state_of(y), t)), y, stop)
        if self.event is not None:
            event = TracedField.of(lambda y, t: self.event_value(layout.state_of(y), t).astype(y.dtype), y, t)
        return Functions(field, jump, event)


def check_like_state(result: Tree, u: Tree, source: str, entry: str = "derivative") -> Tree:
    """Check that a function's result has the structure and the shapes of the state `u`, and return it as arrays.

    If the state is one array, the result may be a list of its entries. For the error messages, `source` names the
    function and `entry` says what each number of the result is.
    """
    if isinstance(u, jax.Array) and isinstance(result, tuple | list) and not is_layer_result(result):
        result = as_array(list(result))
    if structure_of(result) != structure_of(u):
        fix = UNPACK_FIRST if is_layer_result(result) else f"Return one {entry} for each array of the state."
        raise StructureError(
            f"expects {source} to give the structure of the state, {describe(u)}, but got {describe(result)}. {fix}"
        )
    result = jax.tree.map(as_array, result)
    for (path, expected), actual in zip(jax.tree.leaves_with_path(u), jax.tree.leaves(result), strict=True):
        if actual.shape != expected.shape:
            where = f" at `{dotted(path)}`" if path else ""
            raise ShapeError(
                f"expects {source} to give the state's shape, {expected.shape}{where}, but got {actual.shape}. "
                f"Return one {entry} for each entry of the state. The result is not broadcast."
            )
    return result


def _check_event(value: Any) -> jax.Array:
    """Check that the event function returned one real number, and return it as a scalar."""
    value = as_array(value, "one number from `event`")
    if value.size != 1:
        raise ShapeError(
            f"expects `event` to give one number, but got shape {value.shape}. To end at the first of several "
            "conditions, write each condition as a number that is positive at the start, and return their minimum."
        )
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise DTypeError(
            f"expects `event` to give a real number that changes sign, but got {value.dtype}. "
            "Return a difference, such as `u[0] - 1` instead of `u[0] > 1`."
        )
    return value.reshape(())


def widest_dtype(field: Field, u0: Tree, others: list[Any]) -> np.dtype:
    """Return the widest floating dtype among the state, the field's result and the dtypes in `others`."""
    dtype = jnp.result_type(*jax.tree.leaves(u0), *map(jax.dtypes.canonicalize_dtype, others), float)
    u = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), u0)
    t = jax.ShapeDtypeStruct((), working_dtype(dtype), weak_type=True)
    rate = trace(field.__call__, u, t).code.outputs
    rate_dtypes = [leaf.dtype for leaf in jax.tree.leaves(rate) if not leaf.weak_type]
    return jnp.result_type(dtype, *rate_dtypes)


def working_dtype(dtype: Any) -> np.dtype:
    """Return the real dtype that a solve computes in. Half precision has too few digits for error control."""
    return jnp.finfo(jnp.promote_types(dtype, jnp.float32)).dtype


def outline_of_solve(field: Field, u0: Tree, times: Times, dtype: np.dtype) -> Solution:
    """Return a stand-in for the solution, which depends on the same values as the exact solution does.

    An entry of the solution depends on whatever repeated calls of the field and the jump bring to it. All entries
    depend on the span, the stops and the event, and each row depends on its own saved time.
    """
    scalar = jnp.zeros((), working_dtype(dtype))
    shared_times = jax.tree.leaves((times.t0, times.t1, times.stops))
    t = sum((stand_in(scalar, part) for part in shared_times), scalar).astype(scalar.dtype)

    def added(u: Tree, change: Tree) -> Tree:
        return jax.tree.map(lambda leaf, part: (leaf + part).astype(dtype), u, change)

    def step(u: Tree, elapsed: jax.Array) -> tuple[Tree, None]:
        u = added(u, field(u, t + elapsed))
        if field.jump is not None:
            u = added(u, field.jumped(u, t))
        shared = t if field.event is None else t + field.event_value(u, t)
        return added(u, jax.tree.map(lambda _: shared, u)), None

    # The analysis follows a scan over an array to its fixed point, whatever its length.
    u, _ = jax.lax.scan(step, jax.tree.map(lambda leaf: leaf.astype(dtype), u0), jnp.zeros(2, t.dtype))
    everything = sum((stand_in(scalar, leaf) for leaf in jax.tree.leaves(u)), t).astype(t.dtype)
    ts = t[None] if times.ts is None else jnp.asarray(times.ts, t.dtype)
    rows = jax.tree.map(lambda leaf: jnp.sin(leaf + ts.reshape(len(ts), *(1,) * leaf.ndim)).astype(dtype), u)
    if times.ts is None:
        ts = everything[None]  # the time of an event
    return Solution(ts, rows, everything > 0, everything.astype(int), everything.astype(int))
