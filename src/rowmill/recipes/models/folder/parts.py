"""Small files that updates add to a folder. Each file's name ends in its checksum."""

import io
from collections.abc import Sequence
from pathlib import Path

import polars as pl
import xxhash

from rowmill.io import disk

MOST_PARTS = 32  # of one role, after which they are merged


def write_part(folder: Path, role: str, table: pl.DataFrame) -> str:
    table.write_parquet(stored := io.BytesIO())
    return write_checked(folder, role, stored.getvalue(), ".parquet")


def read_part(path: Path) -> pl.DataFrame:
    return pl.read_parquet(read_checked(path))


def write_checked(folder: Path, role: str, stored: bytes, suffix: str) -> str:
    """Return the file's name. The caller is `commit.writing`, so a file of that name is whole."""
    name = f"{role}-{xxhash.xxh3_64_hexdigest(stored)}{suffix}"
    if not (folder / name).exists():
        disk.write_new(folder / name, [stored])
    return name


def read_checked(path: Path) -> bytes:
    if not path.stem.endswith(xxhash.xxh3_64_hexdigest(stored := path.read_bytes())):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    return stored


def changes_between(before: Sequence[pl.DataFrame], after: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """The `count` of each `table` and `row` where that is new, and the `token` of an added row."""
    changes = []
    for table, (old, new) in enumerate(zip(before, after, strict=True)):
        is_added, former = (
            pl.col("row") >= len(old),
            old["count"].extend_constant(0, len(new) - len(old)),
        )
        changed = new.with_row_index("row").filter(is_added | (pl.col("count") != former))
        changes.append(changed.with_columns(token=pl.when(is_added).then("token"), table=table))
    return pl.concat(changes)


def tables_after(
    entries: pl.DataFrame, updates: Sequence[pl.DataFrame], sizes: Sequence[int]
) -> list[pl.DataFrame]:
    """From all tables' entries end to end, and each update's changes, tables of these `sizes`."""
    changes = pl.concat(updates).partition_by("table", as_dict=True) if updates else {}
    tables, start = [], 0
    for number, size in enumerate(sizes):
        if (own := changes.get((number,))) is None:
            tables.append(entries.slice(start, size))
            start += size
            continue
        added = own.filter(pl.col("token").is_not_null()).select("token", "count")
        table = pl.concat([entries.slice(start, size - len(added)), added], rechunk=True)
        counts, latest = table["count"].to_numpy().copy(), own.unique("row", keep="last")
        counts[latest["row"].to_numpy()] = latest["count"].to_numpy()
        tables.append(table.with_columns(count=counts))
        start += size - len(added)
    return tables
