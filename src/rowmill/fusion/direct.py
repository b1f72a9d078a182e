"""Inference in one native call: the lookups' launches and the graph's, joined.

The launches are prepared once for each geometry of the input. A call copies them, and fills in the
few words that depend on where its tensors are.
"""

import inspect
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rowmill.fusion import graph
from rowmill.fusion.graph import Node
from rowmill.fusion.guard import Guard, Watchlist
from rowmill.fusion.modes import MODE_PROBES
from rowmill.fusion.program import FusedGraph, new_tensor
from rowmill.fusion.replay import Replayed, ValueCell, filled
from rowmill.fusion.shadow import hooks_of
from rowmill.kernels.dense.tiles import SAMPLES_PER_UNIT
from rowmill.kernels.jit import launch
from rowmill.kernels.jit.checks import Argument, Checks, Probe
from rowmill.kernels.jit.memory import Scratch
from rowmill.kernels.jit.served import MOST_TENSORS, STACK_BYTES, served
from rowmill.kernels.tables.lookup import MAX_ENTRIES
from rowmill.nn import batches
from rowmill.nn.access import TableAccess
from rowmill.ops import backend
from rowmill.ops.layout import Layout
from rowmill.ops.lookup import eager, forward, inputs
from rowmill.ops.state import table

_MOST_GEOMETRIES = 256
_BLANK = 1 << 62  # no address is as large. Blank n is `_BLANK + (n << _SHIFT)`, plus a distance.
_SHIFT = 48
_LOOKUP_SETTINGS = {
    *("_layout", "_remote", "_output_dtype", "_bits", "embedding_dim", "mode", "padding_idx"),
    *("max_norm", "include_last_offset", "training"),
}


class LookupCall(NamedTuple):
    """A recorded lookup, with a `ValueCell` for each of its tensors."""

    module: Any
    ids: Any
    offsets: ValueCell | None
    weights: ValueCell | None
    result: int

    @classmethod
    def of(cls, step: Replayed) -> "LookupCall | None":
        """None for a lookup of only some features."""
        kind: Any = type(step.function)
        call = inspect.signature(kind.forward).bind(None, *step.args, **step.kwargs)
        call.apply_defaults()
        ids, offsets, weights, features = (*list(call.arguments.values())[1:], None, None, None)[:4]
        return None if features else cls(step.function, ids, offsets, weights, step.results[0])


class _Words:
    """Launches under construction, with blanks for the addresses of a call's tensors."""

    def __init__(self, tensors: int, outputs: int) -> None:
        self._first_output, self._own = tensors, tensors + outputs
        self.memory_size, self.launches = 0, list[launch.Launch]()

    @staticmethod
    def blank(number: int) -> int:
        return _BLANK + (number << _SHIFT)

    def output(self, number: int) -> int:
        return self.blank(self._first_output + number)

    def allocate(self, size: int) -> int:
        start, self.memory_size = self.memory_size, self.memory_size + -(-size // 64) * 64
        return self.blank(self._own) + start

    def table(self, words: list[int]) -> int:
        """The address of the call's own copy of the words."""
        self.listed = words
        return self.blank(self._own + 1)

    def length(self, number: int) -> int:
        """That of the `number`th tensor whose length differs from call to call."""
        return self.blank(self._own + 2 + number)


class Joined:
    """The launches for input of one geometry. `run` gives None if the ids or offsets are bad."""

    def __init__(self, direct: "DirectCalls", tensors: Sequence[Tensor], parts: list[Any]) -> None:
        fused, words = direct.fused, _Words(len(tensors), len(direct.fused.outputs))
        self.direct, self.guard_checks = direct, direct.guard.checks
        self.shortcut: Any = None  # for the model's forward to keep what it makes of this
        self._plans, self.jagged = list[forward.LookupPlan](), list[int]()
        places, sizes = {}, {}
        for call, layout, weights, numbers in zip(
            direct.lookups, direct.layouts, direct.weights, parts, strict=True
        ):
            plan = self._plan(layout, weights, [n if n is None else tensors[n] for n in numbers])
            ids, offsets, factors = (0 if n is None else words.blank(n) for n in numbers)
            count = tensors[numbers[0]].numel()
            sizes[call.result] = plan.batch * layout.width
            places[call.result] = words.allocate(4 * sizes[call.result])
            launches = plan.launches(
                weights,
                [None] * len(weights),
                single=not offsets and count == plan.bags,
                ids=ids,
                count=count,
                offsets=offsets,
                factors=factors,
                out=places[call.result],
                id_count=words.length(len(self.jagged)) if offsets else None,
            )
            words.launches += launches
            self.jagged += [numbers[0]] if offsets else []

        others = iter(range(len(tensors) - len(direct.others), len(tensors)))
        addresses, shapes = list(map(Tensor.data_ptr, direct.fixed)), {}
        for cell, _ in direct.supplied:
            if cell not in places:
                tensor = tensors[number := next(others)]
                places[cell], sizes[cell] = words.blank(number), tensor.numel()
                shapes[cell] = tensor.shape
            addresses.append(places[cell])
        batch = next(sizes[cell] // n.size for cell, n in direct.supplied if n.sampled and n.size)
        for cell, node in direct.supplied:
            shape = graph.shape_in_batch(node, batch)
            if shapes.get(cell, shape) != shape or sizes[cell] != torch.Size(shape).numel():
                raise ValueError("the input has no one batch size")

        addresses += map(words.output, range(len(fused.outputs)))
        words.launches.append(fused.launches(words, addresses, batch) or b"")
        addresses = words.listed
        self._start, self._memory_size = len(addresses), words.memory_size
        self._words = array("q", addresses) + array("q", b"".join(words.launches))
        self._is_small = batch <= SAMPLES_PER_UNIT  # so it gains nothing from threads
        self._blanks = [
            (place, *divmod(word - _BLANK, 1 << _SHIFT))
            for place, word in enumerate(self._words)
            if word >= _BLANK
        ]
        self.shapes = [graph.shape_in_batch(node, batch) for node in fused.outputs]

    def _plan(self, layout: Layout, weights: list[Tensor], given: list[Any]) -> forward.LookupPlan:
        ids, offsets, factors = given
        batch = inputs.batch_size(layout, ids, offsets, factors)
        eager.check_weights(layout, weights)
        is_plain = factors is None or (
            factors.dtype == torch.float32
            and factors.is_contiguous()
            and (offsets is not None or len(layout.features) == 1)
        )
        if not (is_plain and forward.accepts(layout, weights, ids, offsets, factors, batch)):
            raise ValueError("the lookup is not a plain one")
        tidy = forward.normalise_input(layout, ids, offsets)
        if tidy[0] is not ids or tidy[1] is not offsets:
            raise ValueError("the lookup's input needs a conversion")
        decays = [None] * len(weights)
        plan = forward.LookupPlan(layout, weights, decays, *tidy, factors is not None, False, batch)
        self._plans.append(plan)
        return plan

    def as_builtin(
        self, arguments: tuple[Any, ...], tensors: list[Tensor]
    ) -> Callable[[tuple], tuple] | None:
        """A single native call that checks all and runs, for small calls that convert nothing."""
        cells, count = self.direct.cells, len(arguments) + len(self.shapes)
        if (
            self.jagged
            or not self._is_small
            or 8 * len(self._words) > STACK_BYTES
            or count > MOST_TENSORS
            or not all(type(cell) is ValueCell and cell.number < len(arguments) for cell in cells)
            or not all(type(value) is Tensor and not value.is_nested for value in arguments)
            or [arguments[c.number].data_ptr() for c in cells] != [t.data_ptr() for t in tensors]
        ):
            return None
        guard = self.direct.guard
        probes = [*MODE_PROBES, *self.guard_checks.probes, *self.direct.checks.probes]
        probes += guard.value_probes()
        for argument in map(Argument, range(len(arguments))):
            probes += (Probe.TYPE, argument, None), (Probe.RESULT, Tensor.is_neg, argument)
            probes += [(Probe.ATTRIBUTE, argument, name) for name in ("is_nested", "requires_grad")]
            probes.append((Probe.TENSOR, argument, None))
        checks = Checks(probes, (self, self.guard_checks, self.direct.checks), arguments)
        if not (self.guard_checks.holds() and self.direct.checks.holds() and guard.values_hold()):
            return None  # something changed since these launches were checked
        sources = [cell.number for cell in cells] + [*range(len(arguments), count + 2)]
        blanks = [(place, sources[number], distance) for place, number, distance in self._blanks]
        examples, size = tuple(map(new_tensor, self.shapes)), self._memory_size
        return served(checks, self._words, self._start, blanks, len(arguments), examples, size)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        outputs = list(map(new_tensor, self.shapes))
        words, _memory = self.filled(tensors, outputs)
        return None if launch.run(self.launches_in(words)) else outputs

    def launches_in(self, words: array) -> launch.Launch:
        return words[self._start :].tobytes()

    def filled(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[array, Scratch]:
        """The words for these tensors, and the memory that they name. Both must outlive the run."""
        words, memory = self._words[:], Scratch(self._memory_size)
        values = [
            *map(Tensor.data_ptr, (*tensors, *outputs)),
            memory.address,
            words.buffer_info()[0],
        ]
        for number in self.jagged:
            values.append(tensors[number].numel())
        for place, number, distance in self._blanks:
            words[place] = values[number] + distance
        return words, memory


class DirectCalls:
    """Runs a trace's lookups and graph together, for as long as `checks` hold.

    Args:
        fixed: the graph's first givens. `guard` watches them.
        supplied: the cell and the node of each of its other givens.
    """

    def __init__(
        self,
        fused: FusedGraph,
        guard: Guard,
        lookups: Sequence[LookupCall],
        fixed: Sequence[Any],
        supplied: Sequence[tuple[int, Node]],
    ) -> None:
        self.fused, self.guard, self.lookups = fused, guard, lookups
        self.fixed, self.supplied = fixed, supplied
        results = {call.result for call in lookups}
        self.others = list(dict.fromkeys(cell for cell, _ in supplied if cell not in results))
        self.cells = [cell for call in lookups for cell in call[1:4] if cell is not None]
        self.cells += map(ValueCell, self.others)
        tables = [TableAccess(call.module) for call in lookups]
        self._is_possible = all(map(_is_plain, tables))
        watchlist = Watchlist(_LOOKUP_SETTINGS)
        for access in tables:
            watchlist.add_hooks(access.module)
            for module in access.module.modules():
                watchlist.add_module(module)
            for weight in access.weights:
                watchlist.add_tensor(weight, reads=self._is_possible)
        self.checks = Checks(watchlist.probes, watchlist.found)
        self.layouts = [access.layout for access in tables if self._is_possible]
        self.weights = [access.weights for access in tables if self._is_possible]
        self._joined: dict[Any, Joined | None] = {}

    def find(self, values: list[Any]) -> tuple[Joined | None, list[Tensor]]:
        """The launches for the cells' values, if there can be any, and their tensors."""
        if not self._is_possible:
            return None, []
        tensors, parts, jagged = list[Tensor](), [], []
        for call, layout in zip(self.lookups, self.layouts, strict=True):
            flat = _flat_input(call, layout, values)
            given = [tensor for tensor in flat if tensor is not None]
            numbers = iter(range(len(tensors), len(tensors) + len(given)))
            parts.append([None if tensor is None else next(numbers) for tensor in flat])
            tensors += given
            if flat[1] is not None:
                weighed = flat[2] is None or flat[2].shape == flat[0].shape
                if not (weighed and 0 < flat[0].numel() <= MAX_ENTRIES):
                    return None, []
                jagged += parts[-1][::2]
        tensors += [values[cell].float().contiguous() for cell in self.others]
        if not all(backend.in_memory(tensor) or not tensor.numel() for tensor in tensors):
            return None, []
        # The number of flat ids is filled in for each call, and only roughly decides the tasks.
        form = [
            (t.dtype, t.numel().bit_length() if n in jagged else t.shape, t.stride())
            for n, t in enumerate(tensors)
        ]
        key = (launch.threads(), *form, *map(tuple, parts))
        joined = self._joined.get(key)
        if key not in self._joined or (joined and joined.guard_checks is not self.guard.checks):
            if len(self._joined) >= _MOST_GEOMETRIES:
                self._joined.clear()
            try:
                joined = Joined(self, tensors, parts)
            except (ValueError, TypeError, StopIteration):
                joined = None  # the ordinary lookups take it, or say what is wrong with it
            self._joined[key] = joined
        return joined, tensors


def _is_plain(access: TableAccess) -> bool:
    module, weights = access.module, access.weights
    return (
        access.remote is None
        and access.key_maps is None
        and getattr(module, "max_norm", None) is None
        and "forward" not in vars(module)
        and not (
            torch.is_grad_enabled() and (module.training or any(w.requires_grad for w in weights))
        )
        and not any(hooks_of(module))
        and all(type(w) is nn.Parameter and table.pending_decay(w) is None for w in weights)
        and all(backend.in_memory(w) and w.is_contiguous() for w in weights)
        and access.output_dtype == torch.float32
        and (access.bits > 0 or weights[0].dtype == torch.float32)
    )


def _flat_input(call: LookupCall, layout: Layout, values: list[Any]) -> batches.Flat:
    ids = values[call.ids.number] if type(call.ids) is ValueCell else filled(call.ids, values)
    if not isinstance(ids, Tensor):
        return batches.flatten(ids, [feature.name for feature in layout.features])
    if isinstance(call.module, nn.Embedding):
        return ids.reshape(-1, 1), None, None
    offsets, weights = (
        None if cell is None else values[cell.number] for cell in (call.offsets, call.weights)
    )
    return ids, offsets, weights
