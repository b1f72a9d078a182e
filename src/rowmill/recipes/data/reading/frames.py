"""Tables that Python code hands over, as Polars frames."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import polars as pl

from rowmill.recipes.data.reading.matrices import is_sparse
from rowmill.recipes.data.values.objects import LISTS, PLAIN, unwrapped


def as_frame(data: object) -> pl.DataFrame | None:
    """Convert a pandas or Arrow table, a dict of columns or records. Return None for all else."""
    if isinstance(data, pl.DataFrame):
        return data
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        # An index with a name is data, as it is in the CSV that pandas writes.
        named = [name for name in data.index.names if name is not None and name not in data]
        return _of_columns(list((data.reset_index(named) if named else data).items()))
    if pandas and isinstance(data, pandas.Series):  # one row of a frame
        data = [data.to_dict()]
    if _is_mapping(data):
        if all(map(_is_column, data.values())):
            return _of_columns(list(data.items()))
        data = [data]
    if isinstance(data, list | tuple) and data and all(map(_is_mapping, data)):
        names = dict.fromkeys(name for record in data for name in record)
        return _of_columns([(name, [record.get(name) for record in data]) for name in names])
    return pl.DataFrame(data) if hasattr(data, "__arrow_c_stream__") else None


def _is_mapping(data: object) -> TypeGuard[Mapping[object, object]]:
    """One of SciPy's sparse formats is a dict too."""
    return isinstance(data, Mapping) and not is_sparse(data)


def _is_column(values: object) -> bool:
    return isinstance(values, LISTS) or bool(getattr(values, "shape", ())) or _is_arrow(values)


def _is_arrow(values: object) -> bool:
    pyarrow = sys.modules.get("pyarrow")
    return pyarrow is not None and isinstance(values, pyarrow.Array | pyarrow.ChunkedArray)


def _of_columns(columns: Sequence[tuple[object, object]]) -> pl.DataFrame:
    try:
        return pl.DataFrame([_series(values).alias(str(name)) for name, values in columns])
    except (pl.exceptions.ShapeError, pl.exceptions.DuplicateError) as error:
        raise ValueError(f"the columns do not make a table: {error}") from None


def _series(values: Any) -> pl.Series:
    """Convert a column of any library. Those are optional, so their types cannot be named."""
    if isinstance(values, pl.Series):
        return values
    if _is_arrow(values):
        return pl.Series(values)
    kind = getattr(values, "dtype", None)
    if isinstance(kind, np.dtype) and kind.kind in "biufU" and not np.ma.is_masked(values):
        return pl.Series(np.asarray(values))
    if hasattr(values, "isna"):  # It is a column of pandas.
        if sys.modules.get("pyarrow") and _has_arrow_type(kind):
            return pl.Series(pl.from_pandas(values))
        values = values.astype(object).where(~values.isna(), None)
    return _of_values(values)


def _of_values(given: Iterable[object]) -> pl.Series:
    """Values of several or unusual types stay Python's objects until a model's rules read them."""
    values = list(given)
    kinds = set(map(type, values)) - {type(None)}
    if not kinds <= set(PLAIN):
        values = list(map(unwrapped, values))
        kinds = set(map(type, values)) - {type(None)}
    if len(kinds) <= 1 and kinds <= set(PLAIN):
        try:
            return pl.Series(values)
        except (OverflowError, TypeError, ValueError):  # as for huge numbers, or half a surrogate
            pass
    return pl.Series(values, dtype=pl.Object)


def _has_arrow_type(kind: object) -> bool:
    """Periods and the intervals of `pandas.cut` have none, and are taken as they are printed."""
    pandas = sys.modules["pandas"]
    kind = kind.categories.dtype if isinstance(kind, pandas.CategoricalDtype) else kind
    own = pandas.PeriodDtype | pandas.IntervalDtype | pandas.SparseDtype
    return kind != np.dtype(object) and not isinstance(kind, own)
