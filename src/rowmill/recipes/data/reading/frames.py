"""Tables that Python code hands over, as Polars frames."""

import collections
import datetime
import json
import sys
from collections.abc import Mapping, MappingView, Sequence
from typing import Any

import numpy as np
import polars as pl
import torch

LISTS = (list, tuple, set, frozenset, np.ndarray, range)
_PLAIN = (str, int, float, bool, bytes, datetime.date, datetime.time, datetime.timedelta)


def as_frame(data: Any) -> pl.DataFrame | None:
    """A pandas or Arrow table, a dict of columns, or one or more records; None for all else."""
    if isinstance(data, pl.DataFrame):
        return data
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        # An index with a name is data, as it is in the CSV that pandas writes.
        named = [name for name in data.index.names if name is not None and name not in data]
        return _of_columns(list((data.reset_index(named) if named else data).items()))
    if pandas and isinstance(data, pandas.Series):  # one row of a frame
        data = [data.to_dict()]
    if isinstance(data, Mapping):
        if all(map(_is_column, data.values())):
            return _of_columns(list(data.items()))
        data = [data]
    if isinstance(data, list | tuple) and data and all(isinstance(r, Mapping) for r in data):
        names = dict.fromkeys(name for record in data for name in record)
        return _of_columns([(name, [record.get(name) for record in data]) for name in names])
    return pl.DataFrame(data) if hasattr(data, "__arrow_c_stream__") else None


def _is_column(values: Any) -> bool:
    return isinstance(values, LISTS) or bool(getattr(values, "shape", ())) or _is_arrow(values)


def _is_arrow(values: Any) -> bool:
    pyarrow = sys.modules.get("pyarrow")
    return pyarrow is not None and isinstance(values, pyarrow.Array | pyarrow.ChunkedArray)


def _of_columns(columns: Sequence[tuple[Any, Any]]) -> pl.DataFrame:
    try:
        return pl.DataFrame([_series(values).alias(str(name)) for name, values in columns])
    except (pl.exceptions.ShapeError, pl.exceptions.DuplicateError) as error:
        raise ValueError(f"the columns do not make a table: {error}") from None


def _series(values: Any) -> pl.Series:
    if isinstance(values, pl.Series):
        return values
    if _is_arrow(values):
        return pl.Series(values)
    kind = getattr(values, "dtype", None)
    if isinstance(kind, np.dtype) and kind.kind in "biufUS" and not np.ma.is_masked(values):
        array = np.asarray(values)
        return pl.Series(np.char.decode(array, "utf-8") if kind.kind == "S" else array)
    if hasattr(values, "isna"):  # a column of pandas
        if sys.modules.get("pyarrow") and _has_arrow_type(kind):
            return pl.Series(pl.from_pandas(values))
        values = values.astype(object).where(~values.isna(), None)
    values = list(values)
    kinds = set(map(type, values)) - {type(None)}
    if not kinds <= set(_PLAIN):
        values = list(map(_plain, values))
        kinds = set(map(type, values)) - {type(None)}
    if len(kinds) == 1 and kinds <= set(_PLAIN):
        try:
            return pl.Series(values)
        except (OverflowError, TypeError):  # whole numbers past the range of the first one's type
            pass
    if any(issubclass(kind, Mapping) for kind in kinds):
        return pl.Series(values, dtype=pl.Object)  # refused only if the column is wanted
    return pl.Series(list(map(spelled, values)), dtype=pl.String)


def _has_arrow_type(kind: Any) -> bool:
    """Periods and the intervals of `pandas.cut` have none, and are taken as they are printed."""
    pandas = sys.modules["pandas"]
    kind = kind.categories.dtype if isinstance(kind, pandas.CategoricalDtype) else kind
    own = pandas.PeriodDtype | pandas.IntervalDtype | pandas.SparseDtype
    return kind != np.dtype(object) and not isinstance(kind, own)


def _plain(value: Any) -> Any:
    """A value whose printed form is not its value, such as `tensor(3)`, as one whose form is."""
    if value is np.ma.masked:
        return None
    if isinstance(value, torch.Tensor):
        value = value.detach()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()[()]
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, str):  # A member of an enumeration of texts prints as its name.
        return str.__str__(value)
    if isinstance(value, collections.deque | MappingView) or _is_series(value):
        return list(value)
    if isinstance(value, np.timedelta64):
        return value / np.timedelta64(1, "s")
    return value.total_seconds() if isinstance(value, datetime.timedelta) else value


def _is_series(value: Any) -> bool:
    """One of Polars or pandas, or an index or array of pandas."""
    return not isinstance(value, np.ndarray) and len(getattr(value, "shape", ())) == 1


def spelled(value: Any) -> str | None:
    """A value of a column with several types, as a text file would have it."""
    value = _plain(value)
    if isinstance(value, LISTS):
        items = [spelled(item) for item in value]
        items = sorted(items, key=str) if isinstance(value, set | frozenset) else items
        return json.dumps(items, ensure_ascii=False)
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    text = str(value)
    is_missing = not isinstance(value, str) and text in ("None", "nan", "NaT", "<NA>")
    return None if is_missing else text
