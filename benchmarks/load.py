"""A load generator for servers on loopback, and servers without a model, to compare with.

The generator replays prepared requests and reads just enough of each answer to find its end. A
whole HTTP client in Python would be slower than the servers that it measures.
"""

import contextlib
import itertools
import re
import selectors
import signal
import socket
import subprocess
import sys
import time
from typing import NamedTuple

import orjson

_LENGTH = re.compile(rb"content-length: (\d+)")
_VERSION = re.compile(rb"model-version: (\d+)")


class Reply(NamedTuple):
    request: int  # its place among the bodies
    seconds: float
    head: bytes
    body: bytes

    @property
    def status(self):
        return int(self.head[9:12])

    @property
    def version(self):
        return int(_VERSION.search(self.head)[1])


def replies(port, bodies, connections, name="model"):
    """Each connection sends its next request as soon as it has an answer, until this is closed."""
    head = f"POST /v1/models/{name}:predict HTTP/1.1\r\nhost: localhost\r\n".encode()
    head += b"content-type: application/json\r\ncontent-length: %d\r\n\r\n"
    requests = itertools.cycle(enumerate(head % len(body) + body for body in bodies))

    def send(connection, state):
        number, request = next(requests)
        state[:] = number, time.perf_counter(), b""
        connection.sendall(request)

    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for _ in range(connections):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(connection, selectors.EVENT_READ, state := [])
            send(connection, state)
        while ready := selector.select(120):
            for (connection, _, _, state), _ in ready:
                if not (received := connection.recv(1 << 16)):
                    raise ConnectionError("the server closed a connection")
                state[2] += received
                headers, ended, body = state[2].partition(b"\r\n\r\n")
                if ended and len(body) >= int(_LENGTH.search(headers)[1]):
                    reply = Reply(state[0], time.perf_counter() - state[1], headers, body)
                    send(connection, state)
                    yield reply
    raise TimeoutError("the server does not answer")


@contextlib.contextmanager
def running(*arguments, **options):
    """A Python process that prints its URL, and the port in that. It is ended with SIGTERM."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            process.announced = process.stdout.readline()
            yield process, int(re.search(r"127\.0\.0\.1:(\d+)", process.announced)[1])
        finally:
            process.send_signal(signal.SIGTERM)


def serving(folder, *options, **settings):
    return running(
        "-m", "rowmill", "serve", folder, "--port", 0, "--name", "model", *options, **settings
    )


async def empty_handler(scope, receive, send):
    await receive()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"2")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b"{}"})


async def json_handler(scope, receive, send):
    instances = orjson.loads((await receive())["body"])["instances"]
    body = orjson.dumps({"predictions": [{"probability": 1 / len(r)} for r in instances]})
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


if __name__ == "__main__":
    import gc

    import uvicorn

    from rowmill.recipes.serving.server import hosting

    gc.freeze()
    with hosting.listen("127.0.0.1", 0) as listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(hosting.uvicorn_config(lambda: globals()[sys.argv[1]])).run([listener])
