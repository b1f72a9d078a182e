"""One stream of chunks over any number of files and frames."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import xxhash

from rowmill.recipes.data import forks
from rowmill.recipes.data.limits import MAX_COLUMNS
from rowmill.recipes.data.names import find, key, shown
from rowmill.recipes.data.reading import layout, libsvm, lines, matrices
from rowmill.recipes.data.reading.blocks import TextFile
from rowmill.recipes.data.reading.chunk import Chunk, InputPart, Selection
from rowmill.recipes.data.reading.cleaning import cleaned
from rowmill.recipes.data.reading.day_orders import DayOrders
from rowmill.recipes.data.reading.delimited import DelimitedFile
from rowmill.recipes.data.reading.files import DataFile, data_files
from rowmill.recipes.data.reading.frames import as_frame
from rowmill.recipes.data.reading.layout import Expected
from rowmill.recipes.data.reading.typed import TypedTable
from rowmill.recipes.settings import ReadOptions

FilePath = str | os.PathLike[str]
# A path, a Polars, pandas or Arrow table, a lazy frame, a dict, a list of dicts, a sparse matrix,
# or several of these.
Data = Any

_DIGEST_BYTES = 1 << 20


@dataclass(frozen=True)
class RowSubset:
    """Data of which only some rows are read. Rows that a file gains meanwhile are left out."""

    data: Data
    chosen: Sequence[np.ndarray]  # for each file or frame that has rows, whether each is read


@dataclass(frozen=True)
class _Member:
    """A part of the input, with the columns that its folders add."""

    part: InputPart
    partition: Mapping[str, str] = field(default_factory=dict)
    path: Path | None = None

    def digest(self) -> int:
        """Of a file's first and last bytes, or a frame's first and last rows."""
        if self.path is None:
            assert isinstance(self.part, TypedTable)
            return xxhash.xxh3_64_intdigest(self.part.ends().encode())
        with self.path.open("rb") as file:
            head = file.read(_DIGEST_BYTES)
            file.seek(max(self.part.size - _DIGEST_BYTES, 0))
            return xxhash.xxh3_64_intdigest(head + file.read(), self.part.size)

    @property
    def names(self) -> list[str]:
        own = [name for name in self.part.names if name]
        return own + [name for name in self.partition if key(name) not in map(key, own)]


class Dataset:
    """Tabular input that can be read any number of times, in bounded memory."""

    def __init__(self, data: Data, reading: ReadOptions, expected: Expected) -> None:
        forks.claim_polars()
        self._chosen = None
        if isinstance(data, RowSubset):
            data, self._chosen = data.data, data.chosen
        if not (items := list(_items(data))):
            raise ValueError("no input file was given")
        members = [_open(item, reading, expected) for item in items]
        self._members = [member for member in members if member is not None]
        if not self._members:
            raise ValueError(f"{items[0].path}{' and the rest' * (len(items) > 1)} is empty")
        # Spark's empty parts may have no columns either.
        filled = [m for m in self._members if not isinstance(m.part, TypedTable) or m.part.rows]
        self._members = filled or self._members[:1]
        parts = [m.part for m in self._members if isinstance(m.part, lines.JsonLinesFile)]
        lines.JsonLinesFile.share_keys(parts)
        sparse = [m.part for m in self._members if isinstance(m.part, libsvm.LibsvmFile)]
        libsvm.LibsvmFile.share_fields(sparse)
        for member in self._members:
            if isinstance(member.part, TypedTable) and (member.path or not expected.every_row):
                member.part.leave_out_totals()
        first = self._members[0]
        self.names, self.origin = first.names, first.part.origin
        self.titles = [member.part.title for member in self._members]
        self.has_header = not isinstance(first.part, DelimitedFile) or first.part.layout.has_header
        self.partitions = list(first.partition)
        self.is_fasttext = isinstance(first.part, lines.FastTextFile)
        self.is_libsvm = isinstance(first.part, libsvm.LibsvmFile)
        self.separator = first.part.separator if isinstance(first.part, DelimitedFile) else None
        # A model remembers this, so that later files of the same kind need no `--separator`.
        layouts = (m.part.layout for m in self._members if isinstance(m.part, DelimitedFile))
        unusual = next(filter(None, (own.unusual_separator for own in layouts)), None)
        self.unusual_separator = reading.separator or unusual
        for member in self._members:
            _check_names(member.names, member.part.origin)

    def signature(self) -> list[int]:
        """What ranks compare before they share the reading, as none of them sees all the rows."""
        return [member.digest() for member in self._members]

    def __str__(self) -> str:
        first, more = self._members[0].part.title, len(self._members) - 1
        return f"{first} and {more} more" if more else first

    def chunks(self, selection: Selection, rank: int = 0, ranks: int = 1) -> Iterator[Chunk]:
        """The selected columns, under these spellings. Every file is checked for them first.

        Of several `ranks`, each gets only its turn of the chunks, and parses no others.
        """
        chunks = self._all_chunks(selection, rank, ranks)
        return chunks if self._chosen is None else _only_chosen(chunks, self._chosen)

    def _all_chunks(self, selection: Selection, rank: int, ranks: int) -> Iterator[Chunk]:
        names = list(dict.fromkeys([*selection.cells, *selection.numbers]))
        spellings = [_spellings(names, m.names, m.part.origin) for m in self._members]
        numeric = selection.only_numbers
        total, before = max(sum(member.part.size for member in self._members), 1), 0
        batches = itertools.count()
        for place, (member, spelled) in enumerate(zip(self._members, spellings, strict=True)):
            part, present = member.part, set(member.part.names)
            stored = {name: own for name, own in spelled.items() if own in present}
            given = {n: member.partition[own] for n, own in spelled.items() if n not in stored}
            orders = DayOrders(part, stored, selection.rules)
            for parse, batch in zip(part.deferred(stored, numeric), batches, strict=False):
                for chunk in filter(len, parse() if batch % ranks == rank else ()):
                    if given:
                        cells = {n: pl.Series(n, [text] * len(chunk)) for n, text in given.items()}
                        chunk = replace(chunk, cells={**chunk.cells, **cells}, is_clean=False)
                    done = (before + chunk.done * part.size) / total
                    chunk = cleaned(chunk, selection)
                    yield replace(chunk, done=done, batch=batch, part=place, day_order=orders.of)
            before += part.size


def _only_chosen(chunks: Iterator[Chunk], chosen: Sequence[np.ndarray]) -> Iterator[Chunk]:
    parts = itertools.groupby(chunks, lambda chunk: chunk.part)
    for is_chosen, (_, own) in zip(chosen, parts, strict=False):
        start = 0
        for chunk in own:
            rows = np.flatnonzero(is_chosen[start : start + len(chunk)])
            start += len(chunk)
            if len(rows):
                yield chunk if len(rows) == len(chunk) else chunk.take(rows)


def _spellings(names: Sequence[str], present: Sequence[str], origin: str) -> dict[str, str]:
    known = {key(name): name for name in present}
    return {name: known.get(key(name)) or find(name, present, origin) for name in names}


def rereadable(data: Data, reading: ReadOptions) -> Data:
    """For more than one `Dataset`. A stream gives its rows only once, and a query is run once."""
    forks.claim_polars()
    if isinstance(data, pl.LazyFrame):
        return TypedTable.of_query(data, reading.decimal)
    if (frame := as_frame(data)) is not None:
        return frame
    return [rereadable(item, reading) for item in data] if isinstance(data, list | tuple) else data


def _items(data: Data) -> Iterator[Any]:
    if isinstance(data, str | os.PathLike):
        yield from data_files(Path(data))
    elif isinstance(data, pl.LazyFrame | TypedTable) or matrices.is_sparse(data):
        yield data
    elif (frame := as_frame(data)) is not None:
        yield frame
    elif isinstance(data, list | tuple):
        for item in data:
            yield from _items(item)
    else:
        raise TypeError(
            "data must be paths, a Polars, pandas or Arrow table, a dict of columns, a list of "
            f"dicts or a sparse matrix, not {type(data).__name__}"
        )


def _open(
    item: DataFile | TypedTable | pl.DataFrame | pl.LazyFrame,
    reading: ReadOptions,
    expected: Expected,
) -> _Member | None:
    """None for a file with nothing in it, as Spark writes for an empty partition."""
    if isinstance(item, TypedTable):
        return _Member(item)
    if matrices.is_sparse(item):
        return _Member(_open_matrix(item, expected))
    if isinstance(item, pl.LazyFrame):
        return _Member(TypedTable.of_query(item, reading.decimal))
    if isinstance(item, pl.DataFrame):
        size = int(item.estimated_size())
        return _Member(TypedTable(item.lazy(), "the data frame", size, reading.decimal))
    with item.path.open("rb") as stream:
        magic = stream.read(5)
    if magic == b"PAR1\x15" or (magic and item.path.suffix.lower() == ".parquet"):
        return _Member(TypedTable.of_parquet(item.path, reading.decimal), item.partition, item.path)
    given = set(map(key, item.partition))
    expected = replace(
        expected,
        names=[name for name in expected.names if key(name) not in given],
        positional=[[n for n in names if key(n) not in given] for names in expected.positional],
    )
    part = _open_text(TextFile(item.path, reading.encoding), reading, expected)
    return None if part is None else _Member(part, item.partition, item.path)


def _open_matrix(matrix: object, expected: Expected) -> TypedTable:
    if expected.log_columns:
        return TypedTable.of_matrix(matrices.as_log(matrix, expected.log_columns))
    if matrices.COLUMN in expected.weighted:
        return TypedTable.of_matrix(matrices.as_features(matrix))
    if expected.weighted:
        raise ValueError(
            "this model was trained on a file, whose indices need not be a sparse matrix's; write "
            "the rows as that file has them"
        )
    raise ValueError(
        "a sparse matrix is either a log of users by items, for task='retrieval', or the features "
        "that recipes.Classifier or recipes.Regressor is fitted to"
    )


def _open_text(file: TextFile, reading: ReadOptions, expected: Expected) -> InputPart | None:
    head, whole = file.head()
    if not head.strip():
        return None
    if not (reading.separator or expected.separator) and lines.is_vowpal_wabbit(head):
        raise ValueError(
            f"{file.path} is in Vowpal Wabbit's format, which rowmill does not read; write it as "
            "CSV, with a column for each namespace, or in libsvm's format"
        )
    if lines.is_json_lines(head):
        return _open_json(file, head, 1, reading, expected)
    if lines.is_fasttext(head) and not (reading.names or reading.separator or expected.positional):
        lines.check_fasttext(file, head)
        return lines.FastTextFile(file)
    dialect = None if reading.separator else libsvm.dialect_of(head, expected)
    # Whoever names a file's columns, or another label, has said that it is a table.
    may_be_libsvm = libsvm.LABEL in map(key, expected.names) and not expected.positional
    if dialect and (expected.weighted or may_be_libsvm):
        return _open_libsvm(file, dialect, reading, expected)
    try:
        found = layout.detect(file, head, whole, expected, reading.separator)
        return DelimitedFile(file, found, reading.decimal)
    except ValueError:
        if dialect and not expected.plain_lines:
            raise _names_its_columns(file, dialect) from None
        if not expected.plain_lines and (line := lines.json_below_notes(head)):
            file.warn(f"skipped what stands above line {line}, where the JSON Lines start")
            return _open_json(file, head, line, reading, expected)
        if not expected.plain_lines or reading.names:
            raise
        return lines.FastTextFile(file)


def _open_libsvm(
    file: TextFile, dialect: libsvm.Dialect, reading: ReadOptions, expected: Expected
) -> InputPart:
    if reading.names:
        raise _names_its_columns(file, dialect)
    if reading.decimal == ",":
        raise ValueError(
            f"{file.path} is in {dialect.name}'s format, whose decimal mark is '.'; leave out "
            "--decimal"
        )
    if matrices.COLUMN in expected.weighted:
        raise ValueError(
            f"{file.path} is in {dialect.name}'s format, whose indices need not be those of the "
            "sparse matrix that the model was trained on; load the file into such a matrix"
        )
    return libsvm.LibsvmFile(file, dialect, expected)


def _names_its_columns(file: TextFile, dialect: libsvm.Dialect) -> ValueError:
    return ValueError(
        f"{file.path} is in {dialect.name}'s format, which has a label and features, and no other "
        "columns; train on it without --label and --columns"
    )


def _open_json(
    file: TextFile, head: str, line: int, reading: ReadOptions, expected: Expected
) -> InputPart:
    if reading.decimal == ",":
        raise ValueError(f"{file.path} is JSON, whose decimal mark is '.'; leave out --decimal")
    return lines.JsonLinesFile(file, head, expected, line)


def _check_names(names: Sequence[str], origin: str) -> None:
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"{origin}: {len(names):,} columns, past the limit of {MAX_COLUMNS:,}")
    counts = Counter(map(key, names))
    if twice := [name for name in names if counts[key(name)] > 1]:
        raise ValueError(f"{origin}: more than one column is named {shown(twice[0])}")
