"""The progress bar of `fit`."""

import sys
from collections.abc import Callable
from typing import Self

from luxpy.training.history import History


class Progress:
    """A tqdm bar that shows the number of steps, the latest loss and the latest validation values."""

    def __init__(self, shown: bool | None, total: Callable[[], int | None], history: History) -> None:
        if shown is None:
            in_notebook = "ipykernel" in sys.modules
            shown = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
        self._history = history
        self._bar = None
        if shown:
            from tqdm import tqdm  # imported here, so that `import luxpy` stays fast

            self._bar = tqdm(total=total(), initial=len(history.loss), unit="step", dynamic_ncols=True)

    def refresh(self) -> None:
        """Update the bar from the history."""
        if self._bar is None:
            return
        series = {"loss": self._history.loss}
        for name, values in self._history.validation.items():
            series[f"val {name}"] = values
        figures = [f"{name} {values[-1]:.4g}" for name, values in series.items() if len(values) and values.ndim == 1]
        self._bar.set_postfix_str(", ".join(figures), refresh=False)
        self._bar.update(len(self._history.loss) - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
