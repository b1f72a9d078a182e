"""What a model has learnt from: the name and the checksum of each file, and its latest rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from rowmill.recipes.data import limits
from rowmill.recipes.data.features.fingerprints import Source, joined
from rowmill.recipes.models.folder import parts
from rowmill.recipes.models.folder.description import SavedModel

ROLE = "learnt"

_COLUMNS = pl.Schema(
    {
        "update": pl.Int64,
        "name": pl.String,
        "rows": pl.Int64,
        "checksum": pl.UInt64,
        "fingerprints": pl.Binary,
    }
)


class Entry(NamedTuple):
    """Rows that were learnt. An entry without a name groups the named ones' rows otherwise."""

    update: int  # 0 for the training
    source: Source


def read(saved: SavedModel) -> list[Entry]:
    """The entries of a version, the oldest first. A copy from `Predictor.save` has none."""
    tables = (parts.read_part(saved.folder / name) for name in saved.files.get(ROLE, ()))
    return [
        Entry(update, Source(name, rows, checksum, np.frombuffer(stored, "<u8")))
        for table in tables
        for update, name, rows, checksum, stored in table.iter_rows()
    ]


def checksum_of(sources: Sequence[Source]) -> Source:
    """These sources as one, by which their rows are known when they come again in other files."""
    return joined("", [source._replace(fingerprints=source.fingerprints[:0]) for source in sources])


def write_first(folder: Path, sources: Sequence[Source]) -> list[str]:
    """Write the ledger of a training, and return the names of its files."""
    entries = [Entry(0, source) for source in (*sources, checksum_of(sources))]
    return [_write(folder, entries)]


def write_next(saved: SavedModel, before: Sequence[Entry], added: Sequence[Entry]) -> list[str]:
    """Add to the ledger of `saved`, whose entries are `before`, and return all its files' names."""
    names = saved.files.get(ROLE, ())
    kept = sum(len(entry.source.fingerprints) for entry in (*before, *added))
    # It may grow to twice the limit, or every later update would write all of it again.
    if len(names) >= parts.MOST_PARTS or kept > 2 * limits.MAX_FINGERPRINTS:
        return [_write(saved.folder, [*before, *added])]
    return [*names, _write(saved.folder, added)]


def _write(folder: Path, entries: Sequence[Entry]) -> str:
    """Only the latest rows keep their fingerprints. Checksums are kept for ever."""
    rows, room = [], limits.MAX_FINGERPRINTS
    for update, (name, count, checksum, fingerprints) in reversed(entries):
        latest = fingerprints[max(len(fingerprints) - room, 0) :]
        room -= len(latest)
        rows.append((update, name, count, checksum, latest.astype("<u8").tobytes()))
    return parts.write_part(folder, ROLE, pl.DataFrame(rows[::-1], _COLUMNS, orient="row"))
