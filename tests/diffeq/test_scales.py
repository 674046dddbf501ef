"""Units, rounding, far times, changed closures and the memory of long records."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from luxpy.diffeq import NeuralODE, solve
from tests.helpers import assert_close

tsit5 = functools.partial(solve, solver="tsit5")


@pytest.mark.parametrize("solver", ["tsit5", "kvaerno5"])
def test_each_component_may_have_any_unit(solver):
    """A second-order reaction, a vibration from rest, and a state that starts at zero and is fed."""
    times = np.array([0.5, 3, 10])
    exact = np.stack([1 / (1 + times), np.cos(5 * times), -np.sin(5 * times), 1 - np.exp(-20 * times)], axis=1)

    @jax.jit
    def in_units(units):
        def field(u, p, t):
            a, x, v, b = u / units
            return units * jnp.stack([-(a**2), 5 * v, -5 * x, 20 * (1 - b)])

        return solve(field, units * np.float32([1, 1, 0, 0]), (0, 10), saveat=times, solver=solver).u / units

    @hypothesis.given(st.lists(st.sampled_from([1e-15, 1e-9, 1.0, 1e8]), min_size=4, max_size=4))
    def check(units):
        assert_close(in_units(np.float32(units)), exact, 3e-4)

    check()


@pytest.mark.parametrize(
    ("field", "u0", "end", "exact"),
    [
        (lambda u, p, t: u * (1 - u), 1e-9, 20, 1 / (1 + 1e9 * np.exp(-20))),
        (lambda u, p, t: u * (1 - u) + 1e-9, 0.0, 20, 1 / (1 + 1e9 * np.exp(-20))),
        (lambda u, p, t: 1e-20 - 2 * u, 0.0, 1, 5e-21 * (1 - np.exp(-2))),
        (lambda u, p, t: -u, 1e9, 16, 1e9 * np.exp(-16)),
    ],
    ids=["epidemic", "seeded", "tiny", "decay"],
)
def test_a_state_is_accurate_while_it_is_small(field, u0, end, exact):
    np.testing.assert_allclose(tsit5(field, u0, (0, end)).u[0], exact, 1e-3)


def test_an_explicit_atol_keeps_its_meaning():
    assert (
        tsit5(lambda u, p, t: -u, 1e-9, (0, 30), atol=1e-6).steps < 15 < tsit5(lambda u, p, t: -u, 1e-9, (0, 30)).steps
    )


@pytest.mark.parametrize("solver", ["tsit5", "kvaerno5"])
def test_a_component_that_is_zero_or_noise_does_not_stall(solver):
    def field(u, p, t):
        return [-u[0], 0.0, jnp.sin(u[0]) ** 2 + jnp.cos(u[0]) ** 2 - 1, (0.1 * t + 0.2 * t) - 0.3 * t]

    solution = solve(field, [1.0, 0, 0, 0], (0, 5), solver=solver, max_steps=600)
    assert_close(solution.u[0], np.array([np.exp(-5), 0, 0, 0]))


@pytest.mark.parametrize("rate", [1e20, 1e30])
def test_a_start_that_time_cannot_resolve_is_no_success(rate):
    assert not solve(lambda u, p, t: p / u, 1e3, (1, 2), rate).success
    np.testing.assert_allclose(solve(lambda u, p, t: p / u, 1e3, (0, 1), rate).u[0], np.sqrt(2 * rate), 1e-3)


def test_small_steps_add_up_on_a_large_state():
    solution = tsit5(lambda u, p, t: [0.01, u[2], -u[1]], [101325.0, 1.0, 0.0], (0, 500), saveat=250)
    np.testing.assert_allclose(solution.u[:, 0] - 101325, [0, 2.5, 5], atol=0.01)
    np.testing.assert_allclose(tsit5(lambda u, p, t: 1e-3, 300.0, (0, 100), dt=0.01).u[0] - 300, 0.1, 1e-3)


def test_julian_dates_keep_their_hours():
    start, days = 2460000.0, np.array([0.1, 5.4, 30.1])
    options = {"saveat": start + days, "tstops": [start + 5.3], "jump": lambda u, p, t: u + 1}
    solution = tsit5(lambda u, p, t: -u / 20, 1.0, (start, start + 400), **options)
    assert_close(solution.u, np.exp(-days / 20) + (days > 5.3) * np.exp((5.3 - days) / 20))
    np.testing.assert_array_equal(solution.t, start + days)
    half_life = tsit5(lambda u, p, t: -u, 1.0, (start, start + 400), event=lambda u, p, t: u - 0.5).t[0]
    assert half_life - start == pytest.approx(np.log(2), 1e-4)


def test_a_far_time_is_refused_only_if_the_field_reads_it_and_it_is_too_coarse():
    assert_close(tsit5(lambda u, p, t: jnp.cos(t), 0.0, (100, 103)).u[0], np.sin(103) - np.sin(100), 1e-4)
    with pytest.raises(lux.ArgumentError, match="a span whose times float32 can tell apart"):
        tsit5(lambda u, p, t: jnp.cos(t), 0.0, (2460000.0, 2460400.0))
    with pytest.raises(lux.ArgumentError, match="`tstops` that float32 can tell apart"):
        tsit5(lambda u, p, t: jnp.cos(t), 0.0, (1.7e9, 1.7e9 + 3e6), tstops=[1.7e9 + 1e5, 1.7e9 + 1e5 + 300])


def dosed(times, u0, end, stops):
    def dose(u, p, t):
        return u + jnp.where(times == t, 1.0, 0.0).sum()

    return tsit5(lambda u, p, t: -u, u0, (0, end), tstops=stops, jump=dose).u[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_dose_is_lost_to_a_cast(x64, dtype):
    stops = [0.1, 0.7, 1.3]
    assert_close(dosed(np.array(stops, dtype), np.float32(0), 2, stops), np.exp(np.array(stops) - 2).sum())


def test_no_dose_is_lost_past_the_end_of_the_span():
    times = 0.1 * jnp.arange(1, 10)  # the last is 0.90000004
    assert_close(dosed(times, 0.0, 0.9, times), np.exp(-0.1 * np.arange(9)).sum())


def test_each_function_is_seen_with_the_values_that_it_closes_over_now(compilations):
    functions = {"jump": lambda u, p, t: u + value, "event": lambda u, p, t: u - value / 4, "tstops": [0.0]}
    model = NeuralODE(lambda u: -u, (0, 1), known=lambda u, t: -value * u)

    def field(u, p, t):
        return -value * u

    for value in jnp.array([1.0, 2.0]):
        compilations.clear()
        assert_close(tsit5(field, 0.0, (0, 5), **functions).t[0], np.log(4) / value, 1e-4)
        assert_close(model(jnp.ones((1, 1)), {}, {})[0][0, 0], np.exp(-1 - value))
    assert not compilations


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
def test_the_memory_of_a_record_is_proportional_to_its_length(transform):
    def scratch_bytes(days):
        options = {"tstops": np.arange(days) + 0.5, "saveat": np.arange(days) + 1.0, "jump": lambda u, k, t: u + 1}
        total = transform(lambda k: tsit5(lambda u, k, t: -k * u, 0.0, (0, days), k, **options).u.sum())
        return jax.jit(total).lower(1.0).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(4000) < 100 * 4000


def test_the_gradient_of_a_long_record_of_doses(x64):
    days = 1500

    def total(rate):
        options = {"tstops": np.arange(days) + 0.5, "saveat": np.arange(days) + 1.0, "jump": lambda u, k, t: u + 1}
        return tsit5(lambda u, k, t: -k * u, 0.0, (0, days), rate, **options).u.sum()

    def exact(rate):
        return (np.arange(days, 0, -1) * jnp.exp(-rate * (np.arange(days) + 0.5))).sum()

    assert_close(jax.value_and_grad(total)(0.3), jax.value_and_grad(exact)(0.3), 1e-5)


def test_a_state_grows_back_after_a_deep_decline():
    solution = solve(lambda u, p, t: jnp.where(t < 40, -u, u), 1e9, (0, 80), solver="tsit5")
    assert solution.u[0] == pytest.approx(1e9, rel=1e-3)


def test_no_step_crosses_the_pole_of_a_saturating_rate():
    def monod(u, half, t):
        uptake = u[1] * u[0] / (half + u[0])
        return [-uptake, uptake / 2]

    assert_close(solve(monod, [20.0, 0.1], (0, 24), 1e-4).u[0], np.array([0, 10.1], "f"), 1e-4)


def test_a_state_at_rest_is_switched_on_late():
    def chain(u, start, t):
        return [jnp.maximum(t - start, 0) - u[0], u[0] - u[1], u[1] - u[2]]

    early, late = (solve(chain, np.zeros(3), (0, start + 10), start, solver="tsit5").u for start in (1.0, 500.0))
    assert_close(late, early, 1e-4)


def test_a_hill_term_with_the_state_as_divisor_has_the_usual_gradient():
    def gradient(hill):
        def effect(p):
            return solve(lambda u, p, t: [1 - u[0], hill(u[0], *p)], [0.0, 0.0], (0, 2), p, solver="tsit5").u[0, 1]

        return jax.grad(effect)(jnp.array([0.5, 0.7]))

    usual = gradient(lambda u, half, n: u**n / (u**n + half**n))
    assert_close(gradient(lambda u, half, n: 1 / (1 + (half / u) ** n)), usual, 1e-3)


JULIAN = 2460000.0


def with_times_as_input():
    model = NeuralODE(lux.Dense(1, 1), (JULIAN, JULIAN + 1500))
    return model((np.ones(1), JULIAN + np.array([0.1, 0.6])), *lux.setup(0, model))


@pytest.mark.parametrize(
    "call",
    [
        with_times_as_input,
        lambda: solve(lambda u, p, t: 1.0 * ((t > 2020.5) & (t < 2020.5001)), 0.0, (2020, 2022)),
        lambda: solve(lambda u, p, t: u, 0.0, (0, 4e7), tstops=[3e7, 3e7 + 0.1], jump=lambda u, p, t: u + (t == 3e7)),
    ],
)
def test_instants_that_float32_would_merge_are_refused(call):
    with pytest.raises(lux.ArgumentError, match="float32 can tell apart"):
        call()


def test_multiple_shooting_keeps_the_resolution_of_julian_dates():
    offsets = np.linspace(0, 2, 21)
    options = {"segment_length": 4, "solver": "tsit5"}
    _, prediction = lux.diffeq.multiple_shooting(
        lambda u, p, t: -u, np.exp(-offsets), JULIAN + offsets, None, **options
    )
    assert_close(prediction, np.exp(-offsets).astype("f"), 1e-5)
