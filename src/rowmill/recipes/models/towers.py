"""Two towers, which give users and items vectors in one space."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rowmill.recipes.models.base import INITIAL_SCALE, Field, FieldModel

# What recommending needs of the training log. `tasks.retrieval.log` gives them their meaning.
_LOG_ARRAYS = {
    "offsets": torch.int64,
    "items": torch.int32,
    "amounts": torch.float32,
    "user_lengths": torch.int32,
    "user_values": torch.int32,
    "item_lengths": torch.int32,
    "item_values": torch.int32,
    "spellings": torch.uint8,
}


class TwoTowers(FieldModel):
    """A user's or an item's vector is the sum of its fields' rows.

    The log is kept as buffers, so that it is saved, mapped and copied with the tables.
    """

    def __init__(self, fields: Sequence[Field], log_sizes: Sequence[int] = ()) -> None:
        super().__init__(fields)
        self.log = nn.Module()
        for (name, dtype), size in zip(_LOG_ARRAYS.items(), log_sizes, strict=False):
            self.log.register_buffer(name, torch.zeros(size, dtype=dtype))

    @torch.no_grad()
    def initialize(self) -> None:
        """Give the rows small random values. Row 0, for unknown values, says nothing."""
        for field in self.fields:
            self.tables.weight(field.name).normal_(std=INITIAL_SCALE / 10)[0] = 0

    def forward(self, fields: Sequence[str], ids: Tensor, *pooling: Tensor | None) -> Tensor:
        """The vectors from one tower's `fields`, whose input is as `rm.Tables` takes it."""
        rows = self.tables(ids, *pooling, features=fields)
        return rows if len(fields) == 1 else rows.unflatten(1, (len(fields), -1)).sum(1)

    def keep_log(self, arrays: Mapping[str, np.ndarray]) -> tuple[int, ...]:
        """Returns the `log_sizes` with which to build a model that can load this one."""
        for name, dtype in _LOG_ARRAYS.items():
            self.log.register_buffer(name, torch.tensor(arrays[name], dtype=dtype))
        return tuple(len(arrays[name]) for name in _LOG_ARRAYS)

    def kept_log(self) -> dict[str, np.ndarray]:
        return {name: values.numpy() for name, values in self.log.named_buffers()}
