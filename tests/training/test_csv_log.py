"""What `CSVLog` writes, as the csv module reads it."""

import concurrent.futures
import copy
import csv
import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import luxpy as lux

RUN = lux.TrainState.create(None, 0.0, {}, optax.sgd(0.1))


def objective(model, params, state, goal):
    return (params - goal) ** 2, state, {"=1+1": params, "pair": jnp.stack([params, -params])}


def train(path, steps, run=RUN, goal=1.0, callbacks=(), **options):
    log = path if isinstance(path, lux.CSVLog) else lux.CSVLog(path)
    return lux.fit(run, objective, goal, steps=steps, evaluate_every=2, callbacks=[log, *callbacks], **options)


def column(path, name):
    with open(path, newline="", encoding="utf-8") as file:
        return [float(row[name]) if row[name] else None for row in csv.DictReader(file)]


def test_the_rows_hold_the_history_and_every_name_starts_with_a_letter(tmp_path):
    path, odd = tmp_path / "new" / "log.csv", '@a,"b"\nε'
    _, history = train(str(path), 5, validation=0.5, evaluate=lambda run: {odd: run.step})
    with open(path, newline="", encoding="utf-8") as file:
        header = next(csv.reader(file))
    assert header == [
        "step",
        "loss",
        "aux_=1+1",
        "aux_pair[0]",
        "aux_pair[1]",
        "val_loss",
        f"val_{odd}",
        "val_=1+1",
        "run_id",
    ]
    assert column(path, "step") == column(path, f"val_{odd}") == [2, 4, 5]
    assert column(path, "loss") == history.loss[[1, 3, 4]].tolist()
    assert column(path, "aux_pair[1]") == history.aux["pair"][[1, 3, 4], 1].tolist()
    assert column(path, "val_loss") == history.validation["loss"].tolist()


def test_a_job_that_was_killed_after_its_last_checkpoint_replaces_its_own_rows_only(tmp_path):
    log, file, older = tmp_path / "log.csv", tmp_path / "job", tmp_path / "older"
    train(log, 4, checkpoint=file)
    shutil.copy(file, older)
    train(log, 8, checkpoint=file, resume=True)
    train(log, 6, checkpoint=tmp_path / "twin", resume=True)  # another training, with the very same losses
    log.write_bytes(log.read_bytes() + b"10,0.0")  # a row that was cut off
    _, history = train(log, 10, checkpoint=older, resume=True)
    assert column(log, "step") == [2, 4, 2, 4, 6, 6, 8, 10]
    assert column(log, "loss") == history.loss[[1, 3, 1, 3, 5, 5, 7, 9]].tolist()
    job, _, twin, *_ = column(log, "run_id")
    assert job != twin
    assert column(log, "run_id") == [job] * 2 + [twin] * 3 + [job] * 3


def test_a_training_that_takes_a_checkpoint_over_keeps_the_rows_of_its_owner(tmp_path):
    log = tmp_path / "log.csv"
    train(log, 2, checkpoint=tmp_path / "job")
    shutil.copy(tmp_path / "job", tmp_path / "copy")
    train(log, 6, checkpoint=tmp_path / "job", resume=True)
    train(log, 4, goal=3.0, checkpoint=tmp_path / "copy", resume="anyway")
    assert column(log, "step") == [2, 4, 6, 4]


def test_rows_without_an_id_stay_and_a_large_metric_is_written_whole(tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("step,loss\n2,1.0\n4,0.5\n")
    train(log, 2, evaluate=lambda run: {"recall": np.arange(300)}, checkpoint=tmp_path / "job", resume=True)
    assert (column(log, "step"), column(log, "val_recall[299]")) == ([2, 4, 2], [None, None, 299])


def test_a_resume_with_the_same_log_after_an_error_repeats_no_row(tmp_path):
    def fail(run, history):
        if run.step == 4:
            raise KeyboardInterrupt

    log, options = lux.CSVLog(tmp_path / "log.csv"), {"checkpoint": tmp_path / "job", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        train(log, 6, callbacks=[fail], **options)
    train(log, 6, **options)
    assert column(tmp_path / "log.csv", "step") == [2, 4, 6]


def test_another_training_adds_its_rows_and_columns(tmp_path):
    path = tmp_path / "log.csv"
    run, _ = train(path, 4)
    train(path, 2, run, evaluate=lambda run: {"new": 7})
    train(path, 4, goal=3.0)
    assert column(path, "step") == [2, 4, 6, 2, 4]
    assert column(path, "val_new") == [None, None, 7, None, None]


def test_a_file_with_other_contents_is_left_alone(tmp_path):
    path = tmp_path / "data.csv"
    for content in b"x,y\n1,2\n", b"no line end", np.arange(99).tobytes():
        path.write_bytes(content)
        with pytest.raises(lux.ArgumentError, match="CSVLog expects a new file or a file that a CSVLog wrote"):
            lux.CSVLog(path)
        assert path.read_bytes() == content
    with pytest.raises(lux.ArgumentError, match="is a folder"):
        lux.CSVLog(tmp_path)


def test_a_second_training_with_the_same_losses_keeps_the_rows_of_the_first(tmp_path):
    for validation in (0.5, 0.7):
        train(tmp_path / "log.csv", 4, validation=validation)
    assert column(tmp_path / "log.csv", "step") == [2, 4, 2, 4]


def test_branches_from_one_checkpoint_keep_their_rows(tmp_path):
    log = tmp_path / "log.csv"
    train(log, 2, checkpoint=tmp_path / "job")
    for rate in "0.2", "0.3":
        run = RUN.replace(optimizer=optax.sgd(float(rate)))
        train(log, 4, run, checkpoint=shutil.copy(tmp_path / "job", tmp_path / rate), resume=True)
    assert column(log, "step") == [2, 4, 4]


def test_trainings_that_write_at_the_same_time_lose_no_row(tmp_path):
    _, history = lux.fit(RUN, objective, 1.0, steps=1)

    def first_row(number):
        other = copy.copy(history)
        other._id = number
        lux.CSVLog(tmp_path / "log.csv")(RUN, other)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(first_row, range(40)))
    assert sorted(column(tmp_path / "log.csv", "run_id")) == list(range(40))
