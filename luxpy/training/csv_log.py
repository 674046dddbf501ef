"""`CSVLog`, a callback that writes the losses and metrics of a training to a CSV file."""

import csv
import io
from typing import Any, TypeAlias

import jax
import numpy as np

from luxpy.checkpoint.atomic import FilePath, check_path, replacing, taking_turns
from luxpy.core.errors import ArgumentError, naming
from luxpy.training.history import History
from luxpy.training.step import TrainState

_Row: TypeAlias = dict[str, str]
_FIRST_COLUMNS = ["step", "loss"]


class CSVLog:
    """A callback for `fit` that adds one row to a CSV file at each evaluation.

    The columns are:

    - `step`: the value of `run.step` at the evaluation.
    - `loss`: the training loss of the last step. It is not an average.
    - `aux_<name>`: each entry of `history.aux` at the last step.
    - `val_<name>`: each entry of `history.validation`.
    - `run_id`: a random number that identifies the training. A resumed training keeps its number.

    An array gets a column for each element, such as `aux_member_loss[3]`. If several hosts train together, only the
    first host writes.

    New rows go below the rows that the file already has. A resumed training replaces the rows that it wrote after its
    checkpoint, so that none of its steps appears twice. The rows of other trainings are never changed.

    Args:
        path: The file, which must be new, empty, or written by a `CSVLog`. Missing folders are created.

    Examples:
        >>> import pathlib, tempfile
        >>> model, x = lux.Dense(1, 1), np.ones((4, 1))
        >>> run = lux.TrainState.create(model, *lux.setup(0, model), optax.sgd(0.1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "log.csv")
        ...     log = lux.CSVLog(path)
        ...     run, history = lux.fit(run, lux.MSELoss(), (x, x), steps=200, validation=(x, x), callbacks=log)
        ...     header, *rows = path.read_text().splitlines()
        >>> header
        'step,loss,val_loss,run_id'
        >>> [row.split(",")[0] for row in rows]
        ['100', '200']
    """

    @naming("CSVLog")
    def __init__(self, path: FilePath) -> None:
        self._path = check_path(path)
        self._history: History | None = None  # identifies the call of `fit` that wrote the last row
        self._columns, _ = self._read()  # a wrong file raises an error here, before the training

    @naming("CSVLog")
    def __call__(self, run: TrainState, history: History) -> None:
        """Write the row for the last step of `history`. `fit` calls this method at each evaluation."""
        has_several_hosts = not getattr(run.step, "is_fully_addressable", True)
        if has_several_hosts and jax.process_index() != 0:
            return
        with taking_turns(self._path):  # other trainings may be writing to the same file
            self._add(_last_row(history), history)

    def _add(self, row: _Row, history: History) -> None:
        can_append = history is self._history and row.keys() <= set(self._columns) and self._path.exists()
        if can_append:
            with self._path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow(row)
            return

        # The first row of a training, or a row with a new column, rewrites the whole file.
        columns, rows = self._read()
        rows = [old for old in rows if old.get("run_id") != row["run_id"] or int(old["step"]) < history._last_step]
        new_columns = list(dict.fromkeys([*columns, *row]))
        self._write(new_columns, [*rows, row])
        self._history = history

    def _read(self) -> tuple[list[str], list[_Row]]:
        """Return the file's columns and rows. A last row that was cut off while it was written is left out."""
        if self._path.is_dir():
            raise ArgumentError(
                f"expects a file, but {str(self._path)!r} is a folder. Add a file name such as log.csv to the path."
            )
        text = self._path.read_bytes().decode("utf-8-sig", "replace") if self._path.exists() else ""
        if not text:
            return [], []
        complete_lines = text[: text.rfind("\n") + 1]
        reader = csv.DictReader(io.StringIO(complete_lines, newline=""))
        try:
            columns, rows = list(reader.fieldnames or ()), list(reader)
        except csv.Error:
            columns, rows = [], []
        # DictReader stores the cells that have no column under the key None.
        if columns[:2] != _FIRST_COLUMNS or not all(row["step"].isdecimal() and None not in row for row in rows):
            raise ArgumentError(
                f"expects a new file or a file that a CSVLog wrote, but {str(self._path)!r} holds something else. "
                "Pass another path."
            )
        return columns, rows

    def _write(self, columns: list[str], rows: list[_Row]) -> None:
        """Replace the whole file atomically."""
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
    """Return the cells for the last step of a history, by column."""
    series = {"loss": history.loss}
    for name, values in history.aux.items():
        series[f"aux_{name}"] = values
    if history._last_step in history.validation_steps[-1:]:
        for name, values in history.validation.items():
            series[f"val_{name}"] = values

    row = {"step": str(history._last_step)}
    for name, values in series.items():
        for index, number in np.ndenumerate(values[-1]):
            column = f"{name}{list(index)}" if index else name
            row[column] = _text(number)
    return row | {"run_id": str(history._id)}


def _text(number: Any) -> str:
    """Format a number so that `float` reads back exactly the same value. A bool becomes 0 or 1."""
    return repr(int(number) if number.dtype == bool else number.item())
