"""`solve`: a problem as the user writes it, brought to one real vector and back."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from luxpy.backend.equality import Static
from luxpy.backend.leaves import is_concrete
from luxpy.backend.programs import jit_for_users_code, result_shapes
from luxpy.core.checks.inputs import UNPACK_FIRST, as_array, is_layer_result
from luxpy.core.dtypes import full_precision
from luxpy.core.errors import ArgumentError, DTypeError, RangeError, ShapeError, StructureError, naming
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
    """Solve `du/dt = f(u, p, t, **args)` from `u0`, differentiably.

    It is compiled once for each `f`, as by `jax.jit`, so pass what changes between calls in `p` or `args`. Only `fit`
    and `minimize` trace `f` again at each of their calls. A solve that fails does not raise: `success` is false,
    `reason` says why, the times not reached are NaN, and so are all gradients.

    Args:
        f: The field. It gives the structure and shapes of `u`.
        u0: An array, or a pytree of arrays. It, the times and the field are brought to their widest dtype.
        tspan: `(start, end)`. The end may come before the start.
        p: Any pytree, such as a model's params.
        args: Keywords for `f`. Here and in `p`, arrays and floats are traced, and anything else is static.
        solver: `"tsit5"` (explicit), `"kvaerno5"` (implicit, for stiff problems) or a Diffrax solver.
            `"auto"` starts again with Kvaerno5 if Tsit5 meets stiffness or fails, for states of up to 2048 numbers.
        saveat: Times within the span and in its order, or a step, which gives both ends too. By default, the end.
        rtol: The error allowed in a step, relative to the state. The default is 1e-6.
        atol: The error allowed in a step where the state is near zero. The default is 1e-6.
        sensealg: How it is differentiated: `"checkpoint"` (the default; back through the solver's steps),
            `"backsolve"` (the least memory), `"forward"` (for few parameters, and the one that allows
            `jax.jacfwd`), or a Diffrax adjoint. The three names control the error of the derivatives too.
        save_idxs: A NumPy index. Only `u[save_idxs]` is returned at each time.
        max_steps: The solve fails after this many steps, rejected ones included. Steps that `dt`, `dtmax` or a stop
            force do not count.
        tstops: Times that no step crosses, within the span and in its order. `f` may be discontinuous there.
        dtmax: The longest step. By default, if `f` reads `t` or there is an event, it is the saved interval that the
            step starts in, and at most a tenth of the span. `math.inf` lifts that.
        dt: The length of fixed steps, without error control. The steps start afresh at each stop.
        jump: `jump(u, p, t)` gives the new state at each of `tstops`. A state saved there is the one after the jump.
        event: `event(u, p, t)` gives a number, and the solve ends where that changes sign. Later rows are NaN.
            Without `saveat`, the solution holds the event's time and state.

    Examples:
        >>> from luxpy.diffeq import solve
        >>> solution = solve(lambda u, p, t: -p * u, 1.0, (0, 1), 2.0, saveat=0.5, solver="tsit5")
        >>> solution.t.tolist(), [round(u, 3) for u in solution.u.tolist()], bool(solution.success)
        ([0.0, 0.5, 1.0], [1.0, 0.368, 0.135], True)
        >>> doses = {"tstops": [0, 12], "jump": lambda u, p, t: u + 100}
        >>> solution = solve(lambda u, p, t: -p * u, 0.0, (0, 24), 0.1, saveat=12, solver="tsit5", **doses)
        >>> [round(u) for u in solution.u.tolist()]
        [100, 130, 39]
    """
    if not callable(f):
        raise ArgumentError(
            f"expects a function `f(u, p, t)` first, but got {describe(f)}. Check the arguments' order."
        )
    if not (args is None or (isinstance(args, Mapping) and all(isinstance(name, str) for name in args))):
        raise ArgumentError(f"expects `args` to be a dict of keywords for `f`, but got {describe(args)}. Name each.")
    for name, function in (("jump", jump), ("event", event)):
        if not (function is None or callable(function)):
            raise ArgumentError(
                f"expects a function `{name}(u, p, t)`, but got {describe(function)}. Write it as a lambda."
            )
    if jump is not None and tstops is None:
        raise ArgumentError("expects `tstops` with `jump`, but got none. Pass the times of the jumps in `tstops`.")
    method = Method(solver, sensealg, rtol, atol, max_steps, dtmax, dt)
    field, u0 = Field.of(f, p, args or {}, jump, event), as_state(u0)
    if save_idxs is not None:
        save_idxs = _check_index(save_idxs, u0)
    dtype = widest_dtype(field, u0, time_dtypes(tspan, saveat, tstops))
    times = check_times(tspan, saveat, working_dtype(dtype), tstops)
    if np.ndim(times.ts) > 1:
        raise ShapeError(
            f"expects `saveat` to have one axis, but got shape {times.ts.shape}. Map solve over its rows with jax.vmap."
        )
    solution = solve_checked(field, u0, times, method, dtype)
    if save_idxs is None:
        return solution
    return dataclasses.replace(solution, u=solution.u.reshape(len(solution.t), -1)[:, save_idxs])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """The user's functions with their `p` and `args`, in a form that can be an argument of compiled code."""

    arrays: list[Any]
    rest: Static = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, f: Callable[..., Tree], p: Tree, args: Mapping[str, Any], jump: Any = None, event: Any = None
    ) -> "Field":
        leaves, structure = jax.tree.flatten((f, jump, event, *as_host_tree((p, dict(args)))))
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
    """Require a function's result to have the state's structure and shapes. A list of entries counts as an array."""
    if isinstance(u, jax.Array) and isinstance(result, tuple | list) and not is_layer_result(result):
        result = as_array(list(result))
    if structure_of(result) != structure_of(u):
        fix = UNPACK_FIRST if is_layer_result(result) else f"Return one {entry} for each array of the state."
        raise StructureError(
            f"expects {source} to give what the state is, {describe(u)}, but got {describe(result)}. {fix}"
        )
    result = jax.tree.map(as_array, result)
    for (path, want), got in zip(jax.tree.leaves_with_path(u), jax.tree.leaves(result), strict=True):
        if got.shape != want.shape:
            where = f" at `{dotted(path)}`" if path else ""
            raise ShapeError(
                f"expects {source} to give the state's shape, {want.shape}{where}, but got {got.shape}. "
                f"Return one {entry} for each entry of the state; nothing is broadcast."
            )
    return result


def _check_event(value: Any) -> jax.Array:
    value = as_array(value, "one number from `event`")
    if value.size != 1:
        raise ShapeError(
            f"expects `event` to give one number, but got shape {value.shape}. "
            "To end at the first of several conditions, make each positive at the start and return their minimum."
        )
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise DTypeError(
            f"expects `event` to give a real number that changes sign, but got {value.dtype}. "
            "Return a difference, such as `u[0] - 1` for `u[0] > 1`."
        )
    return value.reshape(())


def as_state(u0: Tree) -> Tree:
    """Require an array, or a pytree of arrays, with some numbers in it."""
    u0 = jax.tree.map(lambda leaf: jnp.asarray(leaf) if type(leaf) is float else as_array(leaf), as_input(u0))
    if not sum(leaf.size for leaf in jax.tree.leaves(u0)):
        raise ShapeError(f"expects an initial state with some numbers in it, but got {describe(u0)}. Give one.")
    return u0


def _check_index(index: Any, u0: Tree) -> np.ndarray:
    """Return the positions that an index picks in the flattened state."""
    if not isinstance(u0, jax.Array):
        raise ArgumentError(f"expects one array as the state with `save_idxs`, but got {describe(u0)}. Index `.u`.")
    try:
        return np.arange(u0.size).reshape(u0.shape)[index]
    except (IndexError, TypeError) as error:
        raise RangeError(
            f"expects `save_idxs` to be a concrete index into shape {u0.shape}, but got {index!r}. Indices start at 0."
        ) from error


def widest_dtype(field: Field, u0: Tree, others: list[Any]) -> np.dtype:
    """Return the widest dtype of the state, the field and some others."""
    dtype = jnp.result_type(*jax.tree.leaves(u0), *map(jax.dtypes.canonicalize_dtype, others), float)
    u = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), u0)
    rate = result_shapes(_rate, field, u, jax.ShapeDtypeStruct((), working_dtype(dtype), weak_type=True))
    return jnp.result_type(dtype, *(leaf.dtype for leaf in jax.tree.leaves(rate) if not leaf.weak_type))


def _rate(field: Field, u: Tree, t: jax.Array) -> Tree:
    return field(u, t)


def working_dtype(dtype: Any) -> np.dtype:
    """Return the real dtype that a solve runs in. Half precision is too coarse to control an error."""
    return jnp.finfo(jnp.promote_types(dtype, jnp.float32)).dtype


def solve_checked(field: Field, u0: Tree, times: Times, method: Method, dtype: np.dtype) -> Solution:
    """Solve a problem whose parts have been checked."""
    check_step("dt", method.dt, times, working_dtype(dtype))
    check_step("dtmax", method.dtmax, times, working_dtype(dtype))
    method = method.replace(has_traced_times=not all(map(is_concrete, jax.tree.leaves(times))))
    return _solve(field, u0, times, method, Static(dtype))


@jit_for_users_code
def _solve(field: Field, u0: Tree, times: Times, method: Method, static_dtype: Static) -> Solution:
    dtype = static_dtype.value
    wide = jnp.promote_types(dtype, jnp.float32)
    u0 = jax.tree.map(lambda leaf: leaf.astype(wide), u0)
    y0, unravel = ravel_pytree(as_real(u0))
    t0, t1, ts, stops = jax.tree.map(lambda t: jnp.asarray(t, y0.dtype), (times.t0, times.t1, times.ts, times.stops))
    _, jump, event, p, _ = field.parts()

    def state_of(y: jax.Array) -> Tree:
        return from_real(unravel(y), u0)

    def vector_of(u: Tree) -> jax.Array:
        return ravel_pytree(as_real(jax.tree.map(lambda leaf: leaf.astype(wide), u)))[0]

    def vector_field(y: jax.Array, t: jax.Array) -> jax.Array:
        return vector_of(field(state_of(y), t))

    def vector_jump(y: jax.Array, t: jax.Array) -> jax.Array:
        new = check_like_state(jump(state_of(y), p, t), u0, "`jump`", "new value")
        if any(map(jnp.iscomplexobj, jax.tree.leaves(new))) and not jnp.issubdtype(wide, jnp.complexfloating):
            raise DTypeError("expects `jump` to keep the state real, but got complex numbers. Pass a complex `u0`.")
        return vector_of(new)

    def vector_event(y: jax.Array, t: jax.Array) -> jax.Array:
        return _check_event(event(state_of(y), p, t)).astype(y.dtype)

    with full_precision():
        problem = Problem(
            field=TracedField.of(vector_field, y0, t0),
            y0=y0,
            times=Times(t0, t1, ts, times.valid, stops),
            jump=None if jump is None else TracedField.of(vector_jump, y0, t0),
            event=None if event is None else TracedField.of(vector_event, y0, t0),
        )
        solution = integrate(problem, method)
    return dataclasses.replace(solution, u=jax.tree.map(lambda u: u.astype(dtype), jax.vmap(state_of)(solution.u)))
