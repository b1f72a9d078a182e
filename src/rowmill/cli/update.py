"""`rowmill update`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rowmill import recipes
from rowmill.cli.data import Model, check_inputs, describe, describe_rows, display, flags_of
from rowmill.cli.output import JsonFlag, print_json, printable
from rowmill.recipes.settings import ReadOptions


@flags_of(ReadOptions)
def update(
    model: Model,
    files: Annotated[
        list[Path] | None, typer.Argument(help="Labelled rows, in any form that `train` takes.")
    ] = None,
    join: Annotated[
        list[str] | None,
        typer.Option(help="New and changed rows for a side table.", metavar="FILE[:KEY]"),
    ] = None,
    check: Annotated[
        list[Path] | None,
        typer.Option(help="Refuse a model that does clearly worse on these rows.", metavar="FILE"),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Learn even rows that look wrong or were learnt before.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report, and save nothing.")] = False,
    epochs: Annotated[
        int | None,
        typer.Option(
            help="Passes over the new rows. Default: while held-out ones gain; for retrieval 2, "
            "over the whole log."
        ),
    ] = None,
    negative_rate: Annotated[
        float | None,
        typer.Option(help="The share of the negative rows that they kept. Default: training's."),
    ] = None,
    json: JsonFlag = False,
    **reading: Any,
) -> None:
    """Let a model learn from further labelled rows, in place. A bad day's rows are refused."""
    from rowmill.recipes.data.features.table_files import join_requests

    tables = [Path(str(request.data)) for request in join_requests(join)]
    check_inputs(model, [*(files or ()), *(check or ()), *tables], **reading)
    with display() as monitor:
        result = recipes.update(
            model,
            files or None,
            join=join,
            force=force,
            dry_run=dry_run,
            check=check or None,
            epochs=epochs,
            negative_rate=negative_rate,
            monitor=monitor,
            **reading,
        )
    if json:
        print_json(result)
        return
    changed = 0
    for table in result.get("side_tables", ()):
        counts = f"{table['new_rows']:,} new rows and {table['changed_rows']:,} changed ones"
        print(printable(f"Side table {table['table']}: {counts}"))
        changed += table["new_rows"] + table["changed_rows"]
    if result["rows"]:
        scores = describe(result) or "no new pair to score"
        print(f"{describe_rows(result, 'new rows')}, before learning from them: {scores}")
    elif not changed:
        skipped = result["skipped_rows"]
        reason = f"All {skipped:,} rows were learnt already" if skipped else "Nothing is new"
        print(printable(f"{reason}, so {model} stays as it is."))
        return
    for when, metrics in result.get("check", {}).items():
        print(f"{describe_rows(metrics, 'rows to check')}, {when}: {describe(metrics)}")
    if dry_run:
        print(
            printable(
                f"Dry run: {model} stays as it is, and would gain {result['new_ids']:,} table rows."
            )
        )
    elif result["rows"] or result["new_ids"]:
        print(printable(f"Updated {model}, whose tables gained {result['new_ids']:,} rows."))
    else:
        print(printable(f"Updated {model}."))
