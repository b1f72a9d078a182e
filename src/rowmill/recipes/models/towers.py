"""Two towers, which give users and items vectors in one space."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rowmill.kernels.retrieval import encoder as kernels
from rowmill.ops import backend
from rowmill.ops.ragged import as_offsets
from rowmill.ops.recurrence import running_mean
from rowmill.recipes.models.base import INITIAL_SCALE, Field, FieldModel

LONGEST_CONTEXT = 64  # The history encoder reads at most so many events.
_DROPOUT = 0.3
_FEW_EVENTS = 256  # For more, matrix products repay the calls of torch.

# What recommending needs of the training log. `tasks.retrieval.log` gives them their meaning.
# A model may have only the first few.
_LOG_ARRAYS = {
    "offsets": torch.int64,
    "items": torch.int32,
    "amounts": torch.float32,
    "user_lengths": torch.int32,
    "user_values": torch.int32,
    "item_lengths": torch.int32,
    "item_values": torch.int32,
    "spellings": torch.uint8,
    "popularity": torch.float32,
    "neighbours": torch.int32,
    "neighbour_counts": torch.float32,
    "neighbour_offsets": torch.int64,
    "attribute_columns": torch.int32,
    "attribute_items": torch.int32,
    "attribute_values": torch.int64,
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

    @property
    def dim(self) -> int:
        return self.fields[0].dim

    @torch.no_grad()
    def initialize(self) -> None:
        """Give the rows small random values. Row 0, for unknown values, says nothing."""
        for field in self.fields:
            self.tables.weight(field.name).normal_(std=INITIAL_SCALE / 10)[0] = 0

    def forward(self, fields: Sequence[str], ids: Tensor, *pooling: Tensor | None) -> Tensor:
        """Return the vectors from one tower's `fields`, whose input is as `rm.Tables` takes it."""
        rows = self.tables(ids, *pooling, features=fields)
        return rows if len(fields) == 1 else rows.unflatten(1, (len(fields), -1)).sum(1)

    def keep_log(self, arrays: Mapping[str, np.ndarray]) -> tuple[int, ...]:
        """Return the `log_sizes` with which to build a model that can load this one."""
        names = [name for name in _LOG_ARRAYS if name in arrays]
        for name in names:
            self.log.register_buffer(
                name, torch.tensor(arrays[name].ravel(), dtype=_LOG_ARRAYS[name])
            )
        return tuple(arrays[name].size for name in names)

    def kept_log(self) -> dict[str, np.ndarray]:
        return {name: values.numpy() for name, values in self.log.named_buffers()}


class HistoryEncoder(nn.Module):
    """Predicts the next item's vector from the last item's and two running means of earlier ones.

    Each item sets the rates at which it enters the means, channel by channel. At first one mean
    forgets within a few events, and the other within some tens.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.rates = nn.Linear(dim, 2 * dim, dtype=torch.float32)
        self.mix = nn.Parameter(torch.ones(3, dim, dtype=torch.float32))
        self.hidden = nn.Linear(3 * dim, 2 * dim, dtype=torch.float32)
        self.output = nn.Linear(2 * dim, dim, dtype=torch.float32)

    @torch.no_grad()
    def initialize(self) -> None:
        for parameter in (*self.rates.parameters(), *self.output.parameters()):
            parameter.zero_()
        self.rates.bias.chunk(2)[1].fill_(-2)
        self.mix[0] = 0.5

    def forward(self, items: Tensor, offsets: Tensor, wanted: Tensor) -> Tensor:
        """Predict what follows each `wanted` event, from packed histories of unit vectors."""
        dim = items.shape[1]
        if self.training:
            is_kept = torch.rand_like(items) >= _DROPOUT
            items = items * is_kept * (dim**0.5 / (1 - _DROPOUT))
        else:
            items = items * dim**0.5
        means = running_mean(torch.cat([items, items], 1), self.rates(items).sigmoid(), offsets)
        state = torch.cat([items, means], 1).index_select(0, wanted)
        mixed = (state.view(-1, 3, dim) * self.mix).sum(1)
        return mixed + self.output(self.hidden(state).relu())


class FrozenEncoder:
    """A private copy of an encoder's weights, which reads a few events in one native call."""

    def __init__(self, encoder: HistoryEncoder) -> None:
        self._encoder, self._dim = encoder, encoder.mix.shape[1]
        self._weights = [own.detach().float().numpy().copy() for own in encoder.parameters()]
        shapes = [own.shape for own in self._weights]
        assert shapes == [own.shape for own in _empty_encoder(self._dim).parameters()]
        self._addresses = [own.ctypes.data for own in self._weights]

    def predict(self, items: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return the prediction after each history, none of which may be empty."""
        items, offsets = np.ascontiguousarray(items, np.float32), as_offsets(offsets, len(items))
        if len(items) > _FEW_EVENTS or items.shape[1] != self._dim or not backend.kernels_allowed():
            with torch.no_grad():
                return self._encoder(
                    *map(torch.from_numpy, (items, offsets, offsets[1:] - 1))
                ).numpy()
        rows = np.empty((kernels.SCRATCH_ROWS + len(offsets) - 1, self._dim), np.float32)
        out, cut = rows[kernels.SCRATCH_ROWS :], (offsets.ctypes.data, len(offsets) - 1)
        memory = rows.ctypes.data, out.ctypes.data
        kernels.predict()(1, *self._addresses, self._dim, items.ctypes.data, *cut, *memory)
        return out


def _empty_encoder(dim: int) -> HistoryEncoder:
    with torch.device("meta"):
        return HistoryEncoder(dim)


class SequenceTowers(TwoTowers):
    """Here a user is a history and a description, so the table of users' ids has one idle row."""

    def __init__(self, fields: Sequence[Field], log_sizes: Sequence[int] = ()) -> None:
        super().__init__(fields, log_sizes)
        self.encoder = HistoryEncoder(self.dim)

    def initialize(self) -> None:
        super().initialize()
        self.encoder.initialize()

    def of_descriptions(self, vectors: Tensor) -> Tensor:
        """Bring the user tower's vectors to the scale of the encoder's, to which they are added."""
        return vectors / INITIAL_SCALE
