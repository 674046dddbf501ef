"""The values that `fit` measures at an evaluation, and the value that `patience` follows."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.backend.signatures import accepts
from luxpy.core.errors import ArgumentError, DivergenceError, ShapeError, StructureError, suggestion, warn
from luxpy.core.trees import describe
from luxpy.training.fit.validation import Validation
from luxpy.training.history import History
from luxpy.training.step import TrainState

Evaluate = Callable[[TrainState], Mapping[str, Any]]

_EXAMPLE = 'End the function with a line such as `return {"error": error}`.'


class Evaluation:
    """Measures a run on the validation data and with the user's `evaluate` function. Either may be None."""

    def __init__(
        self, validation: Validation | None, evaluate: Evaluate | None, monitor: Any, *, has_patience: bool
    ) -> None:
        if evaluate is not None and not (callable(evaluate) and accepts(evaluate, 1)):
            raise StructureError(
                f"expects a function of the run for `evaluate`, but got {describe(evaluate)}, which cannot be called "
                "with one argument. Pass a function `evaluate(run)` that returns a dict of numbers."
            )
        if not isinstance(monitor, str):
            raise ArgumentError(
                f"expects a name for `monitor`, but got {describe(monitor)}. "
                'Pass a name such as "error" if lower is better, or "-accuracy" if higher is better.'
            )
        self._validation = validation
        self._evaluate = evaluate
        self._name = monitor.removeprefix("-")
        self._sign = -1 if monitor.startswith("-") else 1
        self._needs_monitor = has_patience or monitor != "loss"

    def check(self, run: TrainState) -> None:
        """Raise the errors that tracing alone can find, so that they come before the training."""
        names = self._validation.check(run) if self._validation else None
        if names is not None and self._evaluate is None:
            self._check_monitor(names)

    def refresh(self, run: TrainState) -> None:
        """Note that a user's callback has run, which may have changed any value."""
        if self._validation:
            self._validation.refresh(run)

    def __call__(self, run: TrainState) -> dict[str, Any]:
        """Return all measured values by name. An aux is left out if a metric or `evaluate` uses its name."""
        values, aux = self._validation(run) if self._validation else ({}, {})
        if "loss" in values and not math.isfinite(values["loss"]):
            warn(
                f"The validation loss is {values['loss']}. "
                "Check the validation data for NaN, and for labels that are out of range."
            )
        if self._evaluate is not None:
            copy = jax.tree.map(lambda leaf: leaf, run)  # new dicts, in case `evaluate` writes into them
            results = _as_numbers(self._evaluate(copy))
            duplicates = sorted(results.keys() & values.keys())
            if duplicates:
                raise ArgumentError(
                    f"expects new names from `evaluate`, but `validation` already gives {duplicates}. "
                    "Return these values under other names."
                )
            values |= results
        for name, value in aux.items():
            values.setdefault(name, value)

        self._check_monitor(values)
        if self._needs_monitor and np.ndim(values[self._name]):
            raise ShapeError(
                f"expects a scalar to monitor, but {self._name!r} has shape {np.shape(values[self._name])}. "
                "Reduce it to a scalar, for example with a mean."
            )
        return values

    def score(self, values: Mapping[str, Any]) -> float:
        """Return the monitored value, negated if higher is better, so that the lowest score is the best."""
        value = float(values[self._name])
        is_validation_loss = self._validation is not None and self._name == "loss"  # `__call__` has warned about that
        if math.isnan(value) and not is_validation_loss:
            warn(f"The monitored value {self._name!r} is nan, which `patience` counts as no improvement.")
        return self._sign * value

    def score_again(self, run: TrainState, *, is_outdated: bool) -> float | None:
        """Return the score of a saved run, since a metric may have been redefined.

        The user's `evaluate` may be slow or have side effects. So a value from that function is measured again only if
        it `is_outdated` for certain, and the result is otherwise None.
        """
        if is_outdated:
            return self.score(self(run))
        values, aux = self._validation(run) if self._validation else ({}, {})
        known = values if self._evaluate else aux | values  # `evaluate` may give a value in place of an aux
        return self.score(known) if self._name in known else None

    def check_history(self, history: History) -> None:
        """Raise if `patience` had nothing to follow, because no evaluation gave a usable monitored value."""
        values = history.validation.get(self._name)
        if values is not None and not (self._sign * values < math.inf).any():
            raise DivergenceError(
                f"expects a finite value of {self._name!r} for `patience` to follow, but it was {values[-1]} at every "
                "evaluation. Check the validation data for NaN, and for labels that are out of range."
            )

    def _check_monitor(self, names: Collection[str]) -> None:
        """Raise if the monitored name is not among the measured `names`."""
        if self._needs_monitor and self._name not in names:
            fix = suggestion(self._name, names) or " Pass one of these names as `monitor`."
            raise ArgumentError(
                f"expects `monitor` to name one of the measured {list(names)}, but got {self._name!r}.{fix}"
            )


def _as_numbers(result: Any) -> dict[str, np.ndarray]:
    """Check the result of the user's `evaluate`, and return its values as float64 arrays."""
    if not (isinstance(result, Mapping) and all(isinstance(name, str) for name in result)):
        raise StructureError(
            f"expects a dict of numbers by name from `evaluate`, but got {describe(result)}. {_EXAMPLE}"
        )
    arrays = {name: np.asarray(value) for name, value in result.items()}
    for name, array in arrays.items():
        is_bool_or_integer = array.dtype.kind in "biu"
        if not (is_bool_or_integer or jnp.issubdtype(array.dtype, jnp.floating)):
            raise StructureError(
                f"expects real numbers from `evaluate`, but got {describe(result[name])} for {name!r}. {_EXAMPLE}"
            )
    return {name: array.astype(np.float64) for name, array in arrays.items()}
