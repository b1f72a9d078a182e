"""Compiled kernels on disk. Losing the cache, or being unable to write it, only costs time."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("ROWMILL_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rowmill")


def _seal(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    """Return the code stored as `name`, or None if it is missing, damaged or another user's."""
    try:
        with open(folder() / name, "rb") as file:
            if hasattr(os, "geteuid") and os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
                return None
            seal, code = file.read(_DIGEST_SIZE), file.read()
    except OSError:
        return None
    return code if seal == _seal(name, code) else None


def write(name: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder()) as staging:
            draft = Path(staging, name)
            draft.write_bytes(_seal(name, code) + code)
            draft.replace(folder() / name)
