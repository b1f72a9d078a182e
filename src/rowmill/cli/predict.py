"""`rowmill predict`."""

import gzip
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from rowmill import recipes
from rowmill.cli.data import Columns, Decimal, Encoding, Files, Format, Mmap, Model, display, say
from rowmill.cli.output import JsonFlag, print_json


def predict(
    model: Model,
    files: Files,
    out: Annotated[
        Path | None, typer.Option(help="A .csv or .tsv file. Default: standard output.")
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="Input columns to copy.", metavar="A,B,...")
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(help="Give the K likeliest classes, with their probabilities.", metavar="K"),
    ] = None,
    mmap: Mmap = False,
    json: JsonFlag = False,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
) -> None:
    """Write a prediction for each row of the data, in its order."""
    from rowmill.recipes.serving import writing

    if out is None and json:
        raise ValueError("--json needs --out, for the predictions to go to")
    if out is not None:
        _check_target(out, model, files)
    with display() as monitor:
        frames = recipes.load(model, mmap=mmap).predict_chunks(
            files,
            keep=[name.strip() for names in keep or () for name in names.split(",")],
            top=top,
            # A bar would be drawn over the predictions.
            monitor=None if out is None and sys.stdout.isatty() else monitor,
            format=format,
            columns=columns or (),
            encoding=encoding,
            decimal=decimal,
        )
        with _opened(out) as stream:
            rows = writing.write(frames, stream, "\t" if ".tsv" in _suffixes(out) else ",")
    if json:
        print_json({"rows": rows, "out": str(out)})
    elif out:
        say(f"Wrote {rows:,} predictions to {out}.")


def _suffixes(out: Path | None) -> list[str]:
    return [suffix.lower() for suffix in out.suffixes[-2:]] if out else []


@contextmanager
def _opened(out: Path | None) -> Iterator[Any]:
    """A file gets all of the predictions, or stays as it was."""
    from rowmill.io.disk import replacing

    with ExitStack() as stack:
        stream = stack.enter_context(replacing(out)) if out else sys.stdout.buffer
        packed = _suffixes(out)[-1:] == [".gz"]
        yield stack.enter_context(gzip.GzipFile("", "wb", 6, stream)) if packed else stream


def _check_target(out: Path, model: Path, files: list[Path]) -> None:
    if out.suffix.lower() in (".parquet", ".json", ".jsonl", ".xlsx", ".zip", ".bz2", ".xz"):
        raise ValueError(f"--out {out}: predictions are written as .csv or .tsv, plain or .gz")
    if out.is_dir():
        raise IsADirectoryError(f"--out {out} is a folder; name a file")
    if not out.exists():
        return
    inputs = [*files, *(path for folder in files if folder.is_dir() for path in folder.rglob("*"))]
    inputs += [model / "model.json", *model.glob("*.parquet"), *model.glob("weights*/*")]
    if any(path.exists() and out.samefile(path) for path in inputs):
        raise ValueError(f"--out {out} is one of the inputs, and would be lost")
