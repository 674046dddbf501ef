"""Stops, jumps, events, fixed steps and the limits on a step, against closed forms."""

import functools

import diffrax
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import luxpy as lux
from luxpy.diffeq import Solution, solve
from tests.helpers import assert_close


def decay(u, p, t):
    return -p * u


def dosed(given, **options):
    """A dose at each of three stops, and an infusion between the last two."""

    def field(u, p, t):
        return -p["rate"] * u + jnp.where((t > p["stops"][1]) & (t <= p["stops"][2]), p["infusion"], 0)

    options |= {"saveat": given["times"], "tstops": given["stops"], "solver": "tsit5", "rtol": 1e-9, "atol": 1e-9}
    return solve(field, given["u0"], (0, 10), given, jump=lambda u, p, t: u + p["dose"] * (1 + t), **options).u


def dosed_exactly(given):
    rate, stops, t = given["rate"], given["stops"], given["times"]
    since = t[:, None] - stops
    left = jnp.exp(-rate * jnp.where(since >= 0, since, 0))
    doses = jnp.where(since >= 0, given["dose"] * (1 + stops) * left, 0).sum(axis=1)
    return given["u0"] * jnp.exp(-rate * t) + doses + given["infusion"] / rate * (left[:, 2] - left[:, 1])


def with_gradient(f):
    weights = np.array([1, -2, 3, 0.5])
    return jax.jit(jax.grad(lambda given: (weights @ (u := f(given)), u), has_aux=True))


@pytest.mark.parametrize("sensealg", ["checkpoint", "forward"])
def test_doses_and_an_infusion_with_gradients_by_every_time(x64, sensealg):
    found, exact = with_gradient(functools.partial(dosed, sensealg=sensealg)), with_gradient(dosed_exactly)
    numbers = {"u0": 1.0, "rate": 0.4, "dose": 2.0, "infusion": 5.0}
    grid = st.sampled_from(
        [0.0, 0.5, 3.0, 3.01, 7.0, 10.0]
    )  # so that stops and saved times often meet, and reach the ends

    @hypothesis.given(st.lists(grid, min_size=3, max_size=3, unique=True), st.lists(grid, min_size=4, max_size=4))
    def check(stops, times):
        given = numbers | {"stops": np.sort(stops), "times": np.sort(times)}
        assert_close(found(given), exact(given), 1e-6)

    check()
    gradient, u = found(numbers | {"stops": np.array([1.0, 3, 2]), "times": np.arange(4.0)})  # out of order
    assert np.isnan(u).all()
    assert np.isnan(gradient["rate"])


def test_a_time_within_rounding_of_a_stop_is_after_the_jump_in_either_direction(x64):
    def path(tspan, saveat, tstops):
        return solve(decay, 0.0, tspan, 0.0, saveat=saveat, tstops=tstops, jump=add_one, solver="tsit5").u

    def add_one(u, p, t):
        return u + 1

    assert 3 * 0.7 < 2.1
    assert_close(path((0, 2.8), 0.7, [0, 2.1]), np.array([1.0, 1, 1, 2, 2]))
    assert_close(path((2.8, 0), 0.7, [1, 0]), np.array([0.0, 0, 0, 1, 2]))


def pulse(u, p, t):
    return -0.1 * u + jnp.where((t >= p[0]) & (t < p[1]), 200.0, 0.0)


def test_the_default_dtmax_finds_an_infusion_in_float32_and_its_steps_are_free():
    def level(on, off, **options):
        solution = solve(pulse, 0.0, (0, 48), np.array([on, off]), solver="tsit5", **options)
        return solution.u[-1], 2000 * (np.exp(0.1 * min(off, 48) - 4.8) - np.exp(0.1 * on - 4.8)), solution

    for on, off in (24, 24.5), (7.13, 7.4), (24, 99), (0, 48):
        found, exact, solution = level(on, off, saveat=0.125, max_steps=200)
        assert found == pytest.approx(exact, rel=1e-3)
        assert solution.steps >= 384
    assert level(99, 99, dtmax=np.inf)[2].steps < 10


def ball(u, gravity, t):
    return [u[1], -gravity]


@pytest.mark.parametrize("sensealg", ["checkpoint", "forward"])
def test_an_event_has_its_time_its_state_and_their_derivatives(x64, sensealg):
    def landing(z):
        gravity, height, speed, floor = z
        options = {"event": lambda u, p, t: u[0] - floor, "solver": "tsit5", "sensealg": sensealg}
        solution = solve(ball, jnp.stack([height, speed]), (0, 5), gravity, **options)
        return solution.t[0] + 0.1 * solution.u[0, 1], solution

    def exact(z):
        gravity, height, speed, floor = z
        last = -jnp.sqrt(speed**2 + 2 * gravity * (height - floor))
        return (speed - last) / gravity + 0.1 * last

    cases = np.array([[9.8, 10, 0, 0], [9.8, 1, 4, 1], [0.01, 10, 0, 0]])  # dropped, thrown from the floor, too slow
    (values, solution), gradients = jax.jit(jax.vmap(jax.value_and_grad(landing, has_aux=True)))(cases)
    assert solution.success.all()
    assert solution.reason.tolist() == ["event", "event", "end"]
    assert_close((values[:2], gradients[:2]), jax.vmap(jax.value_and_grad(exact))(cases[:2]), 1e-7)
    assert_close((values[2], gradients[2]), (5 - 0.005, np.array([-0.5, 0, 0.1, 0])), 1e-7)
    if sensealg == "forward":
        assert_close(jax.jit(jax.hessian(lambda z: landing(z)[0]))(cases[0]), jax.hessian(exact)(cases[0]), 1e-6)


def test_rows_after_an_event_are_nan_and_the_earlier_ones_have_gradients():
    def loss(rate, dose):
        options = {"tstops": [1.5], "jump": lambda u, p, t: u + dose, "event": lambda u, p, t: u - 0.1}
        solution = solve(decay, 1.0, (0, 4), rate, saveat=1, solver="tsit5", **options)
        return jnp.nansum(solution.u**2), solution

    run = jax.jit(jax.grad(loss, has_aux=True))
    for dose, reached in (0.0, 3), (-0.2, 2):  # the second jump itself crosses the threshold
        gradient, solution = run(1.0, dose)
        t = np.arange(reached)
        assert (bool(solution.success), solution.reason) == (True, "event")
        assert_close(solution.u[:reached], np.exp(-t), 1e-4)
        assert np.isnan(solution.u[reached:]).all()
        assert_close(gradient, np.sum(-2 * t * np.exp(-2 * t)), 1e-4)


@pytest.mark.parametrize(
    ("solver", "sensealg", "factor"),
    [(diffrax.Euler(), "checkpoint", lambda z: 1 - z), (diffrax.ImplicitEuler(), "forward", lambda z: 1 / (1 + z))],
    ids=["euler", "implicit euler"],
)
def test_fixed_steps_start_afresh_at_a_stop_and_have_their_exact_gradient(x64, solver, sensealg, factor):
    def end(rate):
        solution = solve(decay, 1.0, (0, 1), rate, dt=0.1, tstops=[0.25], solver=solver, sensealg=sensealg, max_steps=2)
        return solution.u[0], solution.steps

    (value, steps), gradient = jax.jit(jax.value_and_grad(end, has_aux=True))(2.0)
    assert steps == 11
    assert_close(
        (value, gradient), jax.value_and_grad(lambda p: factor(0.1 * p) ** 9 * factor(0.05 * p) ** 2)(2.0), 1e-9
    )


def test_a_failed_solve_says_why():
    def field(u, p, t):
        return p[0] * u**2 + p[1] / (t - 1.1) + p[2] * jnp.cos(1e4 * t)

    @jax.jit
    def reason(u0, p, end):
        return solve(field, u0, (0, end), jnp.array(p), solver="tsit5", max_steps=1000).reason

    assert reason(1.0, [0.1, 0.0, 0.0], 2.0) == "end"
    assert "blow up" in reason(1.0, [1.0, 0.0, 0.0], 2.0)
    assert reason(1.0, [0.0, 1.0, 0.0], 2.0) != "end", "a pole is not stepped over as a step input is"
    assert "`max_steps`" in reason(1.0, [0.0, 0.0, 1e3], 2.0)
    assert "not finite. Check `u0`" in reason(np.nan, [0.0, 0.0, 0.0], 2.0)
    assert "`tspan`" in reason(1.0, [0.0, 0.0, 0.0], np.inf)


def test_a_divergence_names_a_failed_solve_as_a_likely_cause():
    run = lux.TrainState.create(None, 1.0, {}, optax.sgd(1.0))
    with pytest.raises(lux.DivergenceError, match="a failed solve is a likely cause"):
        lux.fit(run, lambda model, params, state, batch: (params * jnp.nan, state, {}), (), steps=1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tstops": [0.5, 2]}, "`tstops` to lie within `tspan`, but got 2"),
        ({"tstops": [0.7, 0.3]}, "`tstops` to be ordered in the direction of `tspan`.*Sort the times"),
        ({"tstops": [[0.5]]}, "`tstops` to have one axis"),
        ({"jump": decay}, "`tstops` with `jump`"),
        ({"tstops": [0.5], "jump": 1.0}, r"a function `jump\(u, p, t\)`"),
        ({"tstops": [0.5], "jump": lambda u, p, t: u[0]}, r"`jump` to give the state's shape, \(2,\), but got \(\)"),
        ({"tstops": [0.5], "jump": lambda u, p, t: 1j * u}, "`jump` to keep the state real"),
        ({"event": lambda u, p, t: u}, "`event` to give one number"),
        ({"event": lambda u, p, t: u[0] > 1}, "changes sign, but got bool"),
        ({"dt": 0.1, "rtol": 1e-6}, "either `dt` or `rtol`"),
        ({"dt": 0.1, "atol": 1e-3}, "either `dt` or `atol`"),
        ({"dt": 0.1, "dtmax": 0.1}, "either `dt` or `dtmax`"),
        ({"dt": -0.1}, r"`dt` to be a number in \(0, inf\)"),
        ({"dtmax": 0}, "`dtmax` to be a number"),
        ({"dt": 1e-9}, "a `dt` that float32 can add to a time of 1"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises(lux.LuxError, match=f"^solve expects .*{message}"):
        solve(decay, [1.0, 2.0], (0, 1), 1.0, **given)


def test_the_gradient_of_an_event_at_which_the_field_switches():
    def landing(speed):
        falling = solve(lambda u, p, t: jnp.where(u > 0, -p, 0.0), 1.0, (0, 2), speed, event=height, solver="tsit5")
        return falling.t[0]

    assert_close(jax.value_and_grad(landing)(2.0), (0.5, -0.25), 1e-4)


def height(u, p, t):
    return u


def test_members_of_a_batch_may_meet_their_events_in_different_pieces():
    def at_the_event(rate):
        return solve(decay, 1.0, (0, 4), rate, tstops=[1.0], event=lambda u, p, t: u - 0.5, solver="tsit5").u[0]

    assert_close(jax.vmap(jax.grad(at_the_event))(jnp.array([2, 0.4])), np.zeros(2), 1e-4)


def test_a_jump_may_cross_an_event_whose_function_starts_at_zero():
    options = {"tstops": [1.0], "jump": lambda u, p, t: u - 5, "event": height, "solver": "tsit5"}
    solution = solve(lambda u, p, t: 1.0, 0.0, (0, 2), **options)
    assert (solution.reason, solution.t[0]) == ("event", 1)


def test_many_stops_do_not_use_up_the_steps():
    solution = solve(decay, 1.0, (0, 86400), 1e-5, tstops=60.0 * np.arange(1, 1440), solver="tsit5")
    assert_close(solution.u[0], np.exp(-0.864), 1e-4)


def test_a_field_with_no_derivative_at_the_start_has_a_gradient_by_its_parameters():
    def speed(drag):
        def field(v, drag, t):
            return jnp.array([0, -9.8]) - drag * jnp.linalg.norm(v) * v

        return -solve(field, [0.0, 0.0], (0, 2), drag, solver="tsit5").u[0, 1]

    exact = jax.grad(lambda drag: jnp.sqrt(9.8 / drag) * jnp.tanh(2 * jnp.sqrt(9.8 * drag)))
    assert_close(jax.grad(speed)(0.1), exact(0.1), 1e-3)


def test_a_solution_of_axes_describes_a_mapped_solve():
    each = jax.vmap(lambda rate: solve(decay, 1.0, (0, 1), rate, solver="tsit5"), out_axes=Solution(None, 0, 0, 0, 0))
    solution = each(jnp.array([1.0, 2.0]))
    assert (solution.t.shape, solution.steps.shape, solution.reason.tolist()) == ((1,), (2,), ["end", "end"])


@pytest.mark.parametrize(
    "given",
    [
        {"f": lambda t, u, p: -p * u},
        {"f": lambda u, t, p: -p * u},
        {"f": functools.partial(lambda gain, time, u, p: -gain * u, 2.0)},
        {"event": lambda t, u, p: u - 0.5},
        {"jump": lambda u, t, p: u + 1, "tstops": [0.5]},
    ],
)
def test_a_function_in_the_order_of_scipy_is_refused(given):
    with pytest.raises(lux.ArgumentError, match=r"parameter `(t|time)` would receive `[up]`.*SciPy"):
        solve(**{"f": decay} | given, u0=1.0, tspan=(0, 1), p=1.0)


@pytest.mark.parametrize("name", ["saveat", "tstops"])
def test_padded_times_are_refused_with_the_way_to_pad_them(name):
    times = lux.Padded.from_sequences([[0.2, 0.5], [0.7]])
    with pytest.raises(lux.StructureError, match=f"an array for `{name}`.*the end of the span"):
        solve(lambda u, p, t: -u, 1.0, (0, 1), **{name: times})
