"""Atomic writing: a file is replaced completely or not at all.

The bytes are written to a temporary "partial" file in the same folder, which is synced to disk and then renamed. The
writer holds a lock on the partial file, and the operating system releases that lock if the process dies. A later write
can therefore tell an abandoned partial file, which it deletes, from a file that is still being written.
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

# The name of a partial file has a hash of the host's name, and a random part.
_PARTIAL = re.compile(r"\.luxpy-([0-9a-f]{8})-[0-9a-f]{16}\.partial")
_STALE_SECONDS = 600


def check_path(path: Any) -> pathlib.Path:
    """Return `path` as a `Path` with `~` expanded. Raise unless it can name a local file."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise ArgumentError(
            f"expects a str or Path for `path`, but got {describe(path)}. Check the order of the arguments."
        )
    text = os.fsdecode(path)
    if "://" in text or "\0" in text or not os.path.basename(text):
        raise ArgumentError(
            f"expects the path of a local file, but got {text!r}. Pass a file's path, not a folder or a URL."
        )
    return pathlib.Path(os.path.expanduser(text))


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[BinaryIO]:
    """Yield an open file that replaces `path` when the `with` block ends without an error.

    Until then, `path` is unchanged. Missing folders are created, a symlink is followed, and the new file gets the
    permissions of the old file.
    """
    target = pathlib.Path(os.path.realpath(path))
    old = _status(target)
    new_folders = [folder for folder in target.parents if not folder.exists()]
    target.parent.mkdir(parents=True, exist_ok=True)
    _sweep(target.parent)
    # The old file may be private, so its replacement is private until it gets the old permissions.
    mode = 0o666 if old is None else 0o600
    with _partial_file(target.parent, mode) as file:
        yield file
        file.flush()
        if old is not None:
            _copy_permissions(old, file.name)
        _to_disk(file.fileno())
        if sys.platform == "win32":  # Windows cannot rename an open file.
            file.close()
        os.replace(file.name, target)
    for entry in (target, *new_folders):
        _sync(entry.parent)


def _status(target: pathlib.Path) -> os.stat_result | None:
    """Return the status of the file that will be replaced, or None if there is none.

    Raise for a read-only file and for anything that is not a regular file, because a rename could replace these too.
    """
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        code = errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL
        raise OSError(code, "It is not a regular file")
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "It is read-only")
    return status


def _copy_permissions(old: os.stat_result, name: str) -> None:
    """Give the file `name` the group, owner and mode of the old file, as far as the system allows."""
    if sys.platform != "win32":
        # These are separate calls because only root may change the owner, while a user may often change the group.
        with contextlib.suppress(OSError):
            os.chown(name, -1, old.st_gid)
        with contextlib.suppress(OSError):
            os.chown(name, old.st_uid, -1)
    with contextlib.suppress(OSError):  # Some file systems have no permissions.
        os.chmod(name, stat.S_IMODE(old.st_mode))


def _host() -> str:
    """Return a hash of this machine's name, as 8 hexadecimal digits."""
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"


def _lock(file: BinaryIO) -> bool | None:
    """Try to lock a file until it is closed.

    Return True on success, False if another writer holds the lock, and None if the system has no file locks.
    """
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


@contextlib.contextmanager
def taking_turns(path: pathlib.Path) -> Iterator[None]:
    """Wait until no other thread or process is in such a block for the file's folder, if the system has locks.

    The lock is on the folder, because `replacing` swaps the file itself for another.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                path.parent.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(path.parent, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _partial_file(folder: pathlib.Path, mode: int) -> Iterator[BinaryIO]:
    """Yield a new, locked partial file in `folder`. Afterwards, delete it unless it has been renamed."""
    while True:
        name = str(folder / f".luxpy-{_host()}-{os.urandom(8).hex()}.partial")
        try:
            with open(name, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                # Another process's `_sweep` may lock or delete the file before this lock. Then try a new name.
                if _lock(file) is not False and os.path.exists(name):
                    yield file
                    return
        finally:
            with contextlib.suppress(OSError):
                os.unlink(name)


def _sweep(folder: pathlib.Path) -> None:
    """Delete the partial files in `folder` whose writers have died."""
    with contextlib.suppress(PermissionError):
        for match in filter(None, map(_PARTIAL.fullmatch, os.listdir(folder))):
            partial = folder / match[0]
            with contextlib.suppress(OSError), open(partial, "r+b") as file:
                locked = _lock(file)
                # On a network file system, another host's lock may be invisible. So a file from another host is deleted
                # only if it is also stale, as is any file on a system without locks.
                is_from_this_host = match[1] == _host()
                is_stale = time.time() - partial.stat().st_mtime > _STALE_SECONDS
                if (locked and is_from_this_host) or (locked is not False and is_stale):
                    if locked is None:  # Windows cannot delete an open file.
                        file.close()
                    partial.unlink()


def _sync(folder: pathlib.Path) -> None:
    """Flush a folder's entries to disk, so that they survive a power cut. Do nothing if the system cannot."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return
    try:
        _to_disk(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _to_disk(descriptor: int) -> None:
    """Wait until a file's bytes are on the disk. On macOS, `os.fsync` only hands them to the drive's cache."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        with contextlib.suppress(OSError):  # some file systems cannot do this
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
