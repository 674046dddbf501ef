"""A differential equation as a layer."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import jax
import numpy as np

from luxpy.core.calls import subject
from luxpy.core.checks.inputs import as_array, as_tuple
from luxpy.core.checks.settings import check_number
from luxpy.core.errors import ArgumentError, ShapeError, StructureError
from luxpy.core.inputs import as_host_array, as_input
from luxpy.core.layer import Layer
from luxpy.core.padded import Padded, with_mask
from luxpy.core.trees import Path, Tree, describe, same_leaves, subtree
from luxpy.core.value import checked
from luxpy.diffeq.batches import fill_padding, solve_batch
from luxpy.diffeq.method import TOLERANCE, Method
from luxpy.diffeq.problem import Field, as_state, check_like_state, solve_checked, widest_dtype, working_dtype
from luxpy.diffeq.times import check_span, check_times, time_dtypes
from luxpy.layers.basic import Child, as_layer


class NeuralODE(Layer):
    """The solution of `du/dt = model(u) + known(u, t)` that starts from the input (Chen et al., 2018).

    It maps `(batch, features)` to the end point, `(batch, features)`, or with `saveat` to `(batch, time, features)`.
    There may be several feature axes, and one sample may come without the batch axis if it has one. On the input
    `(u0, times)` it saves at those times, `(time,)` for all samples or `(batch, time)` for each sample. `Padded` times
    give a `Padded` output. On `(u0, times, args)` it calls `known(u, t, args)` for one sample at a time: `args` is a
    tree with the batch on axis 0, and both it and `u` come without that axis. There `times` may be None.

    All samples start at `tspan[0]`. If the field couples them, as on a graph, they are solved as one system. What a
    failed solve does not reach is NaN.

    Args:
        model: A layer that keeps its input's shape and leaves its state alone.
        tspan: `(start, end)`.
        known: A function `known(u, t)`, or a layer on `(u, t)`. `t` is a scalar. With `args` it gets those too.

    The other arguments are those of `solve`, but the default solver is `"tsit5"`, and every entry of the batch meets
    the tolerances.

    Params and state: the model's own. If `known` is a layer, they are under `model` and `known`.

    Examples:
        >>> from luxpy.diffeq import NeuralODE
        >>> model = NeuralODE(lux.MLP((2, 16, 2)), (0, 1), saveat=0.25)
        >>> y, state = model(jnp.ones((8, 2)), *lux.setup(0, model))
        >>> y.shape
        (8, 5, 2)
    """

    model: Child = checked(as_layer)
    tspan: tuple[float, float]
    _: KW_ONLY
    known: Callable[..., Any] | None = None
    saveat: Any = None
    solver: Any = "tsit5"
    rtol: float | None = None
    atol: float | None = None
    sensealg: Any = "checkpoint"
    max_steps: int = 4096
    tstops: Any = None
    dtmax: float | None = None
    dt: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.known is None or callable(self.known)) or isinstance(self.known, type):
            raise ArgumentError(f"expects a function or a layer for `known`, but got {describe(self.known)}. Give one.")
        self.tspan, self.saveat, self.tstops = static_times(self.tspan, self.saveat, self.tstops)
        method = self._method()
        self.sensealg, self.max_steps, self.dtmax, self.dt = method.sensealg, method.max_steps, method.dtmax, method.dt
        if self.dt is None:
            self.rtol, self.atol = method.rtol, method.atol

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        u0, saveat, args = self._lux_inputs(x)
        mask = saveat.mask if isinstance(saveat, Padded) else None
        if isinstance(saveat, Padded):
            saveat = fill_padding(saveat, self.tspan)

        def field_of(args: Tree) -> Field:
            return Field.of(_rate, params, {"ode": self, "state": state, "args": args})

        dtype = widest_dtype(field_of(args), u0, time_dtypes(self.tspan, saveat))
        times = check_times(self.tspan, saveat, working_dtype(dtype), self.tstops)
        if np.ndim(times.ts) > 1 and (u0.ndim < 2 or times.ts.shape[:-1] != u0.shape[:1]):
            raise ShapeError(
                f"expects times of shape (time,) or (batch, time) for states of shape {u0.shape}, but got "
                f"{times.ts.shape}. Give one row of times for each sample."
            )

        if u0.ndim < 2:
            u = solve_checked(field_of(args), u0, times, self._method(), dtype).u
        else:
            u = solve_batch(field_of, u0, args, times, self._method(), dtype)
        if times.ts is None:
            u = u.squeeze(int(u0.ndim > 1))
        return u if mask is None else with_mask(u, mask), state

    def _lux_inputs(self, x: Any) -> tuple[jax.Array, Any, Tree]:
        """Return the initial state, the times to save at, and the arguments of `known`."""
        if not isinstance(x, tuple):
            return as_state(as_array(x)), self.saveat, None
        u0, times, args = x if len(x) == 3 else (*as_tuple(x, "u0", "times"), None)
        u0 = as_state(as_array(u0))
        if not (times is None or isinstance(times, Padded)) and as_host_array(times).ndim == 0:
            raise ShapeError(f"expects an array of times, but got {describe(times)}. Add an axis to it.")
        if args is not None:
            if self.known is None:
                raise ArgumentError(
                    "expects a `known(u, t, args)` to pass `args` to, but has none. Pass `known`, or leave `args` out."
                )
            args = jax.tree.map(as_array, as_input(args))
            for leaf in jax.tree.leaves(args):
                if u0.ndim > 1 and leaf.shape[:1] != u0.shape[:1]:
                    raise ShapeError(
                        f"expects each array of `args` to have the batch, {len(u0)}, on axis 0, but got shape "
                        f"{leaf.shape}. Let `known` close over what all samples share."
                    )
        return u0, self.saveat if times is None else times, args

    def _method(self) -> Method:
        settings = self.solver, self.sensealg, self.rtol, self.atol, self.max_steps, self.dtmax, self.dt
        return Method(*settings, strict=True)

    def _lux_arguments(self) -> list[tuple[str | None, Any]]:
        return [item for item in super()._lux_arguments() if item[0] not in ("rtol", "atol") or item[1] != TOLERANCE]

    def _lux_place(self, address: Path) -> Path:
        return address if isinstance(self.known, Layer) else ()

    def lux_sample_axes(self, x: Any) -> list[Tree]:
        if not isinstance(x, tuple):
            return [0]
        has_rows = isinstance(x[1], Padded) or np.ndim(x[1]) > 1
        return [(0, 0 if has_rows else None, 0)[: len(x)]]


def _rate(u: jax.Array, params: Tree, t: jax.Array, *, ode: NeuralODE, state: Tree, args: Tree) -> jax.Array:
    def known(u: jax.Array, *args: Tree) -> jax.Array:
        return check_like_state(_call(ode, "known", (u, t, *args), params, state), u, "`known`")

    rate = check_like_state(_call(ode, "model", u, params, state), u, "`model`")
    if ode.known is None:
        return rate
    if args is None:
        return rate + known(u)
    if u.ndim < 2:
        return rate + known(u, args)
    return rate + jax.vmap(known)(u, args)


def _call(ode: NeuralODE, name: str, x: Any, params: Tree, state: Tree) -> Any:
    part = getattr(ode, name)
    return call_as_field(part, ode._lux_place((name,)), x, params, state) if isinstance(part, Layer) else part(*x)


def call_as_field(layer: Layer, place: Path, x: Any, params: Tree, state: Tree) -> Any:
    """Call the child at `place` in params and state, which must leave its state alone."""
    y, new_state = layer(x, subtree(params, place), subtree(state, place))
    _check_unchanged(layer, place, subtree(state, place), new_state)
    return y


def static_times(tspan: Any, saveat: Any, tstops: Any = None) -> tuple[tuple[float, float], Any, Any]:
    """Check a layer's times, and return them as Python's numbers."""
    start, end = (check_number("tspan", t) for t in check_span(tspan))
    times = check_times(tspan, saveat, tstops=tstops)
    if not isinstance(times.ts, np.ndarray | None):
        raise ArgumentError("expects concrete times for `saveat`, but got traced ones. Call it on `(u0, times)`.")
    if not isinstance(times.stops, np.ndarray | None):
        raise ArgumentError("expects concrete times for `tstops`, but got traced ones. `solve` takes those.")
    ts, stops = (None if ts is None else ts.tolist() for ts in (times.ts, times.stops))
    return (start, end), ts, stops


def _check_unchanged(layer: Layer, path: Path, old: Tree, new: Tree) -> None:
    """Raise, naming the innermost layer that changed its state, if any did."""
    if same_leaves(old, new):
        return
    for place, child in layer._lux_children.items():
        _check_unchanged(child, path + place, subtree(old, place), subtree(new, place))
    raise StructureError(
        f"expects a field that is a fixed function, but {subject(layer, path)} changes its state each time the "
        "solver calls it. Put it in test mode with lux.testmode, or move it out of the field."
    )
