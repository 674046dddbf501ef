"""A differential equation as a layer."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.calls import subject
from luxpy.core.checks import check_number
from luxpy.core.errors import ArgumentError, ShapeError, StructureError
from luxpy.core.inputs import as_array, as_host_array, as_tuple
from luxpy.core.layer import Layer
from luxpy.core.trees import Path, Tree, describe, same_leaves, subtree
from luxpy.diffeq.method import Method
from luxpy.diffeq.problem import Field, as_state, check_like_state, solve_checked, widest_dtype, working_dtype
from luxpy.diffeq.times import Times, check_span, check_times, time_dtypes
from luxpy.layers.basic import Child, as_layer


class NeuralODE(Layer):
    """The solution of `du/dt = model(u) + known(u, t)` that starts from the input (Chen et al., 2018).

    It maps `(batch, features)` to the end point, `(batch, features)`, or with `saveat` to `(batch, time, features)`.
    There may be several feature axes, and one sample may come without the batch axis if it has one. On the input
    `(u0, times)` it saves at those times, `(time,)` for all samples or `(batch, time)` for each its own. All samples
    start at `tspan[0]`, and the field must treat them independently. What a failed solve does not reach is NaN.

    Args:
        model: A layer that keeps its input's shape and leaves its state alone.
        tspan: `(start, end)`.
        known: A function `known(u, t)`, or a layer on `(u, t)`. `t` is a scalar.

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

    model: Child
    tspan: tuple[float, float]
    _: KW_ONLY
    known: Callable[..., Any] | None = None
    saveat: Any = None
    solver: Any = "tsit5"
    rtol: float = 1e-6
    atol: float = 1e-6
    sensealg: Any = "checkpoint"
    max_steps: int = 4096

    def __post_init__(self) -> None:
        self.model = as_layer(self.model, "model")
        if not (self.known is None or callable(self.known)) or isinstance(self.known, type):
            raise ArgumentError(f"expects a function or a layer for `known`, but got {describe(self.known)}. Give one.")
        start, end = (check_number("tspan", t) for t in check_span(self.tspan))
        ts = check_times(self.tspan, self.saveat).ts
        if not isinstance(ts, np.ndarray | None):
            raise ArgumentError("expects concrete times for `saveat`, but got traced ones. Call it on `(u0, times)`.")
        self.tspan, self.saveat = (start, end), None if ts is None else ts.tolist()
        method = self._method()
        self.rtol, self.atol, self.sensealg, self.max_steps = (
            method.rtol,
            method.atol,
            method.sensealg,
            method.max_steps,
        )

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[Any, Tree]:
        saveat = self.saveat
        if isinstance(x, tuple):
            x, saveat = as_tuple(x, "u0", "times")
            if as_host_array(saveat).ndim == 0:
                raise ShapeError(f"expects an array of times, but got {describe(saveat)}. Add an axis to it.")
        u0 = as_state(as_array(x))
        field = Field.of(_rate, params, {"ode": self, "state": state})
        dtype = widest_dtype(field, u0, time_dtypes(self.tspan, saveat))
        times = check_times(self.tspan, saveat, working_dtype(dtype))
        own_times = np.ndim(times.ts) > 1
        if own_times and (u0.ndim < 2 or times.ts.shape[:-1] != u0.shape[:1]):
            raise ShapeError(
                f"expects times of shape (time,) or (batch, time) for states of shape {u0.shape}, but got "
                f"{times.ts.shape}. Give one row of times for each sample."
            )

        def path(u0: jax.Array, times: Times) -> jax.Array:
            return solve_checked(field, u0, times, self._method(), dtype).u

        # One solve for the whole batch has the fastest gradient, but an implicit one would need its whole Jacobian.
        if u0.ndim < 2:
            u = path(u0, times)
        elif own_times or not (self.solver == "tsit5" or isinstance(self.solver, diffrax.AbstractERK)):
            axis: Any = 0 if own_times else None
            u = jax.vmap(path, (0, Times(None, None, axis, axis, None)))(u0[:, None], times)[:, :, 0]
        else:
            u = jnp.moveaxis(path(u0, times), 0, 1)
        return u.squeeze(int(u0.ndim > 1)) if times.ts is None else u, state

    def _method(self) -> Method:
        return Method(self.solver, self.sensealg, self.rtol, self.atol, self.max_steps, strict=True)

    def _lux_place(self, address: Path) -> Path:
        return address if isinstance(self.known, Layer) else ()

    def _lux_cuts(self, x: Any) -> list[Tree]:
        return [(0, 0 if np.ndim(x[-1]) > 1 else None) if isinstance(x, tuple) else 0]


def _rate(u: jax.Array, params: Tree, t: jax.Array, *, ode: NeuralODE, state: Tree) -> jax.Array:
    def call(name: str, x: Any) -> jax.Array:
        layer, place = getattr(ode, name), ode._lux_place((name,))
        y, new_state = layer(x, subtree(params, place), subtree(state, place))
        _check_unchanged(layer, place, subtree(state, place), new_state)
        return check_like_state(y, u, f"`{name}`")

    rate = call("model", u)
    if ode.known is None:
        return rate
    return rate + (call("known", (u, t)) if isinstance(ode.known, Layer) else check_like_state(ode.known(u, t), u, "`known`"))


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
