"""The module that holds the raw keys of one `Tables`."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.jit import memory
from rowmill.nn.key_records import KeyedRows, as_records, plain
from rowmill.ops import backend, internals
from rowmill.ops.keys import keymap, optimizers
from rowmill.ops.keys.eviction import COUNT
from rowmill.ops.keys.index import KeyBatch
from rowmill.ops.keys.keymap import KeyedTable, KeyMap
from rowmill.ops.layout import Layout
from rowmill.ops.lookup import inputs
from rowmill.ops.lookup.dispatch import lookup
from rowmill.ops.lookup.flat import FlatIds
from rowmill.ops.state import storages
from rowmill.ops.state.table import admissions_of, gives_stored_rows, state_of, stored_rows

_BUFFERS = {"keys": "records", "waiting": "waiting", "seed": "seeds"}  # by their entries' names
_building = threading.RLock()


def _blank(*shape: int) -> Tensor:
    """Return zeros that take up memory only once they are written."""
    with internals.inference_mode(False):
        return torch.from_numpy(memory.zeros(8 * math.prod(shape)).view(np.int64).reshape(shape))


class KeyMaps(torch.nn.Module):
    """This holds on the CPU the keys of a `Tables`, which saves and loads them by table."""

    records: Tensor
    waiting: Tensor
    seeds: Tensor
    _stacks: tuple[torch.nn.Module, ...] = ()

    def __init__(self, tables: Sequence[KeyedTable], seeds: Sequence[int], meta: bool) -> None:
        super().__init__()
        self.tables, self.first_seeds = tuple(tables), tuple(seeds)
        self.clear(meta)

    def attach(self, stacks: Sequence[torch.nn.Module]) -> None:
        """Learn which modules hold the tables' weights."""
        self._stacks = tuple(stacks)
        self._register({name: getattr(self, name) for name in _BUFFERS.values()})

    @functools.cached_property
    def _at_once(self) -> frozenset[tuple[str, int]]:
        """Return the names and stacks of the tables in which no key waits."""
        return frozenset((table.name, table.stack) for table in self.tables if table.min_count == 1)

    def _weights(self) -> list[Tensor]:
        return [cast(Tensor, stack.weight) for stack in self._stacks]

    def _spans(self, kind: str) -> list[slice]:
        """Return each table's part of a buffer."""
        sizes = [{"keys": t.rows, "waiting": t.max_waiting, "seed": 1}[kind] for t in self.tables]
        return list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *sizes]).tolist())))

    def _keyed_rows(self, table: KeyedTable, records: slice) -> tuple[KeyedRows, ...]:
        if not self._stacks:
            return ()
        weight = functools.partial(getattr, self._stacks[table.stack], "weight")
        return (KeyedRows(records, weight, table.base),)

    def _register(self, buffers: Mapping[str, Tensor]) -> None:
        parts = map(self._keyed_rows, self.tables, self._spans("keys"))
        tables = tuple(itertools.chain(*parts))
        for name, values in buffers.items():
            self.register_buffer(name, as_records(values, tables if name == "records" else ()))

    def clear(self, meta: bool = False) -> None:
        """Forget every key."""
        shapes = {
            "records": (sum(table.rows for table in self.tables), 3),
            "waiting": (sum(table.max_waiting for table in self.tables), 3),
            "seeds": (len(self.tables),),
        }
        blank = functools.partial(torch.empty, dtype=torch.int64, device="meta") if meta else _blank
        with internals.inference_mode(False):
            self._register({name: blank(*shape) for name, shape in shapes.items()})
        self.seeds.copy_(torch.tensor(self.first_seeds, device="cpu"))
        self._derived: tuple[object, KeyMap] | None = None

    def _parts(self) -> dict[str, tuple[KeyedTable, str, slice]]:
        """Return the table, kind and span of each entry of the `state_dict`, by its name there."""
        spans = {kind: self._spans(kind) for kind in _BUFFERS}
        return {
            f"{table.name}.{kind}": (table, kind, span)
            for number, table in enumerate(self.tables)
            for kind in _BUFFERS
            if (span := spans[kind][number]).stop > span.start
        }

    def views(self) -> dict[str, Tensor]:
        """Return plain views of the entries."""
        return {
            name: plain(getattr(self, _BUFFERS[kind]))[span]
            for name, (_, kind, span) in self._parts().items()
        }

    def _entry(self, table: KeyedTable, kind: str, span: slice) -> Tensor:
        with internals.ignoring_subclasses():
            rows = storages.separate_rows(getattr(self, _BUFFERS[kind]), span.start, span.stop)
        return as_records(rows, self._keyed_rows(table, slice(None)) if kind == "keys" else ())

    def entries(self) -> dict[str, Tensor]:
        """Return the live entries of the `state_dict`."""
        if gives_stored_rows():
            return self.views()
        return {name: self._entry(*part) for name, part in self._parts().items()}

    def entries_of(self, table: str) -> dict[str, Tensor]:
        """Return one table's entries, by their kinds."""
        parts = (part for part in self._parts().values() if part[0].name == table)
        return {part[1]: self._entry(*part) for part in parts}

    def has_keys(self) -> bool:
        return bool(self.records[:, COUNT].any() or self.waiting[:, COUNT].any())

    def fault_in(self, given: Mapping[str, object], prefix: str = "") -> str | None:
        """Return what is wrong with those of the entries that are given, if anything."""
        for name, own in self.views().items():
            values = given.get(key := prefix + name, own)
            if not isinstance(values, Tensor) or values.dtype != torch.int64:
                return f"{key} must be an int64 tensor"
            if values.shape != own.shape:
                return f"size mismatch for {key}: {list(values.shape)}, not {list(own.shape)}"
        return None

    def load_entries(self, given: Mapping[str, Tensor]) -> None:
        if fault := self.fault_in(given):
            raise ValueError(fault)
        if self.records.is_meta:
            self.clear()
        own = self.views()
        # The values may be views of these very buffers, in another order.
        moved = {
            name: values.clone()
            if any(_lies_in(values, b) for b in self.buffers())
            else plain(values)
            for name, values in given.items()
            if values.data_ptr() != own[name].data_ptr()
        }
        for name, values in moved.items():
            own[name].copy_(values)
        self.note_load()

    def note_load(self) -> None:
        """An optimizer may have been loaded too, or still hold the state of the old keys."""
        if self._derived is not None:
            self.map()
        weights = self._weights()
        for stack in {table.stack for table in self.tables} if weights else ():
            if weights[stack].requires_grad:
                optimizers.watch_for_optimizer(weights[stack])

    def map(self) -> KeyMap:
        """Return the indexes, which are rebuilt after anything else writes to the buffers."""
        buffers: Any = self._buffers.values()
        with internals.ignoring_subclasses():
            mark = [
                backend.forced_portable,
                *((b.data_ptr(), internals.version(b)) for b in buffers),
            ]
        with _building:
            derived = self._derived
            if derived is None or derived[0] != mark or derived[1].is_broken():
                new = self._new_map()
                if derived is not None:
                    new.take_over_from(derived[1], self._weights())
                self._derived = derived = mark, new
            return derived[1]

    def _new_map(self) -> KeyMap:
        if self.records.is_meta:
            raise ValueError("the tables are on the meta device, and have no keys yet")
        with internals.ignoring_subclasses():
            for buffer in self.buffers():
                storages.hide_root(buffer)  # while no array shares it
        records, waiting = self.records.numpy(), self.waiting.numpy()
        spans = zip(self._spans("keys"), self._spans("waiting"), strict=True)
        stored = [(records[rows], waiting[ring]) for rows, ring in spans]
        return KeyMap(self.tables, stored, self.seeds.numpy(), not backend.forced_portable)

    def learns(self, weights: Sequence[Tensor]) -> bool:
        """Return whether this call, if in training mode, counts and admits keys."""
        return keymap.is_learning() and any(weights[t.stack].requires_grad for t in self.tables)

    def _batch(self, flat: FlatIds) -> KeyBatch:
        if flat.tables.all_keyed:
            spans, rows = flat.spans.copy(), np.empty(len(flat.values), np.int64)
        else:
            spans, rows = flat.spans[flat.tables.keyed], flat.values.copy()
        if len(spans) < len(self.tables):  # the lookup leaves some tables out
            names = {table.table for table in flat.tables.features}
            own, spans = spans, np.zeros((len(self.tables), 2), np.int64)
            spans[[table.name in names for table in self.tables]] = own
        return KeyBatch(flat.values, spans, rows)

    def lookup(
        self,
        layout: Layout,
        weights: Sequence[Tensor],
        ids: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        training: bool,
    ) -> Tensor:
        """Look up as `ops.lookup.dispatch.lookup` does, with keys in place of rows."""
        if internals.is_transformed() or internals.is_exporting():
            raise RuntimeError(
                f"table {self.tables[0].name!r} has raw keys, which cannot be exported, traced or "
                "used under torch.func"
            )
        size = inputs.batch_size(layout, ids, offsets, sample_weights)
        if not backend.has_values(ids):
            return lookup(layout, weights, ids, offsets, sample_weights, training)
        all_weights, pin = self._weights() if layout.heights else weights, None
        flat = FlatIds(layout, ids, offsets, size)
        batch = self._batch(flat)
        if training and self.learns(all_weights):
            _refuse_copies(self.tables[0].name, all_weights)
            flat.check()
            pin = self.map().learn(batch, all_weights)
        elif training and keymap.is_recomputing():
            pin = self.map().replay(batch, all_weights)
        else:
            self.map().find(batch)
            for table in self.tables if torch.is_grad_enabled() else ():
                admissions_of(all_weights[table.stack])  # by which a gradient is dated
        if pin is not None:
            layout = _after_learning(
                layout, self._at_once, tuple([w.requires_grad for w in all_weights])
            )
        out = lookup(layout, weights, flat.shaped(batch.rows), offsets, sample_weights, training)
        if pin is not None:
            pin.follow(out)
        return out

    def _save_to_state_dict(self, *args: object) -> None:
        pass

    def _load_from_state_dict(self, *args: object) -> None:
        pass

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (meta := fn(self.seeds.clone()).is_meta) != self.seeds.is_meta:
            self.clear(meta)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_derived": None, "_stacks": ()}


@functools.lru_cache(maxsize=256)
def _after_learning(
    layout: Layout, at_once: frozenset[tuple[str, int]], trains: tuple[bool, ...]
) -> Layout:
    """Tables in which every key now has a row are looked up as fixed ones, which is quicker."""
    complete = {name for name, stack in at_once if trains[stack]}
    features = (
        f._replace(allows_absent=False) if f.table in complete else f for f in layout.features
    )
    return Layout(tuple(features), layout.options, layout.heights)


def _lies_in(values: Tensor, buffer: Tensor) -> bool:
    return 0 <= values.data_ptr() - buffer.data_ptr() < buffer.nbytes


def _refuse_copies(name: str, weights: Sequence[Tensor]) -> None:
    if internals.running_ddp() is not None or any(state_of(weight).replicas for weight in weights):
        raise RuntimeError(
            f"table {name!r} has raw keys, and under DistributedDataParallel each rank would give "
            "a key another row; use rm.distribute(model)"
        )
    if any(
        weight.is_cpu and stored_rows(weight).untyped_storage().is_shared() for weight in weights
    ):
        raise RuntimeError(
            f"table {name!r} has raw keys, which processes that share its memory would not share; "
            "use rm.distribute(model)"
        )
