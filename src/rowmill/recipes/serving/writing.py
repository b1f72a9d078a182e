"""Tables of results as CSV, TSV or Parquet, written a piece at a time."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import polars as pl

_CONTROL = r"[\p{Cc}\u202a-\u202e\u2066-\u2069]"


def write(frames: Iterable[pl.DataFrame], stream: IO[bytes], separator: str = ",") -> int:
    """Write the frames as text under the first one's header, and return the number of rows.

    Nothing is written before a row is ready, so an early error leaves no lone header.
    """
    rows, header = 0, ""
    for number, frame in enumerate(frames):
        if number == 0:
            names = pl.DataFrame([frame.columns], orient="row")
            header = _inert(names).write_csv(include_header=False, separator=separator)
        if len(frame):
            text = _inert(frame).write_csv(include_header=False, separator=separator)
            stream.write((header + text).encode())
            rows, header = rows + len(frame), ""
    stream.write(header.encode())
    return rows


def write_parquet(frames: Iterable[pl.DataFrame], stream: IO[bytes], scratch: Path) -> int:
    """Write one or more frames as one Parquet file, and return the number of rows.

    Polars cannot append to a file, so the frames wait in a temporary folder under `scratch`.
    No program runs a Parquet file's text, and so it stays as it is.
    """
    with tempfile.TemporaryDirectory(prefix=".rowmill-", dir=scratch) as folder:
        rows, pieces = 0, list[Path]()
        for frame in frames:
            pieces.append(Path(folder, str(len(pieces))).absolute())
            frame.write_parquet(pieces[-1], compression="lz4", statistics=False)
            rows += len(frame)
        pl.scan_parquet(pieces, glob=False, hive_partitioning=False).sink_parquet(stream)
    return rows


def _inert(frame: pl.DataFrame) -> pl.DataFrame:
    """Keep text from being run: as a formula by a spreadsheet, or as commands by a terminal.

    Spelling out control characters also keeps each row on one line.
    """
    columns = []
    for cells in frame.select(pl.col(pl.String)):
        if controls := cells.str.extract_all(_CONTROL).explode().drop_nulls().unique().to_list():
            cells = cells.str.replace_many({c: repr(c)[1:-1] for c in controls})
        formula = cells.str.contains(r"^[=+\-@]") & ~cells.str.contains(r"^[+-][0-9]+(\.[0-9]+)?$")
        columns.append(("'" + cells).zip_with(formula, cells).alias(cells.name))
    return frame.with_columns(columns)
