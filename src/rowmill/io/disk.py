"""Writes that survive a crash."""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO


def sync_folder(folder: Path) -> None:
    """Make the folder's list of names durable. Windows has no call for that, and needs none."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_new(path: Path, chunks: Iterable[Any]) -> int:
    """Write buffers of bytes to a file that must not exist yet, sync it, and return its size."""
    size = 0
    try:
        with path.open("xb", buffering=0) as file:
            for chunk in chunks:
                rest = memoryview(chunk)
                size += len(rest)
                while rest:
                    rest = rest[os.write(file.fileno(), rest) :]
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    return size


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete and on disk."""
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
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)
