"""`load`."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rowmill.io.checkpoint import values
from rowmill.io.checkpoint.layout import Layout
from rowmill.io.checkpoint.model import ModelLoad
from rowmill.io.checkpoint.optimizer import OptimizerLoad, check_type
from rowmill.io.checkpoint.reader import Reader


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    mmap: bool = False,
    grow: bool = False,
) -> Any:
    """Load the checkpoint in the folder `path` in place, and return its `extra`.

    Every file is verified, and every name and shape compared, before anything is changed.

    Args:
        mmap: serve tables from the files, whose pages all processes share. Writes stay private.
        grow: let a tensor have more rows than were saved. Its further rows keep their values.
    """
    if mmap and grow:
        raise ValueError("mmap=True cannot serve new rows, so it does not combine with grow=True")
    check_type(optimizer)
    layout = Layout(model)
    # Tensors made in inference mode could not be trained, and only there can they be written.
    inference = any(holder.is_inference() for holder in layout.holders.values())
    with Reader(Path(path)) as reader, torch.inference_mode(inference):
        reader.verify()
        try:
            extra = values.decode(reader.content["extra"], reader.tensor)
            weights = ModelLoad(layout, reader, mmap=mmap, grow=grow)
            state = None if optimizer is None else OptimizerLoad(optimizer, weights)
        except ValueError as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"cannot load {path}: the manifest is not valid ({error!r})"
            ) from error
        weights.try_others()
        weights.apply()
        if state is not None:
            state.apply()
    return extra
