"""Pending exact decay, into a checkpoint and out of one.

A table is stored as it lies in memory, with its stamps beside it. Storing decayed values would
round once more than unbroken training does, and would change every row between two saves.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from rowmill.io.checkpoint import mapping, values
from rowmill.io.checkpoint.layout import ModelLayout
from rowmill.io.checkpoint.reader import Reader
from rowmill.io.checkpoint.rows import RowLoad
from rowmill.io.jsontext import Json, JsonObject
from rowmill.io.tensorfile import Spec
from rowmill.ops.state.decay import new_stamps
from rowmill.ops.state.table import TableState, find_state, pending_decay, state_of


def describe(layout: ModelLayout, entries: JsonObject, encoder: values.Encoder) -> JsonObject:
    """Return the stamps and product of each table with pending decay, by the table's name."""
    decays = {}
    for name, holder in layout.holders.items():
        if (pending := pending_decay(holder)) is None:
            continue
        if not (covering := layout.covering_slots(holder)):
            raise ValueError(
                f"a state_dict hook rewrites {name}, which has exact decay pending; "
                "call optimizer.settle() before saving"
            )
        for key, slot in covering.items():
            stamps = slot.store(encoder, f"decay/{key}", pending.stamps)
            decays[entries[key]["$tensor"]] = _StoredDecay(
                stamps, pending.product, pending.seed
            )._asdict()
    return decays


def _states(layout: ModelLayout) -> list[TableState]:
    return list(filter(None, map(find_state, layout.holders.values())))


@contextlib.contextmanager
def hidden(layout: ModelLayout) -> Iterator[None]:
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
    """This loads pending decay. Making it checks and maps, and only `apply` changes anything."""

    def __init__(self, layout: ModelLayout, reader: Reader, rows: RowLoad, mmap: bool) -> None:
        self.layout, self.reader, self.rows = layout, reader, rows
        entries, decays = reader.content["model"], reader.content["decay"]
        self.decays = {
            key: self._checked(name, decays[name])
            for key, entry in entries.items()
            if (name := values.tensor_name(entry)) in decays
        }
        covered = {holder for holder in layout.holders.values() if layout.covering_slots(holder)}
        plain = {key for key, slot in layout.slots.items() if slot.holder in covered}
        if hooked := self.decays.keys() - plain:
            raise ValueError(f"{min(hooked)} has exact decay pending, which a hook would not see")
        self.holders = {layout.slots[key].holder: key for key in self.decays}
        self.mapped = {holder: self._map(holder) for holder in self.holders} if mmap else {}

    def apply(self) -> None:
        for holder, key in self.holders.items():
            stored, stamps = self.decays[key], self.mapped.get(holder)
            if stamps is None:
                stamps = self._read(holder, stored.product)
            state_of(holder).resume_decay(stamps, stored.product, stored.seed)

    def _checked(self, name: Json, stored: JsonObject) -> _StoredDecay:
        stamps, product, seed = stored["stamps"], float(stored["product"]), stored.get("seed")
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
        covering = self.layout.covering_slots(holder)
        products = {self.decays[key].product if key in self.decays else None for key in covering}
        if len(products) != 1:
            return None
        sources = [
            mapping.StoredRows(self.decays[k].stamps, 0, s.spec.rows) for k, s in covering.items()
        ]
        return mapping.mapped(self.reader, Spec(torch.float64, (len(holder),)), sources)

    def _read(self, holder: torch.Tensor, product: float) -> torch.Tensor:
        """Rows that the checkpoint has no stamp for are up to date."""
        all_stamps = new_stamps(holder, product)
        for key, slot in self.layout.covering_slots(holder).items():
            if (stored := self.decays.get(key)) is not None:
                stamps = slot.of(all_stamps)
                stamps = stamps[: self.rows.read(stored.stamps, slot, stamps)]
                if stored.product != product:  # It was saved in another stack.
                    stamps.div_(stored.product).mul_(product)
        return all_stamps
