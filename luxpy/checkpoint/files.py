"""`save`, `load` and `load_metadata`."""

import contextlib
import pathlib
import stat
import sys
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import jax
import numpy as np

from luxpy.backend.leaves import is_key
from luxpy.checkpoint import container
from luxpy.checkpoint.arrays import Place, array_node, at, check_readable, to_host
from luxpy.checkpoint.atomic import FilePath, check_path, replacing
from luxpy.checkpoint.compare import check_match
from luxpy.checkpoint.container import MAX_DEPTH, from_json, to_json
from luxpy.checkpoint.structure import build, check_outline, outline, take_apart
from luxpy.core.errors import CheckpointError, LuxError, naming
from luxpy.core.layer import Layer
from luxpy.core.trees import Tree, describe

_TREE, _METADATA = "luxpy.tree", "luxpy.metadata"


class _NotFound(CheckpointError, FileNotFoundError):
    pass


class _NotAllowed(CheckpointError, PermissionError):
    pass


def save(path: FilePath, tree: Tree, *, metadata: Any = None) -> None:
    """Write a tree to one safetensors file, with checksums.

    The write is atomic and synced: whatever stops it, `path` holds the old file or the new one.

    Args:
        path: The file. Missing folders are made.
        tree: Params, state, a train state, or any pytree of arrays, random keys, numbers and strings.
        metadata: Any JSON value, for `load_metadata`. NumPy's and JAX's numbers become Python's, and tuples lists.

    Raises:
        CheckpointError: If the tree or the metadata holds something else, or the file cannot be written.

    Examples:
        >>> import tempfile
        >>> params, state = lux.setup(0, lux.Dense(2, 3))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     lux.save(f"{folder}/dense.safetensors", (params, state), metadata={"epoch": 7})
        ...     params, state = lux.load(f"{folder}/dense.safetensors")
        ...     lux.load_metadata(f"{folder}/dense.safetensors"), params["weight"].shape
        ({'epoch': 7}, (2, 3))
    """
    with _using("save", path, "write") as target:
        if isinstance(tree, Layer):
            raise CheckpointError("expects arrays, but got a layer, which holds none. Save its params and state.")
        node, tensors, arrays = take_apart(tree)
        values = {_TREE: node, _METADATA: _json_value(metadata, ("metadata",))}
        try:
            texts = {name: to_json(value) for name, value in values.items()}
        except ValueError as error:
            digits = sys.get_int_max_str_digits()
            raise CheckpointError(f"expects integers of at most {digits} digits. Make longer ones strings.") from error
        with replacing(target) as file:
            container.write(file, texts, tensors, lambda name: to_host(arrays[name]))


def load(path: FilePath, like: Tree = None) -> Tree:
    """Return the tree that `save` wrote, with the same structure, dtypes and bits. No code in the file is run.

    Args:
        path: The file.
        like: A template, needed only for pytree classes such as `TrainState` and optax's states. Without it they
            come back as dicts of their fields. Its leaves are arrays or `jax.ShapeDtypeStruct`s, and each loaded
            array goes where its counterpart is, with the same sharding. Numbers, strings and modes come from the
            file. `...` in it stands for whatever the file has there.

    Raises:
        CheckpointError: If the file is missing (then it is also a `FileNotFoundError`), damaged, foreign or of a
            newer format; if it differs from `like`, with every path that does; or if it has 64-bit JAX arrays
            while x64 is off.
    """
    with _using("load", path, "read") as source:
        with _opened(source) as file:
            header = container.read_header(file)
            node = from_json(header.texts.get(_TREE), 2 * MAX_DEPTH + 2, "tree")
            check_outline(node, header.tensors)
            if like is not None:
                check_match(node, outline(like, array_node, template=True))
            buffers = container.read_data(file, header)
        with jax.ensure_compile_time_eval():
            return build(node, ... if like is None else like, buffers)


def load_metadata(path: FilePath) -> Any:
    """Return the `metadata` that was given to `save`, or None. It checks the header and size, and reads no array.

    Raises:
        CheckpointError: If the file is missing, truncated, foreign or of a newer format, or its header was altered.
    """
    with _using("load_metadata", path, "read") as source, _opened(source) as file:
        return from_json(container.read_header(file).texts.get(_METADATA), MAX_DEPTH, "metadata")


@contextlib.contextmanager
def _using(function: str, path: Any, verb: str) -> Iterator[pathlib.Path]:
    """Check a path, and make the errors inside name it. The system's errors become ours, and keep their `errno`."""
    with naming(function):
        path = check_path(path)
    with naming(f"{function}({str(path)!r})"):
        try:
            yield path
        except OSError as error:
            if isinstance(error, LuxError):
                raise
            kind = {FileNotFoundError: _NotFound, PermissionError: _NotAllowed}.get(type(error), CheckpointError)
            fix = "Check the path" if verb == "read" else "Check the path and the free space"
            ours = kind(f"expects to {verb} the file, but cannot: {error.strerror or error}. {fix}.")
            ours.errno = error.errno
            raise ours from error


def _opened(path: pathlib.Path) -> BinaryIO:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
        raise CheckpointError("expects a file, but got a folder or a device. Give the path that was given to lux.save.")
    return path.open("rb")


def _json_value(value: Any, place: Place) -> Any:
    """Return metadata as JSON holds it. `json` itself would turn keys into strings without a word."""
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.ndim == 0:
        check_readable(value, place)
        value = value if is_key(value) else value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if len(place) > MAX_DEPTH:
        raise CheckpointError(f"expects metadata at most {MAX_DEPTH} levels deep. Check that it does not hold itself.")
    is_list = isinstance(value, list | tuple)
    if not (is_list or (isinstance(value, Mapping) and all(isinstance(key, str) for key in value))):
        raise CheckpointError(
            f"expects JSON values with string keys, but got {describe(value)} at {at(place)}. "
            "Convert it, or put it in the tree."
        )
    entries = {}
    for key, entry in enumerate(value) if is_list else value.items():
        entries[key] = _json_value(entry, (*place, key))
    return list(entries.values()) if is_list else entries
