"""Values, shapes and dtypes of `solve`, and what it refuses."""

import subprocess
import sys

import diffrax
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from luxpy.diffeq import Solution, solve
from tests.helpers import assert_close


def decay(u, p, t):
    return -p * u


def relax(u, p, t):
    return p * (jnp.cos(t) - u)


def solve_decay(u0=(1.0, 2.0), tspan=(0, 1), p=1.0, f=decay, **options):
    return solve(f, list(u0), tspan, p, **{"solver": "tsit5"} | options)


@hypothesis.given(st.floats(-1, 1), st.floats(-2, 2), st.sampled_from([-2, -0.5, 0, 0.5, 2]), st.integers(0, 99))
def test_decay_forwards_and_backwards(rate, start, length, seed):
    times = start + length * np.sort(np.random.default_rng(seed).choice([0, 0.1, 0.35, 0.9, 1], 4))
    solution = solve_decay(tspan=(start, start + length), p=rate, saveat=times)
    assert isinstance(solution, Solution)
    assert solution.success
    assert_close(solution.t, times)
    assert_close(solution.u, np.exp(-rate * (times - start))[:, None] * [1, 2], 5e-5)


@pytest.mark.parametrize(
    ("tspan", "saveat", "times"),
    [
        ((0, 0.3), 0.1, [0, 0.1, 0.2, 0.3]),
        ((0, 2.1), np.float32(0.7), [0, 0.7, 1.4, 2.1]),
        ((0, 1), 0.4, [0, 0.4, 0.8, 1]),
        (np.array([3, 0]), 1, [3, 2, 1, 0]),
        ((0, 0.3), np.arange(0, 0.35, 0.1), [0, 0.1, 0.2, 0.3]),
        ([0, 3], range(4), [0, 1, 2, 3]),
    ],
)
def test_times_as_users_write_them(tspan, saveat, times):
    solution = solve_decay(tspan=tspan, saveat=saveat)
    assert_close(solution.t, np.array(times))
    assert_close(solution.u[:, 0], np.exp(times[0] - np.array(times)), 5e-5)


@pytest.mark.parametrize("index", [1, -1, slice(0, 1), [1, 0], np.array([False, True])])
def test_save_idxs_is_a_numpy_index(index):
    times = [0, 0.1, 0.5, 1]
    assert_close(solve_decay(saveat=times, save_idxs=index).u, np.asarray(solve_decay(saveat=times).u)[:, index])


def test_a_repeated_solve_is_not_compiled_again(compilations):
    def oscillator(u, p, t, *, name, shift):
        return [u[1], -p["stiffness"] * (u[0] - shift)]

    def end(stiffness, stop, shift):
        args = {"name": "spring", "shift": shift}
        return solve(oscillator, [1, 0], (0, stop), {"stiffness": stiffness}, args=args, solver=diffrax.Bosh3())

    end(1.0, 1, 0.5)
    compilations.clear()
    solution = end(4.0, 2.0, 0.0)
    assert not compilations
    assert_close((solution.t, solution.u), (np.array([2.0]), np.array([[np.cos(4), -2 * np.sin(4)]])), 1e-4)


def test_complex_states():
    solution = solve(lambda u, p, t: 1j * u, 1.0, (0, 2), None, solver="tsit5")
    assert solution.t.dtype == np.float32
    assert_close(solution.u, np.exp([2j]))


@pytest.mark.parametrize(
    ("u0", "p", "time", "widest"),
    [
        (np.float32, float, float, np.float32),
        (np.float32, np.float64, float, np.float64),
        (np.float32, np.float32, np.float64, np.float64),
        (np.int32, float, int, np.float64),
        (jnp.bfloat16, float, float, jnp.bfloat16),
    ],
)
def test_the_widest_dtype_wins(x64, u0, p, time, widest):
    solution = jax.eval_shape(lambda: solve(decay, np.ones(2, u0), (time(0), time(1)), p(1), solver="tsit5"))
    assert solution.u.dtype == widest
    assert solution.t.dtype == jnp.promote_types(widest, np.float32)


def test_traced_times_that_are_wrong_give_nan():
    good, unsorted, outside, missing = [0, 0.5, 1], [0.5, 0.2, 1], [0, 0.5, 1.5], [0, np.nan, 1]
    solution = jax.vmap(lambda end, times: solve_decay(tspan=(0, end), saveat=times))(
        jnp.array([1, 1, 1, 1, np.inf]), jnp.array([good, unsorted, outside, missing, good])
    )
    assert solution.success.tolist() == [True, False, False, False, False]
    assert_close(solution.u[0, :, 0], np.exp(-np.array(good)))
    assert np.isnan(solution.u[1:]).all()


def test_running_out_of_steps_gives_no_end_point():
    solution = solve_decay(tspan=(0, 10), max_steps=3)
    assert not solution.success
    assert solution.u.shape == (1, 2)
    assert np.isnan(solution.u).all()


def test_stiffness_in_float32():
    times = np.array([0.5, 0.5, 1.5, 20])
    for rate in (1e4, 1e6):
        solution = solve(relax, 1.0, (0, 20), rate, saveat=times, solver="kvaerno5")
        assert solution.success
        assert_close(solution.u, (rate**2 * np.cos(times) + rate * np.sin(times)) / (rate**2 + 1))


def test_auto_keeps_no_jacobian_of_a_large_state():
    assert "5000,5000" not in str(jax.make_jaxpr(lambda u0: solve(decay, u0, (0, 1), 1.0))(np.ones(5000)))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"saveat": [0, 0.7, 0.3]}, r"be ordered in the direction of `tspan`, but got 0.3 at \[2\]"),
        ({"saveat": [0, 1], "tspan": (1, 0)}, "be ordered in the direction of `tspan`"),
        ({"saveat": [0.5, 1.001]}, "within `tspan`, but got 1.001"),
        ({"saveat": [np.nan]}, "within `tspan`"),
        ({"saveat": []}, "at least one time"),
        ({"saveat": [[0, 1]]}, "one axis"),
        ({"saveat": 0}, r"`saveat` to be a number in \(0, inf\)"),
        ({"saveat": [1j]}, "real numbers"),
        ({"tspan": 1.0}, r"\(start, end\)"),
        ({"tspan": np.linspace(0, 1, 5)}, "go in `saveat`"),
        ({"tspan": (0, np.inf)}, "finite `tspan`"),
        ({"tspan": (1.7e9, 1.7e9 + 60), "f": relax}, "float32 can tell apart"),
        ({"u0": []}, "some numbers"),
        ({"f": 3}, "a function"),
        ({"f": lambda u, p, t: u.sum()}, r"state's shape, \(2,\), but got \(\)"),
        ({"f": lambda u, p, t: u[None]}, r"but got \(1, 2\)"),
        ({"f": lambda u, p, t: None}, "but got None"),
        ({"f": lambda u, p, t: (u, {})}, "unpack it"),
        ({"args": (1, 2)}, "dict of keywords"),
        ({"rtol": 1e-10, "atol": 1e-10}, "tolerances that float32 can reach.*jax_enable_x64"),
        ({"rtol": -1}, "`rtol`"),
        ({"atol": 0}, "`atol`"),
        ({"max_steps": 1e4}, "Write 10000"),
        ({"solver": "Tsit5"}, "Did you mean 'tsit5'"),
        ({"solver": diffrax.Dopri5}, r"Write Dopri5\(\)"),
        ({"solver": diffrax.Euler()}, "estimates its error"),
        ({"solver": diffrax.SemiImplicitEuler(), "dt": 0.1}, "as a single term, but got a SemiImplicitEuler"),
        ({"solver": diffrax.KenCarp4()}, "as a single term, but got a KenCarp4"),
        ({"solver": diffrax.HalfSolver(diffrax.EulerHeun())}, "as a single term, but got a HalfSolver"),
        ({"sensealg": "backward"}, "one of checkpoint, backsolve, forward"),
        ({"save_idxs": 2}, r"index into shape \(2,\)"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises(lux.LuxError, match=f"^solve expects .*{message}"):
        solve_decay(**given)


def test_concrete_times_are_checked_under_jit():
    with pytest.raises(lux.LuxError, match="within `tspan`"):
        jax.jit(lambda p: solve_decay(p=p, saveat=np.array([0.0, 2.0])))(1.0)
    with pytest.raises(lux.LuxError, match="concrete when `saveat` is a step"):
        jax.jit(lambda end: solve_decay(tspan=(0, end), saveat=0.1))(1.0)


def test_diffrax_is_needed_only_here():
    code = "import sys, luxpy; assert 'diffrax' not in sys.modules; sys.modules['diffrax'] = None; import luxpy.diffeq"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False).stderr
    assert "ImportError: luxpy.diffeq needs diffrax, from luxpy's [diffeq] extra" in error
