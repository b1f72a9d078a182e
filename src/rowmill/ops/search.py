"""Exact search by inner product, in memory that follows the number of results."""

import math

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.dense.tiles import Geometry
from rowmill.kernels.retrieval import top as kernels
from rowmill.ops import backend

_PORTABLE_SCORES = 1 << 21  # that the portable path holds at a time


class ItemSearch:
    """A private float32 copy of the items' vectors [items, width] and biases, laid out to search.

    With the kernels, a score has the same bits whatever else is searched for with it.
    """

    def __init__(self, vectors: Tensor, biases: Tensor) -> None:
        self.items, self.width = vectors.shape
        if biases.shape != (self.items,) or not 0 < self.items <= kernels.LAST_ITEM:
            raise ValueError(f"{self.items:,} items do not fit biases of {list(biases.shape)}")
        _check_finite(vectors, biases)
        self._geometry = Geometry.of_host()
        size = kernels.panel_items(self._geometry)
        whole, rest = divmod(self.items, size)
        self._panels = torch.zeros(whole + bool(rest), self.width + 1, size, dtype=torch.float32)
        self._panels[-1, 0] = -math.inf
        by_item = self._panels.transpose(1, 2)
        for given, target in ((biases[:, None], by_item[..., :1]), (vectors, by_item[..., 1:])):
            target[:whole] = given.detach()[: whole * size].unflatten(0, (whole, size))
            target[whole:, :rest] = given.detach()[whole * size :]

    def best(
        self, queries: Tensor, top: int, excluded: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The items and scores [queries, up to `top`], best first. Of equals the first item leads.

        Query `i` does not get `excluded[offsets[i] : offsets[i + 1]]`, which ascend. Where it runs
        out of items, they are -1.
        """
        excluded = np.ascontiguousarray(excluded, np.int32)
        offsets = np.ascontiguousarray(offsets, np.int64)
        if queries.dim() != 2 or queries.shape[1] != self.width or top < 1:
            raise ValueError(f"cannot find the best {top} for queries of {list(queries.shape)}")
        is_cut = offsets.shape == (len(queries) + 1,) and (np.diff(offsets) >= 0).all()
        if not is_cut or offsets[0] != 0 or offsets[-1] != len(excluded):
            raise ValueError("the offsets must cut the excluded items into a part for each query")
        _check_finite(queries := queries.detach().to(backend.CPU, torch.float32).contiguous())
        keys = np.full((len(queries), min(top, self.items)), kernels.NO_KEY, np.int64)
        if len(queries):
            fill = self._fill if backend.kernels_allowed() else self._fill_portably
            fill(keys, queries, excluded, offsets)
        keys = np.sort(keys)[:, ::-1]
        is_found, high = keys != kernels.NO_KEY, (keys >> 32).astype(np.int32)
        items = np.where(is_found, kernels.LAST_ITEM - (keys & kernels.LAST_ITEM), -1)
        return items, np.where(is_found, _ordered(high).view(np.float32), -np.inf)

    def _fill(
        self, keys: np.ndarray, queries: Tensor, excluded: np.ndarray, offsets: np.ndarray
    ) -> None:
        kernels.best(self._geometry, 1 if len(queries) == 1 else kernels.DOWN)(
            math.ceil(len(queries) / kernels.QUERIES_PER_TASK),
            queries=queries.data_ptr(),
            count=len(queries),
            width=self.width,
            panels=self._panels.data_ptr(),
            panel_count=len(self._panels),
            excluded=excluded.ctypes.data,
            offsets=offsets.ctypes.data,
            keys=keys.ctypes.data,
            top=keys.shape[1],
        )

    def _fill_portably(
        self, keys: np.ndarray, queries: Tensor, excluded: np.ndarray, offsets: np.ndarray
    ) -> None:
        step, top = max(_PORTABLE_SCORES // self.items, 1), keys.shape[1]
        for start in range(0, len(queries), step):
            own, bounds = queries[start : start + step], offsets[start : start + step + 1]
            products = torch.einsum("qw,pwi->qpi", own, self._panels[:, 1:]) + self._panels[:, 0]
            scores = products.flatten(1)[:, : self.items].numpy() + np.float32(0)  # never -0
            found = _ordered(scores.view(np.int32)).astype(np.int64) << 32
            found |= kernels.LAST_ITEM - np.arange(self.items)
            owners = np.arange(len(own)).repeat(np.diff(bounds))
            found[owners, excluded[bounds[0] : bounds[-1]]] = kernels.NO_KEY
            keys[start : start + step] = np.partition(found, -top)[:, -top:]


def _ordered(bits: np.ndarray) -> np.ndarray:
    return np.where(bits < 0, bits ^ kernels.LAST_ITEM, bits)


def _check_finite(*tensors: Tensor) -> None:
    if not all(np.isfinite(tensor.detach().numpy()).all() for tensor in tensors):
        raise FloatingPointError("the model's output is not finite")
