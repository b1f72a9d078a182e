"""Tables of one width share a parameter, one under the other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import Tensor

from rowmill.nn import drawing
from rowmill.nn.base import TableHolder
from rowmill.ops import backend, internals
from rowmill.ops.layout import Feature
from rowmill.ops.state import storages
from rowmill.ops.state.table import gives_stored_rows, pending_decay, state_of, stored_rows


def refuse_rewiring(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "the tables of rm.Tables share a parameter and one lookup, so none of them can be pruned, "
        "parametrized, hooked or moved as a module; write to its weight in place, or use "
        "rm.Embedding or rm.EmbeddingBag"
    )


class _Stack(TableHolder, torch.nn.Embedding):
    """This is the holder of that parameter. `Tables` saves and loads the tables by name.

    It is an `Embedding` because that is how DistributedDataParallel knows a sparse gradient.
    """

    def _adopt_weight(self) -> None:
        super()._adopt_weight()
        if (weight := self._own_weight()) is not None and pending_decay(weight) is None:
            storages.hide_root(weight)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name != "weight":
            refuse_rewiring()
        super().register_parameter(name, param)

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            refuse_rewiring()
        super().__delattr__(name)

    def _save_to_state_dict(self, *args: object) -> None:
        pass

    def _load_from_state_dict(self, *args: object) -> None:
        pass

    def reset_parameters(self) -> None:
        backend.use_huge_pages(self.weight, populated=False)


@dataclass(eq=False)
class StackedTables:
    """This is a stack, and where the rows that this process holds of each of its tables lie."""

    module: _Stack
    places: dict[str, Feature] = field(default_factory=dict)  # in the order of their rows
    bits: int = 0  # of quantised rows
    distributed: bool = False
    # For tables on the meta device, the values or the seed that each was to start from; and once
    # a loader has given one of them values, those that it may yet give.
    origins: Mapping[str, Tensor | int] = field(default_factory=dict)
    awaited: set[str] = field(default_factory=set)

    @property
    def weight(self) -> Tensor:
        return self.module.weight

    def span(self, name: str) -> slice:
        place = self.places[name]
        return slice(place.base, place.base + place.rows)

    def rows(self, name: str) -> Tensor:
        """Return a table's true values, in place and outside autograd."""
        return self.weight.detach()[self.span(name)]

    def entries(self, keep_vars: bool) -> dict[str, Tensor]:
        """Return each table's entry in a `state_dict`."""
        weight, spans = self.weight, {name: self.span(name) for name in self.places}
        if gives_stored_rows():
            return {name: stored_rows(weight)[span] for name, span in spans.items()}
        state_of(weight).settle()
        entries = {
            name: weight[span]
            if keep_vars
            else storages.separate_rows(weight, span.start, span.stop)
            for name, span in spans.items()
        }
        for entry in entries.values():
            state_of(weight).follow(entry)
        return entries

    @torch.no_grad()
    def load(self, given: Mapping[str, Tensor], assign: bool) -> None:
        """Take the values of those tables that are given, whose shapes have been checked."""
        if not (names := [name for name in self.places if name in given]):
            return
        if assign:
            like = given[names[0]]
            if self.weight.is_meta and not like.is_meta and len(names) < len(self.places):
                self.make_rows(like, skipped=names)
            parts = [given[name] if name in given else self.rows(name) for name in self.places]
            self._replace(torch.cat(parts))
            return
        # The values may be views of this very stack, in another order.
        sources = [self._apart(given[name], self.rows(name)) for name in names]
        for name, values in zip(names, sources, strict=True):
            if values is not None:
                self.rows(name).copy_(values)

    def _apart(self, values: Tensor, target: Tensor) -> Tensor | None:
        """Return `values`, copied if writing other rows could change them, or None if they are
        `target`.
        """
        values, stack = values.detach(), self.weight
        if not (backend.in_memory(values) and backend.in_memory(stack)):
            return values
        if (values.data_ptr(), values.stride()) == (target.data_ptr(), target.stride()):
            return None if values.dtype == target.dtype else values.clone()
        return (
            values.clone() if 0 <= values.data_ptr() - stack.data_ptr() < stack.nbytes else values
        )

    def _replace(self, values: Tensor) -> None:
        self.module.weight = torch.nn.Parameter(values, self.weight.requires_grad)
        backend.use_huge_pages(values)

    @torch.no_grad()
    def make_rows(self, like: Tensor, skipped: list[str]) -> None:
        """Leave the meta device. The tables that are not `skipped` get their first values."""
        values = torch.empty(self.weight.shape, dtype=like.dtype, device=like.device)
        backend.use_huge_pages(values, populated=False)
        self.awaited = self.places.keys() - skipped
        for name in (name for name in self.places if name in self.awaited):
            if self.bits:
                values[self.span(name)] = 0
            else:
                origin = self.origins[name] if name in self.origins else drawing.new_seeds(1)[0]
                drawing.fill(values[self.span(name)], self.places[name], origin)
        self._replace(values)

    @torch.no_grad()
    def write(self, name: str, values: Tensor) -> None:
        """Give one table new values of its own shape and type."""
        shape = (self.places[name].rows, self.weight.shape[1])
        if not isinstance(values, Tensor) or values.shape != shape:
            found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(f"table {name!r} keeps its shape, {list(shape)}, so not {found}")
        if self.weight.is_meta and not values.is_meta:
            self.make_rows(values, skipped=[name])
        if (values.dtype, values.device) != (self.weight.dtype, self.weight.device):
            raise TypeError(
                f"table {name!r} is {self.weight.dtype} on {self.weight.device}, so not "
                f"{values.dtype} on {values.device}; convert all tables together, with tables.to()"
            )
        self.awaited.discard(name)
        if backend.in_memory(target := self.rows(name)) and values.data_ptr() != target.data_ptr():
            # As with torch's `.data`, what was read before keeps the old values, to be put back.
            for alias in state_of(self.weight).aliases_within(target):
                alias.data = alias.clone()
        self.load({name: values}, assign=False)

    def identity(self) -> tuple[object, ...]:
        """Return a value that changes when a view of the parameter no longer shows it."""
        weight = self.weight
        with internals.ignoring_subclasses():
            memory = internals.storage_id(weight.untyped_storage()), weight.storage_offset()
            return id(weight), memory, weight.shape, weight.requires_grad, id(self.places)
