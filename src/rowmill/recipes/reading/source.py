"""One stream of chunks over text files, Parquet files and data frames."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from rowmill.recipes.limits import MAX_COLUMNS
from rowmill.recipes.monitor import log
from rowmill.recipes.names import find, key, shown
from rowmill.recipes.reading import decoding, layout, records
from rowmill.recipes.reading.numbers import NumberReader
from rowmill.recipes.settings import ReadOptions

FilePath = str | os.PathLike[str]
Data = FilePath | pl.DataFrame | Sequence[FilePath | pl.DataFrame]

_CHUNK_CELLS = 1 << 19
_BLANKS = " \t\n\r\x00\x0b\x0c\xa0\u2007\u200b\u202f\u3000\ufeff"


@dataclass(frozen=True)
class Chunk:
    """Some rows of one file. Cells are trimmed text in Unicode's composed form, and never null."""

    cells: pl.DataFrame
    origin: str  # what messages put before a line's number
    lines: np.ndarray
    done: float  # the share of all the input that has been read
    number_reader: NumberReader

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        return f"{self.origin} {self.lines[row]}"

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        if not names:
            return np.empty((len(self), 0))
        return self.number_reader.read(pl.DataFrame([self.cells[n] for n in names]), self.where)


class Dataset:
    """Tabular input that can be read any number of times, in bounded memory.

    `wanted` are names that a header is known by. `positional` are the lists of names that a file
    without a header may have; the first that fits its width is taken.
    """

    def __init__(
        self,
        data: Data,
        reading: ReadOptions,
        wanted: Sequence[str],
        positional: Sequence[Sequence[str]] = (),
    ) -> None:
        self.parts = [_open(item, reading, wanted, positional) for item in _items(data)]
        if not self.parts:
            raise ValueError("no input file was given")
        self.names = [name for name in self.parts[0].names if name]
        self.origin = self.parts[0].origin
        for part in self.parts:
            _check_names(part.names, part.origin)

    def __str__(self) -> str:
        first, more = self.parts[0].title, len(self.parts) - 1
        return f"{first} and {more} more" if more else first

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """The columns `names`, under these spellings. Every file is checked for them first."""
        spellings = [_spellings(names, part.names, part.origin) for part in self.parts]
        total, before = max(sum(part.size for part in self.parts), 1), 0
        for part, own in zip(self.parts, spellings, strict=True):
            for chunk in part.chunks(dict(zip(names, own, strict=True))):
                if len(chunk):
                    yield replace(chunk, done=(before + chunk.done * part.size) / total)
            before += part.size


def _spellings(names: Sequence[str], present: Sequence[str], origin: str) -> list[str]:
    known = {key(name): name for name in present if name}
    return [known.get(key(name)) or find(name, present, origin) for name in names]


def _items(data: Data) -> Iterator[Path | pl.DataFrame]:
    if isinstance(data, pl.DataFrame):
        yield data
    elif isinstance(data, list | tuple):
        for item in data:
            yield from _items(item)
    elif not isinstance(data, str | os.PathLike):
        raise TypeError(f"data must be paths or a Polars DataFrame, not {type(data).__name__}")
    elif (path := Path(data)).is_dir():
        files = [file for file in path.iterdir() if not file.name.startswith((".", "_"))]
        if not files or not all(file.is_file() for file in files):
            raise ValueError(f"{path} is a folder, and not one of data files alone")
        yield from sorted(files)
    elif not path.exists():
        raise FileNotFoundError(f"{path}: no such file")
    elif not path.is_file():
        raise ValueError(f"{path} is a pipe or a device; the input is read twice, so save it first")
    else:
        yield path


def _open(
    item: Path | pl.DataFrame,
    reading: ReadOptions,
    wanted: Sequence[str],
    positional: Sequence[Sequence[str]],
) -> "_TextFile | _TypedTable":
    if isinstance(item, pl.DataFrame):
        return _TypedTable(item.lazy(), "the data frame", int(item.estimated_size()), reading)
    with item.open("rb") as file:
        if file.read(5) != b"PAR1\x15" and item.suffix.lower() != ".parquet":
            return _TextFile(item, reading, wanted, positional)
    scan = pl.scan_parquet(item.absolute(), glob=False, low_memory=True)
    return _TypedTable(scan, str(item), item.stat().st_size, reading)


def _check_names(names: Sequence[str], origin: str) -> None:
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"{origin}: {len(names):,} columns, past the limit of {MAX_COLUMNS:,}")
    counts = Counter(key(name) for name in names if name)
    if twice := [name for name in names if counts[key(name)] > 1]:
        raise ValueError(f"{origin}: more than one column is named {shown(twice[0])}")


def _cleaned(cells: pl.DataFrame, *, trim: bool = True, compose: bool = True) -> pl.DataFrame:
    column = pl.all().fill_null("")
    column = column.str.strip_chars(_BLANKS) if trim else column
    return cells.select(column.str.normalize("NFC") if compose else column)


class _TextFile:
    def __init__(
        self,
        path: Path,
        reading: ReadOptions,
        wanted: Sequence[str],
        positional: Sequence[Sequence[str]],
    ) -> None:
        self.path, self.reading = path, reading
        self.title, self.size = str(path), path.stat().st_size
        self.warned: set[str] = set()
        with closing(decoding.blocks(path, reading.encoding, self._warn)) as blocks:
            self.layout = layout.detect(blocks, path, wanted, positional, self._warn)
        self.names = self.layout.names
        header = f", line {self.layout.first_line - 1}" if self.layout.has_header else ""
        self.origin = f"{path}{header}"

    def _warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            log.warning(message)

    def chunks(self, spellings: dict[str, str]) -> Iterator[Chunk]:
        positions = {name: str(position) for position, name in enumerate(self.names)}
        numbers = NumberReader(self.reading.decimal, doubt_points=self.layout.separator != ",")
        blocks = decoding.blocks(self.path, self.reading.encoding, self._warn)
        for (cells, lines, text), done in records.parse(blocks, self.layout, self.path):
            # Most logs are bare ASCII, where cleaning would cost more than parsing.
            foreign = not text.isascii()
            blanks = set(b' \t\x00\x0b\x0c"') - set(self.layout.separator.encode())
            cells = _cleaned(cells, trim=foreign or any(b in text for b in blanks), compose=foreign)
            keep = ~self._not_data(cells)
            cells = pl.DataFrame({name: cells[positions[own]] for name, own in spellings.items()})
            if not keep.all():
                cells, lines = cells.filter(keep), lines[keep]
            yield Chunk(cells, f"{self.path}, line", lines, done, numbers)

    def _not_data(self, cells: pl.DataFrame) -> np.ndarray:
        """Rows of bare separators, and headers in the middle of files that were joined."""
        if cells.width == 1:  # blank lines are gone already, and "" is a row
            return np.zeros(len(cells), dtype=bool)
        empty = _rows_equal(cells, [""] * cells.width)
        if empty.any():
            self._warn(f"{self.path}: skipped rows in which every cell is empty")
        return empty | _rows_equal(cells, self.names)


def _rows_equal(cells: pl.DataFrame, values: Sequence[str]) -> np.ndarray:
    equal = np.ones(len(cells), dtype=bool)
    for column, value in zip(cells, values, strict=True):
        equal &= (column == value).to_numpy()
        if not equal.any():
            break
    return equal


class _TypedTable:
    """Parquet or a data frame. Its cells become text, so that it reads just as its CSV would."""

    def __init__(self, table: pl.LazyFrame, title: str, size: int, reading: ReadOptions) -> None:
        self.table, self.title, self.origin, self.size = table, title, title, size
        self.decimal = reading.decimal
        with self._errors():
            self.types = table.collect_schema()
            self.rows = table.select(pl.len()).collect().item()
        self.names = tuple(self.types)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"{self.title} cannot be read: {reason}") from None

    def _as_text(self, name: str) -> pl.Expr:
        column, kind = pl.nth(self.names.index(name)), self.types[name]
        if isinstance(kind, pl.List) and not (kind.inner.is_nested() or kind.inner.is_float()):
            return column.cast(pl.List(pl.String)).list.join("|")
        if kind.is_nested() or kind.is_object():
            raise ValueError(
                f"{self.title}: the column {shown(name)} holds {kind}, which is not supported; "
                "leave it out with --ignore"
            )
        if kind == pl.Binary:
            return column.bin.encode("hex")
        text = (column.to_physical() if kind == pl.Duration else column).cast(pl.String)
        if kind.is_float():
            text = pl.when(column.is_not_nan()).then(text)
        return text.str.replace(".", ",", literal=True) if self._has_comma(kind) else text

    def _has_comma(self, kind: pl.DataType) -> bool:
        return self.decimal == "," and kind.is_numeric()

    def chunks(self, spellings: dict[str, str]) -> Iterator[Chunk]:
        query = self.table.select(self._as_text(own).alias(n) for n, own in spellings.items())
        size = min(1 << 15, _CHUNK_CELLS // len(spellings))
        numbers, start = NumberReader(self.decimal), 0
        with self._errors():
            for cells in query.collect_batches(chunk_size=size):
                lines = np.arange(start, start := start + len(cells)) + 1
                done = start / max(self.rows, 1)
                yield Chunk(_cleaned(cells), f"{self.title}, row", lines, done, numbers)
