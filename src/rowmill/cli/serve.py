"""`rowmill serve`."""

import importlib.util
import os
from pathlib import Path
from typing import Annotated

import typer

from rowmill.cli.data import Mmap, Model, check_inputs, say
from rowmill.recipes.data.limits import MAX_REQUEST_BYTES, MAX_REQUEST_ROWS


def serve(
    model: Model,
    host: Annotated[
        str, typer.Option(help="The address to listen on. There is no authentication.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    name: Annotated[
        str | None, typer.Option(help="The model's name in the URLs. Default: the folder's.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Accept this Host or Origin too, as a proxy may need."),
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="Processes, which share the tables.")] = 1,
    max_bytes: Annotated[
        int, typer.Option(min=1, help="The most bytes in a request.")
    ] = MAX_REQUEST_BYTES,
    max_rows: Annotated[
        int, typer.Option(min=1, help="The most records in a request.")
    ] = MAX_REQUEST_ROWS,
    mmap: Mmap = False,
) -> None:
    """Answer HTTP requests with a model, and take up each new version of it."""
    packages = "uvicorn", "httptools", "orjson", "prometheus_client"
    if not all(map(importlib.util.find_spec, packages)):
        raise ValueError("serving needs more packages: pip install 'rowmill[serve]'")
    # The path is not resolved, so that a link which is moved to another model is followed.
    name = Path(os.path.abspath(model)).name if name is None else name
    if not name or "/" in name or not name.isprintable():
        raise ValueError(f"{name!r} cannot stand in a route; choose another with --name")
    if not host:
        raise ValueError("--host is empty; pass 0.0.0.0 to listen on all addresses")
    check_inputs(model)
    # Another program's folder of metrics must not get this server's.
    os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
    from rowmill.recipes.serving.server import hosting
    from rowmill.recipes.serving.server.app import ServerOptions

    def announce(command: str) -> None:
        say(f"Serving {model} as {name}. Try:")
        print(command, flush=True)

    hosts = hosting.hosts_to_allow(host, allow_host or ())
    options = ServerOptions(model, name, mmap, max_bytes, max_rows, allowed_hosts=hosts)
    hosting.serve(options, host, port, workers, announce)
