"""A callback that writes a training's figures to a CSV file."""

import csv
import io
import itertools
from typing import Any, TypeAlias

import jax
import numpy as np

from luxpy.checkpoint.atomic import FilePath, check_path, replacing
from luxpy.core.errors import ArgumentError, naming, warn
from luxpy.training.history import MAX_AUX_SIZE, History
from luxpy.training.step import TrainState

_Row: TypeAlias = dict[str, str]
_FIRST_COLUMNS = ["step", "loss"]


class CSVLog:
    """A callback for `fit` that writes one row of a CSV file at each evaluation.

    The columns are `step`, the last step's `loss`, `aux_<name>` for its aux, and `val_<name>` for each entry of
    `history.validation`. Thanks to those prefixes, a spreadsheet never takes a name for a formula or a date. An array
    has a column for each number, such as `aux_member_loss[3]`.

    A resumed training repeats no row: it replaces those that were written after its checkpoint. Any other training
    adds its rows below those that are there. Of several hosts that train together, only the first writes.

    Args:
        path: The file. Missing folders are made.

    Examples:
        >>> import pathlib, tempfile
        >>> model, x = lux.Dense(1, 1), jnp.ones((4, 1))
        >>> run = lux.TrainState.create(model, *lux.setup(0, model), optax.sgd(0.1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "log.csv")
        ...     _ = lux.fit(run, lux.MSELoss(), (x, x), steps=200, validation=(x, x), callbacks=lux.CSVLog(path))
        ...     header, *rows = path.read_text().splitlines()
        >>> header, len(rows)
        ('step,loss,val_loss', 2)
    """

    @naming("CSVLog")
    def __init__(self, path: FilePath) -> None:
        self._path = check_path(path)
        self._history: History | None = None  # that of the call of `fit` which wrote the last row
        self._columns, _ = self._read()  # so that a wrong file is refused before the training

    @naming("CSVLog")
    def __call__(self, run: TrainState, history: History) -> None:
        if not getattr(run.step, "is_fully_addressable", True) and jax.process_index() != 0:
            return
        row = _last_row(history)
        if history is self._history and row.keys() <= set(self._columns) and self._path.exists():
            with self._path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow(row)
            return
        columns, rows = self._read()
        rows = _without_repeats(rows, history) if history._may_repeat_steps else rows
        self._write(list(dict.fromkeys([*columns, *row])), [*rows, row])
        self._history = history

    def _read(self) -> tuple[list[str], list[_Row]]:
        """Return the file's columns and rows. A last row that was cut off while it was written is left out."""
        if self._path.is_dir():
            raise ArgumentError(f"expects a file, but {str(self._path)!r} is a folder. Add a name such as log.csv.")
        text = self._path.read_bytes().decode("utf-8-sig", "replace") if self._path.exists() else ""
        if not text:
            return [], []
        reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline=""))
        try:
            columns, rows = list(reader.fieldnames or ()), list(reader)
        except csv.Error:
            columns, rows = [], []
        if columns[:2] != _FIRST_COLUMNS or not all(row["step"].isdecimal() and None not in row for row in rows):
            raise ArgumentError(
                f"expects a new file or one that it wrote, but {str(self._path)!r} holds something else. "
                "Choose another path."
            )
        return columns, rows

    def _write(self, columns: list[str], rows: list[_Row]) -> None:
        text = io.StringIO(newline="")
        writer = csv.DictWriter(text, columns)
        writer.writeheader()
        writer.writerows(rows)
        with replacing(self._path) as file:
            file.write(text.getvalue().encode())
        self._columns = columns

    def __repr__(self) -> str:
        return f"CSVLog({str(self._path)!r})"


def _last_row(history: History) -> _Row:
    series = {"loss": history.loss} | {f"aux_{name}": values for name, values in history.aux.items()}
    if history._last_step in history.validation_steps[-1:]:
        series |= {f"val_{name}": values for name, values in history.validation.items()}
    row = {"step": str(history._last_step)}
    for name, values in series.items():
        if values[-1].size > MAX_AUX_SIZE:
            warn(f"CSVLog leaves out {name!r}, which has more than {MAX_AUX_SIZE} numbers. The history has it.")
            continue
        for index, number in np.ndenumerate(values[-1]):
            row[f"{name}{list(index) or ''}"] = _text(number)
    return row


def _text(number: Any) -> str:
    """Write a number so that `float` reads the very same one."""
    return repr(int(number) if number.dtype == bool else number.item())


def _without_repeats(rows: list[_Row], history: History) -> list[_Row]:
    """Drop the rows that this training wrote before it was resumed, from its present step on.

    The last rows of the file are this training's if the first of them has the loss that the history has at that step.
    """
    steps = [int(row["step"]) for row in rows]
    restarts = [index for index, (a, b) in enumerate(itertools.pairwise(steps), 1) if b <= a]
    latest = [index for index in range(max(restarts, default=0), len(rows)) if steps[index] > history.first_step]
    if not latest or steps[latest[0]] > history._last_step:
        return rows
    if rows[latest[0]]["loss"] != _text(history.loss[steps[latest[0]] - history.first_step - 1]):
        return rows
    return [row for index, row in enumerate(rows) if index < latest[0] or steps[index] < history._last_step]
