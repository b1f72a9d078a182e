"""`rowmill train`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from rowmill import recipes
from rowmill.cli.data import (
    Files,
    describe,
    describe_choice,
    describe_member,
    describe_rows,
    display,
    flags_of,
    say,
)
from rowmill.cli.output import JsonFlag, print_json, printable, stderr
from rowmill.recipes.settings import ReadOptions, TrainOptions
from rowmill.recipes.tasks import TASKS


@flags_of(TrainOptions, ReadOptions, task=TASKS)
def train(
    files: Files,
    out: Annotated[Path, typer.Option(help="The model folder to write.")],
    valid: Annotated[list[Path] | None, typer.Option(help="Validate on this file.")] = None,
    test: Annotated[list[Path] | None, typer.Option(help="Score the model on this file.")] = None,
    join: Annotated[
        list[str] | None,
        typer.Option(
            help="A side table, such as one of users or items. The model keeps it. Default key: "
            "the one column that the log has too.",
            metavar="FILE[:KEY]",
        ),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model.")] = False,
    json: JsonFlag = False,
    **options: Any,
) -> None:
    """Train a model on data files, and save it in a folder."""
    options |= {"out": out, "valid": valid, "test": test, "resume": resume, "overwrite": overwrite}
    # Under torchrun the first rank reports, and the others speak only of an error.
    stderr.quiet = int(os.environ.get("WORLD_SIZE", 1)) > 1 and os.environ.get("RANK") != "0"
    try:
        with display() as monitor:
            result = recipes.train(files, join=join, monitor=monitor, **options)
    except KeyboardInterrupt:
        say("Interrupted. The same command with --resume goes on from the last checkpoint.")
        raise typer.Exit(130) from None
    if stderr.quiet:
        return None
    if json:
        return print_json(result)
    tried = len(result["trials"])
    start = f"Of {tried} settings, chose" if tried > 1 else "Trained with"
    if members := result["chosen"].get("blend"):
        print(f"{start} a blend:")
        for member in members:
            print(f"  {describe_member(member)}")
    else:
        print(f"{start} {describe_choice(result['chosen'])}.")
    again = result["learnt_rows"] > result["train_rows"]
    ending = ", with the validation rows learnt too." if again else "."
    # A blend's members each have their own best epoch.
    when = "" if members else f", as it was after epoch {result['best_epoch']}"
    print(printable(f"Saved {out}{when}{ending}"))
    print(f"{'Test' if test else 'Validation'}, {describe_rows(result)}: {describe(result)}")
    return None
