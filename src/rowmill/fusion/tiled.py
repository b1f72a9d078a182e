"""Scheduling for tiles with the samples in the vectors' lanes, and their sums over the batch."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rowmill.fusion.assembly import Field, FirstRow, RowList, TermTable
from rowmill.fusion.gradient import BatchSum, OuterSum
from rowmill.fusion.graph import BatchTotal, Contracted, Multiplied, Node, Reduced, Window
from rowmill.fusion.schedule import Location, Phase, Schedule, padded, whole_lines
from rowmill.fusion.terms import FormulaBuilder, Operand
from rowmill.kernels.dense import formulas, halves, moves, products
from rowmill.kernels.dense.formulas import Origin, TermUse
from rowmill.kernels.dense.tiles import SAMPLES_PER_UNIT, ZERO_ROW, Geometry

_CACHED_WEIGHTS = 1 << 17  # numbers. More than these are read for several units at a time.
_CACHED_TILES = 1 << 19  # bytes
_MANY_OUTPUTS = 32  # of a product, which reads its rows so often that their order matters
_OUTER_POSITIONS = 8  # that an outer product adds up in registers, at most
_OUTER_WIDTH = 2048  # numbers of one sample that it reads from the spare memory, if it can choose


class SumPlace(NamedTuple):
    """Where a matrix lies among a task's sums, in bytes."""

    start: int
    stride: int


class PairedWeights:
    """The weights that a pass rounds to bfloat16. Each gets a slot, from `first_slot` on."""

    def __init__(self, first_slot: int) -> None:
        self._first_slot = first_slot
        self.records: dict[tuple[int, Window, bool], halves.PairedWeight] = {}

    def slot_for(self, slot: int, window: Window, down: bool) -> int:
        target = self._first_slot + len(self.records)
        new = halves.PairedWeight(slot, 4 * window.offset, target, *window[1:3], down)
        return int(self.records.setdefault((slot, window, down), new).target)


def _summed(node: Node) -> tuple[Node, Window] | None:
    """The tensor that a result adds to, and the part of it."""
    if isinstance(node, OuterSum):
        return node.parameter, node.window
    if isinstance(node, BatchSum | BatchTotal):
        target = node.parameter if isinstance(node, BatchSum) else node
        return target, Window(0, 1, target.size, 0)
    return None


class TiledSchedule(Schedule):
    """`sums` says where each window of a total or of a gradient lies among a task's sums.

    Args:
        paired: where products find their weights in bfloat16, or None to multiply in float32.
    """

    def __init__(
        self,
        phase: Phase,
        geometry: Geometry,
        locations: Mapping[Node, Location],
        noises: Mapping[Node, int],
        paired: PairedWeights | None,
    ) -> None:
        super().__init__(phase, geometry, locations, noises)
        self._paired, self._weights = paired, 0
        self.sums: dict[tuple[Node, Window], SumPlace] = {}
        for node in phase.results:
            if isinstance(node, BatchSum | BatchTotal):
                self._place_sums(node, padding=0)
        self._cleared_size, cleared = self._sums_size, set(self.sums)
        for node in phase.results:
            if isinstance(node, OuterSum):
                self._place_sums(node, padding=products.DOWN - 1)
        self._unwritten = self.sums.keys() - cleared

    def _place_sums(self, node: Node, padding: int) -> None:
        if (key := _summed(node)) is not None and key not in self.sums:
            window, lanes = key[1], self.geometry.lanes
            stride = -(-window.columns // lanes) * lanes * 4
            self.sums[key] = SumPlace(self._sums_size, stride)
            self._sums_size += whole_lines(stride * (window.rows + padding))

    def _group_samples(self, tile_size: int) -> int:
        """Large weights are read less often in large groups, and large tiles stay cached alone."""
        group = SAMPLES_PER_UNIT * min(4, 1 + self._weights // _CACHED_WEIGHTS)
        if self.work < 4 * self._weights:
            return group
        group = SAMPLES_PER_UNIT
        while group > self.geometry.samples:
            if tile_size * group // self.geometry.samples <= _CACHED_TILES:
                break
            group //= 2
        return group

    def _padded(self, index: np.ndarray) -> np.ndarray:
        return index

    def _evaluate(self, formula: FormulaBuilder, use: TermUse, *others: Field) -> None:
        fields = formulas.RowTerms(TermTable(formula.columns()), formula.settings(), *others)
        self._code.add(formulas.evaluate(self.geometry, formula.formula(), use), fields)

    def _store(self, formula: FormulaBuilder, count: int) -> np.ndarray:
        rows = self._code.new_rows(count)
        self._evaluate(formula, TermUse.STORE, count, 0, 0, FirstRow(rows))
        return rows

    def _reduce(self, node: Reduced) -> np.ndarray:
        formula = self._formula(node.sources[0], np.argsort(node.groups, kind="stable"))
        ends = np.cumsum(np.bincount(node.groups, minlength=node.size))
        rows = self._code.new_rows(node.size)
        use = TermUse.MAXIMUM if node.maximum else TermUse.SUM
        self._evaluate(formula, use, node.size, ends, 0, FirstRow(rows))
        return rows

    def _in_pairs(self, given: np.ndarray) -> np.ndarray:
        if given.shape[1] % 2:
            given = np.pad(given, ((0, 0), (0, 1)), constant_values=ZERO_ROW)
        formula = FormulaBuilder(self._operand_for)
        both = [Operand(Origin.ROW, 0, RowList(given.reshape(-1)[half::2])) for half in (0, 1)]
        formula.step(halves.pair, list(map(formula.operand, both)))
        return self._store(formula, given.size // 2).reshape(len(given), -1)

    def _multiply(self, node: Multiplied) -> np.ndarray:
        (source, parameter), window = node.sources, node.window
        given = self.rows(source).reshape(-1, source.shape[-1])
        if node.shape[-1] >= _MANY_OUTPUTS and (self._code.stride_of(given) or 1) % 8 == 0:
            given = self._copy(given)  # rows that lie so far apart would share a few cache sets
        slot, offset, pitch = self._locations[parameter].slot, window.offset, window.pitch
        paired = self._paired if pitch == window.columns else None
        if paired is not None:
            slot, offset = paired.slot_for(slot, window, node.flipped), 0
            given, pitch = self._in_pairs(given), pitch if node.flipped else (pitch + 1) // 2
        output_stride, depth_stride = (4, 4 * pitch) if node.flipped else (4 * pitch, 4)
        (positions, depth), rows = given.shape, self._code.new_rows(node.size, products.PADDING)
        along = np.arange(given.size) % depth * depth_stride
        fields = products.Product(
            slot=slot,
            starts=np.full(positions, 4 * offset),
            positions=positions,
            outputs=node.shape[-1],
            depth=depth,
            depth_at_once=products.depth_at_once(depth_stride),
            output_stride=output_stride,
            steps=TermTable([RowList(given.reshape(-1)), along]),
            target=FirstRow(rows),
        )
        self._code.add(products.multiply(self.geometry, paired is not None), fields)
        self._weights += window.rows * window.columns
        return rows

    def _evenly_spaced(self, node: Node) -> tuple[RowList, int]:
        """The first row of each line along the last dimension, and the distance in such a line."""
        lines = self.rows(node).reshape(-1, node.shape[-1])
        stride = self._code.stride_of(lines)
        if stride is None:
            lines, stride = self._copy(lines), 1
        return RowList(lines[:, 0]), stride * self.geometry.row_bytes

    def _contract(self, node: Contracted) -> np.ndarray:
        left, right = map(self._evenly_spaced, node.sources)
        matrices, downs, acrosses = node.shape
        rows, depth = self._code.new_rows(node.size), node.sources[0].shape[-1]
        fields = products.Contraction(
            matrices, downs, acrosses, depth, *left, *right, FirstRow(rows)
        )
        self._code.add(products.multiply_rows(self.geometry), fields)
        return rows

    def _add_result(self, node: Node) -> None:
        key = _summed(node)
        if key is None:
            super()._add_result(node)
        elif isinstance(node, OuterSum):
            self._outer_sum(node)
        elif isinstance(node, BatchSum | BatchTotal) and len(node.groups):
            formula = self._formula(node.sources[0], np.argsort(node.groups, kind="stable"))
            places, counts = np.unique(node.groups, return_counts=True)
            fields = len(places), np.cumsum(counts), 4 * places, self.sums[key].start
            self._evaluate(formula, TermUse.BATCH_SUM, *fields)
            self.work += 8 * len(node.groups)

    def _outer_sum(self, node: OuterSum) -> None:
        key, geometry = (node.parameter, node.window), self.geometry
        down, across = (self.rows(source).reshape(-1, source.shape[-1]) for source in node.sources)
        self.work += down.size * across.shape[1]
        self._weights += down.shape[1] * across.shape[1]
        down, across = padded(down, products.DOWN), padded(across, geometry.lanes)
        step = min(_OUTER_POSITIONS, max(1, _OUTER_WIDTH // across.shape[1]))
        for first in range(0, len(down), step):
            numbers, others = down[first : first + step], across[first : first + step]
            # An odd number of cache lines puts neighbouring samples in different cache sets.
            pitch = whole_lines(4 * others.size) | 64
            self._spare = max(self._spare, pitch)
            writing = moves.Writing(moves.SPARE, others.size, pitch, RowList(others.reshape(-1)))
            self._code.add(moves.write_samples(geometry), writing)
            rows = numbers.reshape(-1)
            if self._paired is not None:
                singles, rows = rows, self._code.new_rows(len(rows))
                pairing = halves.PairedSamples(RowList(singles), len(rows), FirstRow(rows), pitch)
                self._code.add(halves.pair_samples(geometry), pairing)
            fields = products.Outer(
                rows=RowList(rows),
                positions=len(numbers),
                count=down.shape[1],
                vectors=across.shape[1] // geometry.lanes,
                pitch=pitch,
                start=self.sums[key].start,
                overwrites=key in self._unwritten,
            )
            self._code.add(products.add_outer(geometry, self._paired is not None), fields)
            self._unwritten.discard(key)
