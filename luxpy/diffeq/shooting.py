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
from luxpy.diffeq.field import Field, widest_dtype
from luxpy.diffeq.problem import check_index, solve
from luxpy.diffeq.times import INSTANT_RESOLUTION, check_resolution, check_times, is_far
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
        data: The observed states, of shape `(time, ...)`. An entry that is NaN was not measured, and is left out of the
            loss. With `save_idxs`, the data holds only those entries of each state.
        times: The times of the observations, in order, of shape `(time,)`.
        p: The parameters of `f`.
        segment_length: The number of intervals between observations that one segment covers.
        starts: The initial states of the segments, of shape `(segments, ...)`. The default is
            `data[:-1:segment_length]`. If the data is noisy, train a copy of that array together with `p`. If the
            data lacks some entries of these states, `starts` must be given, and should be trained too.
        continuity: The weight of the gaps in the loss.
        **options: Keyword arguments for `solve`, such as `args`, `solver`, `rtol`, `atol`, `sensealg` and `max_steps`.
            Each segment gets the `tstops` within its span. `saveat` and `jump` are not allowed.

    Returns:
        The scalar loss, and the prediction with the shape of `data`. Its first point comes from `starts[0]`.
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
    data = jnp.asarray(as_host_array(data, allows_missing=True))
    times = as_host_array(times)
    length = check_size("segment_length", segment_length)
    if times.ndim != 1 or len(times) < 2 or data.shape[:1] != times.shape:
        raise ShapeError(
            f"expects data of shape (time, ...) and at least two times of shape (time,), but got the shapes "
            f"{data.shape} and {times.shape}. For a batch of trajectories, use jax.vmap."
        )
    if "saveat" in options:
        raise ArgumentError("expects to save the state at `times`, but got `saveat`. Leave out `saveat`.")
    if options.get("jump") is not None:
        raise ArgumentError(
            "expects a continuous trajectory, but got `jump`. Call multiple_shooting once for each interval between "
            "two jumps, or use `solve`."
        )
    stops = options.pop("tstops", None)
    if is_concrete(continuity):
        continuity = check_number("continuity", continuity, "[0, inf)")
    checked = check_times((times[0], times[-1]), times, jnp.result_type(float), stops)

    last = len(times) - 1
    first_points = np.arange(0, last, length)
    measured = options.pop("save_idxs", None)
    starts = _checked_starts(starts, data, first_points, measured)
    positions = None if measured is None else check_index(measured, starts[0])
    expected_shape = starts.shape[1:] if positions is None else positions.shape
    if data.shape[1:] != expected_shape:
        raise ShapeError(
            f"expects `starts` of shape {(len(starts), *data.shape[1:])}, or `save_idxs` that select shape "
            f"{data.shape[1:]} from each of them, but got {starts.shape}. Pass an array like data[:-1:{length}]."
        )
    # The segments' times are traced, so `solve` cannot count them from the start itself.
    if is_far(checked) and is_concrete(times) and not _reads_time(f, starts[0], p, options):
        times, stops = times - checked.t0, None if checked.stops is None else checked.stops - checked.t0
    else:
        check_resolution(checked, jnp.result_type(float), INSTANT_RESOLUTION)

    # Row k holds the indices of the times of segment k. A short last segment is padded by repeating its last index.
    offsets = np.arange(min(length, last) + 1)
    points = np.minimum(first_points[:, None] + offsets, last)

    def segment(u0: jax.Array, ts: jax.Array) -> jax.Array:
        # A stop outside the segment moves to the segment's nearest end, where it has no effect.
        own_stops = None if stops is None else jnp.clip(as_array(stops), ts.min(), ts.max())
        return solve(f, u0, (ts[0], ts[-1]), p, saveat=ts[1:], tstops=own_stops, **options).u

    paths = jax.vmap(segment)(starts, times[points])
    paths = poison(paths, jnp.asarray(checked.valid))
    prediction = jnp.concatenate([starts[:1], paths.reshape(-1, *starts.shape[1:])[:last]])
    if positions is not None:
        prediction = prediction.reshape(len(prediction), -1)[:, positions]
    is_measured = ~jnp.isnan(data)
    errors = (prediction - jnp.where(is_measured, data, 0)) * is_measured  # the NaN of a failed segment remains
    data_loss = abs_squared(errors).sum() / is_measured.sum().astype(errors.real.dtype)
    gaps = paths[:-1, -1] - starts[1:]
    return data_loss + continuity * _mean_square(gaps), prediction


def _reads_time(f: Callable[..., Any], u0: jax.Array, p: Tree, options: dict[str, Any]) -> bool:
    """Tell whether the field or the event function reads the time."""
    field = Field.of(f, p, options.get("args") or {}, event=options.get("event"))
    functions = field.traced(u0, widest_dtype(field, u0, []))
    return any(function.reads_time for function in functions if function)


def _checked_starts(starts: Any, data: jax.Array, first_points: np.ndarray, measured: Any) -> jax.Array:
    """Return the initial state of each segment: the given ones, or else the data at the segments' first points."""
    if starts is None:
        starts = data[first_points]
        if measured is not None or (is_concrete(starts) and jnp.isnan(starts).any()):
            raise ArgumentError(
                "expects `starts`, because the data does not hold the whole state at the start of each segment. Pass a "
                f"guess of shape ({len(first_points)}, ...), and train it together with `p`."
            )
    starts = as_array(starts)
    if starts.shape[:1] != first_points.shape:
        raise ShapeError(
            f"expects `starts` of shape {(len(first_points), *starts.shape[1:])}, with one state for each segment, but "
            f"got {starts.shape}. A segment starts at every `segment_length`-th time, except the last time."
        )
    return starts


def _mean_square(errors: jax.Array) -> jax.Array:
    """Return the mean of `|errors|²`, or 0 for an empty array, such as the gaps of a single segment."""
    return abs_squared(errors).sum() / max(errors.size, 1)
