"""Every function takes the arrays that users have, and gives the result of the plain array."""

import collections

import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import netCDF4
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.io
import zarr

import luxpy as lux
from luxpy.diffeq import solve
from tests.helpers import assert_close, normal, start

MSE = lux.MSELoss()
RUN = start(lux.Dense(3, 3), optax.sgd(0.1))
X = np.column_stack([normal(12), np.arange(12) % 5, np.arange(12) % 2]).astype(np.float32)
IS_MISSING = np.arange(36).reshape(12, 3) % 7 == 1


def fitted(data, **options):
    run, history = lux.fit(RUN, MSE, data, steps=2, **options)
    return run.params, history.validation


def with_least_squares(x):
    return lux.least_squares([(lambda mean, rows: rows - mean, x)], np.zeros(3), maxiters=3).params


USES = {
    "fit": lambda x: fitted((x, x), validation=(x, x)),
    "list of batches": lambda x: fitted([(x, x)], validation=[(x, x)] * 2),
    "DataLoader": lambda x: fitted(lux.DataLoader((x, x), 6, shuffle=True)),
    "OperatorBatches": lambda x: lux.OperatorBatches(x, np.ones((3, 1)), x)(jnp.zeros(2, np.uint32)),
    "predict": lambda x: lux.predict(RUN.model, x, RUN.params, {}, batch_size=6),
    "loss": lambda x: MSE(X + 1, x),
    "Padded": lambda x: lux.Padded(x, mask=np.ones(12, bool)).values,
    "least_squares": with_least_squares,
    "solve": lambda x: solve(lambda u, p, t: -p * u, x, (0, 1), x, solver="tsit5").u,
}


@pytest.fixture
def netcdf4(tmp_path):
    """Return a function that puts an array in a compressed netCDF4 variable."""
    with netCDF4.Dataset(tmp_path / "new.nc", "w") as file:

        def put(array, kind=netCDF4.Variable, chunk=5, dtype="f4"):
            name = f"x{len(file.dimensions)}"
            axes = [file.createDimension(f"{name}_{axis}", size) for axis, size in enumerate(array.shape)]
            variable = kind(file, name, dtype, axes, compression="zlib", chunksizes=(chunk, *array.shape[1:]))
            variable[:] = array
            return variable

        yield put


def netcdf3(path, array):
    with scipy.io.netcdf_file(path, "w") as file:
        for axis, size in enumerate(array.shape):
            file.createDimension(str(axis), size)
        file.createVariable("x", "f", tuple(file.dimensions))[:] = array
    with scipy.io.netcdf_file(path, mmap=False) as file:
        return file.variables["x"]


@pytest.mark.parametrize("use", USES)
def test_arrays_as_users_have_them_give_the_result_of_the_plain_array(use, netcdf4, tmp_path):
    expected = USES[use](X)
    for x in [
        pd.DataFrame(X).astype({0: float, 1: int, 2: bool}),
        pd.DataFrame(X).astype({0: "Float32", 1: "Int64", 2: "boolean"}),
        X.astype(">f8"),
        np.ma.masked_equal(X, -999),
        netcdf4(X),
        netcdf3(tmp_path / "old.nc", X),
    ]:
        assert_close(USES[use](x), expected)


def with_gaps(netcdf4):
    masked = np.ma.array(np.where(IS_MISSING, -999, X), mask=IS_MISSING)
    return [masked, netcdf4(masked), pd.DataFrame(X).astype("Float64").mask(IS_MISSING), masked.tolist()]


@pytest.mark.parametrize("use", USES)
def test_no_fill_value_is_read(use, netcdf4):
    for x in with_gaps(netcdf4):
        with pytest.raises(lux.DTypeError, match="missing or masked entries"):
            USES[use](x)


@pytest.mark.parametrize("nest", [list, collections.deque, lambda rows: [tuple(rows)], lambda rows: [list(rows[0])]])
def test_no_fill_value_is_read_inside_a_list(nest, netcdf4):
    with pytest.raises(lux.DTypeError, match="missing or masked entries"):
        lux.Padded(list(nest(with_gaps(netcdf4)[0])), mask=[True])


def test_statistics_leave_out_missing_values(netcdf4):
    with_nan = np.where(IS_MISSING, np.nan, X)
    masked, *others = with_gaps(netcdf4)
    for x in [masked, list(masked), *others, with_nan, lux.Padded(masked.data, mask=~IS_MISSING)]:
        state = lux.setup(0, lux.Standardize.from_data(x, 3))[1]
        assert_close(state, {"mean": np.nanmean(with_nan, 0), "std": np.nanstd(with_nan, 0)})
    counts = netcdf4(masked[:, 1:], dtype="i2")
    assert_close(lux.Standardize.from_data(counts, 2).mean.numbers(), np.nanmean(with_nan[:, 1:], 0))
    with pytest.raises(lux.ArgumentError, match=r"feature at \[1\], but all are missing"):
        lux.Standardize.from_data([[1.0, None], [2.0, None]], 2)


def test_statistics_of_a_feature_that_begins_late_in_a_large_array():
    x = 1e6 + normal(400_000, 3, dtype=np.float64)
    x[:300_000, 1], x[100_000:, 2] = np.nan, np.nan
    layer = lux.Standardize.from_data(x, 3)
    np.testing.assert_allclose(layer.mean.numbers() - 1e6, np.nanmean(x - 1e6, 0), atol=1e-9)
    np.testing.assert_allclose(layer.std.numbers(), np.nanstd(x - 1e6, 0), rtol=1e-9)


@hypothesis.given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_statistics_of_padded_sequences_are_those_of_their_real_steps(lengths):
    sequences = [5 + normal(length + 1, 2, seed=seed) for seed, length in enumerate(lengths)]
    layer = lux.Standardize.from_data(lux.Padded.from_sequences(sequences), 2)
    steps = np.vstack(sequences)
    assert_close((layer.mean.numbers(), layer.std.numbers()), (steps.mean(0), steps.std(0)))


def test_julian_dates_are_refused_in_float32_and_right_in_float64(x64):
    dates = 2459000.5 + np.linspace(0, 0.3, 20)[:, None]
    layer = lux.Standardize.from_data(dates, 1)
    with pytest.raises(lux.DTypeError, match=r"float32 can resolve.*Subtract the offset"):
        lux.setup(0, layer)
    y = lux.predict(layer, dates, *lux.setup(0, layer, dtype=np.float64))
    assert_close(y, (dates - dates.mean()) / dates.std(), 1e-7)


def test_a_column_that_holds_no_numbers_is_named():
    for column in ["1.5", "2"], pd.to_datetime(["2020", "2021"]), pd.to_timedelta([1, 2]):
        with pytest.raises(lux.DTypeError, match="expects numbers"):
            MSE(np.ones((2, 2)), pd.DataFrame({"a": [1.0, 2.0], "b": column}))


def test_a_list_that_holds_itself_is_refused():
    endless = []
    endless += [endless, endless]
    with pytest.raises(lux.ShapeError):
        MSE(endless, 0.0)


def test_times_may_be_of_any_kind(netcdf4, tmp_path):
    times = np.linspace(0, 1, 5)
    series = pd.Series(times, dtype="Float64")
    for saveat in times.astype(">f8"), times.astype(">f4"), series, netcdf4(times), netcdf3(tmp_path / "t.nc", times):
        solution = solve(lambda u, p, t: -u, 1.0, times[[0, -1]].astype(">f8"), saveat=saveat, solver="tsit5")
        assert_close(solution.u, np.exp(-times), 1e-3)


def test_a_netcdf_variable_is_read_by_its_chunks(netcdf4):
    reads = []

    class Counted(netCDF4.Variable):
        def __getitem__(self, rows):
            reads.append(rows.stop - rows.start)
            return super().__getitem__(rows)

    x = normal(400, 2)
    assert_close(lux.predict(lux.NoOp(), netcdf4(x, Counted, 200), {}, {}, batch_size=4), x)
    assert reads == [1, 200, 200]


@pytest.mark.skipif(not hasattr(zarr.Array, "read_chunk_sizes"), reason="this Zarr has only even chunks")
def test_a_zarr_array_may_have_uneven_chunks(tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        x = zarr.create_array(tmp_path / "x", shape=X.shape, dtype=X.dtype, chunks=[[2, 7, 3], [3]])
    x[:] = X
    for use in USES.values():
        assert_close(use(x), use(X))


def test_an_array_that_lists_the_length_of_each_chunk_is_read_in_long_pieces():
    class Uneven:
        shape, chunks, reads = X.shape, ((2, 7, 3), (3,)), []

        def __getitem__(self, rows):
            self.reads.append(rows)
            return X[rows]

    assert_close(np.vstack(list(lux.DataLoader(Uneven(), 1))), X)
    assert len(Uneven.reads) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_operator_batches_take_missing_values_that_their_mask_leaves_out(stream, netcdf4):
    for s in with_gaps(netcdf4):
        batches = lux.OperatorBatches(X, np.ones((3, 1)), s, mask=~IS_MISSING, stream=stream)
        assert_close(MSE(X + 1, batches(jnp.zeros(2, np.uint32))[1]), 1)
