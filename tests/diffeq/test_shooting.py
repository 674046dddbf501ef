import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from luxpy.diffeq import multiple_shooting
from tests.helpers import assert_close, normal

TIMES = np.array([0, 0.2, 0.5, 0.6, 1.0, 1.1, 1.5, 2.0])
DATA = normal(8, 2)


def decay(u, p, t):
    return -p * u


def by_hand(p, data, starts, length):
    rows = [starts[0]]
    for i in range(1, len(TIMES)):
        segment = (i - 1) // length
        rows.append(starts[segment] * jnp.exp(-p * (TIMES[i] - TIMES[segment * length])))
    gaps = [jnp.mean((rows[k * length] - starts[k]) ** 2) for k in range(1, len(starts))]
    return jnp.mean((jnp.stack(rows) - data) ** 2) + 3 * sum(gaps) / max(len(gaps), 1), jnp.stack(rows)


@pytest.mark.parametrize("length", [1, 20])
def test_the_shortest_and_longest_segments(length):
    got = multiple_shooting(decay, DATA, TIMES, 0.7, segment_length=length, continuity=3, solver="tsit5")
    assert_close(got, by_hand(0.7, DATA, DATA[:-1:length], length))


def test_every_point_counts_when_the_last_segment_is_short():
    def loss(p, data, starts):
        return multiple_shooting(decay, data, TIMES, p, segment_length=3, starts=starts, continuity=3, solver="tsit5")

    def results(f):
        return jax.jit(jax.value_and_grad(f, (0, 1, 2), has_aux=True))(0.7, DATA, normal(3, 2, seed=1))

    got = results(loss)
    assert_close(got, results(lambda *given: by_hand(*given, 3)))
    assert np.all(got[1][1] != 0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data": DATA.T}, r"data of shape \(time, ...\)"),
        ({"times": TIMES[[0, 1, 3, 2, 4, 5, 6, 7]]}, "Sort the times"),
        ({"segment_length": 0}, "at least 1"),
        ({"starts": DATA[:2]}, r"`starts` of shape \(3, 2\)"),
        ({"continuity": -1}, "`continuity`"),
        ({"saveat": 0.1}, "got `saveat`"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises(lux.LuxError, match=f"^multiple_shooting expects .*{message}"):
        multiple_shooting(decay, **{"data": DATA, "times": TIMES, "p": 1.0, "segment_length": 3} | given)


def test_each_segment_gets_its_own_stops():
    times, stops = np.linspace(0, 4, 9), [1.3, 1.31]

    def pulse(u, height, t):
        return jnp.where((t >= 1.3) & (t < 1.31), height, 0.0)

    def loss(height):
        return multiple_shooting(pulse, 1.0 * (times > 1.31), times, height, segment_length=2, **options)[0]

    options = {"tstops": stops, "solver": "tsit5", "continuity": 0}
    # Only the points at t = 1.5 and t = 2 depend on the pulse, and each is off by `0.01 * height - 1`.
    value, slope = jax.jit(jax.value_and_grad(loss))(300.0)
    np.testing.assert_allclose([value, slope], [2 * 2**2 / 9, 2 * 2 * 2 * 0.01 / 9], rtol=1e-3)
    options["jump"] = lambda u, p, t: u + 1
    with pytest.raises(lux.ArgumentError, match="got `jump`"):
        loss(300.0)


def test_a_state_need_not_be_measured():
    """Only the position of an oscillator is measured, and one of its samples is missing."""
    times = np.linspace(0, 3, 7)
    states = np.stack([np.cos(times), -np.sin(times)], axis=1)
    positions = np.where(np.arange(7) == 3, np.nan, states[:, 0])

    def shoot(data, starts=None, **options):
        options |= {"segment_length": 2, "starts": starts, "solver": "tsit5"}
        return multiple_shooting(lambda u, p, t: [u[1], -p * u[0]], data, times, 1.0, **options)

    loss, prediction = shoot(positions, states[:-1:2], save_idxs=0)
    assert loss < 1e-10
    np.testing.assert_allclose(prediction, states[:, 0], atol=1e-5)
    with_gaps, wrong = np.stack([positions, np.full(7, np.nan)], axis=1), states[:-1:2] * [1, 0]
    assert shoot(with_gaps, wrong)[0] == shoot(positions, wrong, save_idxs=0)[0] > 0.1
    with pytest.raises(lux.ArgumentError, match="expects `starts`"):
        shoot(with_gaps)
