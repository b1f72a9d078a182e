"""Where each entry of a model's `state_dict` lives, so that it is read and written in place."""

import collections
import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from rowmill.io.checkpoint import names
from rowmill.io.checkpoint.shares import Share, Shares, TensorRow, communicator_of
from rowmill.io.checkpoint.values import Encoder, holds_memory
from rowmill.io.tensorfile import Spec
from rowmill.ops import internals
from rowmill.ops.state.table import giving_stored_rows, stored_rows


class Place(NamedTuple):
    """This identifies the memory of an entry. Tied entries have the same place."""

    holder: int  # its `id`
    start: int
    stop: int
    base: int  # of its `Share`, which tells apart tables that have no rows on this rank


@dataclass(frozen=True, eq=False)
class Slot:
    """This is a range of rows of a parameter or buffer: all of it, or one table of a stack."""

    holder: torch.Tensor
    start: int
    stop: int
    share: Share | None = None  # in a distributed model

    @property
    def place(self) -> Place:
        return Place(id(self.holder), self.start, self.stop, self.share.base if self.share else 0)

    @property
    def is_sharded(self) -> bool:
        """Return whether its rows, be they all or none of the table's, are on this rank alone."""
        return self.share is not None and not self.share.replicated

    @property
    def first_row(self) -> TensorRow:
        return TensorRow(id(self.holder), self.start)

    @property
    def spec(self) -> Spec:
        return Spec.of(self.holder).with_rows(self.stop - self.start)

    @property
    def whole(self) -> Spec:
        """Return the type and shape that the entry has with the rows of all ranks."""
        return self.spec.with_rows(self.share.shard.total) if self.share else self.spec

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return these stored rows of the holder, or of a tensor with a row for each of its."""
        stored = stored_rows(tensor).detach()
        return stored[self.start : self.stop] if stored.dim() else stored

    def store(self, encoder: Encoder, name: str, tensor: torch.Tensor, mapped: bool = True) -> str:
        """Have these rows of `tensor` written. `mapped` says that a load may want to map them."""
        first, base = (self.share.shard.first, self.share.base) if self.share else (0, self.start)
        is_part = self.whole != Spec.of(self.holder) or self.spec != self.whole
        origin = (base + first) * Spec.of(tensor).row_bytes if mapped and is_part else None
        return encoder.add(
            name,
            self.of(tensor),
            origin=origin,
            first=first,
            total=self.whole.rows,
            sharded=self.is_sharded,
        )


class ModelLayout:
    """This is a model's entries by their plain names, which leave out wrappers (see `names`).

    `holders` are its parameters and buffers, and `slots` the entries that are views of them.
    `others` are the entries that are copies or extra state.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self.model = names.unwrapped(model)
        self.communicator, shares = communicator_of(self.model), Shares(self.model)
        holders = dict(itertools.chain(self.model.named_parameters(), self.model.named_buffers()))
        for name, holder in holders.items():
            if nn.parameter.is_lazy(holder):
                raise ValueError(f"{name} has no shape yet; run the model once first")
        with giving_stored_rows():
            entries = self.model.state_dict(keep_vars=True)
        self.plain_names = names.plain_names(self.model, [*holders, *entries])
        self.holders = {self.plain_names[name]: holder for name, holder in holders.items()}
        by_storage = collections.defaultdict(list)
        for holder in holders.values():
            if holds_memory(holder):
                by_storage[_storage(holder)].append(holder)
        self.slots: dict[str, Slot] = {}
        self.others: dict[str, object] = {}
        self._by_holder: dict[int, dict[str, Slot]] = collections.defaultdict(dict)
        self._versions = getattr(entries, "_metadata", None)
        for name, value in entries.items():
            key = self.plain_names[name]
            plain = isinstance(value, torch.Tensor) and holds_memory(value)
            if plain and (slot := _locate(value, by_storage[_storage(value)])):
                share = shares.take(name, slot.first_row, slot.stop - slot.start)
                slot = replace(slot, share=share)
                self.slots[key] = self._by_holder[id(slot.holder)][key] = slot
            else:
                self.others[key] = value
        if len({slot.place for slot in self.slots.values() if slot.share}) < len(shares.all):
            raise ValueError("a state_dict hook rewrites a distributed table, or leaves it out")

    def covering_slots(self, holder: torch.Tensor) -> dict[str, Slot]:
        """Return the entries that cover `holder` in row order, or none if they leave a gap.

        Where entries are tied, the first in the alphabet stands for all. Tables that are whole on
        other ranks come last.
        """
        covering, row = {}, 0
        elsewhere: dict[Place, tuple[str, Slot]] = {}
        slots = self._by_holder[id(holder)]
        for key in sorted(slots, key=lambda key: (slots[key].start, -slots[key].stop, key)):
            slot = slots[key]
            if slot.is_sharded and slot.start == slot.stop:
                elsewhere.setdefault(slot.place, (key, slot))
            elif slot.start == row:
                covering[key], row = slot, slot.stop
        return covering | dict(elsewhere.values()) if row == Spec.of(holder).rows else {}

    def load_state_dict(self, others: dict[str, object]) -> None:
        """Call the model's own, which takes `others` and runs its hooks.

        The slots are passed as they are, which costs nothing: torch skips a copy onto itself.
        """
        given = others | {key: slot.of(slot.holder) for key, slot in self.slots.items()}
        own_names = {plain: name for name, plain in self.plain_names.items()}
        entries = collections.OrderedDict((own_names[key], given[key]) for key in given)
        vars(entries).update(_metadata=self._versions)
        self.model.load_state_dict(entries)


def _storage(tensor: torch.Tensor) -> int:
    """Identify a storage, also on the meta device, where none has an address."""
    return internals.storage_id(stored_rows(tensor).untyped_storage())


def _locate(entry: torch.Tensor, holders: list[torch.Tensor]) -> Slot | None:
    spec = Spec.of(entry)
    if any(holder is entry for holder in holders):
        return Slot(entry, 0, spec.rows)
    for holder in holders:
        if Spec.of(holder).with_rows(spec.rows) != spec or holder.stride() != entry.stride():
            continue
        distance = int(entry.storage_offset() - stored_rows(holder).storage_offset())
        start, rest = divmod(distance, max(1, holder.stride(0)) if holder.dim() else 1)
        if not rest and 0 <= start <= Spec.of(holder).rows - spec.rows:
            return Slot(holder, start, start + spec.rows)
    return None
