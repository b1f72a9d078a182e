"""A lookup's ids as one NumPy array, table by table, for the layers that replace them."""

import itertools
import weakref

import numpy as np
import torch
from torch import Tensor

from rowmill.ops import backend
from rowmill.ops.layout import Feature, Layout
from rowmill.ops.lookup import inputs


class TableList:
    """This lists a layout's tables in the order of their ids, each as its first feature."""

    def __init__(self, layout: Layout) -> None:
        groups = [list(own) for _, own in itertools.groupby(layout.features, lambda f: f.table)]
        self.features: list[Feature] = [group[0] for group in groups]
        self.bounds = np.cumsum([0] + [len(group) for group in groups])  # in features
        self.keyed = np.flatnonzero([table.allows_absent for table in self.features])
        self.all_keyed = len(self.keyed) == len(groups)
        self.has_means = any(table.pooling == "mean" for table in self.features)
        largest = [-1 if table.allows_absent else table.rows - 1 for table in self.features]
        self.largest = np.array(largest).view(np.uint64)  # of the good ids, read as unsigned


_lists: weakref.WeakKeyDictionary[Layout, TableList] = weakref.WeakKeyDictionary()


def tables_of(layout: Layout) -> TableList:
    return _lists.get(layout) or _lists.setdefault(layout, TableList(layout))


def _array(integers: Tensor) -> np.ndarray:
    return integers.numpy(force=not backend.in_memory(integers))


class FlatIds:
    """`values` may be the caller's memory. Table t has `spans[t, 0]` to `spans[t, 1]` of them."""

    def __init__(self, layout: Layout, ids: Tensor, offsets: Tensor | None, batch: int) -> None:
        self._call = layout, ids, offsets, batch
        self.tables = tables_of(layout)
        flat = ids if offsets is not None else inputs.by_feature(layout, ids)
        self.values = np.ascontiguousarray(_array(flat), np.int64)
        self._offsets = None if offsets is None else np.ascontiguousarray(_array(offsets))
        if self._offsets is None:
            listed = (self.tables.bounds * (len(self.values) // len(layout.features))).tolist()
        elif layout.options.closed:
            listed = self._offsets[:: batch or 1].take(self.tables.bounds, mode="clip").tolist()
        else:  # only a single table has open offsets
            listed = [0, len(self.values)]
        self.bounds = bounds = np.array(listed, np.int64)
        self.spans = np.ndarray((len(listed) - 1, 2), np.int64, bounds, strides=(8, 8))
        # After a kernel has swept the caches, lists are quicker than more of NumPy's functions.
        if listed[0] != 0 or listed[-1] != len(self.values) or listed != sorted(listed):
            self._explain()

    def check(self) -> None:
        """Raise now what the lookup would raise later. Any raw key is good."""
        offsets = self._offsets
        if offsets is not None and len(offsets):
            rises = not (offsets[1:] < offsets[:-1]).any()
            if not rises or offsets[0] != 0 or offsets[-1] > len(self.values):
                self._explain()
        if not self.tables.all_keyed and len(self.values):
            used = self.spans[:, 0] < self.spans[:, 1]
            largest = np.maximum.reduceat(self.values.view(np.uint64), self.spans[used, 0])
            if (largest > self.tables.largest[used]).any():
                self._explain()

    def _without_keys(self) -> Tensor:
        rows = self.values.copy()
        for begin, end in self.spans[self.tables.keyed]:
            rows[begin:end] = 0
        return self.shaped(rows)

    def _explain(self) -> None:
        layout, _, offsets, batch = self._call
        inputs.check_values(layout, self._without_keys(), offsets, batch)
        raise ValueError("the ids or offsets changed while they were being looked up")

    def closed_offsets(self) -> np.ndarray:
        """Return where each bag starts in `values`, and where the last ends.

        It may be the caller's.
        """
        layout, _, _, batch = self._call
        if self._offsets is None:
            bags = batch * len(layout.features)
            return np.arange(bags + 1) * (len(self.values) // max(bags, 1))
        offsets = np.ascontiguousarray(self._offsets, np.int64)
        return offsets if layout.options.closed else np.append(offsets, len(self.values))

    def shaped(self, values: np.ndarray) -> Tensor:
        """Return other values in the form of the ids."""
        layout, ids, _, batch = self._call
        flat, features = torch.from_numpy(values), len(layout.features)
        flat = flat if ids.is_cpu else flat.to(ids.device)
        if ids.dim() == 1:
            return flat
        return (
            flat.view(features, batch).t() if ids.dim() == 2 and features > 1 else flat.view_as(ids)
        )
