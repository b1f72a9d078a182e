"""`rowmill recommend` and `rowmill similar`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rowmill.cli.data import Mmap, Model, Out, check_inputs, flags_of, load_for_one_use, names_in
from rowmill.cli.output import JsonFlag
from rowmill.cli.results import write_results
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import ReadOptions, check_range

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
Exclude = Annotated[
    list[Path] | None,
    typer.Option(
        help="Leave out this file's items; with a column of users, for those.", metavar="FILE"
    ),
]
Keep = Annotated[
    list[str] | None,
    typer.Option(help="Columns of the side tables to add, such as a title.", metavar="A,B,..."),
]
Where = Annotated[
    list[str] | None,
    typer.Option(
        help="Choose only items with genre=Drama or year>=1990, say.", metavar="CONDITION"
    ),
]


@flags_of(ReadOptions)
def recommend(
    model: Model,
    files: Ids = None,
    top: Top = 10,
    out: Out = None,
    history: Annotated[
        list[Path] | None,
        typer.Option(
            help="Events that the model has not learnt. Default ids: theirs.", metavar="FILE"
        ),
    ] = None,
    seen: Annotated[
        bool | None,
        typer.Option(help="Allow the items that a user has had. Default: as in training."),
    ] = None,
    exclude: Exclude = None,
    items: Items = None,
    where: Where = None,
    keep: Keep = None,
    mmap: Mmap = False,
    json: JsonFlag = False,
    **reading: Any,
) -> None:
    """Write each user's best items, from a retrieval model."""
    check_range("top", top, 1, 1 << 30)
    conditions = _conditions(where)

    def frames(monitor: Monitor) -> Iterable["pl.DataFrame"]:
        check_inputs(model, inputs, **reading)
        from rowmill.recipes.tasks.retrieval.listing import ListOptions

        options = ListOptions(top, seen, history, exclude, items, conditions, names_in(keep))
        lister = load_for_one_use(model, mmap=mmap).lister()
        return lister.recommend(files or None, options, ReadOptions(**reading), monitor)

    inputs = [path for own in (files, history, exclude, items) for path in own or ()]
    write_results(frames, "recommendations", out, model, inputs, json=json)


@flags_of(ReadOptions)
def similar(
    model: Model,
    files: Ids = None,
    top: Top = 10,
    out: Out = None,
    exclude: Exclude = None,
    items: Items = None,
    where: Where = None,
    keep: Keep = None,
    mmap: Mmap = False,
    json: JsonFlag = False,
    **reading: Any,
) -> None:
    """Write the items nearest to each item, from a retrieval model."""
    check_range("top", top, 1, 1 << 30)
    conditions = _conditions(where)

    def frames(monitor: Monitor) -> Iterable["pl.DataFrame"]:
        check_inputs(model, inputs, **reading)
        from rowmill.recipes.tasks.retrieval.listing import ListOptions

        options = ListOptions(
            top, exclude=exclude, items=items, where=conditions, keep=names_in(keep)
        )
        lister = load_for_one_use(model, mmap=mmap).lister()
        return lister.similar(files or None, options, ReadOptions(**reading), monitor)

    inputs = [path for own in (files, exclude, items) for path in own or ()]
    write_results(frames, "similar items", out, model, inputs, json=json)


def _conditions(given: Sequence[str] | None) -> dict[str, object] | None:
    """Turn the flags into `where`. Of several values for one column, any will do."""
    values: dict[str, list[str]] = {}
    ranges: dict[str, dict[str, str]] = {}
    for condition in given or ():
        if (match := re.fullmatch(r"([^<>=!]+)([<>]?=)(.*)", condition, re.DOTALL)) is None:
            raise ValueError(
                f"--where takes COLUMN=VALUE, COLUMN>=N or COLUMN<=N, not {condition!r}"
            )
        name, sign, value = match[1].strip(), match[2], match[3]
        if sign == "=":
            values.setdefault(name, []).append(value)
        else:
            ranges.setdefault(name, {})["min" if sign == ">=" else "max"] = value
    if both := values.keys() & ranges.keys():
        raise ValueError(f"--where gives both values and a range for {min(both)!r}")
    return {**values, **ranges} or None
