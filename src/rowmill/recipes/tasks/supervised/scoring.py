"""A model's outputs and metrics for encoded rows, in memory that does not grow with the classes."""

import copy
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from rowmill.recipes.data.features.rows import EncodedRows, Targets, regroup
from rowmill.recipes.models.base import FUSE_FROM_ROWS, fused
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.models.inputs import ModelInput
from rowmill.recipes.ranks import ALONE, RankGroup
from rowmill.recipes.tasks.supervised.label import RowLabel, row_label

BATCH_ROWS = 4096
MOST_OUTPUTS = 2_000_000  # that are held at a time


class Scorer:
    """Runs a model on chunk after chunk, and a fused copy of it if the input proves large."""

    def __init__(self, module: nn.Module, label: RowLabel) -> None:
        self._module, self._label, self._rows, self._is_fused = module.eval(), label, 0, False

    def __call__(self, rows: EncodedRows, done: float) -> Iterator[tuple[slice, Tensor]]:
        """Yield pieces of `rows` with their outputs. The share `done` of the input is read."""
        self._rows += len(rows)
        if not self._is_fused and self._rows >= FUSE_FROM_ROWS * max(done, 0.01):
            self._module, self._is_fused = fused(copy.copy(self._module)), True
        size = MOST_OUTPUTS // self._label.outputs
        for piece in (slice(start, start + size) for start in range(0, len(rows), size)):
            batches = logits(self._module, self._label, [rows[piece]])
            yield piece, torch.cat([outputs for _, outputs in batches])


def logits(
    module: nn.Module, label: RowLabel, parts: Iterable[EncodedRows], ranks: RankGroup = ALONE
) -> Iterator[tuple[EncodedRows, Tensor]]:
    """Yield batches and their float32 outputs. Every rank gets all, and so decides alike."""
    module.eval()
    for rows in regroup(parts, min(BATCH_ROWS, MOST_OUTPUTS // label.outputs) * ranks.size):
        with torch.no_grad():
            if ranks.size == 1:
                outputs = module(*ModelInput.of(rows))
            else:
                own = module(*ModelInput.of(rows[ranks.share(len(rows))]))
                outputs = torch.from_numpy(np.concatenate(ranks.gather(own.numpy())))
        yield rows, finite(outputs)


def first_outputs(
    module: nn.Module, label: RowLabel, parts: Iterable[EncodedRows]
) -> tuple[Tensor, Targets]:
    """Return the outputs and the targets of as many of the first rows as may be held at once."""
    batches, outputs = [], []
    for rows, own in logits(module, label, parts):
        batches.append(rows)
        outputs.append(own)
        if sum(map(Tensor.numel, outputs)) >= MOST_OUTPUTS:
            break
    return torch.cat(outputs), EncodedRows.join(batches).targets


def finite(outputs: Tensor) -> Tensor:
    if not np.isfinite(outputs.numpy()).all():
        raise FloatingPointError("the model's output is not finite")
    return outputs


def score(
    module: nn.Module,
    description: Description,
    parts: Iterable[EncodedRows],
    ranks: RankGroup = ALONE,
) -> Metrics:
    label = row_label(description.schema)
    scores = label.scores(description.constant)
    for rows, outputs in logits(module, label, parts, ranks):
        scores.add(outputs, rows.targets)
    return scores.result()
