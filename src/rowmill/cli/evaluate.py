"""`rowmill evaluate`."""

from rowmill import recipes
from rowmill.cli.data import (
    Columns,
    Decimal,
    Encoding,
    Files,
    Format,
    Mmap,
    Model,
    describe,
    display,
)
from rowmill.cli.output import JsonFlag, print_json


def evaluate(
    model: Model,
    files: Files,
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
            monitor=monitor,
            format=format,
            columns=columns or (),
            encoding=encoding,
            decimal=decimal,
        )
    if json:
        print_json(result)
    else:
        print(f"{result['rows']:,} rows: {describe(result)}")
