"""Reads the rows that this process is to hold: all, a range, or those of the keys that it owns."""

import warnings
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from rowmill.distributed.communicator import Communicator, Purpose
from rowmill.distributed.placement import key_owners
from rowmill.io.checkpoint import memory
from rowmill.io.checkpoint.layout import ModelLayout, Slot
from rowmill.io.checkpoint.reader import Reader
from rowmill.io.checkpoint.shares import Share, TensorRow
from rowmill.ops.keys.eviction import COUNT, DATE, KEY, priorities


class RowLoad:
    """This reads a rank's rows. Making it finds each raw key's rank, and changes nothing."""

    def __init__(self, layout: ModelLayout, reader: Reader, names: Mapping[str, str]) -> None:
        self._reader = reader
        self._picks: dict[
            TensorRow, np.ndarray
        ] = {}  # stored rows, in the order that they take here
        records = {
            key: share
            for key, slot in layout.slots.items()
            if (share := slot.share) and not share.replicated and share.keys == slot.first_row
        }
        if (communicator := layout.communicator) is None:
            return
        misplaced = [
            key for key, s in records.items() if self._has_foreign_keys(names[key], s, communicator)
        ]
        for key in set().union(*communicator.gather(Purpose.LOADING, misplaced)):
            self._picks[layout.slots[key].first_row] = self._pick(
                names[key], records[key], communicator
            )

    def read(self, name: str, slot: Slot, out: torch.Tensor) -> int:
        """Fill the first rows of `out` with the slot's rows of `name`, and return their number."""
        if slot.share is None or (picks := self._picks_of(slot.share)) is None:
            first, rows = slot.share.shard.first if slot.share else 0, memory.rows_of(out)
            count = max(0, min(len(rows), self._reader.spec(name).rows - first))
            if count:
                self._reader.read_into(name, out[:count] if out.dim() else out, first)
            return count
        order, bits = picks.argsort(), memory.bits(out)
        wanted = picks[order]
        for first, last in memory.chunks(self._reader.spec(name), 0, slot.share.shard.total):
            if (own := slice(*wanted.searchsorted([first, last]))).start < own.stop:
                bits[order[own]] = self._reader.read(name, first, last)[wanted[own] - first]
        torch.autograd.graph.increment_version(out)
        return len(picks)

    def read_entry(self, name: str, slot: Slot) -> None:
        """Fill one of the model's entries. Rows that it has gained keep their values."""
        count = self.read(name, slot, out := slot.of(slot.holder))
        if slot.share is not None and self._picks_of(slot.share) is not None:
            out[count:] = 0
            if slot.share.keyed is None:  # These keys wait for a row. Each rank had dated its own.
                out[:count, DATE] = torch.arange(1, count + 1, device=out.device)

    def _picks_of(self, share: Share) -> np.ndarray | None:
        return None if share.keys is None else self._picks.get(share.keys)

    def _used(self, name: str, start: int, stop: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield row numbers and records of the stored keys, a chunk at a time."""
        for first, last in memory.chunks(self._reader.spec(name), start, stop):
            records = self._reader.read(name, first, last).view(np.int64)
            used = np.flatnonzero(records[:, COUNT] > 0)
            yield first + used, records[used]

    def _has_foreign_keys(self, name: str, share: Share, communicator: Communicator) -> bool:
        """Return whether this rank's range has others' keys, as when ranks were added."""
        chunks = self._used(name, share.shard.first, share.shard.end)
        return any(
            (key_owners(own[:, KEY], communicator.size) != communicator.rank).any()
            for _, own in chunks
        )

    def _pick(self, name: str, share: Share, communicator: Communicator) -> np.ndarray:
        """Return the stored rows of this rank's keys, in their order of eviction."""
        rows, eviction_order, room = [], [], share.shard.rows
        for numbers, records in self._used(name, 0, share.shard.total):
            own = key_owners(records[:, KEY], communicator.size) == communicator.rank
            rows.append(numbers[own])
            eviction_order.append(
                priorities(records[own], share.keyed.evict if share.keyed else None)
            )
        picks = np.concatenate(rows)[np.concatenate(eviction_order).argsort(kind="stable")]
        if len(picks) > room and (table := share.keyed) is not None:
            fault = (
                f"table {table.name!r} has {len(picks)} keys that belong on rank "
                f"{communicator.rank} of {communicator.size}, which has {room} rows"
            )
            if table.evict is None:
                raise ValueError(f"{fault}; load it on as many ranks as saved it, or on one")
            warnings.warn(f"{fault}, so {len(picks) - room} are evicted", stacklevel=6)
        return picks[-room:]
