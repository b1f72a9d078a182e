"""From a graph to instructions: which values get rows of their own, and how each is computed."""

from array import array
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rowmill.fusion import graph
from rowmill.fusion.assembly import Assembler, FirstRow, RowList, Stretches, TermTable
from rowmill.fusion.gradient import BatchSum, OuterSum
from rowmill.fusion.graph import Given, Mapped, Multiplied, Node, Noise, Reduced, Scalar, Taken
from rowmill.kernels.dense import formulas, halves, moves, products
from rowmill.kernels.dense.formulas import Formula, Gathering, Origin
from rowmill.kernels.dense.products import DOWN
from rowmill.kernels.dense.tiles import (
    SAMPLES_PER_UNIT,
    ZERO_ROW,
    Geometry,
    ProgramHeader,
    SumRecord,
)

_LONGEST_FORMULA = (
    16  # operands and steps. Longer ones run out of registers, and are seldom shared.
)
_CACHED_WEIGHTS = 1 << 17  # numbers. More than these are read for several units at a time.
_NOISE_SPACING = 0x2545F491  # between the numbers that pick two nodes' noise


class Written(Node):
    """Writes the source to the tensor in `slot`."""

    def __init__(self, source: Node, slot: int) -> None:
        super().__init__((), [source])
        self.slot = slot


def _is_plain(node: Node) -> bool:
    """Whether a `Taken` just picks from one source, which then need not have rows."""
    return isinstance(node, Taken) and len(node.sources) == 1 and (node.index >= 0).all().item()


def _choose_stored(nodes: Sequence[Node], known: Collection[Node]) -> set[Node]:
    """The computed nodes that get rows. Any other is part of the formulas that read it."""
    stored = {node for node in nodes if isinstance(node, Reduced | Multiplied) or node in known}
    reads: Counter[Node] = Counter()
    for node in nodes:
        if isinstance(node, Taken) or node in known:
            continue
        for source in set(node.sources):
            bases = source.sources if isinstance(source, Taken) else (source,)
            joined = isinstance(source, Taken) and not _is_plain(source)
            if joined or not isinstance(node, Mapped | Reduced | BatchSum):
                stored.update(base for base in bases if isinstance(base, Mapped))
            else:
                reads[bases[0]] += source.size
    lengths: dict[Node, int] = {}
    for node in nodes:
        length = 1
        if _is_plain(node):
            length = lengths[node.sources[0]]
        elif isinstance(node, Mapped) and node not in stored:
            length += sum(lengths[source] for source in set(node.sources))
            if reads[node] > node.size or length > _LONGEST_FORMULA:
                stored.add(node)
        lengths[node] = 1 if node in stored else length
    return stored


class _FormulaBuilder:
    """Writes a node's elements as a formula on stored rows, shared tensors, numbers and noise."""

    def __init__(self, schedule: "Schedule") -> None:
        self._schedule = schedule
        self.origins: list[Origin] = []
        self.settings, self.columns = array("q"), list[Any]()
        self._steps: list[tuple[Any, list[int]]] = []
        self._seen: dict[tuple[Node, bytes], int] = {}

    def operand(self, origin: Origin, setting: int = 0, column: Any = None) -> int:
        self.origins.append(origin)
        self.settings.append(setting)
        self.columns += [] if column is None else [column]
        return len(self.origins) - 1

    def step(self, function: Any, arguments: list[int]) -> int:
        """Steps are numbered from -1 down, until the number of operands is known."""
        self._steps.append((function, arguments))
        return -len(self._steps)

    def value(self, node: Node, index: np.ndarray) -> int:
        key = node, b"" if isinstance(node, Scalar) else index.tobytes()
        if key not in self._seen:
            self._seen[key] = self._new_value(node, index)
        return self._seen[key]

    def _new_value(self, node: Node, index: np.ndarray) -> int:
        schedule = self._schedule
        if isinstance(node, Scalar):
            return self.operand(Origin.NUMBER, int(np.float32(node.value).view(np.int32)))
        if isinstance(node, Noise):
            numbers = index + schedule.noises[node] * _NOISE_SPACING
            return self.operand(Origin.NOISE, 0, numbers)
        if isinstance(node, Given) and not node.sampled:
            return self.operand(Origin.SHARED, schedule.slots[node], index * 4)
        if isinstance(node, Taken) and _is_plain(node):
            return self.value(node.sources[0], node.index[index])
        if isinstance(node, Mapped) and not schedule.has_rows(node):
            return self.step(node.primitive.emit, [self.value(s, index) for s in node.sources])
        return self.operand(Origin.ROW, 0, RowList(schedule.rows(node)[index]))

    def formula(self) -> Formula:
        count = len(self.origins)
        steps = tuple(
            (function, tuple(a if a >= 0 else count - 1 - a for a in arguments))
            for function, arguments in self._steps
        )
        return Formula(tuple(self.origins), steps)


class Schedule:
    """The instructions that compute `results`, ready for `run_tiles`.

    Args:
        results: `Written`, `BatchSum` and `OuterSum` nodes.
        slots: where each `Given` is among a call's tensors, and `free_slot` the first one after
            all of those and the results'.
        noises: a number for each `Noise`, the same in forward and backward.
        kept: where some forward nodes lie among a tile's kept rows. They are saved there, or read
            from there if this schedule `restores`.
    """

    def __init__(
        self,
        results: Sequence[Node],
        geometry: Geometry,
        *,
        slots: Mapping[Node, int],
        free_slot: int,
        noises: Mapping[Node, int],
        kept: Mapping[Node, int],
        restores: bool,
        in_halves: bool,
    ) -> None:
        self.geometry, self.slots, self.noises = geometry, slots, noises
        self._kept, self._restores, self._in_halves = kept, restores, in_halves
        self._free_slot, self._code = free_slot, Assembler(geometry)
        self._rows: dict[Node, np.ndarray] = {}
        self._spare = self._sums_size = self._weights = 0
        self.work = 0  # for each sample, in units of a multiplication within a product
        self.sums: dict[Node, SumRecord] = {}  # the slots are still to be filled in
        self.paired: dict[tuple[Node, bool], halves.PairedWeight] = {}

        known = kept if restores else ()
        nodes = graph.ancestors(results, known)
        stored = _choose_stored(nodes, known)
        matrices = dict.fromkeys(node.parameter for node in results if isinstance(node, OuterSum))
        for node in results:
            if isinstance(node, BatchSum) and node.parameter not in self.sums:
                self._place_sums(node.parameter, node.parameter in matrices)
        self._cleared_size = self._sums_size
        self._unwritten = [matrix for matrix in matrices if matrix not in self.sums]
        for matrix in self._unwritten:
            self._place_sums(matrix, as_matrix=True)
        for node in nodes:
            if isinstance(node, Written):
                self._write(self.rows(node.sources[0]), node.slot)
            elif isinstance(node, BatchSum):
                self._batch_sum(node)
            elif isinstance(node, OuterSum):
                self._outer_sum(node)
            elif node in stored and node not in known:
                self.rows(node)
        self._finish()

    def _finish(self) -> None:
        instructions, tile_size = self._code.finish()
        group = self.geometry.samples
        if group > 1:
            group = SAMPLES_PER_UNIT * min(4, 1 + self._weights // _CACHED_WEIGHTS)
        spare_start = -(-tile_size * group // self.geometry.samples // 64) * 64
        self.header = ProgramHeader(
            instructions=len(instructions),
            tile_size=tile_size,
            group_samples=group,
            spare_start=spare_start,
            memory_size=spare_start + -(-4 * self._spare * group // 64) * 64,
            kept_size=sum(node.size for node in self._kept) * self.geometry.row_bytes,
            sums_size=self._sums_size,
            cleared_size=self._cleared_size,
        )
        self.words = array("q", [*self.header, *instructions])

    def has_rows(self, node: Node) -> bool:
        return node in self._rows or (self._restores and node in self._kept)

    def rows(self, node: Node) -> np.ndarray:
        """The row of each element. The instructions that fill them are added on first use."""
        if node not in self._rows:
            restored = self._restores and node in self._kept
            rows = self._code.new_rows(node.size) if restored else self._compute(node)
            self._rows[node] = rows
            if node in self._kept and node.size:
                size = self.geometry.row_bytes
                fields = moves.Keeping(FirstRow(rows), self._kept[node] * size, node.size * size)
                self._code.add(moves.keep_rows(self.geometry, restored), fields)
        return self._rows[node]

    def _compute(self, node: Node) -> np.ndarray:
        if not node.size:
            return np.zeros(0, np.int64)
        if isinstance(node, Taken):
            return np.concatenate([*map(self.rows, node.sources), [ZERO_ROW]])[node.index]
        if isinstance(node, Multiplied):
            return self._multiply(node)
        rows = self._code.new_rows(node.size)
        if isinstance(node, Given) and node.sampled:
            reading = moves.read_samples(self.geometry, isinstance(node, OutputGradient))
            self._code.add(reading, moves.Reading(self.slots[node], node.size, FirstRow(rows)))
            self.work += 16 * node.size
        elif isinstance(node, Reduced):
            ends = np.cumsum(np.bincount(node.groups, minlength=node.size))
            formula = _FormulaBuilder(self)
            formula.value(node.sources[0], np.argsort(node.groups, kind="stable"))
            gathering = Gathering.MAXIMUM if node.maximum else Gathering.SUM
            self._evaluate(formula, gathering, node.size, ends, FirstRow(rows))
            self.work += 4 * len(node.groups)
        else:
            formula = _FormulaBuilder(self)
            formula.value(node, np.arange(node.size))
            self._evaluate(formula, Gathering.EACH, node.size, 0, FirstRow(rows))
        return rows

    def _evaluate(
        self, formula: _FormulaBuilder, gathering: Gathering, count: int, places: Any, target: Any
    ) -> None:
        table = TermTable(formula.columns)
        terms = places[-1] if gathering in (Gathering.SUM, Gathering.MAXIMUM) else count
        stretches = self._stretches(table, terms)
        fields = formulas.Terms(count, table, stretches, formula.settings, places, target)
        self._code.add(formulas.evaluate(self.geometry, formula.formula(), gathering), fields)
        self.work += 4 * count * len(formula.origins)

    def _stretches(self, table: TermTable, lines: int) -> Stretches | int:
        return Stretches(table, lines) if self.geometry.samples == 1 else 0

    def _write(self, rows: np.ndarray, slot: int) -> None:
        fields = moves.Writing(slot, len(rows), RowList(rows))
        self._code.add(moves.write_samples(self.geometry), fields)
        self.work += 16 * len(rows)

    def _in_pairs(self, rows: np.ndarray) -> np.ndarray:
        padded, formula = _padded(rows, 2), _FormulaBuilder(self)
        both = [formula.operand(Origin.ROW, 0, RowList(padded[half::2])) for half in (0, 1)]
        formula.step(halves.pair, both)
        pairs = self._code.new_rows(len(padded) // 2)
        self._evaluate(formula, Gathering.EACH, len(pairs), 0, FirstRow(pairs))
        return pairs

    def _multiply(self, node: Multiplied) -> np.ndarray:
        (source, matrix), outputs = node.sources, node.shape[-1]
        slot, width, single = self.slots[matrix], matrix.shape[1], self.geometry.samples == 1
        in_halves = self._in_halves and not single
        if in_halves:
            paired = halves.PairedWeight(
                slot, self._free_slot + len(self.paired), matrix.shape[0], width, node.flipped
            )
            slot = self.paired.setdefault((matrix, node.flipped), paired).target
            width = width if node.flipped else (width + 1) // 2
        strides = (4, 4 * width) if node.flipped else (4 * width, 4)
        if single:
            routine = products.multiply_one(self.geometry)
            self._spare = max(self._spare, source.shape[-1])
        else:
            routine = products.multiply(self.geometry, in_halves)
        # Each product's padding is overwritten by the next one's results.
        given, rows = self.rows(source), self._code.new_rows(node.size, padding=products.PADDING)
        for part, target in zip(
            given.reshape(-1, source.shape[-1]), rows.reshape(-1, outputs), strict=True
        ):
            part = self._in_pairs(part) if in_halves else part
            steps = TermTable([RowList(part), np.arange(len(part)) * strides[1]])
            stretches = self._stretches(TermTable([RowList(part)]), len(part))
            fields = products.Product(
                slot, outputs, len(part), *strides, steps, stretches, FirstRow(target)
            )
            self._code.add(routine, fields)
        self.work += source.size * outputs
        self._weights += matrix.size
        return rows

    def _place_sums(self, parameter: Node, as_matrix: bool) -> None:
        rows, columns = parameter.shape if as_matrix else (1, parameter.size)
        stride = -(-columns // self.geometry.lanes) * self.geometry.lanes * 4
        self.sums[parameter] = SumRecord(None, self._sums_size, rows, columns, stride)
        self._sums_size += -(-stride * (rows + (DOWN - 1) * as_matrix) // 64) * 64

    def _batch_sum(self, node: BatchSum) -> None:
        place, formula = self.sums[node.parameter], _FormulaBuilder(self)
        rows, columns = np.divmod(node.groups, max(place.columns, 1))
        formula.value(node.sources[0], np.arange(len(node.groups)))
        places = rows * place.stride + columns * 4
        self._evaluate(formula, Gathering.BATCH_SUM, len(places), places, place.start)

    def _outer_sum(self, node: OuterSum) -> None:
        place, geometry = self.sums[node.parameter], self.geometry
        down, across = (self.rows(source).reshape(-1, source.shape[-1]) for source in node.sources)
        vectors = place.stride // (4 * geometry.lanes)
        self._spare = max(self._spare, place.stride // 4)
        for numbers, others in zip(down, across, strict=True):
            self._write(_padded(others, geometry.lanes), moves.SPARE)
            if self._in_halves:
                pairs = self._code.new_rows(place.rows)
                paired = halves.PairedSamples(
                    RowList(numbers), len(pairs), FirstRow(pairs), vectors
                )
                self._code.add(halves.pair_samples(geometry), paired)
                numbers = pairs
            if overwrites := node.parameter in self._unwritten:
                self._unwritten.remove(node.parameter)
            rows = RowList(_padded(numbers, DOWN))
            fields = products.Outer(rows, place.rows, vectors, place.start, overwrites)
            self._code.add(products.add_outer(geometry, self._in_halves), fields)
        self.work += down.size * place.columns
        self._weights += node.parameter.size


class OutputGradient(Given):
    """The gradient of an output, which is zero in the lanes past the end of the batch."""

    def __init__(self, output: Node) -> None:
        super().__init__(output.shape, sampled=True, needs_gradient=False)


def _padded(rows: np.ndarray, multiple: int) -> np.ndarray:
    return np.append(rows, np.full(-len(rows) % multiple, ZERO_ROW))
