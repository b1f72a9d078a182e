"""Encoded rows, as flat arrays."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rowmill.kernels.encoding import columns as kernels
from rowmill.kernels.jit import availability

_KERNEL_FROM_ROWS = 1024


class Ragged(NamedTuple):
    """A list of ids for each row: row i has `ids[offsets[i] : offsets[i + 1]]`."""

    ids: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray | None = None  # one float32 for each id of a weighted bag

    @classmethod
    def of(
        cls, ids: np.ndarray, lengths: np.ndarray, weights: np.ndarray | None = None
    ) -> "Ragged":
        return cls(ids, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), weights)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def take(self, index: np.ndarray | slice) -> "Ragged":
        if isinstance(index, slice):
            start, stop, _ = index.indices(len(self.offsets) - 1)
            offsets = self.offsets[start : max(start, stop) + 1]
            ids, weights = self._items(slice(offsets[0], offsets[-1]))
            return Ragged(ids, offsets - offsets[0], weights)
        starts = self.offsets[:-1][index]
        lengths = self.offsets[1:][index] - starts
        shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        ids, weights = self._items(shifts + np.arange(len(shifts)))
        return Ragged.of(ids, lengths, weights)

    def _items(self, places: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray | None]:
        return self.ids[places], None if self.weights is None else self.weights[places]

    def flat(self) -> list[np.ndarray]:
        """Return the ids, the lengths and the weights, which are empty if there are none."""
        weights = np.empty(0, np.float32) if self.weights is None else self.weights
        return [self.ids, self.lengths, weights]

    def flat_cuts(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return where these rows start in each of the `flat` arrays."""
        starts = self.offsets[rows]
        return [starts, rows, np.zeros_like(rows) if self.weights is None else starts]

    @classmethod
    def of_flat(cls, ids: np.ndarray, lengths: np.ndarray, weights: np.ndarray) -> "Ragged":
        return cls.of(ids, lengths, weights if len(weights) else None)


class Renumbered(NamedTuple):
    """The column `rows[ids]`, which is only worked out as it goes into a matrix."""

    ids: np.ndarray  # unsigned, of up to four bytes
    rows: np.ndarray


def fill_columns(
    matrix: np.ndarray, first: int, columns: Sequence[np.ndarray | Renumbered]
) -> None:
    """Write the columns of an int32 matrix of ids, from the `first` on."""
    target = matrix[:, first:]
    if len(matrix) < _KERNEL_FROM_ROWS or availability.is_portable:
        whole = [c.rows.take(c.ids) if isinstance(c, Renumbered) else c for c in columns]
        target[:] = np.stack(whole).T
        return
    assert (target.dtype, target.shape[1], target.strides[1]) == (np.int32, len(columns), 4)
    sources, kept = [], []
    for column in columns:
        if isinstance(column, Renumbered):
            ids, rows = (
                np.ascontiguousarray(column.ids),
                np.ascontiguousarray(column.rows, np.int32),
            )
            sources.append(
                kernels.IdSource(ids.ctypes.data, ids.itemsize, rows.ctypes.data, len(rows))
            )
            kept.append(rows)
        else:
            ids = np.ascontiguousarray(column, np.int32)
            sources.append(kernels.IdSource(ids.ctypes.data, 4, 0, 0))
        assert ids.shape == (len(matrix),)
        assert ids.itemsize <= 4
        kept.append(ids)
    table = np.array(sources, np.int64)
    places = table.ctypes.data, len(table), len(target), target.ctypes.data, target.strides[0]
    if kernels.interleave()(1, *places):
        raise IndexError("an id has no row")


class Targets(NamedTuple):
    """What a task compares a model's outputs with."""

    labels: np.ndarray  # [N], in the task's own form: class numbers, for one
    lists: Ragged | None = None  # for a task with several labels a row
    weights: np.ndarray | None = None  # [N] float32

    def weights_or_ones(self) -> np.ndarray:
        return np.ones(len(self.labels)) if self.weights is None else self.weights.astype(float)

    def take(self, index: np.ndarray | slice) -> "Targets":
        lists = None if self.lists is None else self.lists.take(index)
        weights = None if self.weights is None else self.weights[index]
        return Targets(self.labels[index], lists, weights)

    def flat(self) -> list[np.ndarray]:
        """Return four arrays, which are empty for what is absent."""
        none = np.empty(0, np.int32)
        lists = (none, none) if self.lists is None else (self.lists.ids, self.lists.lengths)
        weights = np.empty(0, np.float32) if self.weights is None else self.weights
        return [self.labels, *lists, weights]

    @classmethod
    def of_flat(cls, arrays: Sequence[np.ndarray]) -> "Targets":
        labels, ids, lengths, weights = arrays
        lists = Ragged.of(ids, lengths) if len(lengths) else None
        return cls(labels, lists, weights if len(weights) else None)


@dataclass(frozen=True)
class EncodedRows:
    targets: Targets
    numbers: np.ndarray  # [N, numeric columns], from -1 to 1
    ids: np.ndarray  # [N, fields with one value a row]
    bags: tuple[Ragged, ...]  # the columns with several

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: np.ndarray | slice) -> "EncodedRows":
        """Return consecutive rows, or those at these positions."""
        bags = tuple(bag.take(index) for bag in self.bags)
        numbers, ids = (
            array[index] if isinstance(index, slice) else array.take(index, axis=0)
            for array in (self.numbers, self.ids)
        )
        return EncodedRows(self.targets.take(index), numbers, ids, bags)

    @staticmethod
    def join(parts: Sequence["EncodedRows"]) -> "EncodedRows":
        same = zip(*(part.flat() for part in parts), strict=True)
        return EncodedRows.of_flat([np.concatenate(arrays) for arrays in same])

    def flat(self) -> list[np.ndarray]:
        """Return arrays that `of_flat` takes back, also after several parts' have been joined."""
        bags = (part for bag in self.bags for part in bag.flat())
        return [*self.targets.flat(), self.numbers, self.ids, *bags]

    def flat_cuts(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return where these rows start in each of the `flat` arrays."""
        lists, none = self.targets.lists, np.zeros_like(rows)
        labels = (none, none) if lists is None else (lists.offsets[rows], rows)
        weights = none if self.targets.weights is None else rows
        bags = (part for bag in self.bags for part in bag.flat_cuts(rows))
        return [rows, *labels, weights, rows, rows, *bags]

    @classmethod
    def of_flat(cls, arrays: Sequence[np.ndarray]) -> "EncodedRows":
        numbers, ids, *bags = arrays[4:]
        lists = tuple(map(Ragged.of_flat, bags[::3], bags[1::3], bags[2::3]))
        return cls(Targets.of_flat(arrays[:4]), numbers, ids, lists)

    def arrays(self) -> list[np.ndarray]:
        bags = (part for bag in self.bags for part in bag if part is not None)
        return [*self.targets.flat(), self.numbers, self.ids, *bags]


def regroup(parts: Iterable[EncodedRows], size: int) -> Iterator[EncodedRows]:
    """Yield the rows in groups of `size`, wherever the parts were cut. The last may be smaller."""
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
