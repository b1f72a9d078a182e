"""`rowmill evaluate`."""

from typing import Any

from rowmill import recipes
from rowmill.cli.data import (
    Files,
    Mmap,
    Model,
    describe,
    describe_rows,
    display,
    figure,
    flags_of,
)
from rowmill.cli.output import JsonFlag, print_json, print_table
from rowmill.recipes.settings import EvaluateOptions, ReadOptions


@flags_of(EvaluateOptions, ReadOptions)
def evaluate(
    model: Model,
    files: Files,
    mmap: Mmap = False,
    json: JsonFlag = False,
    **options: Any,
) -> None:
    """Score a model on labelled data."""
    with display() as monitor:
        result = recipes.load(model, mmap=mmap).evaluate(files, monitor=monitor, **options)
    if json:
        print_json(result)
    else:
        print(f"{describe_rows(result)}: {describe(result)}")
        if "importance" in result:
            rises = [(name, figure(rise)) for name, rise in result["importance"].items()]
            print_table(("column", "rise in the loss when it is shuffled"), rises)
