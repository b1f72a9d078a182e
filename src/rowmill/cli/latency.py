"""`rowmill latency`: how long a saved model takes to answer."""

from pathlib import Path
from typing import Annotated

import typer

import rowmill as rm
from rowmill import recipes
from rowmill.cli.data import Mmap, Model, check_inputs, say
from rowmill.cli.output import JsonFlag, print_json
from rowmill.cli.tune import check_target
from rowmill.recipes.settings import check_range


def _several(help: str) -> object:
    return typer.Option(help=help, metavar="A,B,...")


def latency(
    model: Model,
    batch_sizes: Annotated[list[str] | None, _several("Default: 1,4,64.")] = None,
    precisions: Annotated[
        list[str] | None, _several("Of fp32, bf16, int8, int4, int2. Default: the model's own.")
    ] = None,
    threads: Annotated[list[str] | None, _several("Default: torch's count.")] = None,
    iterations: Annotated[int, typer.Option(help="Timed requests for each setting.")] = 1000,
    warmup: Annotated[int, typer.Option(help="Untimed requests before them.")] = 50,
    csv: Annotated[Path | None, typer.Option(help="Also write the results to this file.")] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Also draw them, as .png, .svg or .pdf.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace those files if they exist.")
    ] = False,
    mmap: Mmap = False,
    as_json: JsonFlag = False,
) -> None:
    """Time a model alone, and on whole records, with ids as frequent as in training."""
    from rowmill.recipes.serving.latency_report import check_plot_path

    sizes, counts = _numbers("--batch-sizes", batch_sizes), _numbers("--threads", threads)
    check_range("iterations", iterations, 1, 1 << 30)
    check_range("warmup", warmup, 0, 1 << 30)
    for path in filter(None, (csv, plot)):
        check_target(path, overwrite)
    if plot:
        check_plot_path(plot)
    if csv and plot and csv.resolve() == plot.resolve():
        raise ValueError("--csv and --plot name the same file")
    check_inputs(model)
    from rowmill.recipes.serving.latency import time_records
    from rowmill.recipes.serving.latency_requests import Requests
    from rowmill.recipes.tasks.supervised.label import row_label

    predictor = recipes.load(model, mmap=mmap)
    row_label(predictor.description.schema, "prediction for a row to time")
    report = rm.latency(
        predictor.module,
        requests := Requests(predictor.description),
        batch_sizes=sizes or (1, 4, 64),
        precisions=_words(precisions),
        threads=counts,
        iterations=iterations,
        warmup=warmup,
    )
    whole = time_records(predictor.score, requests.records(warmup + iterations), warmup)
    if as_json:
        print_json({"score": whole, "results": report.results})
    else:
        times = "mean {mean_ms:.3f}, p50 {p50_ms:.3f}, p99 {p99_ms:.3f}".format_map(whole)
        print(f"{report}\nOne record through `score`, from raw values to its answer: {times}.")
    for target, write in ((csv, report.write_csv), (plot, report.plot)):
        if target:
            write(target)
            say(f"Wrote {target}.")


def _words(values: list[str] | None) -> list[str] | None:
    return [word.strip() for value in values for word in value.split(",")] if values else None


def _numbers(option: str, values: list[str] | None) -> list[int] | None:
    words = _words(values)
    for word in words or ():
        if not (word.isdecimal() and int(word)):
            raise ValueError(f"{option} takes whole numbers of at least 1, not {word!r}")
    return [*map(int, words)] if words else None
