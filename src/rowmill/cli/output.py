"""What the commands share in printing: results on standard output, the rest on standard error."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from rowmill.recipes.data.names import printable as printable

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]

# Markup and emoji codes are off, so that text from a user's data is never interpreted.
stdout = Console(markup=False, emoji=False, highlight=False)
wide_stdout = Console(markup=False, emoji=False, highlight=False, width=200)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def print_json(result: Mapping[str, object]) -> None:
    print(json.dumps(result, allow_nan=False))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], console: Console = stdout
) -> None:
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console.print(table)
