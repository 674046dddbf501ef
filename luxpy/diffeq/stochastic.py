"""The layer `NeuralSDE`, which samples paths of a stochastic differential equation."""

from dataclasses import KW_ONLY
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from luxpy.core.checks.inputs import as_array
from luxpy.core.checks.settings import check_number
from luxpy.core.errors import ArgumentError, ShapeError
from luxpy.core.layer import Layer
from luxpy.core.trees import Tree
from luxpy.core.value import checked
from luxpy.diffeq.field import check_like_state, working_dtype
from luxpy.diffeq.neural import call_as_field, static_times
from luxpy.diffeq.problem import as_state
from luxpy.layers.basic import Child, as_layer

# Diffrax derives a step's random key from the step's times in float32, so different steps need different times.
MOST_STEPS = 2**22


class NeuralSDE(Layer):
    """A sample path of the Itô equation `du = drift(u) dt + diffusion(u) dW`, with the input as the initial state.

    The noise is diagonal: each entry of each sample has an independent Brownian motion `W`. The solver is the
    Euler-Maruyama method, so averages over many paths have an error of order `dt`. The layer is also random in test
    mode. Its derivatives are those of the sampled path, with the noise held fixed.

    - Input: the initial states, of shape `(batch, *features)`, or `(features,)` for one sample.
    - Output: the final states, with the shape of the input. With `saveat`, the states at those times,
      `(batch, time, *features)`.
    - Params: `drift` and `diffusion`, the params of the two layers.
    - State: `drift`, `diffusion` and the random `key`. The same state gives the same noise, so pass the returned state
      to the next call.

    Args:
        drift: A layer whose output has the shape of its input. It must not change its state.
        diffusion: A layer of the same kind, which gives the strength of the noise for each entry.
        tspan: The span `(start, end)`. The end must not be before the start.
        dt: The step size. A step also ends at each saved time.
        saveat: The times at which the state is saved, in order and within the span, or the spacing of a regular grid.
            By default only the final state is returned.

    Examples:
        >>> from luxpy.diffeq import NeuralSDE
        >>> model = NeuralSDE(lux.Dense(2, 2, lux.tanh), lux.Dense(2, 2, lux.sigmoid), (0, 1), 0.05, saveat=0.25)
        >>> params, state = lux.setup(0, model)
        >>> paths, state = model(jnp.ones((8, 2)), params, state)
        >>> paths.shape
        (8, 5, 2)
    """

    drift: Child = checked(as_layer)
    diffusion: Child = checked(as_layer)
    tspan: tuple[float, float]
    dt: float = checked(check_number, interval="(0, inf)")
    _: KW_ONLY
    saveat: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.tspan, self.saveat, _ = static_times(self.tspan, self.saveat)
        start, end = self.tspan
        if end < start:
            raise ArgumentError(
                f"expects a `tspan` that runs forwards, but got {self.tspan}. Pass the earlier time first."
            )
        if end - start > MOST_STEPS * self.dt:
            raise ArgumentError(
                f"expects at most {MOST_STEPS} steps, but `dt` gives {(end - start) / self.dt:.3g}. Pass a longer `dt`."
            )
        if np.ndim(self.saveat) > 1:
            raise ShapeError(
                f"expects `saveat` to have one axis, but got shape {np.shape(self.saveat)}. "
                "Pass one row of times, which all samples share."
            )

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return super().init_state(key, dtype) | {"key": jax.random.fold_in(key, len(self._lux_children))}

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        u0 = as_state(as_array(x))
        next_key, noise_key = jax.random.split(state["key"])

        def coefficient(name: str, u: jax.Array) -> jax.Array:
            value = call_as_field(getattr(self, name), (name,), u, params, state)
            return check_like_state(value, u, f"`{name}`")

        # The result has the widest dtype of the input and the coefficients. The steps use at least float32.
        u0 = u0.astype(jnp.result_type(u0, float))
        dtype = jax.eval_shape(lambda: u0 + coefficient("drift", u0) + coefficient("diffusion", u0)).dtype
        u0 = u0.astype(jnp.promote_types(dtype, jnp.float32))

        # UnsafeBrownianPath is wrong only for intervals that overlap, which fixed steps never do.
        noise: Any = diffrax.UnsafeBrownianPath(jax.ShapeDtypeStruct(u0.shape, working_dtype(dtype)), noise_key)
        step_times, row_of_step, row_of_saved = self._grid()
        grid = jnp.asarray(step_times, working_dtype(dtype))

        @jax.checkpoint
        def step(u: jax.Array, t0: jax.Array, t1: jax.Array) -> jax.Array:
            return u + coefficient("drift", u) * (t1 - t0) + coefficient("diffusion", u) * noise.evaluate(t0, t1)

        def step_and_save(carry: Tree, given: Tree) -> Tree:
            u, rows = carry
            t0, t1, row = given
            u = step(u, t0, t1)
            return (u, jax.lax.dynamic_update_index_in_dim(rows, u, row, 0)), None

        rows = jnp.broadcast_to(u0, (row_of_step.max(initial=0) + 1, *u0.shape))
        (_, rows), _ = jax.lax.scan(step_and_save, (u0, rows), (grid[:-1], grid[1:], row_of_step))
        if self.saveat is None:
            u = rows[row_of_saved[0]]
        else:
            time_axis = 1 if u0.ndim > 1 else 0
            u = jnp.moveaxis(rows[row_of_saved], 0, time_axis)
        return u.astype(dtype), {**state, "key": next_key}

    def _grid(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the times of the steps, the row that each step writes, and the row that holds each saved time.

        The times are counted from the start of the span. They include the saved times, because interpolating within a
        step would give too small a variance. Each step writes its result to the row of the next saved time, so the last
        write to a row is the state at that time.
        """
        start, end = self.tspan
        requested = np.array(self.saveat or [end]) - start
        saved, rows = np.unique([0, *requested], return_inverse=True)  # row 0 holds the initial state

        # A regular time that is very close to a saved time is dropped, so that there is no tiny step between them.
        regular = self.dt * np.arange(np.ceil(saved[-1] / self.dt))
        following = np.searchsorted(saved, regular)
        to_following = abs(saved[following % len(saved)] - regular)
        to_previous = abs(saved[following - 1] - regular)
        is_apart = np.minimum(to_following, to_previous) > 1e-3 * self.dt

        grid = np.union1d(regular[is_apart], saved)
        return grid, np.searchsorted(saved, grid[1:]), rows[1:]
