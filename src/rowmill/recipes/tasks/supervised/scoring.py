"""A model's outputs and metrics for encoded rows."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import rowmill as rm
from rowmill.recipes.data.features.rows import EncodedRows, regroup
from rowmill.recipes.tasks.metrics import Scores

BATCH_ROWS = 4096
# Fusing compiles a model of a new shape for a second or two, which only this many rows repay.
FUSE_FROM_ROWS = 100_000


class SkipRandomInit(torch.overrides.TorchFunctionMode):
    """Skips `normal_`, which on the meta device spends a second importing torch's compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.normal_ else func(*args, **kwargs or {})


class Scorer:
    """Runs a model on chunk after chunk, and a fused copy of it if the input proves large."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._rows, self._is_fused = module.eval(), 0, False

    def __call__(self, rows: EncodedRows, done: float) -> Tensor:
        """The outputs for `rows`, with which the share `done` of the input has been read."""
        self._rows += len(rows)
        if not self._is_fused and self._rows >= FUSE_FROM_ROWS * max(done, 0.01):
            self._module, self._is_fused = rm.fuse(copy.copy(self._module)), True
        return torch.cat([outputs for _, outputs in logits(self._module, [rows])])


def logits(module: nn.Module, parts: Iterable[EncodedRows]) -> Iterator[tuple[EncodedRows, Tensor]]:
    """Batches and the model's outputs for them, always in float32."""
    module.eval()
    for rows in regroup(parts, BATCH_ROWS):
        with torch.no_grad():
            outputs = module(*rows.batch())
        yield rows, finite(outputs)


def finite(outputs: Tensor) -> Tensor:
    if not np.isfinite(outputs.numpy()).all():
        raise FloatingPointError("the model's output is not finite")
    return outputs


def score(module: nn.Module, scores: Scores, parts: Iterable[EncodedRows]) -> dict[str, Any]:
    for rows, outputs in logits(module, parts):
        scores.add(outputs, rows.targets)
    return scores.result()
