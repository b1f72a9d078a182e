"""A forward or backward pass as launches.

No sample can go past a sum over the batch until all have reached it. So a pass is cut into
*phases*: each ends with its totals, and keeps the rows that later phases would find costly to
compute again. Most passes are a single phase.
"""

from array import array
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from rowmill.fusion import graph
from rowmill.fusion.graph import BatchTotal, Mapped, Node, Taken
from rowmill.fusion.schedule import (
    Location,
    Phase,
    Schedule,
    Written,
    is_product_or_sum,
    whole_lines,
)
from rowmill.fusion.single import SingleSchedule
from rowmill.fusion.tiled import PairedWeights, TiledSchedule
from rowmill.kernels.dense import halves, tiles
from rowmill.kernels.dense.tiles import SAMPLES_PER_UNIT, Geometry, SumRecord
from rowmill.kernels.jit.launch import Launch, address_of, task_count, threads

_WORK_PER_LINE = 256  # multiplications in the time that it takes to move a cache line
_MOST_PARTS, _PARTS_BYTES = 32, 64 << 20  # of the partial sums over the batch


class CallMemory(Protocol):
    """Gives the addresses of memory that lasts for one call."""

    def allocate(self, size: int, /) -> int: ...

    def table(self, words: list[int], /) -> int:
        """The address of a copy of these int64s."""


def _shared_formulas(nodes: Sequence[Node], known: Collection[Node]) -> set[Node]:
    """The nodes that follow element by element from totals, parameters and numbers alone."""
    found = set[Node]()
    for node in nodes:
        if node.sampled or is_product_or_sum(node):
            continue
        is_formula = isinstance(node, Mapped | Taken | Written) and found.issuperset(node.sources)
        if is_formula or isinstance(node, BatchTotal) or node in known or not node.sources:
            found.add(node)
    return found


def cut(results: Sequence[Node], known: Collection[Node] = ()) -> list[Phase]:
    """Each result and total goes to the first phase that has all the totals that it needs."""
    nodes, ready, totals = graph.ancestors(results, known), dict[Node, int](), []
    for node in nodes:
        ready[node] = 0 if node in known else max(map(ready.__getitem__, node.sources), default=0)
        if isinstance(node, BatchTotal) and node not in known:
            ready[node] += 1
            totals.append(node)
    # Arithmetic on the totals, such as BatchNorm's square roots, is not repeated in each tile.
    shared = _shared_formulas(nodes, known) if totals else set()
    once = {node for node in shared if isinstance(node, Mapped | Written)}
    phases, makers = list[Phase](), dict[Node, Phase]()
    available = set(known)
    for number in range(max(ready.values(), default=-1) + 1):
        own = [node for node in results if ready[node] == number]
        own += [node for node in totals if ready[node] == number + 1]
        first = [
            n for n in graph.ancestors(own, available | once) if n in once and n not in available
        ]
        for part, runs_once in ((first, True), ([n for n in own if n not in once], False)):
            if not part:
                continue
            nodes = graph.ancestors(part, available)
            phases.append(phase := Phase(part, available.intersection(nodes), set(), runs_once))
            for node in phase.known & makers.keys():
                makers[node].saved.add(node)
            for node in nodes:
                if is_product_or_sum(node) and node not in available:
                    makers[node] = phase
            available.update(makers, part)
    return phases


class _Sweep:
    """The launches of one phase: the tiles, and then the adding of their partial sums."""

    def __init__(self, schedule: Schedule, records: Sequence[SumRecord]) -> None:
        self._schedule, self._header, self._count = schedule, schedule.header, len(records)
        self._records = array("q", [word for record in records for word in record])
        # Records that add to one tensor may overlap, so one task takes them all in turn.
        self._adds = any(record.adds for record in records)
        self._run_tiles = tiles.run_tiles(schedule.geometry).prepare

    def tasks(self, batch: int) -> int:
        units = -(-batch // SAMPLES_PER_UNIT)
        if self._count:  # The tasks decide how sums are rounded, so they must not follow threads.
            most = min(_MOST_PARTS, max(4, _PARTS_BYTES // (self._header.sums_size + 1)))
            return min(max(units, 1), max(4, units // 4), most)
        groups = min(units, -(-batch // self._header.group_samples))
        if groups < 2 or self._header.runs_once:
            return 1
        return min(groups, task_count(batch * self._schedule.work // _WORK_PER_LINE))

    def launches(
        self, tasks: int, batch: int, tensors: int, memory: int, sums: int, seed: int
    ) -> Launch:
        program = address_of(self._schedule.words)
        launches = self._run_tiles(tasks, program, batch, tensors, memory, sums, seed)
        if not self._count:
            return launches
        size = self._header.sums_size
        adding = tiles.add_sums(self._schedule.geometry).prepare
        count = 1 if self._adds else task_count(size * tasks // 128)
        records = address_of(self._records)
        return launches + adding(count, records, self._count, sums, size, tasks, tensors)


class Pass:
    """The scheduled phases of a pass.

    Args:
        locations: those of the nodes that the phases read, but do not compute.
        gradients: the slot for each parameter's gradient.
        own_slot: that of the memory for this pass's shared values and kept rows.
        paired_slot: the first slot for weights in bfloat16, or None to multiply in float32.

    Attributes:
        kept: the locations of this pass's shared values and kept rows.
        partial: the parameters whose gradients the launches add to, so they must start as zeros.
    """

    def __init__(
        self,
        phases: Sequence[Phase],
        geometry: Geometry,
        *,
        locations: Mapping[Node, Location],
        noises: Mapping[Node, int],
        gradients: Mapping[Node, int],
        own_slot: int,
        paired_slot: int | None,
    ) -> None:
        self._geometry = geometry
        self._place_kept(phases, own_slot)
        locations = {**locations, **self.kept}
        paired = None if paired_slot is None else PairedWeights(paired_slot)
        schedules: list[Schedule] = []
        for phase in phases:
            if geometry.samples == 1 or phase.runs_once:
                single = geometry._replace(samples=1)
                schedules.append(SingleSchedule(phase, single, locations, noises))
            else:
                schedules.append(TiledSchedule(phase, geometry, locations, noises, paired))
            schedules[-1].build()

        sums = [own.sums if isinstance(own, TiledSchedule) else {} for own in schedules]
        windows = [key for own in sums for key in own]
        counts = Counter(node for node, _ in windows)
        self.partial = {n for n, w in windows if counts[n] > 1 or w.rows * w.columns < n.size}
        self._sweeps = []
        for schedule, own in zip(schedules, sums, strict=True):
            records = []
            for (node, window), (start, stride) in own.items():
                slot, offset, _ = self.kept.get(node) or Location(gradients[node])
                target = slot, offset + 4 * window.offset, 4 * window.pitch, node in self.partial
                records.append(SumRecord(start, window.rows, window.columns, stride, *target))
            self._sweeps.append(_Sweep(schedule, records))
        self._memory_size = max((own.header.memory_size for own in schedules), default=0)
        self._sums_sizes = [own.header.sums_size for own in schedules]

        weights = list(paired.records.values()) if paired else []
        self._paired = array("q", [word for record in weights for word in record])
        self._pair_sizes = [2 * (weight.rows + 1) * (weight.columns + 1) for weight in weights]

    def _place_kept(self, phases: Sequence[Phase], slot: int) -> None:
        """The memory begins with the shared values, and goes on with each tile's kept rows."""
        shared = [
            n for phase in phases for n in phase.results if isinstance(n, BatchTotal | Mapped)
        ]
        saved = sorted((n for phase in phases for n in phase.saved), key=lambda node: node.order)
        *starts, end = graph.starts_of(shared)
        self.kept: dict[Node, Location] = {
            node: Location(slot, 4 * start) for node, start in zip(shared, starts, strict=True)
        }
        self._shared_size, row_bytes = whole_lines(4 * end), self._geometry.row_bytes
        *starts, end = graph.starts_of(saved)
        self._tile_size = end * row_bytes
        for node, start in zip(saved, starts, strict=True):
            self.kept[node] = Location(slot, self._shared_size + start * row_bytes, self._tile_size)

    def kept_size(self, batch: int) -> int:
        """The size in bytes of the memory in the pass's own slot."""
        return self._shared_size + self._tile_size * -(-batch // self._geometry.samples)

    def launches(self, memory: CallMemory, addresses: list[int], batch: int, seed: int) -> Launch:
        """`addresses` has one for each slot before those of the weights in bfloat16."""
        launches = []
        if self._pair_sizes:
            tensors = memory.table(addresses + list(map(memory.allocate, self._pair_sizes)))
            pairing = halves.pair_weights(self._geometry).prepare
            count, records = task_count(sum(self._pair_sizes) // 32), address_of(self._paired)
            launches.append(pairing(count, records, len(self._pair_sizes), tensors))
        else:
            tensors = memory.table(addresses)
        tasks = [sweep.tasks(batch) for sweep in self._sweeps]
        work = memory.allocate(self._memory_size * min(max(tasks, default=1), threads()))
        sums_size = max(map(int.__mul__, tasks, self._sums_sizes), default=0)
        sums = memory.allocate(sums_size) if sums_size else 0
        for sweep, count in zip(self._sweeps, tasks, strict=True):
            launches.append(sweep.launches(count, batch, tensors, work, sums, seed))
        return b"".join(launches)
