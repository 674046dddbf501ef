"""Interpreting the value that a callback of `fit`, `minimize` or `least_squares` returns."""

from collections.abc import Callable
from typing import Any, TypeAlias

from luxpy.core.errors import warn
from luxpy.core.trees import describe
from luxpy.core.value import show
from luxpy.training.history import History
from luxpy.training.step import TrainState

Callback: TypeAlias = Callable[[TrainState, History], Any]


def asks_to_stop(callback: Any, result: Any) -> bool:
    """Tell whether a callback's result is true, which stops the training.

    Warn if it is true but not a bool, since a lambda that calls `log.write(...)` returns a number by accident.
    """
    if not result:
        return False
    is_bool = getattr(result, "dtype", type(result)) == bool  # noqa: E721
    if not is_bool:
        warn(
            f"The callback {show(callback)} returned {describe(result)}, which counts as true, so the training stops. "
            "Return None to continue, or True to stop without this warning."
        )
    return True
