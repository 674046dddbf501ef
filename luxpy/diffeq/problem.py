"""`solve`, which checks the user's problem and flattens its state to one real vector for the solver.

In this package, the *field* is the vector field: the right-hand side `f` of `du/dt = f(u, p, t)`.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from luxpy.autodiff.dependence.outline import is_outlining, stand_in
from luxpy.backend.equality import Static
from luxpy.backend.leaves import is_concrete
from luxpy.backend.programs import jit_for_users_code, result_shapes
from luxpy.core.checks.inputs import UNPACK_FIRST, as_array, is_layer_result
from luxpy.core.errors import ArgumentError, DTypeError, RangeError, ShapeError, StructureError, naming, warn
from luxpy.core.inputs import as_host_tree, as_input
from luxpy.core.trees import Tree, describe, dotted, structure_of
from luxpy.diffeq.derivatives import as_real, from_real
from luxpy.diffeq.integration import Problem, integrate
from luxpy.diffeq.method import Method
from luxpy.diffeq.solution import Solution
from luxpy.diffeq.times import Times, check_step, check_times, time_dtypes
from luxpy.diffeq.traced import TracedField


@naming("solve")
def solve(
    f: Callable[..., Tree],
    u0: Tree,
    tspan: Any,
    p: Tree = None,
    *,
    args: Mapping[str, Any] | None = None,
    solver: Any = "auto",
    saveat: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    sensealg: Any = None,
    save_idxs: Any = None,
    max_steps: int = 4096,
    tstops: Any = None,
    dtmax: float | None = None,
    dt: float | None = None,
    jump: Callable[..., Tree] | None = None,
    event: Callable[..., Any] | None = None,
) -> Solution:
    """Solve the ordinary differential equation `du/dt = f(u, p, t, **args)` from the initial state `u0`.

    The solve works under `jax.jit`, `jax.vmap` and `jax.grad`. Like a jitted function, it is compiled once for each
    `f`, so pass the values that change between calls in `p` or `args`. Inside `fit` and `minimize`, `f` is traced
    again at each call of those functions.

    A solve that fails does not raise an error. Instead `success` is false, `reason` gives the cause, the states that
    were not reached are NaN, and all gradients are NaN.

    Args:
        f: The vector field `f(u, p, t, **args)`. It returns `du/dt`, with the structure and the shapes of `u`.
        u0: The initial state: an array or a pytree of arrays, real or complex. The solve uses the widest dtype among
            the state, the times and the result of `f`.
        tspan: The span `(start, end)`. If the end is before the start, the equation is solved backwards in time.
        p: The parameters of `f`. They can be any pytree, such as a model's params.
        args: A dict of further keyword arguments for `f`. In `args` and in `p`, arrays and floats are traced. Any
            other value, such as an integer or a string, is static: a new value compiles the solve again.
        solver: `"tsit5"` (explicit), `"kvaerno5"` (implicit, for stiff problems), `"auto"`, or a Diffrax solver.
            `"auto"` tries Tsit5, and starts again with Kvaerno5 if the problem is stiff or Tsit5 fails. With `dt`, or
            with more than 2048 real numbers in the state, `"auto"` uses only Tsit5.
        saveat: The times at which the state is saved, within the span and in its direction. A single number is the
            spacing of a regular grid, which also includes both ends. By default only the end is saved.
        rtol: The relative tolerance. A step may have an error of `atol + rtol * |u|`. The default is 1e-6.
        atol: The absolute tolerance, which matters where the state is near zero. The default is 1e-6.
        sensealg: The method of differentiation. `"checkpoint"`, the default, backpropagates through the solver's
            steps. `"backsolve"` needs the least memory. `"forward"` suits few parameters and allows `jax.jacfwd`.
            All three also control the error of the derivatives. A Diffrax adjoint is accepted too.
        save_idxs: A NumPy index. Only `u[save_idxs]` is returned at each time. The state must be a single array.
        max_steps: The solve fails after this many steps, including rejected steps. Steps that are forced by `dt`,
            `dtmax` or `tstops` are not counted.
        tstops: The stops: times that no step crosses, within the span and in its direction. `f` may be discontinuous
            at a stop.
        dtmax: The largest step size. There is a default limit only if `f` depends on `t` or there is an event: a step
            is then no longer than a tenth of the span, and no longer than the interval between saved times in which
            it starts. `math.inf` removes the limit.
        dt: A fixed step size, which turns off error control. The grid of steps starts again at each stop.
        jump: A function `jump(u, p, t)` that returns the new state at each stop. A state that is saved at a stop is
            the state after the jump.
        event: A function `event(u, p, t)` that returns one number. The solve ends where that number changes sign,
            and the states at later saved times are NaN. Without `saveat`, the solution holds the time and the state
            of the event.

    Returns:
        A `Solution` with the saved times `t`, of shape `(time,)`, and the states `u`. Each array of the state has a
            new first axis for time, so an array `u0` gives a `u` of shape `(time, *u0.shape)`.

    Examples:
        Exponential decay at the rate 0.1, with a dose of 100 at the times 0 and 12:

        >>> from luxpy.diffeq import solve
        >>> def decay(u, rate, t):
        ...     return -rate * u
        >>> def add_dose(u, rate, t):
        ...     return u + 100
        >>> solution = solve(decay, 0.0, (0, 24), 0.1, saveat=12, tstops=[0, 12], jump=add_dose, solver="tsit5")
        >>> solution.t.tolist()
        [0.0, 12.0, 24.0]
        >>> [round(u) for u in solution.u.tolist()]
        [100, 130, 39]
    """
    _check_functions(f, args, jump, event)
    if jump is not None and tstops is None:
        raise ArgumentError("expects `tstops` with `jump`, but got none. Pass the times of the jumps in `tstops`.")
    method = Method(solver, sensealg, rtol, atol, max_steps, dtmax, dt)
    field = Field.of(f, p, args or {}, jump, event)
    u0 = as_state(u0)
    if save_idxs is not None:
        save_idxs = _check_index(save_idxs, u0)
    dtype = widest_dtype(field, u0, time_dtypes(tspan, saveat, tstops))
    times = check_times(tspan, saveat, working_dtype(dtype), tstops)
    if np.ndim(times.ts) > 1:
        raise ShapeError(
            f"expects `saveat` to have one axis, but got shape {times.ts.shape}. "
            "For different times in each sample, map `solve` over the samples with jax.vmap."
        )

    solution = solve_checked(field, u0, times, method, dtype)
    if save_idxs is None:
        return solution
    flat_states = solution.u.reshape(len(solution.t), -1)
    return dataclasses.replace(solution, u=flat_states[:, save_idxs])


def _takes_time_first(f: Callable[..., Any]) -> bool:
    """Tell whether a function looks as if it were written for SciPy or Diffrax, which pass the time first."""
    return inspect.isfunction(f) and list(inspect.signature(f).parameters)[:1] == ["t"]


def _check_functions(f: Any, args: Any, jump: Any, event: Any) -> None:
    """Check that `f`, `jump` and `event` can be called, and that `args` holds keyword arguments."""
    if not callable(f):
        raise ArgumentError(
            f"expects a function `f(u, p, t)` as its first argument, but got {describe(f)}. "
            "Pass the arguments in the order `solve(f, u0, tspan, p)`."
        )
    if _takes_time_first(f):
        warn(
            "solve calls the vector field as `f(u, p, t)`, but the first argument of this function is named `t`. "
            "If it has SciPy's order `f(t, u, ...)`, reorder its arguments. If `t` is the state, rename it."
        )
    are_keywords = isinstance(args, Mapping) and all(isinstance(name, str) for name in args)
    if args is not None and not are_keywords:
        raise ArgumentError(
            f"expects `args` to be a dict of keywords for `f`, but got {describe(args)}. "
            'Pass a dict with string keys, such as args={"rate": 0.1} for `f(u, p, t, rate)`.'
        )
    for name, function in (("jump", jump), ("event", event)):
        if function is not None and not callable(function):
            raise ArgumentError(
                f"expects a function `{name}(u, p, t)`, but got {describe(function)}. "
                f"Pass a function, as in `{name}=lambda u, p, t: ...`."
            )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """The user's functions with their `p` and `args`, as a pytree that can be an argument of a jitted function.

    Attributes:
        arrays: The leaves that are traced, which are the arrays and the floats. Other leaves are None here.
        rest: The tree structure and the static leaves, such as the functions themselves.
    """

    arrays: list[Any]
    rest: Static = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, f: Callable[..., Tree], p: Tree, args: Mapping[str, Any], jump: Any = None, event: Any = None
    ) -> "Field":
        """Split the functions and their arguments into traced leaves and static leaves."""
        p, args = as_host_tree((p, dict(args)))
        leaves, structure = jax.tree.flatten((f, jump, event, p, args))
        arrays, rest = eqx.partition(leaves, lambda leaf: isinstance(leaf, jax.Array | np.ndarray | float | complex))
        return cls(arrays, Static((structure, rest)))

    def parts(self) -> tuple[Any, Any, Any, Tree, Mapping[str, Any]]:
        """Return `f`, `jump`, `event`, `p` and `args`."""
        structure, rest = self.rest.value
        return jax.tree.unflatten(structure, eqx.combine(self.arrays, rest))

    def __call__(self, u: Tree, t: jax.Array) -> Tree:
        f, _, _, p, args = self.parts()
        return check_like_state(f(u, p, t, **args), u, "`f`")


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


def as_state(u0: Tree) -> Tree:
    """Convert an initial state to an array or a pytree of arrays, and check that it is not empty."""

    def convert(leaf: Any) -> jax.Array:
        # A Python float stays weakly typed, so that it does not widen the dtype of the solve.
        return jnp.asarray(leaf) if type(leaf) is float else as_array(leaf)

    u0 = jax.tree.map(convert, as_input(u0))
    if sum(leaf.size for leaf in jax.tree.leaves(u0)) == 0:
        raise ShapeError(
            f"expects an initial state with some numbers in it, but got {describe(u0)}. "
            "Pass a number, a non-empty array or a pytree of arrays."
        )
    return u0


def _check_index(index: Any, u0: Tree) -> np.ndarray:
    """Return the positions in the flattened state that `save_idxs` selects."""
    if not isinstance(u0, jax.Array):
        raise ArgumentError(
            f"expects the state to be a single array when `save_idxs` is given, but got {describe(u0)}. "
            "Leave out `save_idxs`, and index `solution.u` instead."
        )
    try:
        return np.arange(u0.size).reshape(u0.shape)[index]
    except (IndexError, TypeError) as error:
        raise RangeError(
            f"expects `save_idxs` to be a concrete index into shape {u0.shape}, but got {index!r}. Indices start at 0."
        ) from error


def widest_dtype(field: Field, u0: Tree, others: list[Any]) -> np.dtype:
    """Return the widest floating dtype among the state, the field's result and the dtypes in `others`."""
    dtype = jnp.result_type(*jax.tree.leaves(u0), *map(jax.dtypes.canonicalize_dtype, others), float)
    u = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), u0)
    t = jax.ShapeDtypeStruct((), working_dtype(dtype), weak_type=True)
    rate = result_shapes(_rate, field, u, t)
    rate_dtypes = [leaf.dtype for leaf in jax.tree.leaves(rate) if not leaf.weak_type]
    return jnp.result_type(dtype, *rate_dtypes)


def _rate(field: Field, u: Tree, t: jax.Array) -> Tree:
    return field(u, t)


def working_dtype(dtype: Any) -> np.dtype:
    """Return the real dtype that a solve computes in. Half precision has too few digits for error control."""
    return jnp.finfo(jnp.promote_types(dtype, jnp.float32)).dtype


def solve_checked(field: Field, u0: Tree, times: Times, method: Method, dtype: np.dtype) -> Solution:
    """Solve a problem whose field, state, times and settings have each been checked."""
    check_step("dt", method.dt, times, working_dtype(dtype))
    check_step("dtmax", method.dtmax, times, working_dtype(dtype))
    if is_outlining():
        return _outline(field, u0, times, dtype)
    has_traced_times = not all(map(is_concrete, jax.tree.leaves(times)))
    return _solve(field, u0, times, method.replace(has_traced_times=has_traced_times), Static(dtype))


def _outline(field: Field, u0: Tree, times: Times, dtype: np.dtype) -> Solution:
    """Return a stand-in for the solution, which depends on the same values as the exact solution does.

    An entry of the solution depends on whatever repeated calls of the field and the jump bring to it. All entries
    depend on the span, the stops and the event, and each row depends on its own saved time.
    """
    _, jump, event, p, _ = field.parts()
    scalar = jnp.zeros((), working_dtype(dtype))
    t = sum((stand_in(scalar, part) for part in jax.tree.leaves((times.t0, times.t1, times.stops))), scalar).astype(
        scalar.dtype
    )

    def added(u: Tree, change: Tree) -> Tree:
        return jax.tree.map(lambda leaf, part: (leaf + part).astype(dtype), u, change)

    def step(u: Tree, elapsed: jax.Array) -> tuple[Tree, None]:
        u = added(u, field(u, t + elapsed))
        if jump is not None:
            u = added(u, check_like_state(jump(u, p, t), u, "`jump`", "new value"))
        shared = t if event is None else t + _check_event(event(u, p, t))
        return added(u, jax.tree.map(lambda _: shared, u)), None

    # The analysis follows a scan over an array to its fixed point, whatever its length.
    u, _ = jax.lax.scan(step, jax.tree.map(lambda leaf: leaf.astype(dtype), u0), jnp.zeros(2, t.dtype))
    everything = sum((stand_in(scalar, leaf) for leaf in jax.tree.leaves(u)), t).astype(t.dtype)
    ts = t[None] if times.ts is None else jnp.asarray(times.ts, t.dtype)
    rows = jax.tree.map(lambda leaf: jnp.sin(leaf + ts.reshape(len(ts), *(1,) * leaf.ndim)).astype(dtype), u)
    if times.ts is None:
        ts = everything[None]  # the time of an event
    return Solution(ts, rows, everything > 0, everything.astype(int), everything.astype(int))


@jit_for_users_code
def _solve(field: Field, u0: Tree, times: Times, method: Method, static_dtype: Static) -> Solution:
    """Write the problem for one real vector `y`, integrate it, and convert the result back to the state's pytree."""
    dtype = static_dtype.value
    wide_dtype = jnp.promote_types(dtype, jnp.float32)
    u0 = jax.tree.map(lambda leaf: leaf.astype(wide_dtype), u0)
    y0, unravel = ravel_pytree(as_real(u0))
    t0, t1, ts, stops = jax.tree.map(lambda t: jnp.asarray(t, y0.dtype), (times.t0, times.t1, times.ts, times.stops))
    _, jump, event, p, _ = field.parts()

    def state_of(y: jax.Array) -> Tree:
        return from_real(unravel(y), u0)

    def vector_of(u: Tree) -> jax.Array:
        u = jax.tree.map(lambda leaf: leaf.astype(wide_dtype), u)
        return ravel_pytree(as_real(u))[0]

    def vector_field(y: jax.Array, t: jax.Array) -> jax.Array:
        return vector_of(field(state_of(y), t))

    def vector_jump(y: jax.Array, t: jax.Array) -> jax.Array:
        new_state = check_like_state(jump(state_of(y), p, t), u0, "`jump`", "new value")
        is_complex = any(map(jnp.iscomplexobj, jax.tree.leaves(new_state)))
        if is_complex and not jnp.issubdtype(wide_dtype, jnp.complexfloating):
            raise DTypeError("expects `jump` to keep the state real, but got complex numbers. Pass a complex `u0`.")
        return vector_of(new_state)

    def vector_event(y: jax.Array, t: jax.Array) -> jax.Array:
        return _check_event(event(state_of(y), p, t)).astype(y.dtype)

    problem = Problem(
        field=TracedField.of(vector_field, y0, t0),
        y0=y0,
        times=Times(t0, t1, ts, times.valid, stops),
        jump=None if jump is None else TracedField.of(vector_jump, y0, t0),
        event=None if event is None else TracedField.of(vector_event, y0, t0),
    )
    solution = integrate(problem, method)
    states = jax.vmap(state_of)(solution.u)
    return dataclasses.replace(solution, u=jax.tree.map(lambda u: u.astype(dtype), states))
