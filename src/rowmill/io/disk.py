"""Writes that survive a crash."""

import contextlib
import errno
import os
import secrets
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

# What a file system answers when it has no such kind of sync. Any other error means lost data.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)


@contextlib.contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def sync(descriptor: int) -> None:
    """Return once what was written to this descriptor would survive a power cut."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's own cache.
        import fcntl

        with _where_supported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_folder(folder: Path) -> None:
    """Make the folder's list of names durable, where the system offers a way to.

    Windows and some network file systems offer none, nor does a folder that may not be read.
    """
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return
    try:
        with _where_supported():
            sync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> bool:
    """Make a folder and its parents durably. Returns whether it is new."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in created:
        sync_folder(path.parent)
    return bool(created)


@contextlib.contextmanager
def locked(folder: Path, wait: bool) -> Iterator[bool]:
    """Hold a folder against others who lock it. Gives False if one has it, or has replaced it.

    The system drops the lock when its holder ends, so a kill leaves none behind. Windows and some
    network file systems have no such locks, and there everybody is let in.
    """
    if sys.platform == "win32":
        yield True
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_ours = os.path.samestat(os.fstat(descriptor), folder.stat())
        except OSError as error:
            is_ours = not isinstance(error, BlockingIOError | FileNotFoundError)
        yield is_ours
    finally:
        with contextlib.suppress(OSError):  # A forked child may share the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def refresh(folder: Path) -> None:
    """See what other machines have just made in `folder`, and on the way to it.

    An NFS client remembers that a name was absent until it finds that the folder which would hold
    the name has changed. By default that can take a minute, but opening a folder checks at once.
    """
    folder = folder.absolute()
    for path in (*reversed(folder.parents), folder):
        with contextlib.suppress(OSError):
            os.scandir(path).close()


def write_new(path: Path, chunks: Iterable[bytes | memoryview]) -> int:
    """Write buffers of bytes to a file that must not exist yet, sync it, and return its size."""
    size = 0
    try:
        with path.open("xb", buffering=0) as file:
            for chunk in chunks:
                rest = memoryview(chunk)
                size += len(rest)
                while rest:
                    rest = rest[os.write(file.fileno(), rest) :]
            sync(file.fileno())
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    return size


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is complete and on disk."""
    if path.exists() and not path.is_file():  # A pipe or device must be written to, not replaced.
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path}: the folder does not exist")
    temporary = path.with_name(f".rowmill-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.exists():
                temporary.chmod(path.stat().st_mode)
            yield file
            file.flush()
            sync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)
