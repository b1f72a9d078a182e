"""Columns in which every row must have a number: a numeric label, a weight or a time."""

import numpy as np
import polars as pl

from rowmill.recipes.data.features import dates
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.chunk import Chunk, in_seconds
from rowmill.recipes.data.reading.numbers import is_missing, is_number


def numbers_of(chunk: Chunk, name: str, role: str) -> np.ndarray:
    """The column as finite float64 numbers. Messages call it "the `role`"."""
    cells = in_seconds(chunk.cells[name])
    if cells.dtype == pl.Float32:  # The number that was meant is the one that is printed.
        cells = cells.cast(pl.String).cast(pl.Float64)
    elif not cells.dtype.is_numeric() and cells.dtype != pl.Boolean:
        text = chunk.text(name).alias(name)
        if text.cast(pl.Float64, strict=False).has_nulls():
            _refuse(chunk, name, role, (~is_number(text)).to_numpy(), "is not a number")
        cells = chunk.number_reader.read(text.to_frame(), chunk.where).to_series()
    values = cells.cast(pl.Float64).to_numpy()
    _refuse(chunk, name, role, ~np.isfinite(values), "is not a finite number")
    return values


def weights_of(chunk: Chunk, name: str) -> np.ndarray:
    weights = numbers_of(chunk, name, "weight")
    _refuse(chunk, name, "weight", weights < 0, "is negative")
    return weights


def times_of(chunk: Chunk, name: str) -> np.ndarray:
    """Numbers as they are, and dates in any usual form as seconds since 1970."""
    text = chunk.text(name).str.replace("^([0-9]{4}-[0-9]{2})$", "${1}-01")  # a month's first day
    if not text[:1].str.contains(dates.MAY_BE_DATE).item():
        return numbers_of(chunk, name, "time")
    times = _parsed(text)
    if times.has_nulls():
        distinct = text.unique()
        order = dates.day_order(distinct)
        respelled = {value: dates.instant(value, order) for value in distinct}
        times = _parsed(text.replace_strict(respelled, return_dtype=pl.String))
        advice = "is not a date, or day and month cannot be told apart; write it as 2024-03-01"
        _refuse(chunk, name, "time", times.is_null().to_numpy(), advice)
    return times.dt.epoch("us").to_numpy() / 1e6


def _parsed(text: pl.Series) -> pl.Series:
    """Null for all but ISO 8601 without a zone."""
    whole = (text + dates.MIDNIGHT).zip_with(text.str.contains(dates.DAY).fill_null(False), text)
    whole = whole.set(~whole.str.contains("^[0-9]{4}-").fill_null(False), None)
    form = "%Y-%m-%d %H:%M:%S%.f"
    return whole.str.replace("T", " ").str.to_datetime(form, time_unit="us", strict=False)


def _refuse(chunk: Chunk, name: str, role: str, bad: np.ndarray, problem: str) -> None:
    if bad.any():
        cell = chunk.text(name).slice(row := int(bad.argmax()), 1)
        fault = "is missing" if is_missing(cell).item() else f"is {shown(cell[0])}, which {problem}"
        raise ValueError(f"{chunk.where(row)}: the {role} {shown(name)} {fault}")
