"""When `fit` evaluates, saves and stops."""

import dataclasses
import sys
from typing import Any

from luxpy.core.checks.settings import check_size
from luxpy.core.errors import ArgumentError
from luxpy.data.protocol import Source
from luxpy.training.history import History

NEVER = sys.maxsize
_STEPS_BETWEEN_EVALUATIONS = 100


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The counts that decide when to evaluate, save and stop. `NEVER` stands for a count that does not apply.

    Steps are counted from the start of the history.

    Attributes:
        limit: The name of the argument that sets the length of the training, `"epochs"` or `"steps"`.
        steps: The number of steps after which the training ends.
        epochs: The number of passes over an iterable, whose length is not known in advance. It replaces `steps`.
        evaluate_every: The number of steps between evaluations.
        evaluates_epochs: Whether to evaluate at the end of each pass over an iterable.
        patience: The number of evaluations without improvement after which the training ends.
        checkpoint_every: The number of steps between saves.
        given_step: The step of the run that was passed to `fit`. `epochs` counts from this step.
    """

    limit: str
    steps: int
    epochs: int
    evaluate_every: int
    evaluates_epochs: bool
    patience: int
    checkpoint_every: int
    given_step: int

    @classmethod
    def of(cls, source: Source, given_step: int, *, evaluates: bool, **given: Any) -> "Schedule":
        """Check the counts that were passed to `fit`, and fill in the defaults for this kind of data."""
        if (given["epochs"] is None) == (given["steps"] is None):
            found = "neither" if given["steps"] is None else "both"
            raise ArgumentError(f"expects either `epochs` or `steps`, but got {found}. Pass exactly one of the two.")
        limit = "steps" if given["epochs"] is None else "epochs"
        counts = {}
        for name, value in given.items():
            least = 0 if name == limit else 1
            counts[name] = NEVER if value is None else check_size(name, value, least=least)

        if limit == "epochs" and source.epoch is not None:
            counts["steps"] = counts["epochs"] * source.epoch
            counts["epochs"] = NEVER
        elif limit == "epochs" and not source.has_epochs:
            raise ArgumentError(
                "expects `steps` with a data function, which has no epochs, but got `epochs`. Pass `steps` instead."
            )

        evaluates_epochs = False
        if evaluates and given["evaluate_every"] is None:
            if source.has_epochs:
                evaluates_epochs = True
                counts["evaluate_every"] = source.epoch or NEVER
            else:
                counts["evaluate_every"] = _STEPS_BETWEEN_EVALUATIONS
        return cls(limit, evaluates_epochs=evaluates_epochs, given_step=given_step, **counts)

    def resumed(self, history: History) -> "Schedule":
        """Return the schedule for a saved history, which may start before the run that was passed to `fit`."""
        steps = NEVER if self.steps == NEVER else self.steps + self.given_step - history.first_step
        return dataclasses.replace(self, steps=steps)

    def epochs_left(self, history: History) -> int:
        """Return the number of passes over an iterable that remain, including a pass that has begun."""
        return self.epochs - history._epochs_after(self.given_step)

    def has_ended(self, history: History) -> bool:
        """Tell whether the history has all the training that was asked for."""
        return len(history.loss) >= self.steps or self.epochs_left(history) <= 0

    def is_passed(self, history: History) -> bool:
        """Tell whether the history has more training than was asked for."""
        epoch_start = max(self.given_step, history._epoch_start(history._last_step))
        unfinished_epochs = 1 if history._last_step > epoch_start else 0
        return len(history.loss) > self.steps or self.epochs_left(history) < unfinished_epochs

    def until_next_event(self, steps: int) -> int:
        """Return the number of steps until the next evaluation, the next save or the end, after `steps` steps."""
        until_end = self.steps - steps
        until_evaluation = self.evaluate_every - steps % self.evaluate_every
        until_save = self.checkpoint_every - steps % self.checkpoint_every
        return min(until_end, until_evaluation, until_save)
