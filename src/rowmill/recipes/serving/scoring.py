"""A model's outputs and metrics for encoded rows."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rowmill.recipes.features.rows import EncodedRows, regroup
from rowmill.recipes.tasks.classification import Classification

BATCH_ROWS = 4096


class Undrawn(torch.overrides.TorchFunctionMode):
    """Skips `normal_`, which on the meta device spends a second importing torch's compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.normal_ else func(*args, **kwargs or {})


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


def score(module: nn.Module, task: Classification, parts: Iterable[EncodedRows]) -> dict[str, Any]:
    scores = task.scores()
    for rows, outputs in logits(module, parts):
        scores.add(outputs, rows.labels)
    return scores.result()
