"""The loop of `fit` on the host. It starts each compiled call, records the results, evaluates and saves."""

import dataclasses
import math
import time

import jax
import numpy as np

from luxpy.core.errors import CheckpointError, DivergenceError, StructureError, attach
from luxpy.data.placement import Placement
from luxpy.data.protocol import Chunk, Source
from luxpy.training import optimizers
from luxpy.training.blocks import steps_for_next_call
from luxpy.training.callbacks import Callback, asks_to_stop
from luxpy.training.fit import divergence
from luxpy.training.fit.checkpointing import Checkpoint, Standing, ready_to_train
from luxpy.training.fit.dispatch import Dispatcher, Results
from luxpy.training.fit.evaluation import Evaluation
from luxpy.training.fit.schedule import NEVER, Schedule
from luxpy.training.fit.step_thread import StepThread
from luxpy.training.history import History
from luxpy.training.progress import Progress
from luxpy.training.step import TrainState


@dataclasses.dataclass
class HostLoop:
    """One call of `fit`, from the first step to the last."""

    standing: Standing
    history: History
    dispatcher: Dispatcher
    source: Source
    placement: Placement
    schedule: Schedule
    evaluation: Evaluation | None
    callbacks: list[Callback]
    checkpoint: Checkpoint | None

    def __post_init__(self) -> None:
        self._steps_a_call = 1  # adjusted to the measured speed after each chunk
        # Several hosts must start their collective operations in the same order. A user's loader may start such
        # operations too, so with several hosts there is no second thread.
        self._thread = StepThread(is_allowed=self.placement.is_one_host())
        self._following: Chunk | None = None  # the chunk that was read ahead
        self._settle(self.standing)

    def train(self, given: TrainState, bar: Progress) -> TrainState:
        """Train to the end. Return the best run if `patience` has kept any, and otherwise the last run.

        `given` is the run that was passed to `fit`, which is not the run to continue from if the training resumes.
        """
        try:
            self._begin()
            self._conclude()
            while self.history.stop_reason is None:
                self._make_steps()
                self._conclude()
                if self.history.stop_reason is None and self._is_time_to_save():
                    self._save()
                bar.refresh()
            self._check_result(given)
            self._save()
        except BaseException as error:  # this includes Ctrl-C, and errors from the user's code or from the disk
            self._hand_over(error)
            raise
        finally:
            self._thread.close()
        return self.standing.best or self.standing.run

    def _begin(self) -> None:
        """Give `patience` its first value: that of the run passed in, or that of the saved best run."""
        standing = self.standing
        self.source.follow(standing.run)
        if self.evaluation is None or self.schedule.patience == NEVER:
            return
        if not (self.checkpoint and self.checkpoint.is_resumed):
            self._settle(self._evaluated(standing, self.evaluation)._replace(stale=0))
        elif standing.best is not None:
            score = self.evaluation.score_again(standing.best, is_outdated=self.checkpoint.has_outdated_score)
            if score is not None:
                self._settle(standing.without_best() if math.isnan(score) else standing._replace(best_loss=score))

    def _settle(self, standing: Standing) -> None:
        """Take a snapshot at a moment when the run and the history agree.

        Ctrl-C can interrupt any line, so only the latest snapshot is ever saved or attached to an error.
        """
        self.standing = standing
        self._settled = standing, self.history._to_tree()

    def _make_steps(self) -> None:
        """Train on one chunk, and add the results to the history."""
        schedule = self.schedule
        steps_before = len(self.history.loss)
        epochs_left_before = schedule.epochs_left(self.history)
        chunk = self._following
        if chunk is None:
            self.source.note_idle_device()
            chunk = self._take(steps_before, epochs_left_before)

        began = time.perf_counter()
        dispatch, tracing_error = self.dispatcher.prepare(self.standing.run, chunk, chunk.steps)
        error = tracing_error or chunk.error
        steps_after = steps_before + chunk.steps
        epochs_left_after = epochs_left_before - len(chunk.epoch_ends)
        is_due = (
            steps_after % schedule.evaluate_every == 0
            or (bool(chunk.epoch_ends) and schedule.evaluates_epochs)
            or steps_after >= schedule.steps
            or epochs_left_after == 0
        )
        # Nothing is read ahead past an evaluation, since a callback may change the data or stop the training.
        if is_due or error or not self.source.reads_ahead():
            attempt = dispatch()
            self._following = None
        else:
            attempt, self._following = self._thread(dispatch, lambda: self._take(steps_after, epochs_left_after))

        results = attempt.results()
        if chunk.steps and not results.is_healthy:
            raise self._diverged(chunk, results)
        self._record(attempt.run, chunk, results, results.steps, is_due=is_due and error is None)
        if error:
            raise error
        if chunk.steps:
            proposed = steps_for_next_call(chunk.steps, time.perf_counter() - began)
            self._steps_a_call = min(self.placement.from_every_host(proposed))

    def _take(self, steps: int, epochs_left: int) -> Chunk:
        """Take the chunk that follows the first `steps` steps of the history."""
        most = min(self._steps_a_call, self.schedule.until_next_event(steps))
        most_epochs = 1 if self.schedule.evaluates_epochs else epochs_left
        try:
            return self.source.take(self.history.first_step + steps, most, most_epochs)
        except BaseException as error:  # `_make_steps` raises it later, after recording the steps that are running
            return Chunk(error=error)

    def _record(self, run: TrainState, chunk: Chunk, results: Results, steps: int, *, is_due: bool) -> None:
        """Add the first `steps` steps of a chunk to the history. `run` is the run after those steps."""
        first_step = self.history._last_step
        self.history._add_epoch_ends([first_step + end for end in chunk.epoch_ends if end <= steps])
        for loss, aux in results.first(steps):
            self.history._add_steps(loss, aux)
        is_evaluated = self.standing.is_evaluated and steps == 0
        evaluation_due = is_due and not is_evaluated
        self._settle(self.standing._replace(run=run, evaluation_due=evaluation_due, is_evaluated=is_evaluated))

    def _diverged(self, chunk: Chunk, results: Results) -> DivergenceError:
        """Record the healthy steps at the start of a chunk, and return the error for the step that failed."""
        steps = divergence.healthy_steps(self.dispatcher, self.standing.run, chunk, results.steps)
        before = self.dispatcher.start(self.standing.run, chunk, steps).run
        after = self.dispatcher.start(self.standing.run, chunk, steps + 1).run
        self._record(before, chunk, results, steps, is_due=False)
        losses, _ = results.first(steps + 1)[-1]
        return divergence.explain(before, after, float(losses[-1]), self.dispatcher, chunk, steps)

    def _conclude(self) -> None:
        """Run the evaluation and the callbacks if they are due, and decide whether to stop."""
        standing, history = self.standing, self.history
        if standing.evaluation_due:
            # A training that resumes after an error in a callback has already measured this step.
            is_measured = history._last_step in history.validation_steps[-1:]
            if self.evaluation and not is_measured:
                standing = self._evaluated(standing, self.evaluation)
                self._settle(standing)
            if self.callbacks:
                standing = self._after_callbacks(standing)
            standing = standing._replace(evaluation_due=False, is_evaluated=True)
        if history.stop_reason is None and standing.stale >= self.schedule.patience:
            history.stop_reason = "patience"
        if history.stop_reason is None and self.schedule.has_ended(history):
            history.stop_reason = self.schedule.limit
        self._settle(standing)

    def _evaluated(self, standing: Standing, evaluation: Evaluation) -> Standing:
        """Measure the run, add the values to the history, and update the best run."""
        values = evaluation(standing.run)
        self.history._add_evaluations([self.history._last_step], {name: [value] for name, value in values.items()})
        if self.schedule.patience == NEVER:
            return standing
        score = evaluation.score(values)
        # The first host decides, since `evaluate` may give different values on different hosts.
        is_best = self.placement.from_every_host(score < standing.best_loss)[0]
        if is_best:
            return standing._replace(best=standing.run, best_loss=score, stale=0)
        return standing._replace(stale=standing.stale + 1)

    def _after_callbacks(self, standing: Standing) -> Standing:
        """Call every callback, and return the standing with the run that they returned or changed in place."""
        run = standing.run
        stops = False
        for callback in self.callbacks:
            # Each callback gets new dicts, so that writing into them changes neither the snapshot nor the best run.
            run = jax.tree.map(lambda leaf: leaf, run)
            result = callback(run, self.history)
            if isinstance(result, TrainState):
                run = self._in_place_of(standing.run, result)
            else:
                stops |= asks_to_stop(result)
        if any(self.placement.from_every_host(stops)):
            self.history.stop_reason = "callbacks"
        if (run.model, run.optimizer) != (standing.run.model, standing.run.optimizer):
            standing = standing._replace(rebuilt_at=self.history._last_step)
        run = ready_to_train(run, self.placement)
        self.source.follow(run)
        if has_users_callback(self.callbacks):
            self.source.refresh()
            self.dispatcher.refresh()
            if self.evaluation:
                self.evaluation.refresh(run)
        return standing._replace(run=run)

    def _in_place_of(self, old: TrainState, new: TrainState) -> TrainState:
        """Return a callback's run with the old `step`, since the history, the data and the keys all depend on it."""
        if self.placement.mesh is not None and _shapes(new) != _shapes(old):
            raise StructureError(
                "expects a callback to keep the shapes of the run's arrays when training on a mesh, but got a run "
                "with other shapes. Stop the training, and call fit again with the new run."
            )
        return new.replace(step=old.step)

    def _is_time_to_save(self) -> bool:
        if self.checkpoint and self.schedule.checkpoint_every == NEVER:
            return any(self.placement.from_every_host(self.checkpoint.is_due()))
        return len(self.history.loss) % self.schedule.checkpoint_every == 0

    def _save(self) -> None:
        if self.checkpoint:
            self.checkpoint.write(*self._settled)

    def _check_result(self, given: TrainState) -> None:
        """Raise if the training has ended with a result that only looks like one."""
        run, losses = self.standing.run, self.history.loss[int(given.step) - self.history.first_step :]
        if self.checkpoint:
            self.checkpoint.check_end(self.history)
        # An optimizer that skips the steps whose gradient is not finite causes no divergence.
        if len(losses) and optimizers.skips_bad_gradients(run.opt_state):
            has_not_moved = optimizers.has_skipped_last_step(run.opt_state) and _have_equal_params(run, given)
            if has_not_moved or not np.isfinite(losses).any():
                raise DivergenceError(
                    "expects a finite loss and gradient at some step, but the optimizer has skipped all "
                    f"{len(losses)} steps. Check the data for NaN, and the objective for a square root of 0."
                )
        if self.evaluation and self.schedule.patience != NEVER:
            self.evaluation.check_history(self.history)

    def _hand_over(self, error: BaseException) -> None:
        """Attach the work so far to an error that ends the training, and save the checkpoint."""
        standing, tree = self._settled
        history = History._from_tree(tree)
        batches = self.source.unused(history._last_step)
        attach(error, run=standing.run, best=standing.best, history=history, batches=batches)
        # A run from just before a divergence is rarely worth resuming, so a divergence keeps the older checkpoint.
        if len(history.loss) and not isinstance(error, DivergenceError):
            error.add_note(f"This error's `.run` and `.history` hold the training up to step {history._last_step}.")
            if self.checkpoint:
                try:
                    self.checkpoint.write(standing, tree, alone=True)
                except CheckpointError as failure:
                    error.add_note(f"The checkpoint could not be saved: {failure}")


def has_users_callback(callbacks: list[Callback]) -> bool:
    """Tell whether any callback is the user's own code, and not an object of one of luxpy's classes."""
    return not all(type(callback).__module__.startswith("luxpy.") for callback in callbacks)


def _have_equal_params(a: TrainState, b: TrainState) -> bool:
    return all(map(jax.numpy.array_equal, jax.tree.leaves(a.params), jax.tree.leaves(b.params)))


def _shapes(run: TrainState) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(run)]
