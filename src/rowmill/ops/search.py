"""Exact search by inner product, in memory that follows the number of results."""

import math
from typing import NamedTuple

import numpy as np
import torch

from rowmill.kernels.dense.tiles import Geometry
from rowmill.kernels.retrieval import top as kernels
from rowmill.kernels.retrieval.heap import LAST_ITEM, NO_KEY
from rowmill.ops import backend
from rowmill.ops.ragged import spans

_PORTABLE_SCORES = 1 << 21  # that the portable path holds at a time


class Adjustments(NamedTuple):
    """For query `i`, `values[starts[i] : ends[i]]` are added to the scores of those `items`.

    A query's items ascend. An item whose score becomes minus infinity is not found.
    """

    items: np.ndarray
    values: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


class Subset(NamedTuple):
    """The items that a search may find. Only `ItemSearch` makes one."""

    panels: np.ndarray
    biases: np.ndarray  # for each place in the panels, 0 or minus infinity
    items: np.ndarray  # at each place
    places: np.ndarray  # of each item, or -1


class ItemSearch:
    """A private float32 copy of the items' vectors [items, width], laid out to search.

    With the kernels, a score has the same bits whatever else is searched for with it.
    """

    def __init__(self, vectors: np.ndarray) -> None:
        self.items, self.width = vectors.shape
        if not 0 < self.items <= LAST_ITEM:
            raise ValueError(f"cannot search among {self.items:,} items")
        _check_finite(vectors)
        self._geometry = Geometry.of_host()
        self._size = kernels.panel_items(self._geometry)
        self._whole = self._laid_out(vectors, np.arange(self.items, dtype=np.int32))
        self._panels = self._whole.panels

    def _laid_out(self, vectors: np.ndarray, items: np.ndarray) -> Subset:
        size, (whole, rest) = self._size, divmod(len(items), self._size)
        shape = max(whole + bool(rest), 1), self.width, size
        panels = torch.zeros(shape, dtype=torch.float32, device=backend.CPU).numpy()  # aligned
        by_item = panels.transpose(0, 2, 1)
        by_item[:whole] = vectors[: whole * size].reshape(whole, size, self.width)
        by_item[whole:, :rest] = vectors[whole * size :]
        biases, places = np.zeros(len(panels) * size, np.float32), np.full(self.items, -1, np.int32)
        biases[len(items) :], places[items] = -np.inf, np.arange(len(items))
        return Subset(panels, biases, np.pad(items, (0, len(biases) - len(items))), places)

    def only(self, allowed: np.ndarray) -> Subset:
        """Allow the items in this mask, or with these numbers."""
        biases = np.full_like(self._whole.biases, -np.inf)
        biases[: self.items][allowed] = 0
        return self._whole._replace(biases=biases)

    def compact(self, allowed: np.ndarray) -> Subset:
        """Do as `only` does with a copy of the mask's items, so that a search reads no others."""
        items = np.flatnonzero(allowed[: self.items]).astype(np.int32)
        return self._laid_out(self.vectors(items), items)

    def vectors(self, items: np.ndarray) -> np.ndarray:
        return self._panels[items // self._size, :, items % self._size]

    def best(
        self,
        queries: np.ndarray,
        top: int,
        adjustments: Adjustments,
        among: Subset | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The items and scores [queries, up to `top`], best first. Of equals the first item leads.

        Where a query runs out of items, they are -1.
        """
        if queries.ndim != 2 or queries.shape[1] != self.width or top < 1:
            raise ValueError(f"cannot find the best {top} for queries of {list(queries.shape)}")
        among = among or self._whole
        if among.places.shape != (self.items,) or among.panels.shape[1:] != self._panels.shape[1:]:
            raise ValueError("the items to search among are another search's")
        adjustments = _checked(adjustments, len(queries))
        _check_finite(queries := np.ascontiguousarray(queries, np.float32))
        (keys := np.empty((len(queries), min(top, self.items)), np.int64)).fill(NO_KEY)
        if len(queries):
            fill = self._fill if backend.kernels_allowed() else self._fill_portably
            fill(keys, queries, among, adjustments)
        keys.sort()
        keys = keys[:, ::-1]
        is_found, high = keys != NO_KEY, (keys >> 32).astype(np.int32)
        items, scores = among.items[(~keys & LAST_ITEM) * is_found], _ordered(high).view(np.float32)
        if np.count_nonzero(is_found) < is_found.size:
            items[~is_found], scores[~is_found] = -1, -np.inf
        return items, scores

    def _fill(
        self, keys: np.ndarray, queries: np.ndarray, among: Subset, adjustments: Adjustments
    ) -> None:
        kernels.best(self._geometry, 1 if len(queries) == 1 else kernels.DOWN)(
            math.ceil(len(queries) / kernels.QUERIES_PER_TASK),
            queries=queries.ctypes.data,
            count=len(queries),
            width=self.width,
            panels=among.panels.ctypes.data,
            biases=among.biases.ctypes.data,
            panel_count=len(among.panels),
            places=among.places.ctypes.data,
            catalogue=self.items,
            adjusted=adjustments.items.ctypes.data,
            amounts=adjustments.values.ctypes.data,
            starts=adjustments.starts.ctypes.data,
            ends=adjustments.ends.ctypes.data,
            keys=keys.ctypes.data,
            top=keys.shape[1],
        )

    def _fill_portably(
        self, keys: np.ndarray, queries: np.ndarray, among: Subset, adjustments: Adjustments
    ) -> None:
        step, top = max(_PORTABLE_SCORES // self.items, 1), min(keys.shape[1], len(among.biases))
        for start in range(0, len(queries), step):
            own = slice(start, start + step)
            products = np.einsum("qw,pwi->qpi", queries[own], among.panels, optimize=True)
            scores = products.reshape(len(products), -1) + among.biases
            starts, ends = adjustments.starts[own], adjustments.ends[own]
            owners, entries = np.arange(len(scores)).repeat(ends - starts), spans(starts, ends)
            is_here = (places := among.places[adjustments.items[entries]]) >= 0
            scores[owners[is_here], places[is_here]] += adjustments.values[entries[is_here]]
            found = _ordered((scores + np.float32(0)).view(np.int32)).astype(np.int64) << 32
            found |= LAST_ITEM - np.arange(len(among.biases))
            keys[own, :top] = np.partition(np.where(scores > -np.inf, found, NO_KEY), -top)[
                :, -top:
            ]


def _checked(adjustments: Adjustments, queries: int) -> Adjustments:
    """The kernel is safe for any items, so only the bounds of their lists need a check."""
    kinds = np.int32, np.float32, np.int64, np.int64
    items, values, starts, ends = map(np.ascontiguousarray, adjustments, kinds)
    fits = starts.shape == ends.shape == (queries,) and items.shape == values.shape == (len(items),)
    if not fits or np.count_nonzero((starts < 0) | (starts > ends) | (ends > len(items))):
        raise ValueError("the adjustments need a start and an end for each query")
    return Adjustments(items, values, starts, ends)


def _ordered(bits: np.ndarray) -> np.ndarray:
    return bits ^ ((bits >> 31) & LAST_ITEM)


def _check_finite(values: np.ndarray) -> None:
    if np.count_nonzero(np.isfinite(values)) < values.size:
        raise FloatingPointError("the model's output is not finite")
