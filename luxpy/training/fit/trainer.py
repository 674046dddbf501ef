"""The host's side of a call of `fit`: it starts each compiled call, records it, evaluates and saves."""

import dataclasses
import time

import jax
import numpy as np

from luxpy.core.errors import CheckpointError, DivergenceError, StructureError, attach, warn
from luxpy.training.blocks import steps_for_next_call
from luxpy.training.callbacks import Callback, asks_to_stop
from luxpy.training.fit import divergence
from luxpy.training.fit.evaluation import Evaluation
from luxpy.training.fit.loop import Loop, Results
from luxpy.training.fit.overlap import Overlap
from luxpy.training.fit.progress import Progress
from luxpy.training.fit.resume import Checkpoint, Standing, ready_to_train
from luxpy.training.fit.schedule import NEVER, Schedule
from luxpy.training.fit.sources import Chunk, Source
from luxpy.training.history import History
from luxpy.training.placement import Placement
from luxpy.training.step import TrainState


@dataclasses.dataclass
class Trainer:
    """A call of `fit` under way."""

    standing: Standing
    history: History
    loop: Loop
    source: Source
    placement: Placement
    schedule: Schedule
    evaluation: Evaluation | None
    callbacks: list[Callback]
    checkpoint: Checkpoint | None

    def __post_init__(self) -> None:
        self._steps_a_call = 1
        # Hosts must start their shared work in one order, and a user's loader may start some too.
        self._overlap = Overlap(is_allowed=self.placement.is_one_host())
        self._following: Chunk | None = None
        self._steps_before = len(self.history.loss)
        self._evaluations, self._checked_at = 0, 0  # with callbacks
        self._settle(self.standing)

    def train(self, bar: Progress) -> TrainState:
        """Train to the end, and return the last run or the best."""
        try:
            if self.evaluation:
                self.evaluation.check(self.standing.run)
            self._conclude()
            while self.history.stop_reason is None:
                if self._evaluations == 1:
                    self._warn_if_outdated()
                self._make_steps()
                self._conclude()
                if self.history.stop_reason is None and self._is_time_to_save():
                    self._save()
                bar.refresh()
            self._save()
            self._warn_if_nothing_was_learned()
            if self._evaluations > 1:
                self._warn_if_outdated()
        except BaseException as error:  # also from a callback, a metric, the data or the disk
            self._hand_over(error)
            raise
        finally:
            self._overlap.close()
        return self.standing.best or self.standing.run

    def _settle(self, standing: Standing) -> None:
        """Note a state in which run and history agree. Ctrl-C may come between any two lines, and saves the last."""
        self.standing = standing
        self._settled = standing, self.history._to_tree()

    def _make_steps(self) -> None:
        schedule, history = self.schedule, self.history
        epochs_left = schedule.epochs_left(history)
        if self._following is None:
            self.source.note_idle_device()
        chunk = self._following or self._take(len(history.loss), epochs_left)
        began = time.perf_counter()
        dispatch, tracing_error = self.loop.prepare(self.standing.run, chunk, chunk.steps)
        error = tracing_error or chunk.error
        steps, epochs_left = len(history.loss) + chunk.steps, epochs_left - len(chunk.epoch_ends)
        is_due = (
            steps % schedule.evaluate_every == 0
            or (bool(chunk.epoch_ends) and schedule.evaluates_epochs)
            or steps >= schedule.steps
            or epochs_left == 0
        )
        if is_due or error or not self.source.reads_ahead():
            attempt, self._following = dispatch(), None
        else:
            attempt, self._following = self._overlap(dispatch, lambda: self._take(steps, epochs_left))
        results = attempt.results()
        if chunk.steps and not results.is_healthy:
            raise self._diverged(chunk, results)
        self._record(attempt.run, chunk, results, results.steps, is_due=is_due and error is None)
        if error:
            raise error
        if chunk.steps:
            seconds = time.perf_counter() - began
            self._steps_a_call = min(self.placement.from_every_host(steps_for_next_call(chunk.steps, seconds)))

    def _take(self, steps: int, epochs_left: int) -> Chunk:
        most = min(self._steps_a_call, self.schedule.until_next_event(steps))
        most_epochs = 1 if self.schedule.evaluates_epochs else epochs_left
        try:
            return self.source.take(self.history.first_step + steps, most, most_epochs)
        except BaseException as error:  # it is raised when its turn comes, after the steps that are under way
            return Chunk(error=error)

    def _record(self, run: TrainState, chunk: Chunk, results: Results, steps: int, *, is_due: bool) -> None:
        """Add the first `steps` steps of a chunk to the history. They lead to `run`."""
        self.history._add_epoch_ends([self.history._last_step + end for end in chunk.epoch_ends if end <= steps])
        for loss, aux in results.first(steps):
            self.history._add_steps(loss, aux)
        is_evaluated = self.standing.is_evaluated and steps == 0
        self._settle(
            self.standing._replace(run=run, evaluation_due=is_due and not is_evaluated, is_evaluated=is_evaluated)
        )

    def _diverged(self, chunk: Chunk, results: Results) -> DivergenceError:
        """Keep the steps before the first bad one, and return the error."""
        steps = divergence.healthy_steps(self.loop, self.standing.run, chunk, results.steps)
        before, after = (self.loop.start(self.standing.run, chunk, count).run for count in (steps, steps + 1))
        self._record(before, chunk, results, steps, is_due=False)
        loss = float(results.first(steps + 1)[-1][0][-1])
        return divergence.explain(before, after, loss, self.loop, chunk, steps)

    def _conclude(self) -> None:
        """Evaluate if that is due, and decide whether to stop."""
        standing, history = self.standing, self.history
        if standing.evaluation_due:
            # After an error in a callback, a resumed training has this validation already.
            if self.evaluation and history._last_step not in history.validation_steps[-1:]:
                standing = self._evaluated(standing, self.evaluation)
                self._settle(standing)
            if self.callbacks:
                standing = self._after_callbacks(standing)
                self._evaluations += 1
            standing = standing._replace(evaluation_due=False, is_evaluated=True)
        if history.stop_reason is None and standing.stale >= self.schedule.patience:
            history.stop_reason = "patience"
        if history.stop_reason is None and self.schedule.has_ended(history):
            history.stop_reason = self.schedule.limit
        self._settle(standing)

    def _evaluated(self, standing: Standing, evaluation: Evaluation) -> Standing:
        values = evaluation(standing.run)
        self.history._add_evaluations([self.history._last_step], {name: [value] for name, value in values.items()})
        if self.schedule.patience == NEVER:
            return standing
        score = evaluation.score(values)
        if self.placement.from_every_host(score < standing.best_loss)[0]:  # `evaluate` may differ between hosts
            return standing._replace(best=standing.run, best_loss=score, stale=0)
        return standing._replace(stale=standing.stale + 1)

    def _after_callbacks(self, standing: Standing) -> Standing:
        """Call every callback. Go on with the run that they return, or with what they wrote into the one they got."""
        run, stops = standing.run, False
        for callback in self.callbacks:
            # A callback gets new dicts to write in, so that the settled run and the best one stay as they are.
            run = jax.tree.map(lambda leaf: leaf, run)
            result = callback(run, self.history)
            if isinstance(result, TrainState):
                run = self._in_place_of(standing.run, result)
            else:
                stops |= asks_to_stop(callback, result)
        if any(self.placement.from_every_host(stops)):
            self.history.stop_reason = "callbacks"
        if (run.model, run.optimizer) != (standing.run.model, standing.run.optimizer):
            if standing.best is not None:  # a checkpoint can hold only runs of one kind
                warn("A callback has replaced the model or the optimizer, so `patience` starts again from this step.")
            standing = standing.without_best()._replace(rebuilt_at=self.history._last_step)
        run = ready_to_train(run, self.placement)
        self.source.follow(run)
        return standing._replace(run=run)

    def _in_place_of(self, old: TrainState, new: TrainState) -> TrainState:
        """Return a callback's run with the old one's step, by which the history, the data and the keys all go."""
        if self.placement.mesh is not None and _shapes(new) != _shapes(old):
            raise StructureError(
                "expects a callback's run to have arrays of the same shapes as before when it trains on a mesh, but "
                "got others. Stop the training, and call fit again with the new run."
            )
        return new.replace(step=old.step)

    def _is_time_to_save(self) -> bool:
        if self.checkpoint and self.schedule.checkpoint_every == NEVER:
            return any(self.placement.from_every_host(self.checkpoint.is_due()))
        return len(self.history.loss) % self.schedule.checkpoint_every == 0

    def _save(self) -> None:
        if self.checkpoint:
            self.checkpoint.write(*self._settled)

    def _warn_if_nothing_was_learned(self) -> None:
        losses = self.history.loss[self._steps_before :]
        if len(losses) and not np.isfinite(losses).any():
            warn("The loss was not finite at any step, and the optimizer skips such steps. Look in the data for NaN.")

    def _warn_if_outdated(self) -> None:
        """Trace again, to see if the callbacks have changed the program. That takes too long to do after each."""
        if self._checked_at == self._evaluations:
            return
        self._checked_at = self._evaluations
        if self.loop.is_outdated(self.standing.run) or self.source.is_outdated():
            warn(
                "What the objective, model, optimizer or data function closes over has changed during this call of "
                "fit, perhaps by a callback. Steps that were already traced keep the old value. Pass such a value in "
                "the batch or the state, or call fit once for each value."
            )

    def _hand_over(self, error: BaseException) -> None:
        """Put the work done so far on an error that ends the training, and save it."""
        standing, tree = self._settled
        history = History._from_tree(tree)
        batches = self.source.unused(history._last_step)
        attach(error, run=standing.run, best=standing.best, history=history, batches=batches)
        if len(history.loss) and not isinstance(error, DivergenceError):
            error.add_note(f"This error's `.run` and `.history` hold the training up to step {history._last_step}.")
            # The steps just before a divergence are seldom worth going on from, so that leaves the file as it was.
            if self.checkpoint:
                try:
                    self.checkpoint.write(standing, tree, alone=True)
                except CheckpointError as failure:
                    error.add_note(f"They were not saved: {failure}")


def _shapes(run: TrainState) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(run)]
