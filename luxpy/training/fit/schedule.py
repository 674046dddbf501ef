"""When `fit` evaluates, saves and stops."""

import dataclasses
import sys
from typing import Any

from luxpy.core.checks.settings import check_size
from luxpy.core.errors import ArgumentError
from luxpy.training.fit.sources import Source
from luxpy.training.history import History

NEVER = sys.maxsize
_STEPS_BETWEEN_EVALUATIONS = 100


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Counts of steps from the start of the history. `NEVER` stands for a count that does not apply.

    Attributes:
        limit: The argument that set the length, `"epochs"` or `"steps"`.
        epochs: Used in place of `steps` where an epoch's length is not known beforehand.
        evaluates_epochs: Whether the end of such an epoch is a time to evaluate.
        given_step: The step of the run that was passed in. Those epochs count from it.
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
        """Check `fit`'s arguments, and fill in the defaults for this kind of data."""
        if (given["epochs"] is None) == (given["steps"] is None):
            found = "neither" if given["steps"] is None else "both"
            raise ArgumentError(f"expects either `epochs` or `steps`, but got {found}. Give one.")
        limit = "steps" if given["epochs"] is None else "epochs"
        counts = {
            name: NEVER if value is None else check_size(name, value, least=int(name != limit))
            for name, value in given.items()
        }
        if limit == "epochs" and source.epoch is not None:
            counts.update(steps=counts["epochs"] * source.epoch, epochs=NEVER)
        elif limit == "epochs" and not source.has_epochs:
            raise ArgumentError(
                "expects `steps` with a data function, which has no epochs, but got `epochs`. Give `steps`."
            )
        by_default = evaluates and given["evaluate_every"] is None
        if by_default:
            counts["evaluate_every"] = (source.epoch or NEVER) if source.has_epochs else _STEPS_BETWEEN_EVALUATIONS
        return cls(limit, evaluates_epochs=by_default and source.has_epochs, given_step=given_step, **counts)

    def resumed(self, history: History) -> "Schedule":
        """Count the length from the step of the run that was passed in, though the saved history may start earlier."""
        steps = NEVER if self.steps == NEVER else self.steps + self.given_step - history.first_step
        return dataclasses.replace(self, steps=steps)

    def epochs_left(self, history: History) -> int:
        """Return how many more passes over an iterable may end."""
        return self.epochs - history._epochs_after(self.given_step)

    def has_ended(self, history: History) -> bool:
        """Tell whether the history has all the training that was asked for."""
        return len(history.loss) >= self.steps or self.epochs_left(history) <= 0

    def is_passed(self, history: History) -> bool:
        """Tell whether the history has more training than was asked for."""
        epoch_start = max(self.given_step, history._epoch_start(history._last_step))
        is_within_an_epoch = history._last_step > epoch_start
        return len(history.loss) > self.steps or self.epochs_left(history) < is_within_an_epoch

    def until_next_event(self, steps: int) -> int:
        """Return how many more steps may run in one go."""
        return min(
            self.steps - steps, *(every - steps % every for every in (self.evaluate_every, self.checkpoint_every))
        )
