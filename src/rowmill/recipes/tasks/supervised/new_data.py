"""Reading data for a model whose columns are fitted already."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from rowmill.recipes.data import parallel
from rowmill.recipes.data.features.drift import DriftWatch
from rowmill.recipes.data.features.joining import JoinedDataset, TableUsage
from rowmill.recipes.data.features.rows import EncodedRows
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.names import key, shown
from rowmill.recipes.data.reading.chunk import Chunk, Selection
from rowmill.recipes.data.reading.dataset import Data, Dataset
from rowmill.recipes.data.reading.layout import Expected
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.settings import ReadOptions
from rowmill.recipes.tasks.quantities import weights_of
from rowmill.recipes.tasks.supervised.label import row_label


def open_for(
    description: Description, data: Data, reading: ReadOptions, selection: Selection
) -> Dataset:
    """A file without a header has the training columns, the label or not."""
    columns, label = reading.names or description.file_columns, description.schema.label.name
    unlabelled = [name for name in columns if key(name) != key(label)]
    tables = description.schema.side_tables
    joined = {key(name) for table in tables for name in table.cells}
    own = [name for name in (*selection.cells, *selection.numbers) if key(name) not in joined]
    expected = Expected(
        names=list(dict.fromkeys([*own, *(table.key for table in tables)])),
        positional=[columns, unlabelled] if columns else [],
        plain_lines=description.plain_lines,
        every_row=label not in (*selection.cells, *selection.numbers),
        separator=description.separator,
        no_other_names=not tables,
        weighted=list(selection.weighted),
    )
    source, features = Dataset(data, reading, expected), description.schema.features
    return JoinedDataset(source, tables, [f.column for f in features]) if tables else source


def encoded(
    schema: Schema, chunks: Iterable[Chunk], monitor: Monitor, *, labelled: bool, warns: bool = True
) -> Iterator[tuple[Chunk, EncodedRows]]:
    """Each chunk and its rows. Later chunks are read and encoded while the caller works."""

    def encode(chunk: Chunk) -> tuple[Chunk, EncodedRows]:
        targets = row_label(schema).encode(chunk) if labelled else None
        if targets and schema.weight and schema.weight.name in chunk.cells:
            weights = schema.weight.scaled(weights_of(chunk, schema.weight.name))
            targets = targets._replace(weights=weights)
        return chunk, schema.encode(chunk, targets)

    watch, usage = DriftWatch(schema), TableUsage(schema.side_tables)
    with closing(parallel.mapped(encode, chunks)) as results:
        for chunk, rows in results:
            if warns:
                watch.check(chunk, rows)
                usage.add(chunk)
            yield chunk, rows
            monitor.advance(len(chunk), chunk.done)
    usage.report()


def labelled_rows(
    description: Description,
    data: Data,
    reading: ReadOptions,
    monitor: Monitor,
    *,
    warns: bool = True,
    also: Sequence[str] = (),
) -> Iterator[tuple[Chunk, EncodedRows]]:
    """They are weighted if training was, and the data has that column.

    The chunks `also` have these further columns.
    """
    schema, rows = description.schema, None
    source = open_for(description, data, reading, schema.selection(labelled=True, also=also))
    weights = [schema.weight.name] if schema.weight else []
    if weights and key(weights[0]) not in map(key, source.names):
        absent = weights.pop()
        if warns:
            log.warning(f"{source} has no column {shown(absent)}, so its rows count alike")
    chunks = source.chunks(schema.selection(labelled=True, also=[*weights, *also]))
    for chunk, rows in encoded(schema, chunks, monitor, labelled=True, warns=warns):
        yield chunk, rows
    if rows is None:
        raise ValueError(f"{source} has no rows of data")
