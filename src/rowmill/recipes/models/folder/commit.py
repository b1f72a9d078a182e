"""The steps that replace a folder's model as one.

Data gets new names and is never changed, so the old model stays whole until one rename puts the new
`model.json` in its place. Only then are the files removed that no kept version names.

An update keeps a copy of the description that it replaces, and the new description lists the
copies under the role `earlier`. A rollback renames the latest copy back, and so writes nothing.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from rowmill.io import disk
from rowmill.migrations.folders import VERSION_1_FILES
from rowmill.recipes.data import forks
from rowmill.recipes.data.features.fingerprints import Source
from rowmill.recipes.models.folder import description as descriptions
from rowmill.recipes.models.folder import ledger, parts
from rowmill.recipes.models.folder.description import (
    CURVE,
    DESCRIPTION,
    SAVED_NAME,
    SIDE_TABLES,
    UNFINISHED,
    Description,
    Files,
    SavedModel,
)

EARLIER = "earlier"
KEPT_VERSIONS = 3  # besides the current one


def fresh_name(role: str, suffix: str = "") -> str:
    return f"{role}-{secrets.token_hex(8)}{suffix}"


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Hold `folder` against other writers, and clear what unfinished saves left, before and after.

    A folder that is made here is taken back if nothing comes to be saved in it.
    """
    forks.claim_polars()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; a model is saved as a folder")
    created = disk.make_folder(folder)
    with disk.locked(folder, wait=False) as is_ours:
        if not is_ours:
            raise FileExistsError(
                f"{folder} is in use: another run is saving a model there; wait for it to end, "
                "or save elsewhere"
            )
        _sweep(folder)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # The next writer sweeps again.
                _sweep(folder)
                if created:
                    folder.rmdir()


def check_target(folder: Path, overwrite: bool) -> None:
    """Refuse a folder in which saving would replace anything but a model that may be replaced."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; a model is saved as a folder")
    names = (DESCRIPTION, *_names(VERSION_1_FILES), CURVE)
    taken = [name for name in names if (folder / name).exists()]
    if taken and not (_is_model(folder) or _is_model(folder / UNFINISHED)):
        raise FileExistsError(f"{folder / taken[0]} is not part of a rowmill model; save elsewhere")
    if taken and not overwrite:
        raise FileExistsError(f"{folder} holds a model already; pass --overwrite to replace it")


def _is_model(folder: Path) -> bool:
    path = folder / DESCRIPTION
    return path.is_file() and f'"{descriptions.FORMAT}"'.encode() in path.read_bytes()


def adopt(folder: Path, weights: Path) -> str:
    """Give `folder` the checkpoint `weights` under a fresh name, without copying if possible.

    Links are safe, because a checkpoint's files are replaced and never changed.
    """
    (target := folder / fresh_name("weights")).mkdir()
    for path in filter(Path.is_file, weights.iterdir()):
        try:
            os.link(path, target / path.name)
        except OSError:
            with path.open("rb") as file:
                disk.write_new(target / path.name, iter(lambda: file.read(1 << 24), b""))
    disk.sync_folder(target)
    return target.name


def publish(
    folder: Path,
    description: Description,
    weights: str,
    curve: bytes = b"",
    sources: Sequence[Source] = (),
) -> None:
    """Make this the folder's only model. The caller is `writing`, and has synced `weights` there.

    Args:
        curve: The picture of the learning curve.
        sources: What the model learnt from.
    """
    picture = folder / fresh_name("curve", ".tmp")
    if curve:
        disk.write_new(picture, [curve])
    files = {"weights": [weights], "vocabulary": _write_vocabulary(folder, description)}
    if sources:
        files[ledger.ROLE] = ledger.write_first(folder, sources)
    _switch(folder, description, files)
    if curve:
        os.replace(picture, folder / CURVE)
    else:
        (folder / CURVE).unlink(missing_ok=True)


def publish_update(saved: SavedModel, description: Description, weights: str, more: Files) -> None:
    """As `publish`, for a model that has grown from `saved`. Its vocabulary gains a part.

    `saved` is kept as an earlier version. `more` are synced files in further roles.
    """
    folder, vocabulary = saved.folder, list(saved.files["vocabulary"])
    whole, *changes = ((folder / name).stat().st_size for name in vocabulary)
    is_long = len(changes) >= parts.MOST_PARTS or sum(changes) > whole
    if is_long or saved.files == VERSION_1_FILES:
        vocabulary = _write_vocabulary(folder, description)
    elif before := descriptions.entries_of(saved.description.schema):
        changed = parts.changes_between(before, descriptions.entries_of(description.schema))
        vocabulary.append(parts.write_part(folder, "vocabulary", changed))
    replaced = parts.write_checked(folder, "model", (folder / DESCRIPTION).read_bytes(), ".json")
    earlier = [replaced, *earlier_names(folder)][:KEPT_VERSIONS]
    files = {"weights": [weights], "vocabulary": vocabulary, EARLIER: earlier, **more}
    _switch(folder, description, files)


def further_files(saved: SavedModel) -> Files:
    """Return a version's files in the roles that `publish_update` leaves to its caller."""
    own = ("weights", "vocabulary", SIDE_TABLES, EARLIER)
    return {role: names for role, names in saved.files.items() if role not in own}


def earlier_names(folder: Path) -> list[str]:
    """Return the descriptions of the versions before the current one, the latest first.

    A version that a rollback brought back still lists older ones that have been removed since.
    """
    files = descriptions.files_in_use(folder) or {}
    return [name for name in files.get(EARLIER, ()) if (folder / name).exists()]


def restore(folder: Path, name: str) -> None:
    """Make this earlier version the folder's model again. The caller is `writing`."""
    os.replace(folder / name, folder / DESCRIPTION)
    disk.sync_folder(folder)


def _write_vocabulary(folder: Path, description: Description) -> list[str]:
    name = fresh_name("vocabulary", ".parquet")
    disk.write_new(folder / name, [descriptions.encode_vocabulary(description.schema)])
    return [name]


def _switch(folder: Path, description: Description, files: Files) -> None:
    former, draft = _names_in_use(folder) or set(), folder / fresh_name("model", ".tmp")
    vocabulary = (folder / files["vocabulary"][0]).read_bytes()
    if tables := description.schema.side_tables:
        names = [parts.write_checked(folder, SIDE_TABLES, t.stored, ".parquet") for t in tables]
        files = {**files, SIDE_TABLES: names}
    disk.write_new(draft, [descriptions.encode(description, files, vocabulary)])
    disk.sync_folder(folder)
    os.replace(draft, folder / DESCRIPTION)
    disk.sync_folder(folder)
    _remove_all(folder, former - (_names_in_use(folder) or former))


def discard(unfinished: Path) -> None:
    """Remove a run's working folder, and first what would let anybody resume from half of it."""
    if unfinished.exists():
        (unfinished / DESCRIPTION).unlink(missing_ok=True)
        shutil.rmtree(unfinished)


def _names(files: Files) -> list[str]:
    return [name for names in files.values() for name in names]


def _names_in_use(folder: Path) -> set[str] | None:
    """The files of the current version and of the kept ones; None if the folder cannot say."""
    if (files := descriptions.files_in_use(folder)) is None:
        return None
    names = set(_names(files))
    for name in earlier_names(folder):
        earlier = descriptions.files_in_use(folder, name) or {}
        names.update(_names({**earlier, EARLIER: ()}))
    return names


def _sweep(folder: Path) -> None:
    if (in_use := _names_in_use(folder)) is not None:
        _remove_all(folder, set(filter(SAVED_NAME.fullmatch, os.listdir(folder))) - in_use)


def _remove_all(folder: Path, names: set[str]) -> None:
    """Descriptions go first, so that a version whose description is there is whole."""
    for name in sorted(names, key=lambda name: not name.endswith(".json")):
        # The description that frees a file must reach the disk before its removal does.
        disk.sync_folder(folder)
        _remove(folder / name)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # The model is whole regardless.
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
