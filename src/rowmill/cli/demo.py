"""`rowmill demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from rowmill import recipes
from rowmill.cli.data import describe_choice, display, say
from rowmill.cli.output import JsonFlag, print_json, print_table


def demo(
    out: Annotated[Path | None, typer.Option(help="Keep the model, in this folder.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model there.")] = False,
    json: JsonFlag = False,
) -> None:
    """Predict late flights from a year of New York's, with the default settings."""
    from rowmill.kernels.jit.host import vector_instructions
    from rowmill.recipes import flights

    if overwrite and out is None:
        raise ValueError("--overwrite needs --out")
    data = flights.read()
    say(f"Learning from {len(data):,} flights which will arrive over 15 minutes late.")
    training, test = flights.split(data, seed=0)
    with tempfile.TemporaryDirectory() as scratch, display() as monitor:
        result = recipes.train(
            training,
            label=flights.LABEL,
            categorical=flights.FEATURES,
            test=test,
            out=out or scratch,
            overwrite=overwrite,
            monitor=monitor,
        )
    say(f"Chose {describe_choice(result['chosen'])}.")
    report = {
        "auc": result["auc"],
        "logloss": result["logloss"],
        "rows": len(data),
        "test_rows": result["rows"],
        "rows_per_second": result["rows_per_second"],
        "vector_instructions": vector_instructions(),
    }
    if json:
        print_json(report)
    else:
        lines = [
            ("AUC", f"{report['auc']:.4f}"),
            ("Log loss", f"{report['logloss']:.4f}"),
            ("Training speed", f"{report['rows_per_second']:,} rows a second"),
            ("Vector instructions", report["vector_instructions"]),
        ]
        print_table(("Held-out flights", f"{len(test):,}"), lines)
