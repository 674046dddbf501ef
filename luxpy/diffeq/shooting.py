"""Fitting a long trajectory in short pieces."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.leaves import is_concrete
from luxpy.core.checks.inputs import as_array
from luxpy.core.checks.settings import check_number, check_size
from luxpy.core.checks.values import poison
from luxpy.core.errors import ArgumentError, ShapeError, naming
from luxpy.core.inputs import as_host_array
from luxpy.core.trees import Tree
from luxpy.diffeq.problem import solve
from luxpy.diffeq.times import check_times
from luxpy.kernels.ranges import abs_squared


@naming("multiple_shooting")
def multiple_shooting(
    f: Callable[..., Any],
    data: Any,
    times: Any,
    p: Tree,
    *,
    segment_length: int,
    starts: Any = None,
    continuity: Any = 1.0,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """Return the loss of `du/dt = f(u, p, t)` on one trajectory, solved in segments, and its prediction.

    One long solve from poor params strays far from the data, and its loss has many local minima. Here segment k
    starts afresh at `times[k * segment_length]`, and predicts the next `segment_length` points, or as many as are
    left (Bock and Plitt, 1984). The segments are solved side by side.

    Args:
        f: The field, as for `solve`.
        data: The observed states, `(time, ...)`.
        times: Their times, `(time,)`, in order.
        p: The field's params.
        segment_length: The number of intervals in a segment.
        starts: The segments' initial states. By default they are the data, `data[:-1:segment_length]`; where that
            is noisy, train a copy of it beside `p`.
        continuity: The weight of the gaps between each segment's end and the next one's start.
        options: For `solve`: `args`, `solver`, `rtol`, `atol`, `sensealg` and `max_steps`.

    Returns:
        `mean(|prediction - data|²) + continuity * mean(|gaps|²)`, and the prediction, shaped as `data`. Its first
        point is the first start, and every other comes from the segment that arrives there. If a segment fails the
        loss is NaN.

    Examples:
        >>> from luxpy.diffeq import multiple_shooting
        >>> times = np.linspace(0, 4, 11)
        >>> loss, prediction = multiple_shooting(
        ...     lambda u, p, t: -p * u, np.exp(-times), times, 1.0, segment_length=4, solver="tsit5"
        ... )
        >>> bool(loss < 1e-10), prediction.shape
        (True, (11,))
    """
    data, times, length = as_array(data), as_host_array(times), check_size("segment_length", segment_length)
    if times.ndim != 1 or len(times) < 2 or data.shape[:1] != times.shape:
        raise ShapeError(
            f"expects data of shape (time, ...) and two or more times, (time,), but got {data.shape} and "
            f"{times.shape}. For a batch of trajectories use jax.vmap."
        )
    if taken := sorted(options.keys() & {"saveat", "save_idxs"}):
        raise ArgumentError(f"expects to save whole states at `times`, but got `{taken[0]}`. Leave it out.")
    if is_concrete(continuity):
        continuity = check_number("continuity", continuity, "[0, inf)")
    ordered = check_times((times[0], times[-1]), times, jnp.result_type(float)).valid

    last = len(times) - 1
    first_points = np.arange(0, last, length)
    starts = data[first_points] if starts is None else as_array(starts)
    if starts.shape != (expected := (len(first_points), *data.shape[1:])):
        raise ShapeError(
            f"expects `starts` of shape {expected}, one state a segment, but got {starts.shape}. "
            f"Begin with data[:-1:{length}]."
        )
    points = np.minimum(first_points[:, None] + np.arange(min(length, last) + 1), last)  # the last point fills up

    def segment(u0: jax.Array, ts: jax.Array) -> jax.Array:
        return solve(f, u0, (ts[0], ts[-1]), p, saveat=ts[1:], **options).u

    paths = poison(jax.vmap(segment)(starts, times[points]), jnp.asarray(ordered))
    prediction = jnp.concatenate([starts[:1], paths.reshape(-1, *data.shape[1:])[:last]])
    return _mean_square(prediction - data) + continuity * _mean_square(paths[:-1, -1] - starts[1:]), prediction


def _mean_square(errors: jax.Array) -> jax.Array:
    return abs_squared(errors).sum() / max(errors.size, 1)
