"""Pending exact decay, into a checkpoint and out of one.

A table is stored as it lies in memory, with its stamps beside it. Storing decayed values would
round once more than unbroken training does, and would change every row between two saves.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from rowmill.io.checkpoint import mapping, values
from rowmill.io.checkpoint.layout import ModelLayout
from rowmill.io.checkpoint.reader import Reader
from rowmill.io.checkpoint.rows import RowLoad
from rowmill.io.tensorfile import Spec
from rowmill.nn.base import HoldsTable
from rowmill.ops.state import decay, ledger


def describe(
    layout: ModelLayout, entries: dict[str, Any], encoder: values.Encoder
) -> dict[str, Any]:
    """The stamps and product of each stored table that has decay pending, by the table's name."""
    records = {}
    for name, holder in layout.holders.items():
        if (pending := decay.pending(holder)) is None:
            continue
        if not (tiles := layout.tiles(holder)):
            raise ValueError(
                f"a state_dict hook rewrites {name}, which has exact decay pending; "
                "call optimizer.settle() before saving"
            )
        for key, slot in tiles.items():
            stamps = slot.store(encoder, f"decay/{key}", pending.stamps)
            records[entries[key]["$tensor"]] = {"stamps": stamps, "product": pending.product}
    return records


@contextlib.contextmanager
def set_aside(layout: ModelLayout) -> Iterator[None]:
    """Hide pending decay from `load_state_dict`, which would write it into the rows."""
    found = filter(None, map(ledger.find, layout.holders.values()))
    kept = [(entry, entry.decay, entry.saved_decay) for entry in found]
    forget(layout)
    try:
        yield
    finally:
        for entry, pending, saved in kept:
            entry.decay, entry.saved_decay = pending, saved


def forget(layout: ModelLayout) -> None:
    for entry in filter(None, map(ledger.find, layout.holders.values())):
        entry.decay = entry.saved_decay = None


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
        modules = (m for m in layout.model.modules() if isinstance(m, HoldsTable))
        self.lazy = {module._own_weight() for module in modules}
        self.mapped = {holder: self._map(holder) for holder in self.holders} if mmap else {}

    def apply(self) -> None:
        for holder, key in self.holders.items():
            if (mapped := self.mapped.get(holder)) is not None:
                ledger.of(holder).decay = mapped
            else:
                self._read(holder, self.records[key][1])
            if holder not in self.lazy:  # Torch's own modules read the rows as they are.
                decay.settle(holder)

    def _checked(self, name: Any, record: dict[str, Any]) -> tuple[str, float]:
        stamps, product = record["stamps"], float(record["product"])
        wanted = Spec(torch.float64, (self.reader.spec(name).rows,))
        if self.reader.spec(stamps) != wanted or not product > 0:
            raise ValueError(f"the decay of {name} is not valid")
        return stamps, product

    def _map(self, holder: torch.Tensor) -> decay.PendingDecay | None:
        if holder not in self.lazy:
            raise ValueError(
                f"{self.holders[holder]} has exact decay pending, which only rowmill's modules can "
                "apply to a mapped table; use rm.convert(model), or mmap=False"
            )
        tiles = self.layout.tiles(holder)
        products = {self.records[key][1] if key in self.records else None for key in tiles}
        if len(products) != 1:
            return None
        sources = [mapping.StoredRows(self.records[k][0], 0, s.spec.rows) for k, s in tiles.items()]
        stamps = mapping.mapped(self.reader, Spec(torch.float64, (len(holder),)), sources)
        return decay.PendingDecay(stamps, self.records[self.holders[holder]][1])

    def _read(self, holder: torch.Tensor, product: float) -> None:
        """Rows that the checkpoint has no stamp for are up to date."""
        pending = decay.begin(holder)
        pending.stamps.fill_(product)
        pending.product = product
        for key, slot in self.layout.tiles(holder).items():
            if key in self.records:
                name, own_product = self.records[key]
                stamps = slot.of(pending.stamps)
                stamps = stamps[: self.rows.read(name, slot, stamps)]
                if own_product != product:  # It was saved in another stack.
                    stamps.div_(own_product).mul_(product)
