"""Writing a file all at once or not at all.

The bytes go to a partial file in the same folder, which is synced and then renamed. Its writer holds a lock on it,
and the system drops a lock when its process dies. So a later write can tell litter from work in progress.
"""

import contextlib
import errno
import os
import pathlib
import platform
import re
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, TypeAlias

from luxpy.core.errors import ArgumentError
from luxpy.core.trees import describe

if sys.platform != "win32":
    import fcntl

FilePath: TypeAlias = str | os.PathLike[str]

_PARTIAL = re.compile(r"\.luxpy-([0-9a-f]{8})-[0-9a-f]{16}\.partial")
_STALE_SECONDS = 600


def check_path(path: Any) -> pathlib.Path:
    """Require the path of a local file, and expand `~` in it."""
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else None
    if text is None:
        raise ArgumentError(f"expects a str or Path for `path`, but got {describe(path)}. Check the arguments' order.")
    if "://" in text or "\0" in text or not os.path.basename(text):
        raise ArgumentError(f"expects the path of a local file, but got {text!r}. Name a file, not a folder or a URL.")
    return pathlib.Path(os.path.expanduser(text))


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[BinaryIO]:
    """Give a file that takes the place of `path` if the block ends well. Until then `path` stays as it was.

    Missing folders are made, a symlink is followed, and the new file has the old one's permissions.
    """
    target = pathlib.Path(os.path.realpath(path))
    old = _status(target)
    new_folders = [folder for folder in target.parents if not folder.exists()]
    target.parent.mkdir(parents=True, exist_ok=True)
    _sweep(target.parent)
    with _partial_file(target.parent, 0o666 if old is None else 0o600) as file:
        yield file
        file.flush()
        if old is not None:
            _copy_permissions(old, file.name)
        os.fsync(file.fileno())
        if sys.platform == "win32":  # an open file cannot be renamed there
            file.close()
        os.replace(file.name, target)
    for entry in (target, *new_folders):
        _sync(entry.parent)


def _status(target: pathlib.Path) -> os.stat_result | None:
    """Return the status of the file to replace, if any. A rename would also replace what `open` refuses to write."""
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL, "It is not a regular file")
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "It is read-only")
    return status


def _copy_permissions(old: os.stat_result, name: str) -> None:
    if sys.platform != "win32":
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(name, *owner)
    with contextlib.suppress(OSError):  # some file systems have no permissions
        os.chmod(name, stat.S_IMODE(old.st_mode))


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"


def _lock(file: BinaryIO) -> bool | None:
    """Try to lock a file until it is closed. Return whether that worked, or None where there are no locks."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


@contextlib.contextmanager
def _partial_file(folder: pathlib.Path, mode: int) -> Iterator[BinaryIO]:
    while True:
        name = str(folder / f".luxpy-{_host()}-{os.urandom(8).hex()}.partial")
        try:
            with open(name, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                if _lock(file) is not False and os.path.exists(name):  # else a sweep came before the lock
                    yield file
                    return
        finally:
            with contextlib.suppress(OSError):
                os.unlink(name)


def _sweep(folder: pathlib.Path) -> None:
    """Delete the partial files of writers that died."""
    with contextlib.suppress(PermissionError):
        for match in filter(None, map(_PARTIAL.fullmatch, os.listdir(folder))):
            partial = folder / match[0]
            with contextlib.suppress(OSError), open(partial, "r+b") as file:
                locked = _lock(file)
                # On a cluster's file system another host's lock may not show, so its files must also have gone quiet.
                stale = time.time() - partial.stat().st_mtime > _STALE_SECONDS
                if (locked and match[1] == _host()) or (locked is not False and stale):
                    if locked is None:
                        file.close()
                    partial.unlink()


def _sync(folder: pathlib.Path) -> None:
    """Make a folder's entries survive a power cut, where the system can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
