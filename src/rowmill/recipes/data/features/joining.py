"""Reading a log as if it had its side tables' columns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.features.side_tables import ABSENT, SideTable, in_one_form, kept_cells
from rowmill.recipes.data.features.table_files import TableFile
from rowmill.recipes.data.names import key, shown
from rowmill.recipes.data.reading.chunk import Chunk, JoinedCells, Selection
from rowmill.recipes.data.reading.dataset import Dataset
from rowmill.recipes.monitor import log


class JoinedDataset(Dataset):
    """Where the log has a table's column too, its own value wins, and the table fills its gaps.

    Args:
        source: The log.
        tables: They are read, or are still files.
        columns: How the model reads its columns, if that is decided.
    """

    def __init__(
        self,
        source: Dataset,
        tables: Sequence[SideTable | TableFile],
        columns: Sequence[Column] = (),
    ) -> None:
        vars(self).update(vars(source))
        self._tables, self._columns = tables, {column.name: column for column in columns}
        self._in_log = {key(name) for member in self._members for name in member.names}
        spellings: dict[str, str] = {}
        for name in (*source.names, *(name for table in tables for name in table.names)):
            spellings.setdefault(key(name), name)
        self.names = list(spellings.values())

    def chunks(self, selection: Selection, rank: int = 0, ranks: int = 1) -> Iterator[Chunk]:
        owners = self._owners(selection)
        tables = list(dict.fromkeys(table for table, _ in owners.values()))
        keys, joined = [t.key for t in tables], {n for n in owners if key(n) not in self._in_log}
        own = replace(
            selection,
            cells=list(dict.fromkeys([*(n for n in selection.cells if n not in joined), *keys])),
            numbers=[name for name in dict.fromkeys(selection.numbers) if name not in joined],
            single={*selection.single, *keys},
        )
        for chunk in super().chunks(own, rank, ranks):
            rows = {table: table.rows_in(chunk) for table in tables}
            numbers = dict(zip(own.numbers, chunk.numbers, strict=True))
            gathered = {}
            for name, (table, spelling) in owners.items():
                if name in joined:
                    gathered[name] = table.cells[spelling], rows[table]
                elif name in selection.cells:
                    cells = table.cells[spelling].gather(rows[table])
                    chunk = self._filled(chunk, name, cells, numbers.get(name))
                if name in selection.numbers:
                    found = table.numbers[spelling][rows[table]]
                    given = numbers.get(name, found)
                    numbers[name] = np.where(np.isnan(given), found, given)
            in_order = [numbers[name] for name in dict.fromkeys(selection.numbers)]
            yield replace(
                chunk,
                cells=JoinedCells(chunk.cells, gathered),
                numbers=np.stack(in_order) if in_order else chunk.numbers,
                joined={name: places for name, (_, places) in gathered.items()},
            )

    def _owners(self, selection: Selection) -> dict[str, tuple[SideTable, str]]:
        """Return the table that gives each selected column, and its name for the column."""
        owners: dict[str, tuple[SideTable, str]] = {}
        selected = list(dict.fromkeys([*selection.cells, *selection.numbers]))
        for given in self._tables:
            spellings = {key(name): name for name in given.names}
            names = [name for name in selected if key(name) in spellings]
            is_joined_by_hand = self._in_log.issuperset(map(key, names))
            if not names or (is_joined_by_hand and key(given.key) not in self._in_log):
                continue
            table = given.holding(selection)
            for name in names:
                if name in owners:
                    raise ValueError(
                        f"both {owners[name][0].name} and {table.name} have a column "
                        f"{shown(name)}; rename one, or leave both out with --ignore"
                    )
                owners[name] = table, spellings[key(name)]
        return owners

    def _filled(
        self, chunk: Chunk, name: str, found: pl.Series, numbers: np.ndarray | None
    ) -> Chunk:
        """Return the chunk with the table's cells in the gaps of its own column, or its numbers."""
        column = self._columns.get(name) or Column(name, "bag", rules=chunk.rules)
        own, found = in_one_form([kept_cells(chunk, name), found], column)
        has_value = own.list.len().fill_null(0) > 0 if own.dtype == pl.List else own != ""
        if numbers is not None:
            has_value = pl.Series(~np.isnan(numbers))
        if has_value.all():
            return chunk
        written = {other: cells for other, cells in chunk.written.items() if other != name}
        cells = {**chunk.cells, name: own.zip_with(has_value, found).alias(name)}
        return replace(chunk, cells=cells, written=written)


class TableUsage:
    """Counts how often a log's rows name each row of the side tables."""

    def __init__(self, tables: Sequence[SideTable]) -> None:
        self.counts = {table: np.zeros(len(table), np.int64) for table in tables}
        self._first_absent: dict[SideTable, tuple[str, str]] = {}  # its place, and the id

    def add(self, chunk: Chunk) -> dict[SideTable, np.ndarray]:
        """Count a chunk's rows, and return their rows in each table that gave them a column."""
        found = {}
        for table, counts in self.counts.items():
            if name := next((name for name in table.cells if name in chunk.joined), None):
                found[table] = rows = chunk.joined[name]
                np.add.at(counts, rows, 1)
                if counts[ABSENT] and table not in self._first_absent:
                    row = int((rows == ABSENT).argmax())
                    self._first_absent[table] = chunk.where(row), chunk.kept(table.key)[row]
        return found

    def tokens(self, column: Column) -> pl.DataFrame:
        """Return each spelling's `token` and `count` over the log, for a column of a table."""
        table = next(table for table in self.counts if column.name in table.cells)
        used = np.flatnonzero(self.counts[table])
        tokens, lengths = column.spellings(table.chunk([column.name], used))
        counts = self.counts[table][used if lengths is None else used.repeat(lengths)]
        counted = pl.DataFrame({"token": tokens, "count": counts})
        return counted.group_by("token", maintain_order=True).sum()

    def report(self, *, needs_a_match: bool = False) -> None:
        """Warn of the rows whose id a table lacks, or refuse a table that lacks them all."""
        for table, first in self._first_absent.items():
            counts = self.counts[table]
            report_absent(table, first, counts[ABSENT], counts.sum(), needs_a_match=needs_a_match)


def report_absent(
    table: SideTable, first: tuple[str, str], absent: int, total: int, *, needs_a_match: bool
) -> None:
    """Say that a table lacks the id of `absent` rows in `total`. `first` is a place and its id."""
    theirs = f"; its own ids are like {shown(table.keys.vocabulary.tokens[0])}"
    problem = f"{first[0]}: {table.name} lacks the {shown(table.key)} {shown(first[1])}"
    if needs_a_match and absent == total:
        raise ValueError(f"{problem} and all the others{theirs}")
    log.warning(
        f"{problem}; its columns are missing in {absent:,} of {total:,} rows "
        f"({absent / total:.1%}){theirs if absent > 0.9 * total else ''}"
    )


def unread_keys(tables: Sequence[SideTable], columns: Sequence[Column]) -> list[str]:
    """Return the tables' keys that are no features. They still tell one row from another."""
    names = {column.name for column in columns}
    return [table.key for table in tables if table.key not in names]
