"""Pending exact decay, into a checkpoint and out of one.

A table is stored as it lies in memory, with its stamps beside it. Storing decayed values would
round once more than unbroken training does, and would change every row between two saves.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from rowmill.io.checkpoint import mapping, values
from rowmill.io.checkpoint.layout import ModelLayout
from rowmill.io.checkpoint.reader import Reader
from rowmill.io.checkpoint.rows import RowLoad
from rowmill.io.tensorfile import Spec
from rowmill.ops.state.decay import new_stamps
from rowmill.ops.state.table import TableState, find_state, pending_decay, state_of


def describe(
    layout: ModelLayout, entries: dict[str, Any], encoder: values.Encoder
) -> dict[str, Any]:
    """The stamps and product of each stored table that has decay pending, by the table's name."""
    records = {}
    for name, holder in layout.holders.items():
        if (pending := pending_decay(holder)) is None:
            continue
        if not (tiles := layout.tiles(holder)):
            raise ValueError(
                f"a state_dict hook rewrites {name}, which has exact decay pending; "
                "call optimizer.settle() before saving"
            )
        for key, slot in tiles.items():
            stamps = slot.store(encoder, f"decay/{key}", pending.stamps)
            records[entries[key]["$tensor"]] = _StoredDecay(
                stamps, pending.product, pending.seed
            )._asdict()
    return records


def _states(layout: ModelLayout) -> list[TableState]:
    return list(filter(None, map(find_state, layout.holders.values())))


@contextlib.contextmanager
def set_aside(layout: ModelLayout) -> Iterator[None]:
    """Hide pending decay from `load_state_dict`, which would write it into the rows."""
    kept = [(state, state.decay) for state in _states(layout)]
    try:
        forget(layout)
        yield
    finally:
        for state, pending in kept:
            if pending is not None and state.decay is None:
                state.resume_decay(pending.stamps, pending.product, pending.seed, unshared=True)


def forget(layout: ModelLayout, keep_values: bool = False) -> None:
    """Drop pending decay before a load. `keep_values` is for rows that it will not overwrite."""
    for state in _states(layout):
        if keep_values:
            state.settle()
        else:
            state.discard_decay()


class _StoredDecay(NamedTuple):
    stamps: str  # the stored tensor's name
    product: float
    seed: int | None


class DecayLoad:
    """A load in two phases. Making this checks and maps, and changes nothing."""

    def __init__(self, layout: ModelLayout, reader: Reader, rows: RowLoad, mmap: bool) -> None:
        self.layout, self.reader, self.rows = layout, reader, rows
        entries, records = reader.content["model"], reader.content["decay"]
        self.records = {
            key: self._checked(name, records[name])
            for key, entry in entries.items()
            if (name := values.tensor_name(entry)) in records
        }
        tiled = {holder for holder in layout.holders.values() if layout.tiles(holder)}
        plain = {key for key, slot in layout.slots.items() if slot.holder in tiled}
        if hooked := self.records.keys() - plain:
            raise ValueError(f"{min(hooked)} has exact decay pending, which a hook would not see")
        self.holders = {layout.slots[key].holder: key for key in self.records}
        self.mapped = {holder: self._map(holder) for holder in self.holders} if mmap else {}

    def apply(self) -> None:
        for holder, key in self.holders.items():
            record, stamps = self.records[key], self.mapped.get(holder)
            if stamps is None:
                stamps = self._read(holder, record.product)
            state_of(holder).resume_decay(stamps, record.product, record.seed)

    def _checked(self, name: Any, record: dict[str, Any]) -> _StoredDecay:
        stamps, product, seed = record["stamps"], float(record["product"]), record.get("seed")
        wanted = Spec(torch.float64, (self.reader.spec(name).rows,))
        if self.reader.spec(stamps) != wanted or not product > 0:
            raise ValueError(f"the decay of {name} is not valid")
        return _StoredDecay(stamps, product, None if seed is None else int(seed))

    def _map(self, holder: torch.Tensor) -> torch.Tensor | None:
        if not state_of(holder).is_table:
            raise ValueError(
                f"{self.holders[holder]} has exact decay pending, which only rowmill's modules can "
                "apply to a mapped table; use rm.convert(model), or mmap=False"
            )
        tiles = self.layout.tiles(holder)
        products = {self.records[key].product if key in self.records else None for key in tiles}
        if len(products) != 1:
            return None
        sources = [
            mapping.StoredRows(self.records[k].stamps, 0, s.spec.rows) for k, s in tiles.items()
        ]
        return mapping.mapped(self.reader, Spec(torch.float64, (len(holder),)), sources)

    def _read(self, holder: torch.Tensor, product: float) -> torch.Tensor:
        """Rows that the checkpoint has no stamp for are up to date."""
        all_stamps = new_stamps(holder, product)
        for key, slot in self.layout.tiles(holder).items():
            if (record := self.records.get(key)) is not None:
                stamps = slot.of(all_stamps)
                stamps = stamps[: self.rows.read(record.stamps, slot, stamps)]
                if record.product != product:  # It was saved in another stack.
                    stamps.div_(record.product).mul_(product)
        return all_stamps
