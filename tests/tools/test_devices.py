import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from tests.helpers import assert_identical, has_gpu


def test_a_move_keeps_dtypes_and_warns_where_it_cannot():
    tree = {"w": np.ones(2, np.float16), "n": np.int8(3), "key": jax.random.key(0), "mode": lux.Mode()}
    moved = lux.cpu_device()(tree)
    assert_identical(moved, tree)
    assert moved["w"].devices() == {jax.devices("cpu")[0]}
    with pytest.warns(UserWarning, match=r"lux\.f32.*jax_enable_x64"):
        lux.cpu_device()(np.ones(2))
    with jax.enable_x64():
        assert lux.cpu_device()(np.ones(2)).dtype == jnp.float64


def test_without_a_gpu_it_warns_once_or_raises():
    if has_gpu():
        pytest.skip("there is a GPU")
    lux.tools.devices._warn_of_no_gpu.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert lux.gpu_device() == lux.gpu_device() == lux.cpu_device()
    assert len(caught) == 1
    assert caught[0].filename == __file__
    with pytest.raises(lux.DeviceError, match="cuda12"):
        lux.gpu_device(required=True)
