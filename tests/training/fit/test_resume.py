import signal
import subprocess
import sys

import numpy as np
import optax
import pytest

import luxpy as lux
from tests.helpers import ROOT, assert_identical, start
from tests.training.fit import resume_job
from tests.training.fit.test_fit import ADAM, BATCHES, MSE, Unsized, X, Y, draw, model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "job.safetensors"


@pytest.fixture(scope="module")
def run():
    return start(model(), ADAM)


def assert_same_end(got, want):
    def contents(run, history):
        return run, history.loss, history.aux, history.validation, history.validation_steps

    assert_identical(contents(*got), contents(*want))
    assert got[1].stop_reason == want[1].stop_reason


@pytest.mark.parametrize(("optimizer", "name", "step"), [("adam", "SIGKILL", 21), ("lbfgs", "SIGINT", 18)])
def test_a_killed_job_resumes_in_another_process_to_the_same_bits(path, optimizer, name, step):
    command = [sys.executable, "-m", resume_job.__name__, path, optimizer, name]
    killed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert killed.returncode == -getattr(signal, name), killed.stderr
    assert ("KeyboardInterrupt" in killed.stderr) == (name == "SIGINT")
    assert lux.load(path)["run"]["step"] == step
    unbroken = resume_job.train(optimizer)
    assert unbroken[1].stop_reason == "patience"
    assert_same_end(resume_job.train(optimizer, checkpoint=path, resume=True), unbroken)
    assert_same_end(resume_job.train(optimizer, checkpoint=path, resume=True), unbroken)  # once over, it stays over
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def with_aux(model, params, state, batch):
    y, state = model(batch[0], params, state)
    return MSE(y, batch[1]), state, {"mean": y.mean(0)}


def interrupt_at(step):
    def callback(run, history):
        if run.step == step:
            raise KeyboardInterrupt

    return callback


@pytest.mark.parametrize("step", [4, 6, 12])
@pytest.mark.parametrize(
    ("data", "length"),
    [
        (lambda: draw, {"steps": 12}),
        (lambda: BATCHES, {"epochs": 4}),
        (Unsized, {"epochs": 4}),
        (lambda: iter(BATCHES * 4), {"steps": 12}),
        (lambda: iter(BATCHES * 4), {"epochs": 1}),
    ],
)
def test_every_kind_of_data_resumes_where_ctrl_c_stopped_it(run, path, data, length, step):
    options = {"validation": (X, Y), "evaluate_every": 2, **length}
    with pytest.raises(KeyboardInterrupt) as caught:
        lux.fit(run, with_aux, data(), checkpoint=str(path), callbacks=[interrupt_at(step)], **options)
    assert caught.value.run.step == len(caught.value.history.loss) == step
    resumed = lux.fit(run, with_aux, data(), checkpoint=path, resume=True, **options)
    assert_same_end(resumed, lux.fit(run, with_aux, data(), **options))


def test_a_finished_run_can_be_made_longer(run, path):
    first, _ = lux.fit(run, MSE, draw, steps=3, checkpoint=path, resume=True)
    assert_same_end(lux.fit(run, MSE, draw, steps=5, checkpoint=path, resume=True), lux.fit(run, MSE, draw, steps=5))
    assert_same_end(lux.fit(first, MSE, draw, steps=5, checkpoint=path, resume=True), lux.fit(run, MSE, draw, steps=8))
    with pytest.raises(lux.CheckpointError, match="it is at step 8"):
        lux.fit(run, MSE, draw, steps=5, checkpoint=path, resume=True)


def test_a_run_that_a_callback_stopped_stays_stopped(run, path):
    options = {"steps": 9, "evaluate_every": 2, "checkpoint": path, "resume": True}
    stopped = lux.fit(run, MSE, draw, callbacks=[lambda run, history: run.step == 4], **options)
    assert_same_end(lux.fit(run, MSE, draw, **options), stopped)


def test_divergence_leaves_the_last_good_checkpoint(run, path):
    with pytest.raises(lux.DivergenceError):
        lux.fit(run, MSE, [*BATCHES, (X * np.nan, Y)], epochs=1, checkpoint=path, checkpoint_every=2)
    saved = lux.load(path, like={"run": run, "best": ..., "standing": ..., "history": ...})
    assert_identical(saved["run"], lux.fit(run, MSE, BATCHES, steps=2)[0])


def test_a_file_that_does_not_belong_is_left_alone(run, path):
    later, _ = lux.fit(run, MSE, draw, steps=4)
    lux.fit(run, MSE, draw, steps=2, checkpoint=path)
    before = path.read_bytes()
    for other, resume, message in [
        (run, False, "resume=True"),
        (start(model(), optax.sgd(0.1)), True, "opt_state"),
        (later, True, "include the run's step 4"),
    ]:
        with pytest.raises(lux.CheckpointError, match=message):
            lux.fit(other, MSE, draw, steps=9, checkpoint=path, resume=resume)
    assert path.read_bytes() == before
    with pytest.raises(lux.CheckpointError, match="writable"):
        lux.fit(run, MSE, draw, steps=9, checkpoint=path / "below a file")
    lux.save(path, run)
    with pytest.raises(lux.CheckpointError, match=r"lux\.save wrote it"):
        lux.fit(run, MSE, draw, steps=9, checkpoint=path, resume=True)


@pytest.mark.parametrize("option", [{"resume": True}, {"checkpoint_every": 5}])
def test_options_need_a_checkpoint(run, option):
    with pytest.raises(lux.ArgumentError, match="Pass `checkpoint`"):
        lux.fit(run, MSE, draw, steps=1, **option)


def test_a_save_that_fails_does_not_lose_the_run(run, path):
    def block_the_path(run, history):
        path.mkdir(parents=True)

    with pytest.raises(lux.CheckpointError) as caught:
        lux.fit(run, MSE, draw, steps=3, checkpoint=path, callbacks=[block_the_path])
    assert_same_end((caught.value.run, caught.value.history), lux.fit(run, MSE, draw, steps=3))


def test_resuming_without_patience_gives_the_last_run_and_new_metrics_line_up(run, path):
    options = {"validation": (X, Y), "evaluate_every": 2, "checkpoint": path, "resume": True}
    lux.fit(run, MSE, draw, steps=4, patience=5, metrics={"old": MSE}, **options)
    last, history = lux.fit(run, MSE, draw, steps=6, metrics={"new": MSE}, **options)
    assert last.step == 6
    assert np.isnan([history.validation["old"], history.validation["new"]]).tolist() == [[0, 0, 0, 1], [1, 1, 1, 0]]


def test_a_metric_with_a_value_a_channel_is_kept_and_resumed(run, path):
    options = {"validation": (X, Y), "metrics": {"rmse": lambda p, t: np.sqrt(((p - t) ** 2).mean(axis=0))}}
    lux.fit(run, MSE, (X, Y), steps=1, checkpoint=path, **options)
    trained, history = lux.fit(run, MSE, (X, Y), steps=2, checkpoint=path, resume=True, **options)
    errors = lux.predict(trained.model, X, trained.params, trained.state) - Y
    assert history.validation["rmse"].shape == (2, 2)
    np.testing.assert_allclose(history.validation["rmse"][1], np.sqrt((errors**2).mean(axis=0)), rtol=1e-5)


def test_loading_a_fit_checkpoint_like_a_run_says_where_the_run_is(run, path):
    lux.fit(run, MSE, (X, Y), steps=1, checkpoint=path)
    with pytest.raises(lux.CheckpointError, match=r"only its entry 'run' does") as caught:
        lux.load(path, run)
    assert "{'run': like, 'best': ..., 'standing': ..., 'history': ...}" in str(caught.value)
    with pytest.raises(lux.StructureError, match=r"expects `params` to be a dict with keys \['layer_1'"):
        lux.predict(run.model, X, lux.load(path), run.state)
