"""Noticing new data that is written otherwise than the training data was."""

import numpy as np
import polars as pl

from rowmill.recipes.features.fitted import TokenFeature
from rowmill.recipes.features.schema import Schema
from rowmill.recipes.features.vocabulary import RARE
from rowmill.recipes.monitor import log
from rowmill.recipes.names import shown
from rowmill.recipes.reading.source import Chunk

_ENOUGH_ROWS = 20


def warn_of_drift(schema: Schema, chunk: Chunk) -> None:
    """Dates in another format, or ids that lost their zeros, would only make the scores worse."""
    if len(chunk) < _ENOUGH_ROWS:
        return
    for feature in schema.tokens:
        cells = chunk.cells[feature.column.name]
        if (cells == "").all() and _is_seldom_empty(feature):
            _warn_of_emptiness(chunk, cells.name)
            continue
        ids = feature.encode(cells).ids
        if feature.rare_share < 0.5 and len(ids) and (share := np.mean(ids == RARE)) > 0.9:
            log.warning(
                f"{chunk.where(0)} onward: {share:.0%} of the column {shown(cells.name)} is new to "
                f"the model; it has values such as {shown(cells[0])}, and training had "
                f"{shown(feature.vocabulary.tokens[0])}"
            )
    for number, values in zip(schema.numbers, schema.values(chunk).T, strict=True):
        values = values[np.isfinite(values)]
        if not len(values) and number.counts[0] < number.counts.sum() / 100:
            _warn_of_emptiness(chunk, number.column.name)
        if len(number.edges) < 2 or len(values) < _ENOUGH_ROWS:
            continue
        low, high, middle = number.edges[0], number.edges[-1], np.median(values)
        if abs(middle) > 10 * max(abs(low), abs(high)) or 0 < middle < low / 10:
            log.warning(
                f"{chunk.where(0)} onward: the column {shown(number.column.name)} is around "
                f"{middle:.6g}, and ran from {low:.6g} to {high:.6g} in training; is it in "
                "another unit?"
            )


def _is_seldom_empty(feature: TokenFeature) -> bool:
    """Training keeps no count of a bag's or a text's empty cells, so any token must do."""
    if feature.column.is_pooled:
        return len(feature.vocabulary) > 1
    (row,) = feature.vocabulary.rows(pl.Series([""]))
    return row == RARE or feature.counts[row] < feature.counts.sum() / 100


def _warn_of_emptiness(chunk: Chunk, name: str) -> None:
    log.warning(
        f"{chunk.where(0)} onward: the column {shown(name)} is empty, and had values in training"
    )
