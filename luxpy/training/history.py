"""The record of a call of `fit`."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np

from luxpy.core.errors import ShapeError, needs_extra, warn

MAX_AUX_SIZE = 256


class _Series:
    """An array that grows at its end, in constant time for each row."""

    def __init__(self) -> None:
        self._store: np.ndarray = np.empty(0)
        self._length = 0

    @property
    def values(self) -> np.ndarray:
        return self._store[: self._length]

    def fits(self, rows: np.ndarray) -> bool:
        return self._length == 0 or rows.shape[1:] == self._store.shape[1:]

    def extend(self, rows: np.ndarray) -> None:
        if self._length and not len(rows):  # an empty array's dtype means nothing
            return
        if rows.dtype.kind == "V":  # bfloat16, which few tools can read
            rows = rows.astype(np.float32)
        end = self._length + len(rows)
        dtype = np.result_type(self._store, rows) if self._length else rows.dtype
        if end > len(self._store) or not self._length or dtype != self._store.dtype:
            store = np.empty((max(end, 2 * self._length), *rows.shape[1:]), dtype)
            store[: self._length] = self.values.reshape(self._length, *rows.shape[1:])
            self._store = store
        self._store[self._length : end] = rows
        self._length = end

    def fill_to(self, length: int, shape: tuple[int, ...]) -> None:
        """Add rows of NaN, for values that were not measured."""
        if length > self._length:
            self.extend(np.full((length - self._length, *shape), np.nan, np.float32))


class History:
    """What a call of `fit` measured, as NumPy arrays.

    `history + later` is the history of two calls, one after the other. The steps of `later` are counted on from the
    end of `history`, also if its run began again at step 0. What only one of them measured is NaN in the other.

    Attributes:
        first_step: `run.step` when the call began, so `loss[i]` is that of step `first_step + i`.
        stop_reason: The argument that ended the training: `"epochs"`, `"steps"`, `"patience"` or `"callbacks"`.
            None while it goes on.

    Examples:
        >>> model, x = lux.Dense(1, 1), jnp.ones((4, 1))
        >>> run = lux.TrainState.create(model, *lux.setup(0, model), optax.sgd(0.1))
        >>> run, history = lux.fit(run, lux.MSELoss(), (x, x), steps=3)
        >>> run, later = lux.fit(run, lux.MSELoss(), (x, x), steps=2)
        >>> (history + later).loss.shape
        (5,)
    """

    _may_repeat_steps = False  # with `resume`, an earlier job may have made some of these steps too

    def __init__(self, first_step: int = 0) -> None:
        self.first_step = first_step
        self.stop_reason: str | None = None
        self._loss, self._validation_steps = _Series(), _Series()
        self._aux: dict[str, _Series | None] = {}
        self._validation: dict[str, _Series] = {}
        self._epoch_ends = _Series()  # the value of `run.step` at the end of each pass over an iterable

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(History()) | state)  # a pickle from an earlier release lacks the newer attributes

    @property
    def loss(self) -> np.ndarray:
        """The loss of each step, from before its update."""
        return self._loss.values

    @property
    def aux(self) -> dict[str, np.ndarray]:
        """Each step's value of everything in the objective's aux, by name. It is NaN at steps that had none."""
        return {name: series.values for name, series in self._aux.items() if series is not None}

    @property
    def validation(self) -> dict[str, np.ndarray]:
        """Each evaluation's `"loss"`, metrics, scalar aux and results of `evaluate`, by name."""
        return {name: series.values for name, series in self._validation.items()}

    @property
    def validation_steps(self) -> np.ndarray:
        """The value of `run.step` at each evaluation."""
        return self._validation_steps.values

    @property
    def _last_step(self) -> int:
        return self.first_step + len(self.loss)

    def _add_steps(self, loss: np.ndarray, aux: Mapping[str, np.ndarray | None]) -> None:
        """Add steps. An aux that a resumed training adds or drops is NaN where it was not measured."""
        before = len(self.loss)
        self._loss.extend(loss)
        for name, rows in aux.items():
            series = self._aux.setdefault(name, _Series())
            if series is not None and rows is not None and series.fits(rows):
                series.fill_to(before, rows.shape[1:])
                series.extend(rows)
            elif series is not None:
                self._aux[name] = None
                warn(
                    f"The history leaves out aux[{name!r}]: it keeps values of one shape, with at most "
                    f"{MAX_AUX_SIZE} numbers a step. Reduce it in the objective."
                )
        for series in filter(None, self._aux.values()):
            series.fill_to(len(self.loss), series.values.shape[1:])

    def _add_evaluations(self, steps: Any, values: Mapping[str, Any]) -> None:
        """Add evaluations. A metric that a resumed training adds or drops is NaN where it was not measured."""
        for name, rows in values.items():
            series = self._validation.setdefault(name, _Series())
            if not series.fits(np.asarray(rows)):
                raise ShapeError(
                    f"A history expects one shape for {name!r} at every evaluation, but got {np.shape(rows)[1:]} after "
                    f"{series.values.shape[1:]}. Give the two different names, or reduce them to one number."
                )
            series.fill_to(len(self.validation_steps), np.shape(rows)[1:])
            series.extend(np.asarray(rows))
        self._validation_steps.extend(np.asarray(steps))
        for series in self._validation.values():
            series.fill_to(len(self.validation_steps), series.values.shape[1:])

    def _add_epoch_ends(self, steps: Any) -> None:
        self._epoch_ends.extend(np.asarray(steps, np.int64))

    def _epoch_ends_up_to(self, step: int) -> np.ndarray:
        ends = self._epoch_ends.values
        return ends[: np.searchsorted(ends, step, side="right")]

    def _forget_epoch_ends_after(self, step: int) -> None:
        kept, self._epoch_ends = self._epoch_ends_up_to(step), _Series()
        self._add_epoch_ends(kept)

    def _epochs_after(self, step: int) -> int:
        """Return how many passes over an iterable have ended after a step."""
        return len(self._epoch_ends.values) - len(self._epoch_ends_up_to(step))

    def _epoch_start(self, step: int) -> int:
        """Return the step at which the pass that has `step` began."""
        ends = self._epoch_ends_up_to(step)
        return int(ends[-1]) if len(ends) else self.first_step

    def _to_tree(self) -> dict[str, Any]:
        """Return the history as it is now. Nothing is copied, since rows never change once written."""
        aux = {name: None if series is None else series.values for name, series in self._aux.items()}
        names = "first_step", "stop_reason", "loss", "validation", "validation_steps"
        return {name: getattr(self, name) for name in names} | {"aux": aux, "epoch_ends": self._epoch_ends.values}

    @classmethod
    def _from_tree(cls, tree: Mapping[str, Any]) -> "History":
        history = cls(tree["first_step"])
        history.stop_reason = tree["stop_reason"]
        history._loss.extend(tree["loss"])
        for name, rows in tree["aux"].items():
            if rows is not None:  # one that was left out may be small enough from now on
                series = history._aux[name] = _Series()
                # In files of 0.1.0, an aux that began after a resume is shorter than the loss.
                series.fill_to(len(history.loss) - len(rows), rows.shape[1:])
                series.extend(rows)
        history._add_evaluations(tree["validation_steps"], tree["validation"])
        history._add_epoch_ends(tree.get("epoch_ends", []))  # files of 0.1.0 have none
        return history

    def __add__(self, later: "History") -> "History":
        if not isinstance(later, History):
            return NotImplemented
        both, shift = History._from_tree(self._to_tree()), self._last_step - later.first_step
        both._add_steps(later.loss, later.aux)
        both._add_evaluations(later.validation_steps + shift, later.validation)
        both._add_epoch_ends(later._epoch_ends.values + shift)
        both.stop_reason = later.stop_reason
        return both

    def plot(self, path: str | PathLike[str] | None = None, *, axes: Any = None) -> Any:
        """Draw the losses in one panel, and each scalar aux and metric in another. It needs the `[plot]` extra.

        Args:
            path: A file to save the figure to.
            axes: Matplotlib axes to draw in, one a panel, in place of a new figure.

        Returns:
            The Matplotlib figure.
        """
        with needs_extra("plot", "History.plot"):
            import matplotlib.pyplot as plt

        steps = self.first_step + np.arange(len(self.loss))
        panels: dict[str, list[tuple[str, np.ndarray, np.ndarray]]] = {}
        for kind, x, curves in (
            ("training", steps, {"loss": self.loss} | self.aux),
            ("validation", self.validation_steps, self.validation),
        ):
            for name, y in curves.items():
                if y.ndim == 1:
                    panels.setdefault(name, []).append((kind, x, y))
        if axes is None:
            _, axes = plt.subplots(1, len(panels), figsize=(4.5 * len(panels), 3.5), layout="constrained")
        for ax, (name, lines) in zip(np.ravel(axes), panels.items(), strict=False):
            for kind, x, y in lines:
                style = {"color": "C0", "linewidth": 0.8} if kind == "training" else {"color": "C1", "marker": "."}
                ax.plot(x, y, label=kind, **style)
            values = np.concatenate([y for _, _, y in lines])
            is_wide = values.size > 0 and np.nanmin(values) > 0 and np.nanmax(values) > 30 * np.nanmin(values)
            ax.set(xlabel="step", ylabel=name, yscale="log" if is_wide else "linear")
            ax.legend()
        figure = np.ravel(axes)[0].figure
        if path is not None:
            figure.savefig(path, dpi=130)
        return figure

    def __repr__(self) -> str:
        last = [f"loss={self.loss[-1]:.4g}"] if len(self.loss) else []
        return f"History({', '.join([f'{len(self.loss)} steps', *last, f'stop_reason={self.stop_reason!r}'])})"
