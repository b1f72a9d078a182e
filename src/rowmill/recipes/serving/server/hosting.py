"""Running the application on uvicorn, in this process or in several workers."""

import atexit
import functools
import gc
import json
import logging.config
import os
import shlex
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import torch
import uvicorn
from prometheus_client.multiprocess import mark_process_dead
from uvicorn.config import LOGGING_CONFIG

from rowmill.recipes.serving.server import allowed_hosts, metrics
from rowmill.recipes.serving.server.app import ModelApp, ServerOptions
from rowmill.recipes.serving.server.connection import Connection
from rowmill.recipes.serving.server.sharing import log
from rowmill.recipes.serving.server.supervisor import Supervisor
from rowmill.recipes.tasks.records.encoder import Record

_POLL_SECONDS = 0.1  # between two looks at the model's folder
_GRACE_SECONDS = 30  # for requests that are under way at SIGTERM
# A proxy must be the one to close an idle connection, or a request that it has just sent is lost.
# Envoy waits longest, for an hour.
_KEEP_ALIVE_SECONDS = 3700
_LOGGER = {log.name: {"handlers": ["default"], "level": "INFO", "propagate": False}}
_LOGGING = LOGGING_CONFIG | {"loggers": LOGGING_CONFIG["loggers"] | _LOGGER}


def uvicorn_config(factory: Callable[[], object]) -> uvicorn.Config:
    return uvicorn.Config(
        factory,
        factory=True,
        workers=1,
        http=Connection,
        interface="asgi3",
        lifespan="off",
        ws="none",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        log_level="warning",
        log_config=_LOGGING,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )


def listen(host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=_family(host), backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def hosts_to_allow(host: str, named: Sequence[str]) -> frozenset[str]:
    """Work out `ServerOptions.allowed_hosts` from `--host` and the values of `--allow-host`."""
    names = frozenset(map(allowed_hosts.host_name, named))
    try:
        address = socket.getaddrinfo(host, None, _family(host))[0][4][0]
    except socket.gaierror as error:
        raise ValueError(f"cannot listen on --host {host!r}: {error.strerror}") from None
    if names or allowed_hosts.is_loopback(str(address)):
        return names | {host.lower()}
    return frozenset([allowed_hosts.ANY])  # Other machines may know this one by any name.


def serve(
    options: ServerOptions, host: str, port: int, workers: int, announce: Callable[[str], None]
) -> None:
    """Serve until SIGTERM or SIGINT. `announce` gets a command line that asks for a prediction."""
    # The model is loaded here even with workers, so that a bad one gives one plain message.
    app = _load(replace(options, mmap=options.mmap or (workers > 1 and os.name != "nt")))
    with listen(host, port) as listener:
        command = curl_line(listener, options.name, app.model.current.example)
        if workers == 1:
            return _run(app, listener, lambda: announce(command))
        del app
        gc.collect()
        return _supervise(options, listener, workers, lambda: announce(command))


def curl_line(listener: socket.socket, name: str, record: Record) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    url = f"http://{address}/v1/models/{quote(name)}:predict"
    return shlex.join(["curl", url, "-d", json.dumps({"instances": [record]})])


def _load(options: ServerOptions) -> ModelApp:
    torch.set_num_threads(1)  # Cores serve more requests as workers than as threads.
    gc.freeze()  # Collecting after a reload would otherwise walk all of torch, while requests wait.
    return ModelApp(options)


def _run(app: ModelApp, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    def watch_folder() -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with loading:
                app.model.refresh()

    server = uvicorn.Server(uvicorn_config(lambda: app))
    # uvicorn passes the signal on to this handler once it has finished the requests.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    # An exit waits for a load that is under way, or Python would end its thread inside torch.
    loading = threading.Lock()
    atexit.register(loading.acquire)
    threading.Thread(target=watch_folder, name="rowmill-reload", daemon=True).start()
    on_ready()
    server.run([listener])


def _run_worker(options: ServerOptions, listener: socket.socket) -> None:
    try:
        app = _load(options)
    except (ValueError, OSError) as error:
        raise SystemExit(f"rowmill: a worker cannot load the model: {error}") from None
    _run(app, listener, lambda: None)


def _supervise(
    options: ServerOptions, listener: socket.socket, workers: int, on_ready: Callable[[], None]
) -> None:
    logging.config.dictConfig(_LOGGING)
    with tempfile.TemporaryDirectory(prefix="rowmill-") as scratch:
        os.environ[metrics.FOLDER_VARIABLE] = scratch
        work = functools.partial(_run_worker, replace(options, scratch=Path(scratch)), listener)
        supervisor = Supervisor(work, on_death=mark_process_dead)
        stopping = [signal.SIGINT, signal.SIGTERM]
        if os.name != "nt" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            stopping.append(signal.SIGHUP)  # A closed terminal must not leave `scratch` behind.
        for number in stopping:
            signal.signal(number, lambda *_: setattr(supervisor, "should_stop", True))
        on_ready()
        try:
            supervisor.run(workers)
        finally:
            listener.close()
            supervisor.stop(_GRACE_SECONDS + 5)
