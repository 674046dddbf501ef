"""Writing the checkpoint of `fit`, and reading it to resume a training."""

import math
import os
import time
from typing import Any, NamedTuple

import jax

from luxpy.backend.leaves import numbers_of
from luxpy.checkpoint import load, load_metadata, save
from luxpy.checkpoint.atomic import check_path
from luxpy.core.dtypes import with_firm_dtypes
from luxpy.core.errors import CheckpointError, warn
from luxpy.core.trees import Tree
from luxpy.data.placement import Placement, checksum
from luxpy.training import optimizers
from luxpy.training.history import History
from luxpy.training.step import TrainState

_SECONDS_BETWEEN_SAVES = 60
_MOST_TIME_SPENT_SAVING = 0.05  # as a fraction of the total time


class Standing(NamedTuple):
    """The progress of a call of `fit`. Together with the history, it determines how the training continues.

    Attributes:
        run: The current run.
        best: With `patience`, the run that had the best monitored value.
        best_loss: That value, negated if higher is better.
        stale: The number of evaluations since the best run.
        evaluation_due: Whether `run` must be evaluated before the next step.
        is_evaluated: Whether `run` has been evaluated. The end of an iterable's epoch may be found only after an
            evaluation at the same step, and must not cause a second evaluation.
        rebuilt_at: The step at which a callback last replaced the model or the optimizer. A checkpoint stores neither.
    """

    run: TrainState
    best: TrainState | None = None
    best_loss: float = math.inf
    stale: int = 0
    evaluation_due: bool = False
    is_evaluated: bool = True
    rebuilt_at: int | None = None

    def without_best(self) -> "Standing":
        """Forget the best run so far."""
        return self._replace(best=None, best_loss=math.inf, stale=0)


class Checkpoint:
    """The checkpoint file of one call of `fit`. If several hosts train together, only the first host writes it.

    `settings` describes the arguments that should stay the same after a resume, and that the saved arrays do not show.
    """

    def __init__(self, path: Any, settings: dict[str, str], placement: Placement) -> None:
        self._path = check_path(path)
        self._settings = settings
        self._placement = placement
        self._due_at = time.monotonic() + _SECONDS_BETWEEN_SAVES
        self._start: dict[str, Any] = {}  # describes the run that the user passed to `fit`

    def open(self, run: TrainState, *, resume: bool) -> tuple[Standing, History] | None:
        """Return the saved standing and history, or None if the file does not exist yet. `run` is the run passed in."""
        exists = self._path.exists()
        self._start = _start_of(run)
        if len(set(self._placement.from_every_host(exists))) > 1:
            raise self._error(
                "to exist on all hosts or on none, but only some hosts have it",
                "Pass a path on a file system that all hosts share.",
            )
        if not exists:
            self._check_writable()
            return None
        if not resume:
            raise self._error(
                "to be a new file, but it exists", "Pass `resume=True` to continue from it, or pass another path."
            )

        metadata = self._read_metadata()
        rebuilt_at = metadata.get("rebuilt_at")
        if rebuilt_at is not None and int(run.step) < rebuilt_at:
            raise self._error(
                "to match this run's model and optimizer, but a callback replaced the model or the optimizer at step "
                f"{rebuilt_at}",
                "A checkpoint holds only arrays. Build a run with the new model and optimizer, use it in `like` to "
                "read the saved run with lux.load, and pass the loaded run to fit. It is simpler to give each stage "
                "its own call of fit and its own checkpoint.",
            )
        # `...` accepts any saved value, since a callback may have set a hyperparameter to a number of another type.
        like = run.replace(opt_state=optimizers.without_hyperparams(run.opt_state, ...))
        like_best = like if metadata["has_best"] else None
        tree = load(self._path, like={"run": like, "best": like_best, "standing": ..., "history": ...})

        saved_settings = {"monitor": "loss"} | metadata["settings"]  # files of version 0.1.0 name no monitor
        changed = [name for name, value in self._settings.items() if saved_settings.get(name, value) != value]
        if changed:
            warn(
                f"fit resumes from {str(self._path)!r} with another {' and '.join(changed)} than the checkpoint was "
                "written with. The result will differ from that of an uninterrupted training."
            )

        tree["standing"].pop("epochs", None)  # only files of version 0.1.0 have it; `catch_up` counts the epochs again
        last = ready_to_train(tree["run"], self._placement)
        best = None if tree["best"] is None else ready_to_train(tree["best"], self._placement)
        standing = Standing(last, best, **tree["standing"])._replace(rebuilt_at=rebuilt_at)
        history = History._from_tree(tree["history"])
        if "monitor" in changed:  # the saved best value measures a different quantity
            standing = standing.without_best()
        if not history.first_step <= int(run.step) <= int(standing.run.step):
            raise self._error(
                f"to include the run's step {run.step}, but it has steps {history.first_step} to {standing.run.step}",
                "Pass a new path for `checkpoint`.",
            )
        self._warn_of_what_is_replaced(run, standing.run, metadata.get("start"))
        return standing, history

    def _check_writable(self) -> None:
        """Raise if the file cannot be created, so that the error comes before the training."""
        folder = next(parent for parent in self._path.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise self._error(f"to be writable, but {str(folder)!r} is not a writable folder", "Pass another path.")

    def _read_metadata(self) -> dict[str, Any]:
        """Return the metadata that `write` has stored in the file."""
        match load_metadata(self._path):
            case {"fit": {"has_best": bool(), "settings": dict()} as metadata}:
                return dict(metadata)
            case _:
                raise self._error(
                    "to come from `fit`, but lux.save wrote it",
                    "Read the file with lux.load, and pass a new path for `checkpoint`.",
                )

    def _warn_of_what_is_replaced(self, given: TrainState, saved: TrainState, start: dict[str, Any] | None) -> None:
        """Warn if the user has changed the run that is passed in, because the saved run replaces it.

        `start` describes the run that was passed in when the file was written. Passing that run again is not a change.
        """
        current = self._start
        in_file = _start_of(saved)
        # The earlier description of a run at the same step, if there is any.
        if start and start["step"] == current["step"]:
            before = start
        elif in_file["step"] == current["step"]:
            before = in_file
        else:
            before = None
        self._start = before or current

        replaced = []
        for name, value in current["hyperparams"].items():
            saved_value = in_file["hyperparams"][name]
            earlier_value = before["hyperparams"].get(name) if before else None
            if value not in (saved_value, earlier_value):
                replaced.append(f"the saved {name} of {saved_value}, and ignores the value {value} in `run`")
        if not replaced and before and before["opt_state"] != current["opt_state"]:
            replaced.append(
                "the saved optimizer state, which may hold a learning_rate, and ignores the optimizer state in `run`"
            )
        is_at_saved_step = current["step"] == in_file["step"] and current["step"] > 0
        if is_at_saved_step and checksum(given.params) != checksum(saved.params):
            replaced.append("the saved params, and ignores the params in `run`")
        for what in replaced:
            warn(
                f"fit resumes from {str(self._path)!r} with {what}. To train from `run` as it is, pass a new path for "
                "`checkpoint`. To change a hyperparameter, set it in `run.opt_state.hyperparams` from a callback."
            )

    def is_due(self) -> bool:
        """Tell whether enough time has passed since the last save. This applies without `checkpoint_every`."""
        return time.monotonic() >= self._due_at

    def write(self, standing: Standing, history: Tree, *, alone: bool = False) -> None:
        """Save the standing and the history. Every host must call this method, unless `alone` is True.

        `alone` is for saving after an error, which other hosts may not have had. This host then waits for no other
        host, and saves nothing if it would need their arrays.
        """
        began = time.monotonic()
        fields = standing._asdict()
        runs = {"run": fields.pop("run"), "best": fields.pop("best")}
        rebuilt_at = fields.pop("rebuilt_at")
        if alone and not self._placement.is_readable():
            return
        runs = self._placement.readable(runs)
        if self._placement.leads():
            metadata = {
                "has_best": standing.best is not None,
                "settings": self._settings,
                "start": self._start,
                "rebuilt_at": rebuilt_at,
            }
            save(self._path, {**runs, "standing": fields, "history": history}, metadata={"fit": metadata})
        if not alone:
            self._placement.from_every_host(True)  # a barrier, so that no host reads the file before it is written
        now = time.monotonic()
        seconds_saving = now - began
        self._due_at = now + max(_SECONDS_BETWEEN_SAVES, seconds_saving / _MOST_TIME_SPENT_SAVING)

    def _error(self, complaint: str, fix: str) -> CheckpointError:
        return CheckpointError(f"expects the checkpoint {str(self._path)!r} {complaint}. {fix}")


def ready_to_train(run: TrainState, placement: Placement) -> TrainState:
    """Return a run whose leaves are JAX arrays on the right devices, with no weak types.

    A user may have written Python numbers into the run, such as a new learning rate.
    """
    if not all(isinstance(leaf, jax.Array) and not jax.typeof(leaf).weak_type for leaf in jax.tree.leaves(run)):
        names = "params", "state", "opt_state", "step"
        run = run.replace(**{name: with_firm_dtypes(getattr(run, name)) for name in names})
    return placement.put_run(run)


def _start_of(run: TrainState) -> dict[str, Any]:
    """Describe a run's step and optimizer state in values that a checkpoint's metadata can hold."""
    hyperparams = {name: str(numbers_of(value)) for name, value in optimizers.hyperparams(run.opt_state).items()}
    return {
        "step": int(run.step),
        "hyperparams": hyperparams,
        "opt_state": checksum(optimizers.without_hyperparams(run.opt_state)),
    }
