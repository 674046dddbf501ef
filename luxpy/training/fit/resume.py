"""The checkpoint that `fit` writes, and reads to go on where it stopped."""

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
from luxpy.training import optimizers
from luxpy.training.history import History
from luxpy.training.placement import Placement, checksum
from luxpy.training.step import TrainState

_SECONDS_BETWEEN_SAVES = 60
_MOST_TIME_SPENT_SAVING = 0.05


class Standing(NamedTuple):
    """Where a call of `fit` stands. With the history, it is all that decides what comes next.

    Attributes:
        best: With `patience`, the run whose monitored number, `best_loss`, was lowest.
        stale: The number of evaluations since that one.
        evaluation_due: Whether the evaluation of `run` is still to be made.
        is_evaluated: Whether it has been made. An epoch's end may be found only afterwards, and brings no second one.
        rebuilt_at: The step at which a callback last replaced the model or the optimizer, which no file can hold.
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
    """One file, which of several hosts only the first writes.

    `settings` are what a resumed run should not change, but that its arrays would not show.
    """

    def __init__(self, path: Any, settings: dict[str, str], placement: Placement) -> None:
        self._path, self._settings, self._placement = check_path(path), settings, placement
        self._due_at = time.monotonic() + _SECONDS_BETWEEN_SAVES
        self._start: dict[str, Any] = {}

    def open(self, run: TrainState, *, resume: bool) -> tuple[Standing, History] | None:
        """Return what the file holds, or None if there is none yet and one can be written."""
        exists, self._start = self._path.exists(), _start_of(run)
        if len(set(self._placement.from_every_host(exists))) > 1:
            raise self._error("to be there for all hosts or for none", "Put it on a file system that they share.")
        if not exists:
            folder = next(parent for parent in self._path.absolute().parents if parent.exists())
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise self._error(f"to be writable, but {str(folder)!r} is no folder to write in", "Choose another.")
            return None
        if not resume:
            raise self._error(
                "to be new, but it exists", "Pass `resume=True` to go on from it, or choose another path."
            )
        match load_metadata(self._path):
            case {"fit": {"has_best": bool(has_best), "settings": dict(settings)} as metadata}:
                rebuilt_at = metadata.get("rebuilt_at")
                if rebuilt_at is not None and int(run.step) < rebuilt_at:
                    raise self._error(
                        f"to go with this run's model and optimizer, but a callback replaced one at step {rebuilt_at}",
                        "A file holds only arrays. Read the saved run with lux.load, with a run that has the new model "
                        "and optimizer in `like`, and pass that. Better, give each stage its own call of fit and file.",
                    )
                # A callback may have set a hyperparameter to a number of any type.
                like = run.replace(opt_state=optimizers.without_hyperparams(run.opt_state, ...))
                best = like if has_best else None
                tree = load(self._path, like={"run": like, "best": best, "standing": ..., "history": ...})
            case _:
                raise self._error(
                    "to come from `fit`, but lux.save wrote it", "Read it with lux.load, and pass a new path."
                )
        settings = {"monitor": "loss"} | settings  # files of 0.1.0 name none
        if changed := [name for name, value in self._settings.items() if settings.get(name, value) != value]:
            warn(
                f"fit resumes from {str(self._path)!r} with another {' and '.join(changed)} than it was written with, "
                "so it will not end as the unbroken run would."
            )
        tree["standing"].pop("epochs", None)  # in files of 0.1.0; the epochs are counted again as the data catches up
        last, best = (saved and ready_to_train(saved, self._placement) for saved in (tree["run"], tree["best"]))
        standing, history = Standing(last, best, **tree["standing"]), History._from_tree(tree["history"])
        standing = standing._replace(rebuilt_at=rebuilt_at)
        if "monitor" in changed:  # the best value so far is one of another quantity
            standing = standing.without_best()
        if not history.first_step <= int(run.step) <= int(standing.run.step):
            found = f"steps {history.first_step} to {standing.run.step}"
            raise self._error(f"to include the run's step {run.step}, but it has {found}", "Pass a new path.")
        self._warn_of_what_is_replaced(run, standing.run, metadata.get("start"))
        return standing, history

    def _warn_of_what_is_replaced(self, given: TrainState, saved: TrainState, start: dict[str, Any] | None) -> None:
        """Warn of a change that the script has made to its run, since the saved run takes that one's place.

        `start` describes the run that was passed in when the file was written, so a restart is no change.
        """
        now, in_file = self._start, _start_of(saved)
        before = next((each for each in (start, in_file) if each and each["step"] == now["step"]), None)
        self._start = before or now
        replaced = [
            f"the saved {name} of {in_file['hyperparams'][name]}, and not with this run's {value}"
            for name, value in now["hyperparams"].items()
            if value not in (in_file["hyperparams"][name], before and before["hyperparams"].get(name))
        ]
        if not replaced and before and before["opt_state"] != now["opt_state"]:
            replaced.append("the saved state of the optimizer, which may hold a learning_rate, and not with this run's")
        if now["step"] == in_file["step"] > 0 and checksum(given.params) != checksum(saved.params):
            replaced.append("the saved params, and not with this run's")
        for what in replaced:
            warn(
                f"fit resumes from {str(self._path)!r} with {what}. Pass a new path to train from this run, "
                "or set a value in `run.opt_state.hyperparams` from a callback."
            )

    def is_due(self) -> bool:
        """Tell whether to save now, when no interval was given."""
        return time.monotonic() >= self._due_at

    def write(self, standing: Standing, history: Tree, *, alone: bool = False) -> None:
        """Save. Every host must call this, unless `alone`, when nothing is saved that needs the other hosts."""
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
            self._placement.from_every_host(True)  # no host goes on to read the file before it is there
        now = time.monotonic()
        self._due_at = now + max(_SECONDS_BETWEEN_SAVES, (now - began) / _MOST_TIME_SPENT_SAVING)

    def _error(self, complaint: str, fix: str) -> CheckpointError:
        return CheckpointError(f"expects the checkpoint {str(self._path)!r} {complaint}. {fix}")


def ready_to_train(run: TrainState, placement: Placement) -> TrainState:
    """Return a run as arrays on its devices. A user may have written plain numbers into it, such as a learning rate."""
    if not all(isinstance(leaf, jax.Array) and not jax.typeof(leaf).weak_type for leaf in jax.tree.leaves(run)):
        names = "params", "state", "opt_state", "step"
        run = run.replace(**{name: with_firm_dtypes(getattr(run, name)) for name in names})
    return placement.put_run(run)


def _start_of(run: TrainState) -> dict[str, Any]:
    """Describe a run's optimizer in values that a file's metadata can hold."""
    hyperparams = {name: str(numbers_of(value)) for name, value in optimizers.hyperparams(run.opt_state).items()}
    return {
        "step": int(run.step),
        "hyperparams": hyperparams,
        "opt_state": checksum(optimizers.without_hyperparams(run.opt_state)),
    }
