"""Columns in which every row must have a number: a numeric label, a weight or a time."""

import numpy as np
import polars as pl

from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.data.values import dates
from rowmill.recipes.data.values.numbers import is_missing, is_number
from rowmill.recipes.data.values.series import map_distinct


def numbers_of(chunk: Chunk, name: str, role: str) -> np.ndarray:
    """Return the column as finite float64 numbers. Messages call it "the `role`"."""
    cells = chunk.cells[name]
    if cells.dtype == pl.Boolean:
        values = cells.cast(pl.Float64).to_numpy()
    else:
        if not cells.dtype.is_numeric() and cells.dtype != pl.Duration:
            refuse_rows(
                chunk, name, role, (~is_number(chunk.text(name))).to_numpy(), "is not a number"
            )
        (values,) = chunk.read_numbers([name])
    refuse_rows(chunk, name, role, ~np.isfinite(values), "is not a finite number")
    return values


def weights_of(chunk: Chunk, name: str) -> np.ndarray:
    weights = numbers_of(chunk, name, "weight")
    refuse_rows(chunk, name, "weight", weights < 0, "is negative")
    return weights


def times_of(chunk: Chunk, name: str) -> np.ndarray:
    """Return numbers as they are, and dates in any usual form as seconds since 1970."""
    text = chunk.text(name).str.replace("^([0-9]{4}-[0-9]{2})$", "${1}-01")  # a month's first day
    if not text[:1].str.contains(dates.MAY_BE_DATE).item():
        return numbers_of(chunk, name, "time")
    times = _parsed(text)
    if times.has_nulls():
        order = dates.day_order(text)
        if order is None and text.str.contains(dates.EITHER_ORDER).any():
            order = chunk.day_order(name, None)
        times = _parsed(map_distinct(lambda value: dates.instant(value, order), text))
        advice = "is not a date, or day and month cannot be told apart; write it as 2024-03-01"
        refuse_rows(chunk, name, "time", times.is_null().to_numpy(), advice)
    return times.dt.epoch("us").to_numpy() / 1e6


def _parsed(text: pl.Series) -> pl.Series:
    """Return null for all but ISO 8601 without a zone."""
    whole = (text + dates.MIDNIGHT).zip_with(text.str.contains(dates.DAY).fill_null(False), text)
    whole = whole.set(~whole.str.contains("^[0-9]{4}-").fill_null(False), None)
    form = "%Y-%m-%d %H:%M:%S%.f"
    return whole.str.replace("T", " ").str.to_datetime(form, time_unit="us", strict=False)


def refuse_rows(chunk: Chunk, name: str, role: str, bad: np.ndarray, problem: str) -> None:
    """Raise an error that names the first `bad` row, with a `problem` such as "is negative"."""
    if bad.any():
        cell = chunk.text(name).slice(row := int(bad.argmax()), 1)
        fault = "is missing" if is_missing(cell).item() else f"is {shown(cell[0])}, which {problem}"
        raise ValueError(f"{chunk.where(row)}: the {role} {shown(name)} {fault}")
