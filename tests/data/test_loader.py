import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import luxpy as lux


@given(samples=st.integers(1, 40), size=st.integers(1, 50), shuffle=st.booleans(), seed=st.integers(0, 2**40))
def test_each_pass_has_every_sample_once_with_its_target(samples, size, shuffle, seed):
    x = np.arange(samples)
    loader = lux.DataLoader({"x": x, "more": (-x, lux.Shared(np.ones(77)))}, size, shuffle=shuffle, seed=seed)
    for _ in range(2):
        batches = list(loader)
        assert len(batches) == len(loader) == -(-samples // size)
        assert sorted(np.concatenate([batch["x"] for batch in batches])) == list(x)
        assert all((batch["x"] == -batch["more"][0]).all() and batch["more"][1].shape == (77,) for batch in batches)


@pytest.mark.parametrize("samples", [20, 20_000])
def test_the_order_changes_with_the_pass_and_the_seed_and_with_nothing_else(samples):
    def passes(seed):
        loader = lux.DataLoader(np.arange(samples), shuffle=True, seed=seed)
        return [tuple(next(iter(loader))) for _ in range(3)]

    assert passes(0) == passes(0)
    assert len({*passes(0), *passes(1)}) == 6


def test_drop_last_leaves_out_the_short_batch():
    assert [batch.tolist() for batch in lux.DataLoader([1, 2, 3, 4, 5], 2, drop_last=True)] == [[1, 2], [3, 4]]


def test_padded_sequences_and_lists_of_rows_are_cut():
    sequences = lux.Padded.from_sequences([np.ones((n, 2)) for n in (3, 1, 2)])
    (first, _), (last, rows) = lux.DataLoader((sequences, [np.zeros(4), np.ones(4), np.full(4, 2)]), 2)
    assert (first.lengths.tolist(), last.lengths.tolist(), rows.tolist()) == ([3, 1], [2], [[2] * 4])


def test_a_memory_map_is_not_read_until_it_is_cut(tmp_path):
    data = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (4, 2))
    loader = lux.DataLoader(data, 4)
    data[:] = 5
    assert next(iter(loader)).sum() == 40


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (((np.ones((64, 3)), np.ones((10, 1))),), {}, r"\(64, 3\) at \[0\], \(10, 1\) at \[1\].*Shared"),
        (((np.ones(3), 2.0),), {}, "Shared"),
        ((lux.Shared(np.ones(3)),), {}, "got none"),
        ((np.ones((0, 3)),), {}, "at least one sample"),
        ((np.ones(3), 0), {}, "at least 1"),
        ((np.ones(3), np.ones(3)), {}, "an integer for `batch_size`"),
        ((np.ones(3), 4), {"drop_last": True}, "one whole batch"),
        (([np.ones((3, 2)), np.ones((3, 2))],), {}, r"Pass a tuple such as \(x, target\)"),
        (([np.ones(3), np.ones(3)],), {}, r"Pass a tuple such as \(x, target\)"),
        ((np.array(["a", "b"]),), {}, "expects numbers"),
        (([[1.0, 2.0], [3.0]],), {}, "from_sequences"),
    ],
)
def test_bad_data_is_named(arguments, options, message):
    with pytest.raises(lux.LuxError, match=f"DataLoader .*{message}|DataLoader {message}"):
        lux.DataLoader(*arguments, **options)


def test_an_open_npz_file_is_cut_as_a_dict(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.arange(5), y=-np.arange(5))
    with np.load(tmp_path / "data.npz") as file:
        loader = lux.DataLoader(file, 3)
    assert [batch["y"].tolist() for batch in loader] == [[0, -1, -2], [-3, -4]]
