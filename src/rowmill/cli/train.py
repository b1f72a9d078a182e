"""`rowmill train`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from rowmill import recipes
from rowmill.cli.data import (
    Columns,
    Decimal,
    Encoding,
    Files,
    Format,
    describe,
    describe_choice,
    describe_rows,
    display,
    say,
)
from rowmill.cli.output import JsonFlag, print_json, printable, stderr
from rowmill.recipes.settings import MODELS, OPTIMIZERS, TASKS, TrainOptions


def _option(panel: str, help: str, metavar: str | None = None, flag: str | None = None) -> Any:
    flags = [flag] if flag else []
    return typer.Option(*flags, help=help, metavar=metavar, rich_help_panel=panel)


def _searched(panel: str, help: str) -> Any:
    """An option whose default here is that of a run without a search."""
    return typer.Option(
        help=f"{help} Default: by the data.", show_default=False, rich_help_panel=panel
    )


def _kind(help: str) -> Any:
    return _option("Columns", help, "A,B,...")


def _retrieval(help: str) -> Any:
    return _option("Retrieval", help, "ID,A,...")


Names = list[str] | None
Paths = list[Path] | None


def train(
    context: typer.Context,
    files: Files,
    out: Annotated[Path, typer.Option(help="The model folder to write.")],
    label: Annotated[str | None, typer.Option(help="The column to predict.")] = None,
    task: Annotated[str | None, typer.Option(help=", ".join(TASKS) + ".")] = None,
    test: Annotated[Paths, typer.Option(help="Score the finished model on this file.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model.")] = False,
    json: JsonFlag = False,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    categorical: Annotated[Names, _kind("Ids and categories.")] = None,
    numeric: Annotated[Names, _kind("Quantities.")] = None,
    bag: Annotated[Names, _kind("Lists, such as Drama|War.")] = None,
    text: Annotated[Names, _kind("Free text.")] = None,
    ignore: Annotated[Names, _kind("Columns to leave out.")] = None,
    weight: Annotated[str | None, _option("Columns", "Each row's weight.", "COLUMN")] = None,
    time: Annotated[
        str | None, _option("Columns", "Validate on the latest rows.", "COLUMN")
    ] = None,
    user: Annotated[
        Names, _retrieval("The user's id, then columns that describe the user.")
    ] = None,
    item: Annotated[
        Names, _retrieval("The item's id, then columns that describe the item.")
    ] = None,
    temperature: Annotated[
        float | None, _option("Retrieval", "Of the softmax. Default: by the data.")
    ] = None,
    positive: Annotated[str | None, _option("Columns", "The class to give the chance of.")] = None,
    bigrams: Annotated[bool, _option("Columns", "Use word pairs too.", flag="--bigrams")] = False,
    min_count: Annotated[
        int, _option("Columns", "Rarer values share a row.")
    ] = TrainOptions.min_count,
    model: Annotated[str, _searched("Model", ", ".join(MODELS) + ".")] = "deepfm",
    dim: Annotated[
        int | None, _option("Model", "Table width: up to 16, or 64 or 128 for text.")
    ] = None,
    hidden: Annotated[str | None, _option("Model", "Hidden layers: 128,64.", "N,N,...")] = None,
    vectors: Annotated[Path | None, _option("Model", "Pretrained word vectors for text.")] = None,
    freeze: Annotated[bool, _option("Model", "Do not fine-tune them.", flag="--freeze")] = False,
    optimizer: Annotated[
        str, _option("Fitting", ", ".join(OPTIMIZERS) + ".")
    ] = TrainOptions.optimizer,
    lr: Annotated[float | None, _option("Fitting", "The tables' learning rate.")] = None,
    dense_lr: Annotated[float, _searched("Fitting", "That of the dense layers.")] = 0.002,
    weight_decay: Annotated[float | None, _option("Fitting", "Default: the optimizer's.")] = None,
    batch_size: Annotated[int | None, _option("Fitting", "Default: by the data's size.")] = None,
    epochs: Annotated[
        int, _option("Fitting", "The most passes over the data.")
    ] = TrainOptions.epochs,
    patience: Annotated[int, _searched("Fitting", "Epochs without gain.")] = 3,
    search: Annotated[
        int | None, _option("Fitting", "The most settings to try; 0 for none.")
    ] = None,
    valid: Annotated[Paths, _option("Fitting", "Validate on this file.")] = None,
    valid_fraction: Annotated[float | None, _option("Fitting", "Or on this share of rows.")] = None,
    precision: Annotated[str, _option("Fitting", "Of the dense layers: fp32 or bf16.")] = "auto",
    seed: Annotated[int, _option("Fitting", "For the split, start and order.")] = TrainOptions.seed,
) -> None:
    """Train a model on data files, and save it in a folder."""
    # The flags are `recipes.train`'s keywords, and one that was left out keeps its default there.
    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = [name for name, source in sources.items() if source and source.name != "DEFAULT"]
    options = {name: context.params[name] for name in given if name not in ("files", "json")}
    if hidden is not None:
        options["hidden"] = _widths(hidden)
    # Under torchrun the first rank reports, and the others speak only of an error.
    stderr.quiet = int(os.environ.get("WORLD_SIZE", 1)) > 1 and os.environ.get("RANK") != "0"
    try:
        with display() as monitor:
            result = recipes.train(files, monitor=monitor, **options)
    except KeyboardInterrupt:
        say("Interrupted. The same command with --resume goes on from the last checkpoint.")
        raise typer.Exit(130) from None
    if stderr.quiet:
        return None
    if json:
        return print_json(result)
    if "chosen" in result:  # not in a model that version 0.1 finished
        tried = len(result["trials"])
        start = f"Of {tried} settings, chose" if tried > 1 else "Trained with"
        print(f"{start} {describe_choice(result['chosen'])}.")
    again = result.get("learnt_rows", 0) > result["train_rows"]
    ending = ", with the validation rows learnt too." if again else "."
    print(printable(f"Saved {out}, as it was after epoch {result['best_epoch']}{ending}"))
    print(f"{'Test' if test else 'Validation'}, {describe_rows(result)}: {describe(result)}")
    return None


def _widths(text: str) -> list[int]:
    try:
        return [int(width) for width in text.split(",")]
    except ValueError:
        raise ValueError(f"--hidden takes widths such as 256,128, not {text!r}") from None
