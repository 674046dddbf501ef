"""A stochastic differential equation as a layer."""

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
from luxpy.diffeq.neural import call_as_field, static_times
from luxpy.diffeq.problem import as_state, check_like_state, working_dtype
from luxpy.layers.basic import Child, as_layer

MOST_STEPS = 2**22  # Diffrax draws a step's noise from its times in float32, so those must differ


class NeuralSDE(Layer):
    """A sample path of the Itô equation `du = drift(u) dt + diffusion(u) dW` that starts from the input.

    The noise is diagonal: each entry of each sample has its own Brownian motion. The steps are Euler-Maruyama's, so
    averages have an error of order `dt`. It maps `(batch, features)` to the end point, or with `saveat` to
    `(batch, time, features)`. It is random in test mode too. Its derivatives are those of the sampled path.

    Args:
        drift: A layer that keeps its input's shape and leaves its state alone.
        diffusion: Another such layer, which gives the strength of each entry's noise.
        tspan: `(start, end)`, with the end not before the start.
        dt: The length of a step. A step also ends at each saved time.
        saveat: Times within the span, in order, or a step.

    Params: `drift` and `diffusion`. State: theirs, and `key`. The same state gives the same noise, so pass the
    returned one to the next call.

    Examples:
        >>> from luxpy.diffeq import NeuralSDE
        >>> model = NeuralSDE(lux.MLP((2, 16, 2)), lux.Dense(2, 2, lux.sigmoid), (0, 1), 0.01, saveat=0.25)
        >>> paths, state = model(jnp.ones((8, 2)), *lux.setup(0, model))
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
            raise ArgumentError(f"expects a `tspan` that runs forwards, but got {self.tspan}. Put the start first.")
        if end - start > MOST_STEPS * self.dt:
            raise ArgumentError(
                f"expects at most {MOST_STEPS} steps, but `dt` gives {(end - start) / self.dt:.3g}. Pass a longer `dt`."
            )
        if np.ndim(self.saveat) > 1:
            raise ShapeError(f"expects `saveat` to have one axis, but got shape {np.shape(self.saveat)}. Pass one row.")

    def init_state(self, key: jax.Array, dtype: DTypeLike) -> Tree:
        return super().init_state(key, dtype) | {"key": jax.random.fold_in(key, len(self._lux_children))}

    def __call__(self, x: Any, params: Tree, state: Tree) -> tuple[jax.Array, Tree]:
        u0 = as_state(as_array(x))
        kept, used = jax.random.split(state["key"])

        def coefficient(name: str, u: jax.Array) -> jax.Array:
            return check_like_state(call_as_field(getattr(self, name), (name,), u, params, state), u, f"`{name}`")

        u0 = u0.astype(jnp.result_type(u0, float))
        dtype = jax.eval_shape(lambda: u0 + coefficient("drift", u0) + coefficient("diffusion", u0)).dtype
        u0 = u0.astype(jnp.promote_types(dtype, jnp.float32))
        # This path is safe here: the steps are fixed, so no two intervals overlap.
        noise: Any = diffrax.UnsafeBrownianPath(jax.ShapeDtypeStruct(u0.shape, working_dtype(dtype)), used)
        ends, slots, picks = self._grid()
        grid = jnp.asarray(ends, working_dtype(dtype))

        @jax.checkpoint
        def step(u: jax.Array, t0: jax.Array, t1: jax.Array) -> jax.Array:
            return u + coefficient("drift", u) * (t1 - t0) + coefficient("diffusion", u) * noise.evaluate(t0, t1)

        def step_and_save(carry: Tree, given: Tree) -> Tree:
            (u, rows), (t0, t1, slot) = carry, given
            u = step(u, t0, t1)
            return (u, jax.lax.dynamic_update_index_in_dim(rows, u, slot, 0)), None

        rows = jnp.broadcast_to(u0, (slots.max(initial=0) + 1, *u0.shape))
        (_, rows), _ = jax.lax.scan(step_and_save, (u0, rows), (grid[:-1], grid[1:], slots))
        u = rows[picks[0]] if self.saveat is None else jnp.moveaxis(rows[picks], 0, int(u0.ndim > 1))
        return u.astype(dtype), {**state, "key": kept}

    def _grid(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the ends of the steps, counted from the start, the row that each step writes, and each saved time's.

        A step writes the row of the next saved time, so the last write to a row is the right one. Interpolating within
        a step would give too small a variance.
        """
        start, end = self.tspan
        saved, picks = np.unique([0, *(np.array(self.saveat or [end]) - start)], return_inverse=True)
        regular = self.dt * np.arange(np.ceil(saved[-1] / self.dt))
        gaps = np.minimum(*(abs(saved[(np.searchsorted(saved, regular) - k) % len(saved)] - regular) for k in (0, 1)))
        grid = np.union1d(regular[gaps > 1e-3 * self.dt], saved)
        return grid, np.searchsorted(saved, grid[1:]), picks[1:]
