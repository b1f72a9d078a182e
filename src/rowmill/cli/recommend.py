"""`rowmill recommend` and `rowmill similar`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rowmill import recipes
from rowmill.cli.data import Mmap, Model, Out, flags_of
from rowmill.cli.output import JsonFlag
from rowmill.cli.results import write_results
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import ReadOptions

if TYPE_CHECKING:
    import polars as pl

Ids = Annotated[
    list[Path] | None,
    typer.Argument(help="Files with the ids, and perhaps descriptions. Default: all known ids."),
]
Top = Annotated[int, typer.Option(help="How many items for each.", metavar="K")]
Items = Annotated[
    list[Path] | None,
    typer.Option(help="Choose only among this file's items, which may be new.", metavar="FILE"),
]


@flags_of(ReadOptions)
def recommend(
    model: Model,
    files: Ids = None,
    top: Top = 10,
    out: Out = None,
    seen: Annotated[
        bool, typer.Option("--seen", help="Allow the items that a user had in training.")
    ] = False,
    items: Items = None,
    mmap: Mmap = False,
    json: JsonFlag = False,
    **reading: Any,
) -> None:
    """Write each user's best items, from a retrieval model."""

    def frames(monitor: Monitor) -> Iterable["pl.DataFrame"]:
        recommender, how = recipes.load(model, mmap=mmap).recommender(), ReadOptions(**reading)
        return recommender.frames(files or None, top, how, seen=seen, items=items, monitor=monitor)

    inputs = [*(files or ()), *(items or ())]
    write_results(frames, "recommendations", out, model, inputs, json=json)


@flags_of(ReadOptions)
def similar(
    model: Model,
    files: Ids = None,
    top: Top = 10,
    out: Out = None,
    items: Items = None,
    mmap: Mmap = False,
    json: JsonFlag = False,
    **reading: Any,
) -> None:
    """Write the items nearest to each item, from a retrieval model."""

    def frames(monitor: Monitor) -> Iterable["pl.DataFrame"]:
        recommender, how = recipes.load(model, mmap=mmap).recommender(), ReadOptions(**reading)
        return recommender.frames(
            files or None, top, how, similar=True, items=items, monitor=monitor
        )

    write_results(frames, "similar items", out, model, [*(files or ()), *(items or ())], json=json)
