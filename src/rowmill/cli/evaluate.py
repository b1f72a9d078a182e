"""`rowmill evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from rowmill.cli.data import (
    Files,
    Mmap,
    Model,
    check_inputs,
    describe,
    describe_rows,
    display,
    figure,
    flags_of,
    load_for_one_use,
    say,
)
from rowmill.cli.output import JsonFlag, print_json, print_table, printable, wide_stdout
from rowmill.recipes.settings import EvaluateOptions, ReadOptions, metric_titles

_MOST_LINES = 30


@flags_of(EvaluateOptions, ReadOptions)
def evaluate(
    model: Model,
    files: Files,
    mmap: Mmap = False,
    json: JsonFlag = False,
    **options: Any,
) -> None:
    """Score a model on labelled data."""
    own = {field.name: options.pop(field.name) for field in fields(EvaluateOptions)}
    EvaluateOptions(**own)
    check_inputs(model, [*files, *(own["items"] or ())], **options)
    options |= own
    with display() as monitor:
        predictor = load_for_one_use(model, mmap=mmap, encodes=True)
        result = predictor.evaluate(files, monitor=monitor, **options)
    if json:
        print_json(result)
        return
    print(f"{describe_rows(result)}: {describe(result)}")
    if "groups" in result:
        print(f"GAUC is over the {result['groups']:,} groups that have both classes.")
    if "classes" in result:
        _print_largest(result["classes"], "class", "class")
    if "segments" in result:
        _print_largest(result["segments"], "segment", options["by"])
    if "importance" in result:
        rises = [(name, figure(rise)) for name, rise in result["importance"].items()]
        print()
        print_table(("column", "rise in the loss when it is shuffled"), rises)
    if options["plot"]:
        say(f"Drew {options['plot']}.")


def _print_largest(entries: Sequence[Mapping[str, Any]], key: str, title: str) -> None:
    """Print a table of the metrics of the classes or segments that have the most rows."""
    largest = sorted(entries, key=lambda entry: -entry["rows"])[:_MOST_LINES]
    titles = {name: own for entry in largest for name, own in metric_titles(entry).items()}
    lines = [
        [
            entry[key] or "(empty)",
            f"{entry['rows']:,}",
            *("-" if entry.get(name) is None else figure(entry[name]) for name in titles),
        ]
        for entry in largest
    ]
    print()
    # A narrow terminal may wrap these lines, but no figure is cut in two.
    print_table((printable(title), "rows", *titles.values()), lines, wide_stdout)
    if more := len(entries) - len(largest):
        print(f"{more:,} more are left out; --json has them all.")
