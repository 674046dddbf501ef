"""The progress bar of `fit`."""

import sys
from collections.abc import Callable
from typing import Self

from luxpy.training.history import History


class Progress:
    """A bar that shows the steps made and the latest figures."""

    def __init__(self, shown: bool | None, total: Callable[[], int | None], history: History) -> None:
        if shown is None:
            shown = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._history, self._bar = history, None
        if shown:
            from tqdm import tqdm  # here, to keep `import luxpy` quick

            self._bar = tqdm(total=total(), initial=len(history.loss), unit="step", dynamic_ncols=True)

    def refresh(self) -> None:
        """Catch up with the history."""
        if self._bar is None:
            return
        series = {"loss": self._history.loss} | {f"val {name}": v for name, v in self._history.validation.items()}
        figures = [f"{name} {values[-1]:.4g}" for name, values in series.items() if len(values) and values.ndim == 1]
        self._bar.set_postfix_str(", ".join(figures), refresh=False)
        self._bar.update(len(self._history.loss) - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
