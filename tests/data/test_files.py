"""Arrays in files give what the same arrays in memory give, and are read in pieces."""

import itertools
import pathlib
import pickle
import re
import sys
import warnings

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import luxpy as lux
from luxpy.data import files as stored
from tests.helpers import assert_close, assert_identical, normal, start

MSE = lux.MSELoss()
U, Y, S = normal(45, 3), normal(7, 1, seed=1), normal(45, 7, seed=2, dtype=np.float64)
OWN_Y, MASK = normal(45, 7, 1, seed=3), np.arange(7) < np.arange(45)[:, None] % 6 + 1
RUN = start(lux.DeepONet(lux.Dense(3, 4, lux.tanh), lux.Dense(1, 4)), optax.sgd(0.05))
KINDS = ["hdf5", "gzip", "zarr", "memmap", "slices"]


class Slices:
    """A user's array class with no `__array__` and no `len`, which takes only slices and notes their lengths."""

    def __init__(self, array, chunks=None):
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, chunks
        self._array, self.reads = array, []

    def __getitem__(self, rows):
        assert 0 <= rows.start < rows.stop <= self.shape[0]
        self.reads.append(rows.stop - rows.start)
        return self._array[rows].copy()


@pytest.fixture
def store(tmp_path):
    """Return the function that puts an array in a file of a given kind."""
    names = map(str, itertools.count())

    def put(kind, array):
        name, chunks = next(names), (4, *array.shape[1:])
        if kind == "zarr":
            return zarr.create_array(tmp_path / name, data=array, chunks=(16, *array.shape[1:]))
        if kind == "memmap":
            np.save(tmp_path / name, array)
            return np.load(tmp_path / f"{name}.npy", mmap_mode="r")
        if kind == "slices":
            return Slices(array)
        options = {"chunks": chunks, "compression": "gzip"} if kind == "gzip" else {}
        return file.create_dataset(name, data=array, **options)

    with h5py.File(tmp_path / "data.h5", "w") as file:
        yield put


def trained(data, run=RUN, steps=17, **options):
    run, history = lux.fit(run, MSE, data, steps=steps, **options)
    return run.params, history.loss, history.validation


@settings(max_examples=60)
@given(data=st.data(), count=st.integers(1, 60), size=st.integers(1, 20), chunk=st.none() | st.integers(1, 70))
def test_any_rows_and_columns_are_those_that_numpy_picks(data, count, size, chunk):
    array = np.arange(count * 5).reshape(count, 5)
    rows = np.array(data.draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=40)))
    columns = np.random.default_rng(0).integers(0, 5, (len(rows), 2))
    with h5py.File("memory", "w", driver="core", backing_store=False) as file:
        chunks = chunk and (min(chunk, count), 2)
        for source in (Slices(array, chunks), file.create_dataset("a", data=array, chunks=chunks)):
            take = stored.Stored(source).take
            assert_identical(take(rows, batch_size=size), array[rows])
            assert_identical(take(rows, columns, batch_size=size), np.take_along_axis(array[rows], columns, 1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "drop_last": True}], ids=str)
def test_a_loader_gives_the_batches_of_arrays_in_memory(store, kind, options):
    arrays = {"big-endian": U.astype(">f4"), "labels": np.arange(45, dtype=">i8"), "mask": MASK, "wide": S}
    files = {name: store(kind, array) for name, array in arrays.items()}
    got = lux.DataLoader((files, lux.Shared(store(kind, Y))), 8, **options)
    want = lux.DataLoader((arrays, lux.Shared(Y)), 8, **options)
    assert_identical([*got, *got], [*want, *want])


@pytest.mark.parametrize("kind", KINDS)
def test_fit_validation_and_a_resume_have_the_bits_of_arrays_in_memory(store, kind, tmp_path):
    def loader(u):  # the targets stay in memory, on the device
        return lux.DataLoader(((u, lux.Shared(Y)), jnp.asarray(S)), 8, shuffle=True)

    want, data = trained(loader(U), validation=loader(U), steps=18), loader(store(kind, U.astype(">f8")))
    assert_identical(trained(data, validation=data, steps=18), want)
    trained(data, steps=8, checkpoint=tmp_path / "run")
    assert_identical(trained(data, steps=18, checkpoint=tmp_path / "run", resume=True)[:2], want[:2])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("y", [Y, OWN_Y], ids=["shared", "own"])
def test_operator_batches_have_the_bits_of_arrays_on_the_device(store, kind, y, tmp_path):
    y = np.where(MASK[..., None] if y.ndim == 3 else MASK.any(0)[:, None], y, np.nan)
    arrays = U, y, np.where(MASK, S, np.nan), MASK.astype(np.uint8)

    def batches(u, y, s, mask):
        return lux.OperatorBatches(u, y, s, mask=mask, functions=8, points=3)

    resident, data = batches(*arrays), batches(*(store(kind, array) for array in arrays))
    assert not jax.tree.leaves(data)
    want = trained(resident, validation=resident, seed=4)
    assert_identical(trained(data, validation=data, seed=4), want)
    trained(resident, steps=5, seed=4, checkpoint=tmp_path / "run")
    assert_identical(trained(data, seed=4, checkpoint=tmp_path / "run", resume=True)[:2], want[:2])


@pytest.mark.parametrize("sizes", [{}, {"functions": 5}, {"functions": 5, "points": 2}], ids=str)
def test_streamed_operator_batches_are_still_a_function_of_a_key(sizes):
    s, key = lux.Padded(S, mask=MASK), jax.random.key(1)
    want, streamed = (lux.OperatorBatches((U, -U), Y, s, stream=stream, **sizes) for stream in (False, True))
    assert_identical(streamed(key), want(key))
    assert_identical(jax.jit(streamed)(key), want(key))
    assert_identical(pickle.loads(pickle.dumps(streamed))(key), want(key))


def test_a_subclass_of_streamed_operator_batches_keeps_its_own_call():
    class Doubled(lux.OperatorBatches):
        def __call__(self, key, step):
            x, s = super().__call__(key, step)
            return x, 2 * s

    assert_close(
        trained(Doubled(Slices(U), Y, Slices(S), functions=8)), trained(lux.OperatorBatches(U, Y, 2 * S, functions=8))
    )


@pytest.mark.parametrize("make", ["loader", "operator"])
def test_windows_that_end_within_an_epoch_change_nothing(monkeypatch, make):
    def data(u, s):
        if make == "loader":
            return lux.DataLoader(((u, lux.Shared(Y)), s), 4, shuffle=True)
        return lux.OperatorBatches(u, Y, s, functions=4, points=3)

    monkeypatch.setattr(stored, "_WINDOW_BYTES", 1400)  # five batches
    monkeypatch.setattr(stored, "PIECE_BYTES", 300)
    monkeypatch.setattr("luxpy.data.streaming._BATCHES_A_CALL", 3)
    monkeypatch.setattr("luxpy.data.operator_batches.MAX_STEPS", 7)
    files, memory = data(Slices(U, (9, 3)), Slices(S, (9, 7))), data(U, S)
    assert_identical(trained(files, steps=40, validation=files), trained(memory, steps=40, validation=memory))


@pytest.mark.parametrize("kind", KINDS)
def test_standardize_and_predict_give_the_results_of_arrays_in_memory(store, kind):
    assert lux.Standardize.from_data(store(kind, S), 7) == lux.Standardize.from_data(S, 7)
    for y, size in [(Y, 4), (OWN_Y, 4), (Y, None), (Y, 64)]:
        got = lux.predict(RUN.model, (store(kind, U), store(kind, y)), RUN.params, RUN.state, batch_size=size)
        assert_identical(got, lux.predict(RUN.model, (U, y), RUN.params, RUN.state, batch_size=size))


@pytest.mark.parametrize("shape", [(), (3,)])
def test_statistics_from_pieces_are_numpys_despite_an_offset_and_a_trend(shape):
    x = 1e6 + normal(9000, 50, 3, dtype=np.float64) + np.linspace(0, 9, 9000)[:, None, None]
    source = Slices(x)
    layer, axes = lux.Standardize.from_data(source, shape), (0, 1) if shape else None
    np.testing.assert_allclose(layer.mean.numbers() - 1e6, (x - 1e6).mean(axes), rtol=1e-9)
    np.testing.assert_allclose(layer.std.numbers(), (x - 1e6).std(axes), rtol=1e-9)
    assert max(source.reads) < 4500
    x[8000, 0, 0] = np.inf
    with pytest.raises(lux.RangeError, match="finite") as caught:
        lux.Standardize.from_data(source, shape)
    assert sum(map(int, re.search(r"at \[(\d+),.* from row (\d+)", str(caught.value)).groups())) == 8000


def test_predict_reads_in_pieces_without_a_batch_size_unless_the_samples_mix(monkeypatch):
    x, model = normal(3000, 3), lux.Dense(3, 2)
    source, (params, state) = Slices(x), lux.setup(0, model)
    assert_close(lux.predict(model, source, params, state), x @ params["weight"] + params["bias"])
    assert max(source.reads) == 1024
    centred = lux.Chain(lambda x: x - x.mean(0))
    monkeypatch.setattr(sys.modules["luxpy.tools.predict"], "PIECE_BYTES", 1000)
    with pytest.warns(UserWarning, match="computes the whole input at once"):
        assert_close(lux.predict(centred, source, *lux.setup(0, centred)), x - x.mean(0))


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_reads_each_row_once_and_each_chunk_once(shuffle):
    plain, chunked = Slices(normal(400, 2)), Slices(normal(400, 2), (50, 2))
    for source in (plain, chunked):
        loader = lux.DataLoader(source, 10, shuffle=shuffle)
        assert source.reads.pop() == 1
        assert len(list(loader)) == 40
    assert (sum(plain.reads), max(plain.reads) <= 10) == (400, True)
    assert chunked.reads == [50] * 8


def test_predict_reads_each_chunk_once_although_it_cuts_the_points():
    u = Slices(U, (15, 3))
    lux.predict(RUN.model, (u, Y), RUN.params, RUN.state, batch_size=3)
    assert u.reads == [1, 15, 15, 15]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_pages_of_a_memory_map_do_not_stay_in_the_process(store):
    array = store("memmap", np.ones((8192, 1024), np.float32))
    assert sum(batch.sum() for batch in lux.DataLoader(array, 2048, shuffle=True)) == array.size
    maps = pathlib.Path("/proc/self/smaps").read_text()
    assert int(re.search(rf"{re.escape(str(array.filename))}.*?Rss: +(\d+)", maps, re.DOTALL)[1]) < 4096


@pytest.mark.parametrize("mode", ["c", "r+"])
def test_changes_to_a_memory_map_are_kept(store, mode):
    array = np.load(store("memmap", U).filename, mmap_mode=mode)
    array[:] = S[:, :3]
    for view in (array, np.asarray(array)[::-2, 1:], array.T):
        assert_identical(
            list(lux.DataLoader(view, 4, shuffle=True)), list(lux.DataLoader(view.copy(), 4, shuffle=True))
        )
    np.testing.assert_array_equal(array, np.float32(S[:, :3]))


def test_a_closed_file_is_named_unless_it_was_read_before(tmp_path):
    with h5py.File(tmp_path / "closed.h5", "w") as file:
        file.update(u=U, s=S)
        u, s, whole_file = file["u"], file["s"], lux.DataLoader(file, 8)
        assert_identical(next(iter(whole_file)), {"u": U[:8], "s": S[:8]})
        lazy, kept = (
            (lux.DataLoader(((u, lux.Shared(Y)), s), 8, stream=stream), lux.OperatorBatches(u, Y, s, stream=stream))
            for stream in (None, False)
        )
    for use in [
        lambda: list(whole_file),
        lambda: trained(lazy[0]),
        lambda: trained(lazy[1]),
        lambda: trained(((u, Y), s)),
        lambda: lux.DataLoader(u),
        lambda: lux.OperatorBatches(u, Y, s),
        lambda: lux.Standardize.from_data(u, 3),
        lambda: lux.predict(RUN.model, (u, Y), RUN.params, RUN.state),
    ]:
        with pytest.raises(lux.LuxError, match=r"^\S+ expects .* closed .* Keep the file open"):
            use()
    assert_identical(trained(kept[0]), trained(lux.DataLoader(((U, lux.Shared(Y)), S), 8)))
    assert_identical(trained(kept[1]), trained(lux.OperatorBatches(U, Y, S)))


def test_a_failed_read_keeps_the_steps_before_it():
    class Failing(Slices):
        def __getitem__(self, rows):
            if rows.stop > 40:
                raise OSError("bad sector")
            return super().__getitem__(rows)

    with pytest.raises(OSError, match="bad sector") as caught:
        trained(lux.DataLoader(((Failing(U), lux.Shared(Y)), S), 8))
    steps = int(caught.value.run.step)
    assert 0 < steps <= 5
    assert_identical(caught.value.run.params, trained(lux.DataLoader(((U, lux.Shared(Y)), S), 8), steps=steps)[0])


def test_bad_contents_are_refused_when_they_are_read(store):
    shrunk, changed = Slices(U), Slices(U)
    loaders = [lux.DataLoader(source, 8, shuffle=True) for source in (shrunk, changed)]
    shrunk._array, changed._array = U[:30], U.astype(np.int32)
    for data, message in [
        (lambda: loaders[0], "do not resize"),
        (lambda: loaders[1], "one dtype"),
        (lambda: lux.DataLoader(store("hdf5", np.array([1, 2**40])), 1), "fit int32"),
        (lambda: lux.DataLoader(store("hdf5", np.array([b"a", b"b"]))), "expects numbers"),
        (lambda: lux.DataLoader(store("hdf5", np.ones((0, 2)))), "at least one sample"),
        (lambda: lux.DataLoader(Slices(np.ma.masked_equal(np.arange(9), 5)), 2, shuffle=True), "masked entries"),
        (lambda: lux.OperatorBatches(U, Y, S, mask=Slices(2 * MASK)), "a boolean mask"),
        (lambda: lux.OperatorBatches(U, Y, S, mask=Slices(MASK.T)), "`mask` of shape"),
        (lambda: lux.OperatorBatches(Slices(U[:9]), Y, S), r"expects u \(count"),
    ]:
        with pytest.raises(lux.LuxError, match=message):
            list(data())


def test_a_users_class_is_read_whole_wherever_an_hdf5_array_is():
    with warnings.catch_warnings(action="error"):
        assert_identical(trained(((Slices(U), Slices(Y)), Slices(S))), trained(((U, Y), S)))
    assert_identical(lux.Padded(Slices(S), mask=Slices(MASK)), lux.Padded(S, mask=MASK))


def test_the_order_of_many_samples_is_that_of_the_first_release():
    count = 2**20 + 1
    order = np.random.default_rng([3, 0]).permuted(np.broadcast_to(np.arange(count), (1, count)), axis=1)[0]
    assert_identical(next(iter(lux.DataLoader(np.arange(count), 99, shuffle=True, seed=3))), order[:99])


def test_a_list_of_memory_maps_is_stacked(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(6.0).reshape(2, 3))
    rows = list(np.load(tmp_path / "x.npy", mmap_mode="r"))
    np.testing.assert_equal(next(iter(lux.DataLoader((rows, [0, 1]))))[0], np.arange(6.0).reshape(2, 3))


def test_operator_batches_read_a_memory_map_beside_a_traced_array(tmp_path):
    np.save(tmp_path / "s.npy", np.ones((3, 4)))
    s = np.load(tmp_path / "s.npy", mmap_mode="r")
    _, target = jax.jit(lambda u: lux.OperatorBatches(u, np.ones((4, 1)), s)(jax.random.key(0)))(np.ones((3, 2)))
    assert (target == s).all()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("shape", [(6,), (6, 4, 2)])
def test_operator_batches_refuse_a_mask_that_is_not_over_the_points(stream, shape):
    with pytest.raises(lux.ShapeError, match="one entry for each point"):
        lux.OperatorBatches(
            np.ones((6, 3)), np.ones((4, 2)), np.ones((6, 4, 2)), mask=np.ones(shape, bool), stream=stream
        )


def test_a_group_is_named(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file, pytest.raises(lux.StructureError, match="Pass the arrays in it"):
        lux.DataLoader((file, np.ones(3)))
