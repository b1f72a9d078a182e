"""`rowmill similar`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rowmill import recipes
from rowmill.cli.data import Columns, Decimal, Encoding, Items, Mmap, Model, Out
from rowmill.cli.output import JsonFlag
from rowmill.cli.results import write_results
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import ReadOptions


def similar(
    model: Model,
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Files with the items' ids, and perhaps descriptions. Default: all items."
        ),
    ] = None,
    top: Annotated[int, typer.Option(help="How many items for each.", metavar="K")] = 10,
    out: Out = None,
    items: Items = None,
    mmap: Mmap = False,
    json: JsonFlag = False,
    columns: Columns = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
) -> None:
    """Write the items nearest to each item, from a retrieval model."""
    from rowmill.recipes.tasks.retrieval.recommender import Recommender

    def frames(monitor: Monitor) -> Any:
        loaded, reading = (
            recipes.load(model, mmap=mmap),
            ReadOptions(None, columns or (), encoding, decimal),
        )
        return Recommender(loaded.description, loaded.module).frames(
            files or None,
            top,
            reading,
            similar=True,
            seen=False,
            items=items or None,
            monitor=monitor,
        )

    write_results(frames, "similar items", out, model, [*(files or ()), *(items or ())], json=json)
