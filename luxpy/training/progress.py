"""The progress bar of `fit` and `least_squares`."""

import sys
from collections.abc import Callable, Mapping
from typing import Self

from luxpy.training.history import History


class Bar:
    """A tqdm bar with named figures. If `shown` is None, it is shown in a terminal and in a notebook."""

    def __init__(self, shown: bool | None, total: Callable[[], int | None], *, unit: str, initial: int = 0) -> None:
        if shown is None:
            in_notebook = "ipykernel" in sys.modules
            shown = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
        self.is_shown = shown
        if shown:
            from tqdm import tqdm  # imported here, so that `import luxpy` stays fast

            self._bar = tqdm(total=total(), initial=initial, unit=unit, dynamic_ncols=True)

    def show(self, done: int, figures: Mapping[str, float]) -> None:
        """Show how many units are done, and the latest figures."""
        if self.is_shown:
            self._bar.set_postfix_str(
                ", ".join(f"{name} {value:.4g}" for name, value in figures.items()), refresh=False
            )
            self._bar.update(done - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_shown:
            self._bar.close()


class Progress(Bar):
    """The bar of `fit`, which shows the number of steps, the latest loss and the latest validation values."""

    def __init__(self, shown: bool | None, total: Callable[[], int | None], history: History) -> None:
        super().__init__(shown, total, unit="step", initial=len(history.loss))
        self._history = history

    def refresh(self) -> None:
        """Update the bar from the history."""
        if not self.is_shown:
            return
        series = {"loss": self._history.loss}
        for name, values in self._history.validation.items():
            series[f"val {name}"] = values
        figures = {name: values[-1] for name, values in series.items() if len(values) and values.ndim == 1}
        self.show(len(self._history.loss), figures)
