"""Encoded rows, and the tensors that a model takes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class ModelInput(NamedTuple):
    """The arguments of every stock model, in order: `model(*batch)`."""

    numbers: Tensor  # [B, numeric columns]
    ids: Tensor  # [B, F]; or, with offsets, flat and feature by feature
    offsets: Tensor | None = None  # F * B + 1
    weights: Tensor | None = None  # one for each id


class Ragged(NamedTuple):
    """A list of ids for each row: row i has `ids[offsets[i] : offsets[i + 1]]`."""

    ids: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, ids: np.ndarray, lengths: np.ndarray) -> "Ragged":
        return cls(ids, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def take(self, index: np.ndarray | slice) -> "Ragged":
        if isinstance(index, slice):
            start, stop, _ = index.indices(len(self.offsets) - 1)
            offsets = self.offsets[start : max(start, stop) + 1]
            return Ragged(self.ids[offsets[0] : offsets[-1]], offsets - offsets[0])
        starts = self.offsets[:-1][index]
        lengths = self.offsets[1:][index] - starts
        shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return Ragged.of(self.ids[shifts + np.arange(len(shifts))], lengths)


@dataclass(frozen=True)
class EncodedRows:
    labels: np.ndarray  # [N] class numbers
    numbers: np.ndarray  # [N, numeric columns], from -1 to 1
    ids: np.ndarray  # [N, columns with one value a row]
    bags: tuple[Ragged, ...]  # the columns with several

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: np.ndarray | slice) -> "EncodedRows":
        """Consecutive rows, or those at these positions."""
        bags = tuple(bag.take(index) for bag in self.bags)
        labels, numbers, ids = (
            array[index] if isinstance(index, slice) else array.take(index, axis=0)
            for array in (self.labels, self.numbers, self.ids)
        )
        return EncodedRows(labels, numbers, ids, bags)

    @staticmethod
    def join(parts: Sequence["EncodedRows"]) -> "EncodedRows":
        same = zip(*(part.flat() for part in parts), strict=True)
        return EncodedRows.of_flat([np.concatenate(arrays) for arrays in same])

    def flat(self) -> list[np.ndarray]:
        """Arrays that `of_flat` takes back, also after those of several parts have been joined."""
        bags = (part for bag in self.bags for part in (bag.ids, bag.lengths))
        return [self.labels, self.numbers, self.ids, *bags]

    @classmethod
    def of_flat(cls, arrays: Sequence[np.ndarray]) -> "EncodedRows":
        labels, numbers, ids, *bags = arrays
        return cls(labels, numbers, ids, tuple(map(Ragged.of, bags[::2], bags[1::2])))

    def arrays(self) -> list[np.ndarray]:
        return [self.labels, self.numbers, self.ids, *(part for bag in self.bags for part in bag)]

    def batch(self) -> ModelInput:
        numbers = torch.from_numpy(self.numbers)
        if not self.bags:
            return ModelInput(numbers, torch.from_numpy(self.ids))
        ids = np.concatenate([self.ids.T.ravel(), *(bag.ids for bag in self.bags)])
        lengths = np.concatenate([np.ones(self.ids.size, int), *(b.lengths for b in self.bags)])
        # A sum over the root of its length has the same scale for short and long bags.
        weights = np.repeat(np.maximum(lengths, 1).astype(np.float32) ** -0.5, lengths)
        return ModelInput(numbers, *map(torch.from_numpy, (*Ragged.of(ids, lengths), weights)))


def regroup(parts: Iterable[EncodedRows], size: int) -> Iterator[EncodedRows]:
    """The same rows in groups of `size`, wherever the parts were cut. The last may be smaller."""
    waiting: EncodedRows | None = None
    for part in parts:
        start = 0
        if waiting is not None:
            start = size - len(waiting)
            waiting = EncodedRows.join([waiting, part[:start]])
            if len(waiting) < size:
                continue
            yield waiting
        for first in range(start, len(part) - size + 1, size):
            yield part[first : first + size]
        left = (len(part) - start) % size
        waiting = part[-left:] if left else None
    if waiting is not None:
        yield waiting
