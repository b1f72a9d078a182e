"""The `rowmill` command. Each verb is a file, and imports torch only when it runs."""

import gc
import sys
from typing import Annotated

import typer

import rowmill
from rowmill.cli import (
    demo,
    doctor,
    evaluate,
    export,
    info,
    latency,
    predict,
    quantize,
    recommend,
    rollback,
    run,
    serve,
    train,
    tune,
    update,
)
from rowmill.cli.output import printable
from rowmill.cpu.plan import fit_own_threads
from rowmill.cpu.sharing import sharing_cores

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, name="rowmill"
)
app.command()(demo.demo)
app.command()(train.train)
app.command()(evaluate.evaluate)
app.command()(predict.predict)
app.command()(recommend.recommend)
app.command()(recommend.similar)
app.command()(quantize.quantize)
app.command()(update.update)
app.command()(rollback.rollback)
app.command()(info.info)
app.command()(serve.serve)
app.command()(export.export)
app.command()(latency.latency)
app.command(context_settings=run.PASS_THROUGH)(run.run)
app.command(context_settings=run.PASS_THROUGH)(tune.tune)
app.command()(doctor.doctor)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rowmill {rowmill.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Train and serve large embedding tables on CPUs."""
    # These three judge the user's settings, and must see them unchanged.
    if context.invoked_subcommand not in ("doctor", "run", "tune"):
        fit_own_threads()
    # Training, updating and evaluating see to this themselves, as they do in Python.
    if context.invoked_subcommand in ("predict", "recommend", "similar", "quantize", "export"):
        context.with_resource(sharing_cores())


def start() -> None:
    """Run `main`, in a process that does nothing else."""
    # Importing torch makes a million lasting objects. The collector would walk them again and
    # again, and once more at exit.
    gc.set_threshold(200_000, 20, 20)
    try:
        main()
    finally:
        gc.freeze()


def main() -> None:
    """Run a command. A user's mistake ends in one plain message and status 2."""
    try:
        app(prog_name="rowmill")
    except (ValueError, OSError, FloatingPointError) as error:
        print(f"rowmill: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
