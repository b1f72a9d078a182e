"""Scheduling for a tile of one sample, whose vectors lie along that sample's own values."""

import numpy as np

from rowmill.fusion.assembly import FirstRow, RowList, TermTable, VectorTable
from rowmill.fusion.graph import Contracted, Multiplied, Reduced
from rowmill.fusion.schedule import Schedule, padded
from rowmill.fusion.terms import FormulaBuilder
from rowmill.kernels.dense import formulas, products
from rowmill.kernels.dense.formulas import TermUse
from rowmill.kernels.dense.tiles import Geometry


class SingleSchedule(Schedule):
    """It takes the phases that have no noise and no sums over the batch."""

    def _group_samples(self, tile_size: int) -> int:
        return 1

    def _padded(self, index: np.ndarray) -> np.ndarray:
        return padded(index, self.geometry.lanes)

    def _evaluate(
        self, formula: FormulaBuilder, use: TermUse, count: int, lines: int, length: int
    ) -> np.ndarray:
        lanes = self.geometry.lanes
        rows, runs = self._code.new_rows(count, lanes), count if length else -(-count // lanes)
        table = VectorTable(formula.columns())
        fields = formulas.VectorTerms(
            table, formula.settings(), runs, lines, length, FirstRow(rows)
        )
        self._code.add(formulas.evaluate_one(self.geometry, formula.formula(), use), fields)
        return rows

    def _store(self, formula: FormulaBuilder, count: int) -> np.ndarray:
        return self._evaluate(formula, TermUse.STORE, count, 1, 0)

    def _reduce(self, node: Reduced) -> np.ndarray:
        """The vectors lie along the terms of a result, or across several results."""
        lanes = self.geometry.lanes
        terms = np.argsort(node.groups, kind="stable").reshape(node.size, -1)
        length = terms.shape[1]
        if length >= lanes and (node.size < lanes or terms[0, 1] - terms[0, 0] == 1):
            index, lines = padded(terms, lanes), -(-length // lanes)
        else:
            index = padded(terms.T, lanes).reshape(length, -1, lanes).swapaxes(0, 1)
            lines, length = length, 0
        formula = self._formula(node.sources[0], index.reshape(-1))
        use = TermUse.MAXIMUM if node.maximum else TermUse.SUM
        return self._evaluate(formula, use, node.size, lines, length)

    def _multiply(self, node: Multiplied) -> np.ndarray:
        (source, parameter), window, outputs = node.sources, node.window, node.shape[-1]
        given, slot = self.rows(source).reshape(-1, source.shape[-1]), self._locations[parameter][0]
        strides = (4, 4 * window.pitch) if node.flipped else (4 * window.pitch, 4)
        if len(given) >= self.geometry.lanes:
            start = np.array([4 * window.offset])
            return self._in_blocks(slot, start, outputs, strides, given[None])[0].T.reshape(-1)
        if self._code.stride_of(given) != 1:
            given = self._copy(given)
        # Each position's padding is overwritten by the next one's results.
        rows = self._code.new_rows(node.size, products.PADDING)
        for part, target in zip(given, rows.reshape(-1, outputs), strict=True):
            fields = products.VectorProduct(
                slot,
                4 * window.offset,
                outputs,
                len(part),
                *strides,
                *map(FirstRow, (part, target)),
            )
            self._code.add(products.multiply_one(self.geometry), fields)
        return rows

    def _contract(self, node: Contracted) -> np.ndarray:
        left, right = (self.rows(source).reshape(source.shape) for source in node.sources)
        swaps = right.shape[1] < min(left.shape[1], self.geometry.lanes)
        if swaps:
            left, right = right, left
        strides = self._strides_of(left)
        if strides is None:
            left, strides = self._copy(left), (4 * left.shape[2], 4)
        rows = self._in_blocks(products.OWN_TILE, left[:, 0, 0], left.shape[1], strides, right)
        return (rows.swapaxes(1, 2) if swaps else rows).reshape(-1)

    def _strides_of(self, matrices: np.ndarray) -> tuple[int, int] | None:
        """The distances in bytes down and across these matrices, if they are always the same."""
        down = self._code.stride_of(matrices[:, :, 0])
        across = self._code.stride_of(matrices.reshape(-1, matrices.shape[2]))
        return None if down is None or across is None else (4 * down, 4 * across)

    def _in_blocks(
        self,
        slot: int,
        starts: np.ndarray,
        outputs: int,
        strides: tuple[int, int],
        given: np.ndarray,
    ) -> np.ndarray:
        """Multiply weights [g, outputs, k] by rows [g, n, k], with the vectors along n.

        `starts` has the first row of each weight in the tile, or else its distance in the tensor.
        The result has the rows of [g, outputs, n].
        """
        (matrices, count, depth), width = given.shape, 2 * self.geometry.lanes
        lines = padded(given.swapaxes(1, 2), width).reshape(matrices, depth, -1, width)
        blocks: np.ndarray = lines.swapaxes(1, 2).reshape(-1, width)
        if self._code.stride_of(blocks) != 1:
            blocks = self._copy(blocks)
        positions = len(blocks) // depth
        rows = self._code.new_rows(positions * outputs * width, products.PADDING * width)
        starts = starts.repeat(positions // matrices)
        fields = products.Product(
            slot=slot,
            starts=RowList(starts) if slot == products.OWN_TILE else starts,
            positions=positions,
            outputs=outputs,
            depth=depth,
            depth_at_once=products.depth_at_once(strides[1]),
            output_stride=strides[0],
            steps=TermTable([RowList(blocks[:, 0]), np.arange(len(blocks)) % depth * strides[1]]),
            target=FirstRow(rows),
        )
        self._code.add(products.multiply(Geometry.of_host(), False), fields)
        rows = rows.reshape(matrices, -1, outputs, width).swapaxes(1, 2)
        return rows.reshape(matrices, outputs, -1)[:, :, :count]
