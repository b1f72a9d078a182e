"""`save`."""

import os
import warnings
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from rowmill.io.checkpoint import decay, manifest, writer
from rowmill.io.checkpoint import folder as folders
from rowmill.io.checkpoint import model as models
from rowmill.io.checkpoint import optimizer as optimizers
from rowmill.io.checkpoint.layout import Layout
from rowmill.io.checkpoint.reader import Reader
from rowmill.io.checkpoint.values import Encoder


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    incremental: bool = False,
) -> None:
    """Write a checkpoint to the folder `path`. Whatever happens, the old or the new one is whole.

    Args:
        extra: anything else to keep, which `load` returns: numbers, strings, bytes, tensors,
            numeric arrays, and lists, tuples, sets and dicts of them.
        incremental: write only the rows that differ from the checkpoint that is in the folder.
    """
    folder = Path(path)
    content, pieces = snapshot(model, optimizer, extra)
    with folders.claimed(folder):
        previous = open_previous(folder) if incremental else None
        try:
            index = writer.write(folder, pieces, previous)
        finally:
            if previous is not None:
                previous.close()
        folders.commit(folder, index, content)


def snapshot(
    model: nn.Module, optimizer: Optimizer | None, extra: Any
) -> tuple[dict[str, Any], list[writer.Piece]]:
    """The manifest's account of these objects, and views of the tensors that it names."""
    optimizers.check_type(optimizer)
    layout, encoder = Layout(model), Encoder()
    entries = models.describe(layout, encoder)
    content = {
        "model": entries,
        "decay": decay.describe(layout, entries, encoder),
        "optimizer": None if optimizer is None else optimizers.describe(optimizer, layout, encoder),
        "extra": encoder.encode(extra, "extra"),
    }
    return content, list(encoder.pieces.values())


def open_previous(folder: Path) -> Reader | None:
    """The folder's checkpoint, if it has one that is fit to build on."""
    if not (folder / manifest.NAME).exists():
        return None
    reader = None
    try:
        reader = Reader(folder)
        reader.verify()
    except (ValueError, OSError) as error:
        if reader is not None:
            reader.close()
        warnings.warn(f"saving in full, not incrementally: {error}", stacklevel=3)
        return None
    return reader
