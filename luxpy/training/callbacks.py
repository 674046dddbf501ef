"""Reading what a callback of `fit` or `minimize` returns."""

from collections.abc import Callable
from typing import Any, TypeAlias

from luxpy.core.errors import warn
from luxpy.core.trees import describe
from luxpy.core.value import show
from luxpy.training.history import History
from luxpy.training.step import TrainState

Callback: TypeAlias = Callable[[TrainState, History], Any]


def asks_to_stop(callback: Any, result: Any) -> bool:
    """Tell whether a callback's result is true. One that is no bool, as from `log.write(...)`, may be a slip."""
    if not result:
        return False
    if getattr(result, "dtype", type(result)) != bool:  # noqa: E721
        warn(
            f"The callback {show(callback)} returned {describe(result)}, which counts as true, so the training stops. "
            "Return None to go on, or True to stop without this warning."
        )
    return True
