"""`solve`: a problem as the user writes it, brought to one real vector and back."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from luxpy.core.dtypes import full_precision
from luxpy.core.errors import ArgumentError, RangeError, ShapeError, StructureError, naming
from luxpy.core.inputs import UNPACK_FIRST, as_array, as_host_tree, as_input, is_layer_result
from luxpy.core.programs import jit_for_users_code, result_shapes
from luxpy.core.trees import Tree, describe, dotted, structure_of
from luxpy.core.value import Static
from luxpy.diffeq.derivatives import as_real, from_real
from luxpy.diffeq.method import Method, Problem, integrate
from luxpy.diffeq.times import Times, check_times, time_dtypes
from luxpy.diffeq.traced import TracedField


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """What `solve` gives: a pytree, whose shapes are the same whether or not the solve succeeded.

    Attributes:
        t: The saved times, `(time,)`.
        u: The states at those times: `u0`'s structure, with a time axis first. NaN at times that were not reached.
        success: A boolean scalar, true if the solve reached the end of its span.
    """

    t: jax.Array
    u: Tree
    success: jax.Array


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
    rtol: float = 1e-6,
    atol: float = 1e-6,
    sensealg: Any = None,
    save_idxs: Any = None,
    max_steps: int = 4096,
) -> Solution:
    """Solve `du/dt = f(u, p, t, **args)` from `u0`, differentiably.

    It is compiled once for each `f`, as by `jax.jit`, so pass what changes between calls in `p` or `args`. Only `fit`
    and `minimize` trace `f` again at each of their calls. A solve that fails does not raise: `success` is false, the
    times not reached are NaN, and so are all gradients.

    Args:
        f: The field. It gives the structure and shapes of `u`.
        u0: An array, or a pytree of arrays. It, the times and the field are brought to their widest dtype.
        tspan: `(start, end)`. The end may come before the start.
        p: Any pytree, such as a model's params.
        args: Keywords for `f`. Here and in `p`, arrays and floats are traced, and anything else is static.
        solver: `"tsit5"` (explicit), `"kvaerno5"` (implicit, for stiff problems) or an adaptive Diffrax solver.
            `"auto"` starts again with Kvaerno5 if Tsit5 meets stiffness or fails, for states of up to 2048 numbers.
        saveat: Times within the span and in its order, or a step, which gives both ends too. By default, the end.
        rtol: The error allowed in a step, relative to the state.
        atol: The error allowed in a step where the state is near zero.
        sensealg: How it is differentiated: `"checkpoint"` (the default; back through the solver's steps),
            `"backsolve"` (the adjoint equation, solved backwards), `"forward"` (for few parameters, and the one
            that allows `jax.jacfwd`), or a Diffrax adjoint.
        save_idxs: A NumPy index. Only `u[save_idxs]` is returned at each time.
        max_steps: The solve fails after this many steps, rejected ones included.

    Examples:
        >>> from luxpy.diffeq import solve
        >>> solution = solve(lambda u, p, t: -p * u, 1.0, (0, 1), 2.0, saveat=0.5, solver="tsit5")
        >>> solution.t.tolist(), [round(u, 3) for u in solution.u.tolist()], bool(solution.success)
        ([0.0, 0.5, 1.0], [1.0, 0.368, 0.135], True)
    """
    if not callable(f):
        raise ArgumentError(
            f"expects a function `f(u, p, t)` first, but got {describe(f)}. Check the arguments' order."
        )
    if not (args is None or (isinstance(args, Mapping) and all(isinstance(name, str) for name in args))):
        raise ArgumentError(f"expects `args` to be a dict of keywords for `f`, but got {describe(args)}. Name each.")
    method = Method(solver, sensealg, rtol, atol, max_steps)
    field, u0 = Field.of(f, p, args or {}), as_state(u0)
    if save_idxs is not None:
        save_idxs = _check_index(save_idxs, u0)
    dtype = widest_dtype(field, u0, time_dtypes(tspan, saveat))
    times = check_times(tspan, saveat, working_dtype(dtype))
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
    """`f` with its `p` and `args`, as a function of `(u, t)` that can be an argument of compiled code."""

    arrays: list[Any]
    rest: Static = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, f: Callable[..., Tree], p: Tree, args: Mapping[str, Any]) -> "Field":
        leaves, structure = jax.tree.flatten((f, as_host_tree((p, dict(args)))))
        arrays, rest = eqx.partition(leaves, lambda leaf: isinstance(leaf, jax.Array | np.ndarray | float | complex))
        return cls(arrays, Static((structure, rest)))

    def __call__(self, u: Tree, t: jax.Array) -> Tree:
        structure, rest = self.rest.value
        f, (p, args) = jax.tree.unflatten(structure, eqx.combine(self.arrays, rest))
        return check_rate(f(u, p, t, **args), u, "`f`")


def check_rate(rate: Tree, u: Tree, source: str) -> Tree:
    """Require a derivative to have the state's structure and shapes. A list of entries counts as an array."""
    if isinstance(u, jax.Array) and isinstance(rate, tuple | list) and not is_layer_result(rate):
        rate = as_array(list(rate))
    if structure_of(rate) != structure_of(u):
        fix = UNPACK_FIRST if is_layer_result(rate) else "Return one derivative for each array of the state."
        raise StructureError(
            f"expects {source} to give what the state is, {describe(u)}, but got {describe(rate)}. {fix}"
        )
    rate = jax.tree.map(as_array, rate)
    for (path, want), got in zip(jax.tree.leaves_with_path(u), jax.tree.leaves(rate), strict=True):
        if got.shape != want.shape:
            where = f" at `{dotted(path)}`" if path else ""
            raise ShapeError(
                f"expects {source} to give the state's shape, {want.shape}{where}, but got {got.shape}. "
                "Return one derivative for each entry of the state; nothing is broadcast."
            )
    return rate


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
    return _solve(field, u0, times, method, Static(dtype))


@jit_for_users_code
def _solve(field: Field, u0: Tree, times: Times, method: Method, static_dtype: Static) -> Solution:
    dtype = static_dtype.value
    wide = jnp.promote_types(dtype, jnp.float32)
    u0 = jax.tree.map(lambda leaf: leaf.astype(wide), u0)
    y0, unravel = ravel_pytree(as_real(u0))
    t0, t1, ts = jax.tree.map(lambda t: jnp.asarray(t, y0.dtype), times[:3])

    def vector_field(y: jax.Array, t: jax.Array) -> jax.Array:
        rate = field(from_real(unravel(y), u0), t)
        return ravel_pytree(as_real(jax.tree.map(lambda leaf: leaf.astype(wide), rate)))[0]

    with full_precision():
        traced = TracedField.of(vector_field, y0, t0, hide_constants=method.runs_backwards)
        ys, success = integrate(Problem(traced, y0, Times(t0, t1, ts, times.valid)), method)
    us = jax.vmap(lambda y: from_real(unravel(y), u0))(ys)
    return Solution(t1[None] if ts is None else ts, jax.tree.map(lambda u: u.astype(dtype), us), success)
