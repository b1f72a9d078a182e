"""A model's entries, into a checkpoint and out of one."""

import copy
from collections.abc import Iterable

import torch
from torch import nn

from rowmill.io.checkpoint import decay, mapping, values
from rowmill.io.checkpoint.layout import ModelLayout, Place
from rowmill.io.checkpoint.reader import Reader
from rowmill.io.checkpoint.rows import RowLoad
from rowmill.io.jsontext import Json, JsonObject
from rowmill.io.tensorfile import Spec
from rowmill.nn.key_maps import KeyMaps
from rowmill.ops import backend, internals


def describe(layout: ModelLayout, encoder: values.Encoder) -> JsonObject:
    """Return each entry of the state dict, encoded. Tied entries name the same stored tensor."""
    names: dict[Place, str] = {}
    # A stack's tables go side by side in the file.
    covering = [
        item for holder in layout.holders.values() for item in layout.covering_slots(holder).items()
    ]
    for key, slot in [*covering, *layout.slots.items()]:
        if slot.place not in names:
            names[slot.place] = slot.store(encoder, f"model/{key}", slot.holder)
    entries = {key: {"$tensor": names[slot.place]} for key, slot in layout.slots.items()}
    return entries | {k: encoder.encode(value, f"model/{k}") for k, value in layout.others.items()}


class ModelLoad:
    """This loads a model. Making it checks and allocates, and only `apply` changes anything."""

    def __init__(self, layout: ModelLayout, reader: Reader, *, mmap: bool, grow: bool) -> None:
        self.layout, self.reader, self.grow = layout, reader, grow
        entries = reader.content["model"]
        check_names("the model", entries, [*layout.slots, *layout.others])
        self.names = {key: self._stored_name(key, entries[key], grow) for key in layout.slots}
        self._check_ties()
        self.others = {key: values.decode(entries[key], reader.tensor) for key in layout.others}
        self.rows = RowLoad(layout, reader, self.names)
        self.decay = decay.DecayLoad(layout, reader, self.rows, mmap)
        self.fresh: dict[int, torch.Tensor] = {}  # New memory for a holder, by the holder's id.
        self.mapped: set[int] = set()
        tables = _tables(layout) if mmap else set()
        for name, holder in layout.holders.items():
            if id(holder) in tables and holder.numel():
                self.fresh[id(holder)] = self._map(name, holder)
                self.mapped.add(id(holder))
            elif holder.is_meta:
                self.fresh[id(holder)] = self._allocate(name, holder)

    def try_others(self) -> None:
        """Let the model's own code refuse its extra state while that can still be undone."""
        if not self.others:
            return
        before = copy.deepcopy({key: _detached(v) for key, v in self.layout.others.items()})
        with decay.hidden(self.layout):
            try:
                self.layout.load_state_dict(copy.deepcopy(self.others))
            except BaseException:
                self.layout.load_state_dict(before)
                raise

    def memory_of(self, holder: torch.Tensor) -> torch.Tensor:
        """Return a tensor with the device and type that the holder will have once loaded."""
        return self.fresh.get(id(holder), holder)

    def apply(self) -> None:
        decay.forget(self.layout, keep_values=self.grow)
        for holder in self.layout.holders.values():
            if id(holder) in self.fresh:
                _replace(holder, self.fresh.pop(id(holder)))
        slots = {slot.place: (key, slot) for key, slot in self.layout.slots.items()}
        for key, slot in slots.values():
            if id(slot.holder) not in self.mapped:
                self.rows.read_entry(self.names[key], slot)
        self.layout.load_state_dict(self.others)
        self.decay.apply()

    def _stored_name(self, key: str, entry: Json, grow: bool) -> str:
        name = values.tensor_name(entry)
        if name is None:
            raise ValueError(f"{key} is a tensor in the model, but not in the checkpoint")
        slot = self.layout.slots[key]
        saved, wanted = self.reader.spec(name), slot.whole
        gained = saved.rows < wanted.rows and saved.with_rows(wanted.rows) == wanted
        if gained and self._holds_keys(slot.holder):
            raise ValueError(
                f"{key} is {wanted} in the model, but {saved} in the checkpoint, and a table with "
                "raw keys cannot grow"
            )
        if saved != wanted and not (gained and grow):
            hint = "; pass grow=True to load the rows that it has" if gained else ""
            if saved.dtype == torch.uint8 != wanted.dtype:
                hint = "; if that is a quantised table, load it into rm.quantize(model)"
            raise ValueError(f"{key} is {wanted} in the model, but {saved} in the checkpoint{hint}")
        if gained and slot.holder.is_meta:
            raise ValueError(f"{key} is on the meta device, so its new rows have no values")
        return name

    def _holds_keys(self, holder: torch.Tensor) -> bool:
        maps = (module for module in self.layout.model.modules() if isinstance(module, KeyMaps))
        return any(holder is buffer for module in maps for buffer in module.buffers())

    def _check_ties(self) -> None:
        first: dict[Place, str] = {}
        for key, slot in self.layout.slots.items():
            other = first.setdefault(slot.place, key)
            if self.names[other] != self.names[key]:
                raise ValueError(f"{other} and {key} are tied in the model, not in the checkpoint")

    def _map(self, name: str, holder: torch.Tensor) -> torch.Tensor:
        if not (holder.is_cpu or holder.is_meta):
            raise ValueError(f"mmap=True needs tables on the CPU, but {name} is on {holder.device}")
        if not (covering := self.layout.covering_slots(holder).items()):
            raise ValueError(f"mmap=True cannot serve {name}, which a state_dict hook rewrites")
        sources = [mapping.StoredRows(self.names[key], 0, slot.spec.rows) for key, slot in covering]
        return mapping.mapped(self.reader, Spec.of(holder), sources)

    def _allocate(self, name: str, holder: torch.Tensor) -> torch.Tensor:
        if holder.numel() and not self.layout.covering_slots(holder):
            raise ValueError(f"{name} is on the meta device, and checkpoints do not hold it")
        if holder.is_contiguous() and type(holder) in (torch.Tensor, torch.nn.Parameter):
            # On the meta device, `empty_like` spends half a second importing SymPy.
            memory = torch.empty(holder.shape, dtype=holder.dtype, device="cpu")
        else:
            memory = torch.empty_like(holder, device="cpu")
        backend.use_huge_pages(memory, populated=False)
        return memory


def check_names(what: str, saved: Iterable[str], wanted: Iterable[str]) -> None:
    def some(names: set[str]) -> str:
        rest = f" and {len(names) - 5} more" if len(names) > 5 else ""
        return ", ".join(sorted(names)[:5]) + rest

    faults = []
    if lacking := set(wanted) - set(saved):
        faults.append(f"the checkpoint lacks {some(lacking)}")
    if surplus := set(saved) - set(wanted):
        faults.append(f"only the checkpoint has {some(surplus)}")
    if faults:
        raise ValueError(f"{what} does not fit: {'; '.join(faults)}")


def _tables(layout: ModelLayout) -> set[int]:
    """Return the ids of the matrices that torch's embedding modules and all of rowmill's save."""
    tables: list[torch.Tensor] = []
    for module in layout.model.modules():
        ours = any(kind.__module__.startswith("rowmill.nn.") for kind in type(module).__mro__)
        if ours or isinstance(module, nn.Embedding | nn.EmbeddingBag):
            tables += [
                *module.parameters(),
                *(b for b in module.buffers() if layout.covering_slots(b)),
            ]
    return {id(table) for table in tables if table.dim() == 2}


def _detached(value: object) -> object:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _replace(holder: torch.Tensor, memory: torch.Tensor) -> None:
    """Give a parameter or buffer other memory, keeping the object that ties refer to."""
    if not holder.is_meta:
        holder.data = memory
        torch.autograd.graph.increment_version(holder)
        return
    # `.data` cannot change the device, and `swap_tensors` refuses a weakly referenced tensor.
    internals.swap_contents(holder, memory.requires_grad_(holder.requires_grad))
