"""All that `fit` measures at an evaluation, and the one number of it that `patience` follows."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from luxpy.core.errors import ArgumentError, ShapeError, StructureError, suggestion, warn
from luxpy.core.trees import describe
from luxpy.training.fit.validation import Validation
from luxpy.training.signatures import accepts
from luxpy.training.step import TrainState

Evaluate = Callable[[TrainState], Mapping[str, Any]]

_EXAMPLE = 'End it with `return {"error": error}`.'


class Evaluation:
    """Measures a run on the validation data and with the user's `evaluate`. One of the two may be None."""

    def __init__(
        self, validation: Validation | None, evaluate: Evaluate | None, monitor: Any, *, has_patience: bool
    ) -> None:
        if evaluate is not None and not (callable(evaluate) and accepts(evaluate, 1)):
            raise StructureError(
                f"expects a function of the run for `evaluate`, but got {describe(evaluate)} that cannot be called so. "
                "Write `evaluate(run)`, and have it return a dict of numbers."
            )
        if not isinstance(monitor, str):
            raise ArgumentError(
                f"expects a name for `monitor`, but got {describe(monitor)}. "
                'Write "error" if lower is better, or "-accuracy" if higher is.'
            )
        self._validation, self._evaluate = validation, evaluate
        self._name, self._sign = monitor.removeprefix("-"), -1 if monitor.startswith("-") else 1
        self._needs_monitor = has_patience or monitor != "loss"

    def check(self, run: TrainState) -> None:
        """Find before the training what faults can be found without running anything."""
        names = self._validation.check(run) if self._validation else None
        if names is not None and self._evaluate is None:
            self._check_monitor(names)

    def __call__(self, run: TrainState) -> dict[str, Any]:
        """Return every number by name. An aux gives way to anything else of its name."""
        values, aux = self._validation(run) if self._validation else ({}, {})
        if "loss" in values and not math.isfinite(values["loss"]):
            warn(f"The validation loss is {values['loss']}. Look in that data for NaN, and for labels out of range.")
        if self._evaluate is not None:
            own = _as_numbers(self._evaluate(jax.tree.map(lambda leaf: leaf, run)))  # in new dicts, in case it writes
            if shared := sorted(own.keys() & values.keys()):
                raise ArgumentError(
                    f"expects new names from `evaluate`, but `validation` already gives {shared}. Choose other names."
                )
            values |= own
        values |= {name: value for name, value in aux.items() if name not in values}
        self._check_monitor(values)
        if self._needs_monitor and np.ndim(values[self._name]):
            raise ShapeError(
                f"expects one number to monitor, but {self._name!r} has shape {np.shape(values[self._name])}. "
                "Reduce it, for example with a mean."
            )
        return values

    def score(self, values: Mapping[str, Any]) -> float:
        """Return the monitored number, with the sign that makes lower better."""
        value = float(values[self._name])
        if math.isnan(value) and not (self._validation and self._name == "loss"):  # that one has had its warning
            warn(f"The monitored {self._name!r} is nan, which `patience` counts as no improvement.")
        return self._sign * value

    def _check_monitor(self, names: Collection[str]) -> None:
        if self._needs_monitor and self._name not in names:
            fix = suggestion(self._name, names) or " Set `monitor` to one of them."
            raise ArgumentError(
                f"expects `monitor` to name one of the measured {list(names)}, but got {self._name!r}.{fix}"
            )


def _as_numbers(result: Any) -> dict[str, np.ndarray]:
    if not (isinstance(result, Mapping) and all(isinstance(name, str) for name in result)):
        raise StructureError(
            f"expects a dict of numbers by name from `evaluate`, but got {describe(result)}. {_EXAMPLE}"
        )
    arrays = {name: np.asarray(value) for name, value in result.items()}
    for name, array in arrays.items():
        if not (array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating)):
            raise StructureError(
                f"expects real numbers from `evaluate`, but got {describe(result[name])} for {name!r}. {_EXAMPLE}"
            )
    return {name: array.astype(np.float64) for name, array in arrays.items()}
