"""Where the commands that write a table of results put it."""

import gzip
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from rowmill.cli.data import display, say
from rowmill.cli.output import print_json
from rowmill.recipes.monitor import Monitor

if TYPE_CHECKING:
    import polars as pl

_OTHER_FORMATS = (".json", ".jsonl", ".xlsx", ".pq", ".arrow", ".zip", ".bz2", ".xz", ".zst")


def write_results(
    frames: Callable[[Monitor], Iterable["pl.DataFrame"]],
    what: str,
    out: Path | None,
    model: Path,
    inputs: list[Path],
    *,
    json: bool,
) -> None:
    """Write the `frames` to `out` or to standard output. Messages call their rows `what`."""
    from rowmill.recipes.serving import writing

    if out is None and json:
        raise ValueError(f"--json needs --out, for the {what} to go to")
    if out is not None:
        _check_target(out, model, inputs, what)
    with display() as monitor:
        # A bar would be drawn over the results.
        results = frames(Monitor() if out is None and sys.stdout.isatty() else monitor)
        with _opened(out) as stream:
            if out is not None and ".parquet" in _suffixes(out)[-1:]:
                rows = writing.write_parquet(results, stream, out.parent)
            else:
                rows = writing.write(results, stream, "\t" if ".tsv" in _suffixes(out) else ",")
    if json:
        print_json({"rows": rows, "out": str(out)})
    elif out:
        say(f"Wrote {rows:,} {what} to {out}.")


def _suffixes(out: Path | None) -> list[str]:
    return [suffix.lower() for suffix in out.suffixes[-2:]] if out else []


@contextmanager
def _opened(out: Path | None) -> Iterator[BinaryIO]:
    """A file gets all of the results, or stays as it was."""
    from rowmill.io.disk import replacing

    with ExitStack() as stack:
        stream = stack.enter_context(replacing(out)) if out else sys.stdout.buffer
        if _suffixes(out)[-1:] == [".gz"]:
            stream = cast(BinaryIO, stack.enter_context(gzip.GzipFile("", "wb", 6, stream)))
        yield stream


def _check_target(out: Path, model: Path, files: list[Path], what: str) -> None:
    if out.suffix.lower() in _OTHER_FORMATS or _suffixes(out) == [".parquet", ".gz"]:
        raise ValueError(
            f"--out {out}: {what} are written as .csv or .tsv, plain or .gz, or as .parquet"
        )
    if out.is_dir():
        raise IsADirectoryError(f"--out {out} is a folder; name a file")
    if not out.exists():
        if not out.resolve().parent.is_dir():
            raise FileNotFoundError(f"--out {out}: the folder does not exist")
        return
    inputs = [*files, *(path for folder in files if folder.is_dir() for path in folder.rglob("*"))]
    inputs += [model / "model.json", *model.glob("*.parquet"), *model.glob("weights*/*")]
    if any(path.exists() and out.samefile(path) for path in inputs):
        raise ValueError(f"--out {out} is one of the inputs, and would be lost")
