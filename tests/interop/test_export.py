import os
import subprocess
import sys
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import luxpy as lux
from luxpy.interop import export
from tests.helpers import assert_close, normal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "models" / "model.jax"


def exported(model, x, path, **options):
    trees = lux.setup(0, model, **options)
    export(model, x, *trees, path)
    return jax.export.deserialize(bytearray(path.read_bytes())), lambda x: lux.predict(model, x, *trees)


class ByMode(lux.Layer):
    def init_state(self, key, dtype):
        return {"mode": lux.Mode(), "key": key, "shift": jax.random.normal(key, (), dtype)}

    def __call__(self, x, params, state):
        return x * 0 if state["mode"].training else x + state["shift"], state


def test_a_process_without_luxpy_gets_the_same_numbers(path):
    model = lux.Chain(lux.Recurrence(lux.LSTMCell(3, 4)), ByMode(), lux.Dense(4, 2, lux.gelu))
    function, predict = exported(model, normal(2, 5, 3).tolist(), path)
    assert function.platforms == ("cpu", "cuda")
    np.save(path.with_name("x.npy"), x := normal(7, 5, 3))
    script = """
import pathlib, sys, jax, numpy as np
function, x = jax.export.deserialize(bytearray(pathlib.Path("model.jax").read_bytes())), np.load("x.npy")
np.save("y.npy", np.concatenate([function.call(x[:1]), function.call(x[1:])]))
assert "luxpy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=path.parent)
    assert_close(np.load(path.with_name("y.npy")), predict(x))


def test_a_deeponet_takes_any_number_of_functions_and_points(path):
    model = lux.DeepONet(lux.MLP([5, 4]), lux.MLP([2, 4]))
    function, predict = exported(model, (normal(3, 5), lux.Shared(normal(3, 2))), path)
    x = normal(2, 5), normal(9, 2)
    assert_close(function.call(x), predict(x))


@pytest.mark.parametrize(
    ("y", "other_y"),
    [(normal(1, 2), normal(9, 2)), (lux.Shared(normal(1, 2)), normal(9, 2)), (normal(3, 1, 2), normal(2, 9, 2))],
)
def test_an_example_with_one_point_leaves_the_number_of_points_free(y, other_y, path):
    model = lux.Chain(lux.DeepONet(lux.MLP([5, 4]), lux.MLP([2, 4])), lux.tanh)
    function, predict = exported(model, (normal(3, 5), y), path)
    x = normal(2, 5), other_y
    assert_close(function.call(x), predict(x))


def test_a_model_that_drops_the_axis_of_one_point_is_exported_as_it_is(path):
    net = lux.DeepONet(lux.MLP([5, 4]), lux.MLP([2, 4]))
    x = normal(3, 5), lux.Shared(normal(1, 2))
    function, predict = exported(lux.Chain(net, lambda s: s[:, 0] if s.shape[1] == 1 else s), x, path)
    assert_close(function.call((x[0], x[1].array)), predict(x))


def test_an_example_with_one_sample_tells_points_from_the_batch(path):
    model = lux.Chain(lux.DeepONet(lux.MLP([5, 4]), lux.MLP([2, 4])), lux.tanh)
    batch, points = (array.shape[0] for array in exported(model, (normal(1, 5), normal(1, 2)), path)[0].in_avals)
    assert (str(batch), str(points)) == ("batch", "size_1")
    function, _ = exported(lux.WrappedFunction(lambda x: x[0] + x[1]), (normal(1, 2), normal(1, 2)), path)
    assert [str(array.shape[0]) for array in function.in_avals] == ["batch", "batch"]


def test_padded_sequences_go_in_and_out_as_tuples(path):
    model = lux.Recurrence(lux.GRUCell(3, 2), return_sequence=True)
    function, predict = exported(model, lux.Padded(normal(2, 4, 3), [4, 1]), path)
    x = lux.Padded(normal(3, 4, 3), [2, 0, 4])
    assert_close(function.call((x.values, x.mask)), (predict(x).values, x.mask))


class Pair(typing.NamedTuple):
    b: jax.Array
    a: jax.Array


def test_trees_shared_inputs_and_scalars(path):
    model = lux.WrappedFunction(lambda x: {"y": Pair(x["rows"].b @ x["matrix"], x["rows"].a * x["gain"])})
    example = {"rows": Pair(normal(2, 3), np.arange(2)), "matrix": lux.Shared(normal(3, 4)), "gain": 2.0}
    function, _ = exported(model, example, path)
    b, a, matrix = normal(5, 3), np.arange(5), normal(3, 4, seed=1)
    assert_close(function.call({"rows": (b, a), "matrix": matrix, "gain": 3.0}), {"y": (b @ matrix, 3.0 * a)})
    unmarked, _ = exported(model, {**example, "matrix": normal(3, 4)}, path)
    assert_close(unmarked.call({"rows": (b, a), "matrix": matrix, "gain": 3.0}), {"y": (b @ matrix, 3.0 * a)})
    with pytest.raises(lux.ShapeError, match=r"export expects inputs with the same batch size.*lux\.Shared"):
        exported(lux.WrappedFunction(lambda x: x[0].sum() + x[1].sum()), (normal(2), normal(3)), path)


def test_float64_stays_and_products_are_full_precision(path, x64):
    x = normal(2, 3, dtype=np.float64)
    function, predict = exported(lux.Dense(3, 2, lux.tanh), x, path, dtype=jnp.float64)
    assert_close(function.call(x), predict(x), 1e-14)
    assert "HIGHEST" in function.mlir_module()


def test_a_vector_of_weights_on_several_devices_exports_for_one(path):
    script = """
import sys, jax, numpy as np, luxpy as lux, luxpy.interop
jax.config.update("jax_num_cpu_devices", 2)
model, x = lux.Dense(3, 2), np.ones((4, 3))
params, state = lux.setup(0, model)
vector = jax.device_put(lux.ParamVector(params), jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P()))
function = luxpy.interop.export(model, x, vector, state, sys.argv[1])
assert function.nr_devices == 1 and "flax" not in sys.modules
np.testing.assert_allclose(function.call(x), model(x, params, state)[0], 1e-6)
"""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script, path], check=True, env=environment, cwd=f"{lux.__path__[0]}/..")


def test_errors_say_what_to_change_and_write_nothing(path):
    with pytest.raises(lux.ShapeError, match=r"expects 3 features on the last axis, but got shape \(2, 4\)"):
        exported(lux.Dense(3, 1), normal(2, 4), path)
    with pytest.raises(lux.ShapeError, match="symbolic batch size"):
        exported(lux.Dense(3, 1), normal(3), path)
    with pytest.raises(TypeError, match=r"`x.shape\[0\]` instead of `len\(x\)`"):
        exported(lux.WrappedFunction(lambda x: x / len(x)), normal(2), path)
    assert not path.exists()


def test_an_onnx_path_is_refused(tmp_path):
    with pytest.raises(lux.ArgumentError, match="ONNX"):
        lux.interop.export(lux.NoOp(), np.ones(2), {}, {}, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
