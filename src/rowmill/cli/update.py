"""`rowmill update`."""

from typing import Annotated, Any

import typer

from rowmill import recipes
from rowmill.cli.data import (
    Files,
    Model,
    describe,
    describe_rows,
    display,
    flags_of,
)
from rowmill.cli.output import JsonFlag, print_json, printable
from rowmill.recipes.settings import ReadOptions


@flags_of(ReadOptions)
def update(
    model: Model,
    files: Files,
    epochs: Annotated[
        int | None,
        typer.Option(
            help="Passes over the new rows. Default: as in training, up to 3; for retrieval 2, "
            "over the whole log."
        ),
    ] = None,
    json: JsonFlag = False,
    **reading: Any,
) -> None:
    """Let a model learn from further labelled rows, in place."""
    with display() as monitor:
        result = recipes.update(model, files, epochs=epochs, monitor=monitor, **reading)
    if json:
        return print_json(result)
    scores = describe(result) or "no new pair to score"
    print(f"{describe_rows(result, 'new rows')}, before learning from them: {scores}")
    return print(printable(f"Updated {model}, which has {result['new_ids']:,} new ids."))
