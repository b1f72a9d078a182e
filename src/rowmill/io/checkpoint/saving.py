"""`save`."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from rowmill.distributed.agreement import agree_on_decay
from rowmill.distributed.communicator import Communicator, Purpose
from rowmill.io import disk, jsontext
from rowmill.io.checkpoint import decay, manifest, writer
from rowmill.io.checkpoint import folder as folders
from rowmill.io.checkpoint import model as models
from rowmill.io.checkpoint import optimizer as optimizers
from rowmill.io.checkpoint.layout import ModelLayout
from rowmill.io.checkpoint.reader import Reader
from rowmill.io.checkpoint.shares import communicator_of
from rowmill.io.checkpoint.values import Encoder
from rowmill.io.jsontext import JsonObject


class Snapshot(NamedTuple):
    """This holds the manifest's account of the saved objects, and views of their tensors."""

    content: JsonObject
    pieces: list[writer.TensorPiece]


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: object = None,
    incremental: bool = False,
) -> None:
    """Write a checkpoint to the folder `path`. Whatever happens, the old or the new one is whole.

    For a distributed model, call this on every rank. Each writes its own rows, and the first
    rank writes the rest, `extra` included.

    Args:
        optimizer: any of torch's or rowmill's, whose parameters are the model's.
        extra: anything else to keep, which `load` returns: numbers, strings, bytes, tensors,
            numeric arrays, and lists, tuples, sets and dicts of them.
        incremental: write only the rows that differ from the checkpoint that is in the folder.
    """
    folder, take = Path(path), functools.partial(snapshot, model, optimizer, extra)
    if (communicator := communicator_of(model)) is not None:
        return _save_together(communicator, model, folder, take, incremental)
    content, pieces = take()
    with folders.claimed(folder):
        return folders.commit(folder, _write(folder, pieces, incremental, 1), content)


def _save_together(
    communicator: Communicator,
    model: nn.Module,
    folder: Path,
    take: Callable[[], Snapshot],
    incremental: bool,
) -> None:
    """The first rank holds the folder. After a failure it clears up, once all have stopped."""
    with contextlib.ExitStack() as claim, communicator.failing_together():
        agree_on_decay(communicator, Purpose.SAVING, model.parameters())  # a table has one product
        content, pieces = take()
        if communicator.rank == 0:
            claim.enter_context(folders.claimed(folder))
        else:
            pieces = [piece for piece in pieces if piece.sharded]
        communicator.exchange(Purpose.SAVING)
        disk.refresh(folder)
        if not folder.is_dir():
            raise _not_shared(folder)
        own = _write(folder, pieces, incremental, communicator.size)
        indexes = communicator.gather(Purpose.SAVING, own.as_json())
        if communicator.rank == 0:
            index = manifest.merge(map(manifest.FileIndex.of_json, indexes))
            disk.refresh(folder)
            if not all((folder / name).exists() for name in index.files):
                raise _not_shared(folder)
            folders.commit(folder, index, content)
            claim.close()
        communicator.exchange(Purpose.SAVING)


def _not_shared(folder: Path) -> FileNotFoundError:
    return FileNotFoundError(
        f"{folder} is not the same folder on every rank; save to a file system that all share"
    )


def _write(
    folder: Path, pieces: list[writer.TensorPiece], incremental: bool, ranks: int
) -> manifest.FileIndex:
    previous = _open_previous(folder, pieces) if incremental else None
    with previous or contextlib.nullcontext():
        return writer.write(folder, pieces, previous, ranks)


def snapshot(model: nn.Module, optimizer: Optimizer | None, extra: object) -> Snapshot:
    optimizers.check_type(optimizer)
    layout, encoder = ModelLayout(model), Encoder()
    try:
        entries = models.describe(layout, encoder)
        content = {
            "model": entries,
            "decay": decay.describe(layout, entries, encoder),
            "optimizer": None
            if optimizer is None
            else optimizers.describe(optimizer, layout, encoder),
            "extra": encoder.encode(extra, "extra"),
        }
    except RecursionError:
        raise jsontext.too_deep("what is to be saved") from None
    jsontext.check_nesting(content, "what is to be saved")
    return Snapshot(content, list(encoder.pieces.values()))


def _open_previous(folder: Path, pieces: list[writer.TensorPiece]) -> Reader | None:
    """Open the folder's checkpoint, if its rows of these pieces are fit to build on."""
    if not (folder / manifest.NAME).exists():
        return None
    reader = None
    try:
        reader = Reader(folder)
        reader.verify(
            file
            for piece in pieces
            if piece.name in reader.index.tensors
            for part in reader.parts(piece.name, piece.start, piece.start + piece.rows)
            for file in part.files
        )
    except (ValueError, OSError) as error:
        if reader is not None:
            reader.close()
        warnings.warn(f"saving in full, not incrementally: {error}", stacklevel=4)
        return None
    return reader
