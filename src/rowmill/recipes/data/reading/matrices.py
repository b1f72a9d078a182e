"""SciPy's sparse matrices and arrays as frames: a row of features each, or a log of their entries.

SciPy is optional, so its types cannot be named.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from rowmill.recipes.data.values.weighted import LARGEST, WeightedItems

# The weighted bag that holds a matrix's rows. A libsvm file's has another name, because its
# indices may start at 1 where a matrix's start at 0.
COLUMN = "matrix"
USER, ITEM, WEIGHT = "user", "item", "weight"  # a log's columns, unless they are given other names
TITLE = "the sparse matrix"


class _MatrixEntries(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


def is_sparse(data: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(data)


def has_sparse(data: object) -> bool:
    """Return whether the data is a sparse matrix, or a list with one in it."""
    return any(map(is_sparse, data)) if isinstance(data, list | tuple) else is_sparse(data)


def as_features(matrix: Any) -> pl.DataFrame:
    """Return each row of a sparse or dense matrix as a weighted bag of its columns' numbers."""
    entries = _entries_of(matrix)
    items = WeightedItems(pl.Series(entries.columns).cast(pl.String), entries.values, entries.rows)
    return items.column(matrix.shape[0]).to_frame(COLUMN)


def as_log(matrix: Any, names: Sequence[str]) -> pl.DataFrame:
    """Return the row, the column and the value of each entry that is not 0, under these `names`."""
    entries = _entries_of(matrix)
    _refuse(entries, entries.values < 0, "is negative, and cannot be a weight")
    return pl.DataFrame(dict(zip(names, entries, strict=True)))


def _entries_of(matrix: Any) -> _MatrixEntries:
    """Return the entries that are not 0, row by row. Those that are stored twice are added up."""
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise ValueError(
            f"a matrix needs two dimensions and real numbers, not the shape {matrix.shape} and "
            f"the type {matrix.dtype}"
        )
    if is_sparse(matrix):
        copy = matrix.tocsr(copy=True).astype(np.float64, copy=False)
        copy.sum_duplicates()
        copy.eliminate_zeros()
        rows = np.arange(copy.shape[0]).repeat(np.diff(copy.indptr))
        entries = _MatrixEntries(rows, copy.indices, copy.data)
    else:
        rows, columns = matrix.nonzero()
        entries = _MatrixEntries(rows, columns, matrix[rows, columns].astype(np.float64))
    is_bad = ~(abs(entries.values) <= LARGEST)
    _refuse(entries, is_bad, "is NaN, inf or beyond the range of float32")
    return entries


def _refuse(entries: _MatrixEntries, is_bad: np.ndarray, problem: str) -> None:
    if is_bad.any():
        row, column, value = (array[is_bad.argmax()] for array in entries)
        raise ValueError(f"the matrix has {value} at [{row}, {column}], which {problem}")
