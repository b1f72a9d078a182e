"""`rowmill evaluate`."""

from typing import Annotated

import typer

from rowmill import recipes
from rowmill.cli.data import (
    Columns,
    Decimal,
    Encoding,
    Files,
    Format,
    Items,
    Mmap,
    Model,
    describe,
    describe_rows,
    display,
    figure,
)
from rowmill.cli.output import JsonFlag, print_json, print_table


def evaluate(
    model: Model,
    files: Files,
    importance: Annotated[
        bool, typer.Option("--importance", help="Show how much the model relies on each column.")
    ] = False,
    items: Items = None,
    mmap: Mmap = False,
    json: JsonFlag = False,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
) -> None:
    """Score a model on labelled data."""
    with display() as monitor:
        result = recipes.load(model, mmap=mmap).evaluate(
            files,
            importance=importance,
            items=items or None,
            monitor=monitor,
            format=format,
            columns=columns or (),
            encoding=encoding,
            decimal=decimal,
        )
    if json:
        print_json(result)
    else:
        print(f"{describe_rows(result)}: {describe(result)}")
        if importance:
            rises = [(name, figure(rise)) for name, rise in result["importance"].items()]
            print_table(("column", "rise in the loss when it is shuffled"), rises)
