"""The bytes of a checkpoint: a safetensors file whose metadata holds a version and two checksums.

The layout is a length, a JSON header and the tensors end to end. It is written and read here rather than by the
safetensors library, so that tensors stream one at a time through one open file and every byte is under a checksum.
"""

import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from luxpy.core.errors import CheckpointError

VERSION = 1
MAX_HEADER = 100_000_000  # bytes: what safetensors itself allows
MAX_DEPTH = 256
MAX_AXES = 64
MAX_ELEMENTS = 2**48

_VERSION, _HEADER_SUM, _DATA_SUM = "luxpy.version", "luxpy.header_sha256", "luxpy.data_sha256"
_BLANK = "0" * 64
_CHUNK = 2**24
_WIDTHS = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2"], 1),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 2),
    **dict.fromkeys(["U32", "I32", "F32"], 4),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 8),
}


class Tensor(NamedTuple):
    """A tensor as safetensors describes it."""

    code: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return _WIDTHS[self.code] * math.prod(self.shape)


class Header(NamedTuple):
    """A header that has passed its checks. `tensors` is in the order of the data."""

    texts: dict[str, str]
    tensors: dict[str, Tensor]


def damaged(cause: str) -> CheckpointError:
    """Return the error for a file that was a checkpoint once."""
    return CheckpointError(f"expects an intact checkpoint, but {cause}. Use another copy of the file.")


def _foreign(cause: str) -> CheckpointError:
    return CheckpointError(f"expects a file that lux.save wrote, but {cause}")


def is_shape(shape: Any) -> bool:
    """Tell whether a value from a file is a shape within the limits."""
    if not (type(shape) is list and len(shape) <= MAX_AXES):
        return False
    sizes_fit = all(type(size) is int and 0 <= size <= MAX_ELEMENTS for size in shape)
    return sizes_fit and math.prod(filter(None, shape)) <= MAX_ELEMENTS


def to_json(value: Any) -> str:
    """Write JSON in ASCII, without spaces."""
    return json.dumps(value, separators=(",", ":"))


def from_json(text: Any, max_nesting: int, what: str) -> Any:
    """Parse JSON from a file. Its nesting is measured first, because the parser recurses."""
    if not isinstance(text, str):
        raise damaged(f"its {what} is missing")
    outside = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    codes = np.frombuffer(outside.encode("ascii", "replace"), np.uint8) | 0x20  # makes square brackets curly
    steps = (codes == ord("{")).view(np.int8) - (codes == ord("}")).view(np.int8)
    if steps[steps != 0].cumsum(dtype=np.int32).max(initial=0) > max_nesting:
        raise damaged(f"its {what} is nested deeper than the limit of {max_nesting} brackets")
    try:
        return json.loads(text)
    except ValueError as error:
        raise damaged(f"its {what} is not valid JSON ({error})") from None


def _chunks(array: np.ndarray) -> Iterator[memoryview]:
    """Cut an array's bytes, in C order, into pieces small enough that Ctrl-C is prompt."""
    data = np.asarray(array, order="C").reshape(-1).view(np.uint8).data
    return (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))


def write(
    file: BinaryIO, texts: Mapping[str, str], tensors: Mapping[str, Tensor], fetch: Callable[[str], np.ndarray]
) -> None:
    """Write a checkpoint. `fetch(name)` gives each tensor's array when its turn comes."""
    names = sorted(tensors, key=lambda name: -_WIDTHS[tensors[name].code])  # widest first, so that all are aligned
    offsets = itertools.pairwise(itertools.accumulate((tensors[name].nbytes for name in names), initial=0))
    own = {_HEADER_SUM: _BLANK, _DATA_SUM: _BLANK, _VERSION: str(VERSION)}
    entries = {
        name: {"dtype": tensors[name].code, "shape": tensors[name].shape, "data_offsets": span}
        for name, span in zip(names, offsets, strict=True)
    }
    text = to_json({"__metadata__": {**own, **texts}, **entries}).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise CheckpointError(
            f"expects a structure and metadata of at most {MAX_HEADER:,} bytes, but got {len(text):,}. "
            "Keep long lists of numbers in the tree, as arrays."
        )
    file.seek(8 + len(text))
    digest = hashlib.sha256()
    for name in names:
        for chunk in _chunks(fetch(name)):
            digest.update(chunk)
            file.write(chunk)
    text = _filled(text, _DATA_SUM, digest.hexdigest())
    file.seek(0)
    file.write(len(text).to_bytes(8, "little") + _filled(text, _HEADER_SUM, hashlib.sha256(text).hexdigest()))


def _filled(text: bytes, name: str, digest: str) -> bytes:
    return text.replace(f'"{name}":"{_BLANK}"'.encode(), f'"{name}":"{digest}"'.encode(), 1)


def read_header(file: BinaryIO) -> Header:
    """Read and check a header, and that the file has the size which it gives. The data is left for `read_data`."""
    size = os.fstat(file.fileno()).st_size
    text = _header_text(file, size)
    entries = from_json(text.decode(errors="replace"), 3, "header")
    texts = entries.pop("__metadata__", None)
    if not (isinstance(texts, dict) and texts.keys() & {_VERSION, _HEADER_SUM}):
        raise _foreign("it is a safetensors file from another program. Read it with safetensors.numpy.load_file.")
    version = str(texts.get(_VERSION))[:9]
    if version.isdecimal() and int(version) > VERSION:
        raise CheckpointError(
            f"expects format version {VERSION} or older, but got the newer version {version}. Upgrade luxpy."
        )
    digest = str(texts.get(_HEADER_SUM))
    if hashlib.sha256(text.replace(digest.encode(errors="replace")[:64], _BLANK.encode(), 1)).hexdigest() != digest:
        raise damaged("its header does not match its checksum, so it was altered")
    if version != str(VERSION):
        raise damaged(f"its format version is {version!r}")
    tensors = _tensors(entries)
    expected = file.tell() + sum(tensor.nbytes for tensor in tensors.values())
    if size != expected:
        cause = "it is truncated" if size < expected else "bytes were added to it"
        raise damaged(f"{cause}: it has {size:,} bytes, and its header gives {expected:,}")
    return Header(texts, tensors)


def _header_text(file: BinaryIO, size: int) -> bytes:
    start = file.read(9)
    length = int.from_bytes(start[:8], "little")
    if len(start) < 9:
        raise damaged(f"it is truncated: it has {size} bytes" if size else "it is empty")
    if start[8:] != b"{":
        known = {b"PK": "a zip or .npz archive", b"\x93N": "a .npy file", b"\x89H": "an HDF5 file"}
        kind = "a pickle" if b"\x80\x02" <= start[:2] <= b"\x80\x05" else known.get(start[:2])
        raise _foreign(f"it is not a safetensors file{f': it looks like {kind}' if kind else ''}. Check the path.")
    if length > MAX_HEADER:
        raise damaged(f"it claims a header of {length:,} bytes, over the limit of {MAX_HEADER:,}")
    if 8 + length > size:
        raise damaged(f"it is truncated: it has {size:,} bytes, and claims a header of {length:,}")
    file.seek(8)
    return file.read(length)


def _tensors(entries: dict[str, Any]) -> dict[str, Tensor]:
    """Check that the tensors lie end to end, in the header's order."""
    tensors, end = {}, 0
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(code), "shape": shape, "data_offsets": span} if code in _WIDTHS and is_shape(shape):
                tensors[name] = Tensor(code, tuple(shape))
                start, end = end, end + tensors[name].nbytes
                if span == [start, end]:
                    continue
        raise damaged(f"its tensor {name[:200]!r} has a dtype, shape or offset that is wrong or over the limits")
    return tensors


def read_data(file: BinaryIO, header: Header) -> dict[str, np.ndarray]:
    """Return each tensor's bytes, once all have matched the checksum."""
    buffers, digest = {}, hashlib.sha256()
    for name, tensor in header.tensors.items():
        room = np.empty(tensor.nbytes + 64, np.uint8)  # on a CPU, JAX adopts an aligned buffer instead of copying it
        buffers[name] = room[-room.ctypes.data % 64 :][: tensor.nbytes]
        for chunk in _chunks(buffers[name]):
            if file.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
                raise damaged("it was truncated while being read")
            digest.update(chunk)
    if digest.hexdigest() != header.texts.get(_DATA_SUM):
        raise damaged("its data does not match its checksum, so it was altered")
    return buffers
