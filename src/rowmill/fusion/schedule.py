"""From a graph to the instructions of one launch: the rows of each value, and how they are filled.

This file has what both forms of tile share. `tiled` and `single` have the rest.
"""

import abc
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rowmill.fusion import graph, terms
from rowmill.fusion.assembly import Assembler, FirstRow, RowList
from rowmill.fusion.graph import (
    BatchSize,
    Checked,
    Contracted,
    Given,
    Mapped,
    Multiplied,
    Node,
    Noise,
    Reduced,
    Scalar,
    Taken,
)
from rowmill.fusion.terms import FormulaBuilder, Operand
from rowmill.kernels.dense import moves
from rowmill.kernels.dense.formulas import Origin
from rowmill.kernels.dense.tiles import ZERO_ROW, Geometry, ProgramHeader

_NOISE_SPACING = 0x2545F491  # between the numbers that pick two nodes' noise


class Location(NamedTuple):
    """Where a node's elements begin, among a call's tensors. Distances are in bytes."""

    slot: int
    offset: int = 0
    pitch: int = 0  # between tiles, for rows that are kept from one launch to another


class Written(Node):
    """Writes the source to the tensor in `slot`, which has a row for each sample if `sampled`."""

    def __init__(self, source: Node, slot: int, sampled: bool) -> None:
        super().__init__((), [source])
        self.slot, self.sampled = slot, sampled


class Phase(NamedTuple):
    """The part of a pass that one launch computes.

    Attributes:
        results: `Written`, `BatchTotal`, `BatchSum` and `OuterSum` nodes. A phase that runs once
            may also have other shared nodes, whose values it leaves for later launches.
        known: the shared values and the kept rows that earlier launches left for it.
        saved: the nodes whose rows it keeps for later launches.
        runs_once: whether it has only shared values, which one sample can compute for all.
    """

    results: Sequence[Node]
    known: set[Node]
    saved: set[Node]
    runs_once: bool = False


def is_product_or_sum(node: Node) -> bool:
    return isinstance(node, Multiplied | Contracted | Reduced)


class Schedule(abc.ABC):
    """The instructions of a phase. After `build`, `words` is a program for `run_tiles`.

    Args:
        locations: those of the givens, the constants, the totals and the kept rows.
        noises: a number for each `Noise`, the same in forward and backward.
    """

    def __init__(
        self,
        phase: Phase,
        geometry: Geometry,
        locations: Mapping[Node, Location],
        noises: Mapping[Node, int],
    ) -> None:
        self.phase, self.geometry = phase, geometry
        self._locations, self._noises = locations, noises
        self._code, self._rows = Assembler(geometry), dict[Node, np.ndarray]()
        self._spare = 0  # bytes for each sample
        self._sums_size = self._cleared_size = 0
        self.work = 0  # for each sample, in units of a multiplication within a product

    @abc.abstractmethod
    def _store(self, formula: FormulaBuilder, count: int) -> np.ndarray:
        """Give rows to the terms of a formula, whose operands were taken at `self._padded`."""

    @abc.abstractmethod
    def _padded(self, index: np.ndarray) -> np.ndarray:
        """The index with as many terms as a formula's table must have."""

    @abc.abstractmethod
    def _reduce(self, node: Reduced) -> np.ndarray: ...

    @abc.abstractmethod
    def _multiply(self, node: Multiplied) -> np.ndarray: ...

    @abc.abstractmethod
    def _contract(self, node: Contracted) -> np.ndarray: ...

    @abc.abstractmethod
    def _group_samples(self, tile_size: int) -> int:
        """How many samples go through each instruction together."""

    def build(self) -> None:
        results, known = set(self.phase.results), self.phase.known
        nodes = graph.ancestors(results, known)
        stored = terms.choose_stored(nodes, known)
        for node in nodes:
            if node in results:
                self._add_result(node)
            elif node not in known and (node in stored or is_product_or_sum(node)):
                self.rows(node)
        instructions, tile_size = self._code.finish()
        group = self._group_samples(tile_size)
        spare_start = whole_lines(tile_size * group // self.geometry.samples)
        self.header = ProgramHeader(
            instructions=len(instructions),
            tile_size=tile_size,
            group_samples=group,
            runs_once=self.phase.runs_once,
            spare_start=spare_start,
            memory_size=spare_start + whole_lines(self._spare * group),
            sums_size=self._sums_size,
            cleared_size=self._cleared_size,
        )
        self.words = array("q", [*self.header, *instructions])

    def _add_result(self, node: Node) -> None:
        rows = self.rows(node.sources[0] if isinstance(node, Written) else node)
        slot, offset, _ = (
            Location(node.slot) if isinstance(node, Written) else self._locations[node]
        )
        if node.sampled:
            fields = moves.Writing(slot, len(rows), 4 * len(rows), RowList(rows))
            self._code.add(moves.write_samples(self.geometry), fields)
        else:
            shared = moves.SharedWriting(slot, offset, len(rows), RowList(rows))
            self._code.add(moves.write_shared(self.geometry), shared)
        self.work += 16 * len(rows)

    def _is_in_tensor(self, node: Node) -> bool:
        """Whether a shared node's values lie in memory, where formulas can read them."""
        is_left = node in self.phase.known and not self._locations[node].pitch
        return not node.sampled and (is_left or isinstance(node, Given | graph.Constant))

    def rows(self, node: Node) -> np.ndarray:
        """The row of each element. The instructions that fill them are added on first use."""
        if node in self._rows:
            return self._rows[node]
        restores = node in self.phase.known and not self._is_in_tensor(node)
        rows = self._rows[node] = (
            self._code.new_rows(node.size) if restores else self._compute(node)
        )
        if node.size and (restores or node in self.phase.saved):
            size = node.size * self.geometry.row_bytes
            fields = moves.Keeping(FirstRow(rows), size, *self._locations[node])
            self._code.add(moves.keep_rows(self.geometry, restores), fields)
        return rows

    def _compute(self, node: Node) -> np.ndarray:
        if not node.size:
            return np.zeros(0, np.int64)
        if isinstance(node, Taken):
            return np.concatenate([*map(self.rows, node.sources), [ZERO_ROW]])[node.index]
        if isinstance(node, Multiplied):
            self.work += node.size * node.sources[0].shape[-1]
            return self._multiply(node)
        if isinstance(node, Contracted):
            self.work += node.size * node.sources[0].shape[-1]
            return self._contract(node)
        if isinstance(node, Reduced):
            self.work += 4 * len(node.groups)
            return self._reduce(node)
        if isinstance(node, Checked):
            rows = self.rows(node.sources[0])
            check = moves.IndexCheck(RowList(rows), len(rows), node.limit)
            self._code.add(moves.check_indices(self.geometry), check)
            return rows
        self.work += 16 * node.size
        if isinstance(node, Given) and node.sampled:
            rows = self._code.new_rows(node.size)
            reading = moves.Reading(self._locations[node].slot, node.size, FirstRow(rows))
            self._code.add(moves.read_samples(self.geometry), reading)
            return rows
        return self._store(self._formula(node, self._padded(np.arange(node.size))), node.size)

    def _operand_for(self, node: Node, index: np.ndarray) -> Operand | None:
        if isinstance(node, Scalar):
            with np.errstate(over="ignore"):
                return Operand(Origin.NUMBER, int(np.float32(node.value).view(np.int32)))
        if isinstance(node, BatchSize):
            return Operand(Origin.BATCH_SIZE)
        if isinstance(node, Noise):
            return Operand(Origin.NOISE, 0, index + self._noises[node] * _NOISE_SPACING)
        if self._is_in_tensor(node):
            slot, offset, _ = self._locations[node]
            return Operand(Origin.SHARED, slot, offset + index * 4)
        if isinstance(node, Mapped) and node not in self._rows:
            return None
        return Operand(Origin.ROW, 0, RowList(self.rows(node)[index]))

    def _formula(self, node: Node, index: np.ndarray) -> FormulaBuilder:
        formula = FormulaBuilder(self._operand_for)
        formula.value(node, index)
        return formula

    def _copy(self, rows: np.ndarray) -> np.ndarray:
        """Adjacent rows with the same values, in an array of the same shape."""
        formula = FormulaBuilder(self._operand_for)
        formula.operand(Operand(Origin.ROW, 0, RowList(self._padded(rows.reshape(-1)))))
        return self._store(formula, rows.size).reshape(rows.shape)


def whole_lines(size: int) -> int:
    """A number of bytes, rounded up to whole cache lines."""
    return -(-size // 64) * 64


def padded(rows: np.ndarray, multiple: int) -> np.ndarray:
    """The rows, with their last dimension filled up to a multiple by repeating its end."""
    length = rows.shape[-1]
    if length % multiple == 0:
        return rows
    return rows[..., np.minimum(np.arange(length + -length % multiple), length - 1)]
