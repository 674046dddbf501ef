"""The recurrent cells and the pools against float64, over dtypes, units and sizes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import normal
from tests.sweep import assert_rounded, complex_step, each_dtype, exact, rounded, units

CELLS = [lux.RNNCell(1, 2), lux.GRUCell(1, 2), lux.LSTMCell(1, 2)]


def tanh(x):
    """Return the hyperbolic tangent, which NumPy overflows for large complex numbers."""
    y = np.tanh(x.real)
    return y + 1j * x.imag * (1 - y**2) if np.iscomplexobj(x) else y


def sigmoid(x):
    return (1 + tanh(x / 2)) / 2


def last_output(cell, params, x, lengths):
    h = c = np.zeros((len(x), 2))
    for time in range(x.shape[1]):
        from_x = x[:, time] @ params["weight_ih"] + params.get("bias_ih", 0)
        from_h = h @ params["weight_hh"] + params.get("bias_hh", 0)
        if isinstance(cell, lux.LSTMCell):
            i, f, g, o = np.split(from_x + from_h, 4, -1)
            c = sigmoid(f) * c + sigmoid(i) * tanh(g)
            new = sigmoid(o) * tanh(c)
        elif isinstance(cell, lux.GRUCell):
            r, z, _ = np.split(sigmoid(from_x + from_h), 3, -1)
            new = (1 - z) * tanh(from_x[:, 4:] + r * from_h[:, 4:]) + z * h
        else:
            new = tanh(from_x + from_h)
        h = np.where(time < lengths[:, None], new, h)
    return h


@functools.partial(jax.jit, static_argnums=0)
def with_gradient(cell, params, x, lengths):
    y, pullback = jax.vjp(lambda params: lux.Recurrence(cell)(lux.Padded(x, lengths), params, {})[0], params)
    return y, pullback(jnp.ones_like(y))[0]["weight_hh"]


def check_sequence(cell, params, x, lengths, dtype, **options):
    def formula(weight):
        return last_output(cell, exact(params) | {"weight_hh": weight}, exact(x), lengths)

    y, gradient = with_gradient(cell, params, x, lengths)
    want = formula(exact(params["weight_hh"]))
    assert_rounded(y, want, dtype, size=np.abs(want).max(), **options)
    want = complex_step(lambda weight: formula(weight).sum(), exact(params["weight_hh"]))
    assert_rounded(gradient, want, dtype, size=np.abs(want).max(), **options)


@each_dtype
@pytest.mark.parametrize("kind", [lux.RNNCell, lux.GRUCell, lux.LSTMCell])
def test_a_cell_in_every_unit(kind, dtype):
    cell = kind(1, 2, use_bias=False)  # so that the output is as small as the input
    params = lux.setup(0, cell, dtype=dtype)[0]
    for unit in units(dtype):
        x = unit * normal(3, 6, 1)
        x[0] = min(unit, 1) * normal(6, 1, seed=1)  # one sequence that does not saturate sets the size
        check_sequence(cell, params, rounded(x, dtype), np.array([6, 4, 1]), dtype, note=unit)


@pytest.mark.parametrize(("dtype", "batch"), [(jnp.bfloat16, 1), (jnp.float16, 3)])  # each batch has its own scan
@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_a_slow_memory_does_not_stall_in_half_precision(cell, dtype, batch):
    params = jax.tree.map(np.array, lux.setup(0, cell)[0])
    params["bias_ih"][2:4] = 7  # the GRU's update gate and the LSTM's forget gate
    params["bias_ih"][:2] -= 6 * isinstance(cell, lux.LSTMCell)
    x = rounded(1 + normal(batch, 300, 1) / 10, dtype)
    check_sequence(cell, rounded(params, dtype), x, np.full(batch, 300), dtype, steps=300)


@each_dtype
def test_a_shut_update_gate_keeps_a_memory_of_any_size(dtype):
    cell = lux.GRUCell(1, 2)
    params = lux.setup(0, cell, dtype=dtype)[0]
    params["bias_ih"] = params["bias_ih"].at[2:4].set(200)
    params["weight_hh"] *= 0
    x, h = rounded((normal(len(units(dtype)), 9, 1), np.repeat(units(dtype), 2).reshape(-1, 2)), dtype)
    assert np.array_equal(lux.predict(lux.Recurrence(cell), (x, (h,)), params, {}), h)
    assert np.array_equal(lux.predict(cell, (x[:, 0], (h,)), params, {})[0], h)


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_one_step_and_a_wrapped_cell_round_only_their_results(cell):
    params, x = lux.setup(0, cell, dtype=jnp.bfloat16)[0], rounded(normal(20, 30, 1), jnp.bfloat16)
    y, carry = lux.predict(cell, x[:, 0], params, {})
    assert {part.dtype for part in carry} == {y.dtype}
    assert_rounded(y, last_output(cell, exact(params), exact(x), np.full(20, 1)), jnp.bfloat16, size=1)
    y, carry = lux.predict(lux.Recurrence(lux.Remat(cell), return_carry=True), x, params, {})
    assert {part.dtype for part in carry} == {y.dtype}
    assert_rounded(y, last_output(cell, exact(params), exact(x), np.full(20, 30)), jnp.bfloat16, size=1)


def largest_of(windows):
    is_largest = windows == windows.max(-1, keepdims=True)
    return windows.max(-1), is_largest / is_largest.sum(-1, keepdims=True)


def mean_of(windows):
    return windows.mean(-1), np.full(windows.shape, 1 / windows.shape[-1])


def norm_of(windows, p):
    norm = np.linalg.norm(windows, p, -1)
    return norm, np.sign(windows) * (np.abs(windows) / norm[..., None]) ** (p - 1)


# Each formula gives a window's value, and its slope by each entry.
POOLS = {
    "max": (lux.MaxPool, lux.GlobalMaxPool(), largest_of),
    "mean": (lux.MeanPool, lux.GlobalMeanPool(), mean_of),
    "l2": (lux.LPPool, lux.GlobalLPPool(), functools.partial(norm_of, p=2)),
    "l3": (functools.partial(lux.LPPool, p=3), lux.GlobalLPPool(p=3), functools.partial(norm_of, p=3)),
}
each_pool = pytest.mark.parametrize(("sliding", "whole", "formula"), POOLS.values(), ids=POOLS)


@functools.partial(jax.jit, static_argnums=0)
def pooled(pool, x, cotangent):
    y, pullback = jax.vjp(lambda x: pool(x[None, :, None], {}, {})[0].ravel(), x)
    return y, pullback(jnp.full_like(y, cotangent))[0]


@each_dtype
@each_pool
def test_overlapping_windows_in_every_unit(sliding, whole, formula, dtype):
    windows = np.arange(21)[:, None] + np.arange(20)
    for unit in units(dtype):
        x, cotangent = rounded((unit * normal(40), min(unit, 1) / 10), dtype)
        y, gradient = pooled(sliding((20,), stride=1), x, cotangent)
        want, slopes = formula(exact(x)[windows])
        assert_rounded(y, want, dtype, size=unit, note=unit)
        want = exact(cotangent) * np.bincount(windows.ravel(), slopes.ravel())
        assert_rounded(gradient, want, dtype, size=np.abs(want).max(), note=unit)


@each_dtype
@each_pool
def test_a_window_of_more_equal_entries_than_half_precision_can_count(sliding, whole, formula, dtype):
    x = np.full(100_000, 1.1, dtype)
    y, gradient = pooled(whole, x, np.array(100, dtype))
    want, slopes = formula(exact(x)[None])
    assert_rounded(y, want, dtype)
    assert_rounded(gradient, 100 * slopes[0], dtype)
