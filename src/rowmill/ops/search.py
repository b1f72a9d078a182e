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
        size = self._size = kernels.panel_items(self._geometry)
        whole, rest = divmod(self.items, size)
        shape = whole + bool(rest), self.width, size
        self._panels = torch.zeros(shape, dtype=torch.float32, device=backend.CPU).numpy()
        by_item = self._panels.transpose(0, 2, 1)
        by_item[:whole] = vectors[: whole * size].reshape(whole, size, self.width)
        by_item[whole:, :rest] = vectors[whole * size :]
        self._everything = self.only(np.ones(self.items, bool))

    def only(self, allowed: np.ndarray) -> np.ndarray:
        """From a mask of the items, or the numbers of some, to what `best` takes as `among`."""
        biases = np.full(len(self._panels) * self._size, -np.inf, np.float32)
        biases[: self.items][allowed] = 0
        return biases

    def vectors(self, items: np.ndarray) -> np.ndarray:
        return self._panels[items // self._size, :, items % self._size]

    def best(
        self,
        queries: np.ndarray,
        top: int,
        adjustments: Adjustments,
        among: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The items and scores [queries, up to `top`], best first. Of equals the first item leads.

        Where a query runs out of items, they are -1.
        """
        if queries.ndim != 2 or queries.shape[1] != self.width or top < 1:
            raise ValueError(f"cannot find the best {top} for queries of {list(queries.shape)}")
        biases = self._everything if among is None else np.ascontiguousarray(among, np.float32)
        if biases.shape != self._everything.shape:
            raise ValueError("the items to search among are another search's")
        adjustments = _checked(adjustments, len(queries))
        _check_finite(queries := np.ascontiguousarray(queries, np.float32))
        keys = np.full((len(queries), min(top, self.items)), NO_KEY, np.int64)
        if len(queries):
            fill = self._fill if backend.kernels_allowed() else self._fill_portably
            fill(keys, queries, biases, adjustments)
        keys.sort()
        keys = keys[:, ::-1]
        is_found, high = keys != NO_KEY, (keys >> 32).astype(np.int32)
        items = np.where(is_found, LAST_ITEM - (keys & LAST_ITEM), -1)
        return items, np.where(is_found, _ordered(high).view(np.float32), -np.inf)

    def _fill(
        self, keys: np.ndarray, queries: np.ndarray, biases: np.ndarray, adjustments: Adjustments
    ) -> None:
        kernels.best(self._geometry, 1 if len(queries) == 1 else kernels.DOWN)(
            math.ceil(len(queries) / kernels.QUERIES_PER_TASK),
            queries=queries.ctypes.data,
            count=len(queries),
            width=self.width,
            panels=self._panels.ctypes.data,
            biases=biases.ctypes.data,
            panel_count=len(self._panels),
            adjusted=adjustments.items.ctypes.data,
            amounts=adjustments.values.ctypes.data,
            starts=adjustments.starts.ctypes.data,
            ends=adjustments.ends.ctypes.data,
            keys=keys.ctypes.data,
            top=keys.shape[1],
        )

    def _fill_portably(
        self, keys: np.ndarray, queries: np.ndarray, biases: np.ndarray, adjustments: Adjustments
    ) -> None:
        step, top = max(_PORTABLE_SCORES // self.items, 1), keys.shape[1]
        for start in range(0, len(queries), step):
            own = slice(start, start + step)
            products = np.einsum("qw,pwi->qpi", queries[own], self._panels, optimize=True)
            scores = (products.reshape(len(products), -1) + biases)[:, : self.items]
            starts, ends = adjustments.starts[own], adjustments.ends[own]
            owners, entries = np.arange(len(scores)).repeat(ends - starts), spans(starts, ends)
            scores[owners, adjustments.items[entries]] += adjustments.values[entries]
            found = _ordered((scores + np.float32(0)).view(np.int32)).astype(np.int64) << 32
            found = np.where(scores > -np.inf, found | LAST_ITEM - np.arange(self.items), NO_KEY)
            keys[own] = np.partition(found, -top)[:, -top:]


def _checked(adjustments: Adjustments, queries: int) -> Adjustments:
    """The kernel is safe for any items, so only the bounds of their lists need a check."""
    kinds = np.int32, np.float32, np.int64, np.int64
    items, values, starts, ends = map(np.ascontiguousarray, adjustments, kinds)
    fits = starts.shape == ends.shape == (queries,) and items.shape == values.shape == (len(items),)
    if not fits or not ((starts >= 0) & (starts <= ends) & (ends <= len(items))).all():
        raise ValueError("the adjustments need a start and an end for each query")
    return Adjustments(items, values, starts, ends)


def _ordered(bits: np.ndarray) -> np.ndarray:
    return np.where(bits < 0, bits ^ LAST_ITEM, bits)


def _check_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise FloatingPointError("the model's output is not finite")
