"""`rowmill predict`."""

from typing import Annotated, Any

import typer

from rowmill.cli.data import (
    Files,
    Mmap,
    Model,
    Out,
    check_inputs,
    flags_of,
    load_for_one_use,
    names_in,
)
from rowmill.cli.output import JsonFlag
from rowmill.cli.results import write_results
from rowmill.recipes.data.limits import MAX_CLASSES
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import ReadOptions, check_range


@flags_of(ReadOptions)
def predict(
    model: Model,
    files: Files,
    out: Out = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="Input columns to copy.", metavar="A,B,...")
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(help="Give the K likeliest classes, with their probabilities.", metavar="K"),
    ] = None,
    mmap: Mmap = False,
    json: JsonFlag = False,
    **reading: Any,
) -> None:
    """Write a prediction for each row of the data, in its order."""
    check_range("top", top, 1, MAX_CLASSES)

    def frames(monitor: Monitor) -> Any:
        check_inputs(model, files, **reading)
        return load_for_one_use(model, mmap=mmap, encodes=True).predict_chunks(
            files,
            keep=names_in(keep),
            top=top,
            monitor=monitor,
            **reading,
        )

    write_results(frames, "predictions", out, model, files, json=json)
