import jax
import numpy as np
import optax
import pytest

import luxpy as lux
from tests.helpers import assert_close, normal, start

# Each entry tells which function and point it belongs to.
U = np.arange(10.0)[:, None] * np.ones(3)
Y = np.arange(7.0)[:, None]
S = 100 * U[:, :1] + Y[:, 0]


def draws(batches, count):
    return jax.device_get(jax.jit(jax.vmap(batches))(jax.random.split(jax.random.key(0), count)))


@pytest.mark.parametrize("y", [Y, np.broadcast_to(Y, (10, 7, 1))], ids=["shared", "own"])
def test_targets_stay_aligned_and_every_pair_is_as_likely(y):
    (u, y), s = draws(lux.OperatorBatches(U, y, S, functions=4, points=3), 4000)
    assert s.shape == (4000, 4, 3)
    np.testing.assert_array_equal(s, 100 * u[..., :1] + y.reshape(4000, -1, 3))
    assert all(len(np.unique(batch)) == 12 for batch in s)
    counts = np.unique(s, return_counts=True)[1]
    assert len(counts) == 70
    np.testing.assert_allclose(counts, 4000 * 12 / 70, rtol=0.15)


def test_sizes_that_are_left_out_or_too_large_mean_all():
    (u, y), s = lux.OperatorBatches((U, -U), lux.Shared(Y), S, functions=99)(jax.random.key(0), 0)
    assert_close((u, y, s), ((U, -U), Y, S))


def test_masked_points_do_not_count_whatever_they_hold():
    mask = np.arange(7) < np.arange(10)[:, None] % 7 + 1
    y, s = np.where(mask[..., None], normal(10, 7, 1), np.nan), np.where(mask, normal(10, 7), np.nan)
    run = start(lux.DeepONet(lux.Dense(3, 4), lux.Dense(1, 4)), optax.sgd(1e-3))
    trained, history = lux.fit(run, lux.MSELoss(), lux.OperatorBatches(U, y, s, mask=mask), steps=3)
    assert_close(
        history.loss[0], np.nanmean((np.asarray(lux.predict(run.model, (U, y), run.params, run.state)) - s) ** 2)
    )
    assert history.loss[2] < history.loss[0]
    assert np.isfinite(lux.ParamVector(trained.params).data).all()


@pytest.mark.parametrize("arrays", [(U, Y[:, 0], S), (U, Y, S.T), (U[:9], Y, S), (U, Y[:5], S), (U, Y, S[0])])
def test_arrays_that_do_not_fit_are_named(arrays):
    with pytest.raises(lux.ShapeError, match=r"OperatorBatches expects u \(count"):
        lux.OperatorBatches(*arrays)
