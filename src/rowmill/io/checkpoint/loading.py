"""`load`."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rowmill.distributed.communicator import Communicator, Purpose
from rowmill.io import disk, jsontext
from rowmill.io.checkpoint import values
from rowmill.io.checkpoint.layout import ModelLayout
from rowmill.io.checkpoint.model import ModelLoad
from rowmill.io.checkpoint.optimizer import OptimizerLoad, check_type
from rowmill.io.checkpoint.reader import Reader
from rowmill.io.checkpoint.shares import communicator_of
from rowmill.migrations.engine import upgrade_manifest


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    mmap: bool = False,
    grow: bool = False,
) -> Any:
    """Load the checkpoint in the folder `path` in place, and return its `extra`.

    Every file is verified, and every name and shape compared, before anything is changed. For a
    distributed model, call this on every rank; any number of ranks may have saved it.

    Args:
        optimizer: gets the saved state and hyperparameters.
        mmap: serve tables from the files, whose pages all processes share. Writes stay private.
        grow: let a tensor have more rows than were saved. Its further rows keep their values.
    """
    if (communicator := communicator_of(model)) is None:
        return _load(Path(path), model, optimizer, mmap=mmap, grow=grow)
    with communicator.failing_together():
        if mmap:
            raise ValueError("mmap=True serves from one process, not from a distributed model")
        disk.refresh(Path(path))
        extra = _load(Path(path), model, optimizer, mmap=mmap, grow=grow)
        communicator.exchange(Purpose.LOADING)
    return extra


def _load(
    path: Path, model: nn.Module, optimizer: Optimizer | None, *, mmap: bool, grow: bool
) -> Any:
    if mmap and grow:
        raise ValueError("mmap=True cannot serve new rows, so it does not combine with grow=True")
    check_type(optimizer)
    layout = ModelLayout(model)
    # Tensors made in inference mode could not be trained, and only there can they be written.
    inference = any(holder.is_inference() for holder in layout.holders.values())
    with Reader(path) as reader, torch.inference_mode(inference):
        _verify(reader, layout.communicator)
        try:
            reader.content = upgrade_manifest(reader.content, layout.plain_names)
            extra = values.decode(reader.content["extra"], reader.tensor)
            weights = ModelLoad(layout, reader, mmap=mmap, grow=grow)
            state = None if optimizer is None else OptimizerLoad(optimizer, weights)
        except ValueError as error:
            error.args = (f"cannot load {path}: {error}",)
            raise
        except RecursionError:
            raise jsontext.too_deep(f"the manifest of {path}") from None
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"cannot load {path}: the manifest is not valid ({error!r})"
            ) from error
        weights.try_others()
        if layout.communicator is not None:
            layout.communicator.exchange(Purpose.LOADING)  # no rank changes anything unless all can
        weights.apply()
        if state is not None:
            state.apply()
    return extra


def _verify(reader: Reader, communicator: Communicator | None) -> None:
    """Ranks share out the files, largest first, so that the checkpoint is hashed once."""
    if communicator is None:
        return reader.verify()
    files = sorted(reader.index.files, key=lambda name: (-reader.index.files[name].bytes, name))
    reader.verify(files[communicator.rank :: communicator.size])
    if len(set(communicator.gather(Purpose.LOADING, reader.content["checksum"]))) > 1:
        raise ValueError(f"{reader.folder} does not hold the same checkpoint on every rank")
    return reader.verify(checksums=False)
