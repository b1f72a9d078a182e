"""The steps that make a save atomic.

Data files get new names and are never changed, so the old checkpoint stays whole until one rename
puts the new manifest in its place. Only then are the old files removed.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from rowmill.io import disk
from rowmill.io.checkpoint import manifest
from rowmill.io.checkpoint.manifest import DATA_FILE, FileIndex
from rowmill.io.jsontext import JsonObject

_DRAFT = re.compile(r"manifest-[0-9a-f]{16}\.tmp")
_FILE_SYSTEM_CLUTTER = {"lost+found", ".DS_Store"}


def new_data_file() -> str:
    return f"data-{secrets.token_hex(8)}.safetensors"


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold `folder` for one save, and clear what unfinished saves left, before and after."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file; a checkpoint is a folder")
    disk.make_folder(folder)
    # A second saver waits, or each would clear the other's files as leftovers.
    with disk.locked(folder, wait=True):
        _refuse_foreign(folder)
        _remove_unused(folder)
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                _remove_unused(folder)
            raise
        _remove_unused(folder)


def commit(folder: Path, index: FileIndex, content: JsonObject) -> None:
    """Make this the folder's checkpoint. Its data files must have been synced."""
    data = manifest.encode(index, content)
    draft = folder / f"manifest-{secrets.token_hex(8)}.tmp"
    disk.write_new(draft, [data])
    disk.sync_folder(folder)
    os.replace(draft, folder / manifest.NAME)
    disk.sync_folder(folder)


def _is_ours(name: str) -> bool:
    return bool(DATA_FILE.fullmatch(name) or _DRAFT.fullmatch(name))


def _files_in_use(folder: Path) -> set[str] | None:
    """Return the files that the manifest names, or None if it is damaged and cannot say."""
    path = folder / manifest.NAME
    try:
        return set(manifest.decode(path.read_bytes(), path)[0].files)
    except FileNotFoundError:
        return set()
    except manifest.NewerVersionError:
        raise
    except ValueError:
        return None


def _refuse_foreign(folder: Path) -> None:
    names = set(os.listdir(folder)) - _FILE_SYSTEM_CLUTTER
    if manifest.NAME in names:
        if _files_in_use(folder) is not None or any(map(DATA_FILE.fullmatch, names)):
            return
    elif all(map(_is_ours, names)):
        return
    found = min(name for name in names if not _is_ours(name))
    raise FileExistsError(
        f"{folder} is not a checkpoint and not empty (it holds {found}); save to a new folder"
    )


def _remove_unused(folder: Path) -> None:
    in_use = _files_in_use(folder)
    if in_use is None:
        return
    if unused := [name for name in os.listdir(folder) if _is_ours(name) and name not in in_use]:
        # The manifest that frees these files must reach the disk before their removal does.
        disk.sync_folder(folder)
        for name in unused:
            with contextlib.suppress(OSError):  # The next save tries again.
                os.unlink(folder / name)
