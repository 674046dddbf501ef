"""Multiple shooting, which fits a long trajectory as many short segments."""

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
    """Return the multiple shooting loss of `du/dt = f(u, p, t)` on one observed trajectory, and the prediction.

    With poor parameters, one long solve moves far away from the data, and its loss has many local minima. Multiple
    shooting (Bock and Plitt, 1984) solves short segments instead, all in one batch. Segment `k` starts from `starts[k]`
    at `times[k * segment_length]`, and predicts the next `segment_length` points. The last segment may be shorter.

    The loss is `mean(|prediction - data|²) + continuity * mean(|gaps|²)`. A gap is the difference between the end of
    a segment and the start of the next segment.

    Args:
        f: The vector field `f(u, p, t)`, as in `solve`.
        data: The observed states, of shape `(time, ...)`.
        times: The times of the observations, in order, of shape `(time,)`.
        p: The parameters of `f`.
        segment_length: The number of intervals between observations that one segment covers.
        starts: The initial states of the segments, of shape `(segments, ...)`. The default is
            `data[:-1:segment_length]`. If the data is noisy, train a copy of that array together with `p`.
        continuity: The weight of the gaps in the loss.
        **options: Keyword arguments for `solve`, such as `args`, `solver`, `rtol`, `atol`, `sensealg` and `max_steps`.
            Each segment gets the `tstops` within its span. `saveat`, `save_idxs` and `jump` are not allowed.

    Returns:
        The scalar loss, and the prediction with the shape of `data`. The first point of the prediction is `starts[0]`.
            Every other point comes from the segment that arrives at that time. If a segment fails, the loss is NaN.

    Examples:
        The data decays at the rate 1, so the loss is zero for that rate:

        >>> from luxpy.diffeq import multiple_shooting
        >>> def decay(u, rate, t):
        ...     return -rate * u
        >>> times = np.linspace(0, 4, 11)
        >>> loss, prediction = multiple_shooting(decay, np.exp(-times), times, 1.0, segment_length=4, solver="tsit5")
        >>> round(float(loss), 8), prediction.shape
        (0.0, (11,))
    """
    data = as_array(data)
    times = as_host_array(times)
    length = check_size("segment_length", segment_length)
    if times.ndim != 1 or len(times) < 2 or data.shape[:1] != times.shape:
        raise ShapeError(
            f"expects data of shape (time, ...) and at least two times of shape (time,), but got the shapes "
            f"{data.shape} and {times.shape}. For a batch of trajectories, use jax.vmap."
        )
    for name in ("save_idxs", "saveat"):
        if name in options:
            raise ArgumentError(f"expects to save the whole state at `times`, but got `{name}`. Leave out `{name}`.")
    if options.get("jump") is not None:
        raise ArgumentError(
            "expects a continuous trajectory, but got `jump`. Call multiple_shooting once for each interval between "
            "two jumps, or use `solve`."
        )
    stops = options.pop("tstops", None)
    if is_concrete(continuity):
        continuity = check_number("continuity", continuity, "[0, inf)")
    are_ordered = check_times((times[0], times[-1]), times, jnp.result_type(float), stops).valid

    last = len(times) - 1
    first_points = np.arange(0, last, length)
    starts = data[first_points] if starts is None else as_array(starts)
    expected_shape = (len(first_points), *data.shape[1:])
    if starts.shape != expected_shape:
        raise ShapeError(
            f"expects `starts` of shape {expected_shape}, with one state for each segment, but got {starts.shape}. "
            f"Pass an array like data[:-1:{length}]."
        )
    # Row k holds the indices of the times of segment k. A short last segment is padded by repeating its last index.
    offsets = np.arange(min(length, last) + 1)
    points = np.minimum(first_points[:, None] + offsets, last)

    def segment(u0: jax.Array, ts: jax.Array) -> jax.Array:
        # A stop outside the segment moves to the segment's nearest end, where it has no effect.
        own_stops = None if stops is None else jnp.clip(as_array(stops), ts.min(), ts.max())
        return solve(f, u0, (ts[0], ts[-1]), p, saveat=ts[1:], tstops=own_stops, **options).u

    paths = jax.vmap(segment)(starts, times[points])
    paths = poison(paths, jnp.asarray(are_ordered))
    prediction = jnp.concatenate([starts[:1], paths.reshape(-1, *data.shape[1:])[:last]])
    data_loss = _mean_square(prediction - data)
    gaps = paths[:-1, -1] - starts[1:]
    return data_loss + continuity * _mean_square(gaps), prediction


def _mean_square(errors: jax.Array) -> jax.Array:
    """Return the mean of `|errors|²`, or 0 for an empty array, such as the gaps of a single segment."""
    return abs_squared(errors).sum() / max(errors.size, 1)
