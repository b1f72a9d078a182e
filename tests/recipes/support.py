"""Reading without training."""

import numpy as np
import polars as pl

from rowmill.recipes.data.features.columns import selection_of
from rowmill.recipes.data.reading.chunk import Selection
from rowmill.recipes.data.reading.dataset import Dataset
from rowmill.recipes.data.reading.layout import Expected
from rowmill.recipes.settings import ReadOptions


def chunks(data, names=(), numbers=(), selection=None, **reading):
    reading = ReadOptions(**reading)
    selection = selection or Selection(names, numbers)
    first = [*selection.cells, *selection.numbers][:1]
    expected = Expected(reading.names or first, [reading.names] if reading.names else [])
    return list(Dataset(data, reading, expected).chunks(selection))


def texts(data, names, **reading):
    """Every row, as text."""
    frames = (
        pl.DataFrame([c.text(name) for name in names]) for c in chunks(data, names, **reading)
    )
    return [row for frame in frames for row in frame.rows()]


def chunk_of(values, name="y"):
    return chunks(pl.DataFrame({name: values}), [name])[0]


def tokens_of(column, cells):
    """The spellings in each cell."""
    (chunk,) = chunks(pl.DataFrame({column.name: cells}), selection=selection_of([column], []))
    tokens, lengths = column.spellings(chunk)
    ends = np.cumsum([1] * len(cells) if lengths is None else lengths)
    return [part.tolist() for part in np.split(tokens.to_numpy(), ends[:-1])]
