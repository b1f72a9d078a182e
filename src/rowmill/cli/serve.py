"""`rowmill serve`."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from rowmill.cli.data import Mmap, Model, say
from rowmill.recipes.data.limits import MAX_REQUEST_BYTES, MAX_REQUEST_ROWS


def serve(
    model: Model,
    host: Annotated[
        str, typer.Option(help="The address to listen on. There is no authentication.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    name: Annotated[str | None, typer.Option(help="In the routes. Default: the folder's.")] = None,
    workers: Annotated[int, typer.Option(min=1, help="Processes. Several map the tables.")] = 1,
    max_bytes: Annotated[int, typer.Option(min=1, help="Of a request.")] = MAX_REQUEST_BYTES,
    max_rows: Annotated[int, typer.Option(min=1, help="Of a request.")] = MAX_REQUEST_ROWS,
    mmap: Mmap = False,
) -> None:
    """Answer HTTP requests with a model, and take up each new version of it."""
    if not all(map(importlib.util.find_spec, ("uvicorn", "orjson", "prometheus_client"))):
        raise ValueError("serving needs more packages: pip install 'rowmill[serve]'")
    # The path is not resolved, so that a link which is moved to another model is followed.
    name = Path(os.path.abspath(model)).name if name is None else name
    if not name or "/" in name or not name.isprintable():
        raise ValueError(f"{name!r} cannot stand in a route; choose another with --name")
    if not host:
        raise ValueError("--host is empty; pass 0.0.0.0 to listen on all addresses")
    from rowmill.recipes.serving.server import hosting
    from rowmill.recipes.serving.server.app import ServerOptions

    def announce(command: str) -> None:
        say(f"Serving {model} as {name}. Try:")
        print(command, flush=True)

    maps = mmap or (workers > 1 and sys.platform != "win32")
    options = ServerOptions(model, name, maps, max_bytes=max_bytes, max_rows=max_rows)
    hosting.serve(options, host, port, workers, announce)
