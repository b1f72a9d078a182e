"""Running the application on uvicorn, in this process or in several workers."""

import atexit
import contextlib
import functools
import gc
import json
import multiprocessing
import shlex
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
import uvicorn
from uvicorn.config import LOGGING_CONFIG
from uvicorn.supervisors import Multiprocess

from rowmill.recipes.serving.server.app import ModelApp, ServerOptions
from rowmill.recipes.serving.server.sharing import log
from rowmill.recipes.tasks.records.encoder import Raw

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 30  # for requests that are under way at SIGTERM
_IMPORT_SECONDS = 120  # for a worker to import torch, before it can answer its parent


def uvicorn_config(factory: Callable[[], Any], workers: int = 1) -> uvicorn.Config:
    own = {log.name: {"handlers": ["default"], "level": "INFO", "propagate": False}}
    return uvicorn.Config(
        factory,
        factory=True,
        workers=workers,
        interface="asgi3",
        lifespan="off",
        ws="none",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        log_level="warning",
        log_config=LOGGING_CONFIG | {"loggers": LOGGING_CONFIG["loggers"] | own},
        timeout_graceful_shutdown=_GRACE_SECONDS,
        timeout_worker_healthcheck=_IMPORT_SECONDS,
    )


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    options: ServerOptions, host: str, port: int, workers: int, announce: Callable[[str], None]
) -> None:
    """Serve until SIGTERM or SIGINT. `announce` gets a command line that asks for a prediction."""
    with contextlib.ExitStack() as stack:
        app = _start(options)  # also with workers, so that a bad model is one plain message
        listener = stack.enter_context(listen(host, port))
        command = curl_line(listener, options.name, app.model.current.example)
        if workers == 1:
            server = uvicorn.Server(uvicorn_config(functools.partial(_watched, app)))
            # uvicorn passes the signal on to this handler once it has finished the requests.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, server.handle_exit)
            announce(command)
            return server.run([listener])
        del app
        gc.collect()
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rowmill-")))
        factory = functools.partial(_start_worker, replace(options, scratch=scratch))
        supervisor = Multiprocess(uvicorn_config(factory, workers), [listener])
        announce(command)
        return supervisor.run()


def curl_line(listener: socket.socket, name: str, record: Raw) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    url = f"http://{address}/v1/models/{quote(name)}:predict"
    return shlex.join(["curl", url, "-d", json.dumps({"instances": [record]})])


def _start(options: ServerOptions) -> ModelApp:
    torch.set_num_threads(1)  # Cores serve more requests as workers than as threads.
    gc.freeze()  # Collecting after a reload would otherwise walk all of torch, while requests wait.
    return ModelApp(options)


def _start_worker(options: ServerOptions) -> ModelApp:
    return _watched(_start(options))


def _watched(app: ModelApp) -> ModelApp:
    def watch() -> None:
        parent = multiprocessing.parent_process()
        while parent is None or parent.is_alive():
            time.sleep(_POLL_SECONDS)
            with loading:
                app.model.refresh()
        signal.raise_signal(signal.SIGTERM)  # A killed parent must not leave its workers behind.

    # An exit waits for a load that is under way, or Python would end its thread inside torch.
    loading = threading.Lock()
    atexit.register(loading.acquire)
    threading.Thread(target=watch, name="rowmill-reload", daemon=True).start()
    return app
