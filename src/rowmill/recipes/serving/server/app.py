"""The ASGI application: it checks a request, finds its protocol, and scores it.

A request is scored on the event loop, wholly by one version of the model.
"""

import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, cast

import orjson

from rowmill.recipes.data.limits import MAX_REQUEST_BYTES, MAX_REQUEST_ROWS
from rowmill.recipes.data.names import shown
from rowmill.recipes.serving.server import allowed_hosts, metrics
from rowmill.recipes.serving.server.batching import Batcher
from rowmill.recipes.serving.server.messages import (
    JSON_HEADERS,
    Headers,
    RequestError,
    Response,
    json_response,
)
from rowmill.recipes.serving.server.protocol_v1 import ProtocolV1
from rowmill.recipes.serving.server.protocol_v2 import ProtocolV2
from rowmill.recipes.serving.server.reloading import LiveModel, LoadedModel
from rowmill.recipes.serving.server.sharing import log

Receive = Callable[[], Awaitable[dict[str, object]]]
Send = Callable[[dict[str, object]], Awaitable[None]]

_CHECKED_HEADERS = frozenset([b"host", b"origin", b"content-length", b"content-encoding"])
_VERSIONED = re.compile(r"(/v[12]/models/[^/]+)/(versions|labels)/([^/:]+)(.*)")


class Scope(TypedDict, total=False):
    """The part of ASGI's description of a request that this application reads."""

    type: str
    method: str
    path: str
    query_string: bytes
    headers: Headers
    client: tuple[str, int]
    server: tuple[str, int]


@dataclass(frozen=True)
class ServerOptions:
    """The options of `rowmill serve` that each worker needs.

    Args:
        allowed_hosts: The names besides this machine's that `Host` and `Origin` may have.
        scratch: A folder that several workers share.
    """

    folder: Path
    name: str
    mmap: bool = False
    max_bytes: int = MAX_REQUEST_BYTES
    max_rows: int = MAX_REQUEST_ROWS
    allowed_hosts: frozenset[str] = frozenset()
    scratch: Path | None = None


class ModelApp:
    """Whoever runs this also calls `model.refresh` now and then, on another thread."""

    def __init__(self, options: ServerOptions) -> None:
        self._options, self._batcher = options, Batcher()
        self.model = LiveModel(options.folder, mmap=options.mmap, scratch=options.scratch)
        self._metrics = metrics.Metrics(self.model.current.version, options.scratch)
        self.model.on_reload = self._metrics.count_reload
        protocols: list[ProtocolV1 | ProtocolV2] = [
            ProtocolV1(options.name, options.max_rows),
            ProtocolV2(options.name, options.max_rows),
        ]
        self._readers = {protocol.scoring_path: protocol.read for protocol in protocols}
        self._pages = {path: page for own in protocols for path, page in own.pages.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        started, rows, model = time.perf_counter(), 0, None
        path, version = scope["path"], None
        if path not in self._readers:
            path, version = _without_version(path)
        read = self._readers.get(path)
        try:
            self._check(scope, path)
            content = b"" if read is None else await self._body(receive)
            model = self.model.current  # A slow sender must not keep an old version in memory.
            if version not in (None, f"versions/{model.version}"):
                raise RequestError(404, f"only version {model.version} is being served")
            if read is None:
                response = self._page(path, model)
            else:
                query = read(content, scope["headers"], model)
                answers = await self._batcher.score(model, query, scope.get("client"))
                response, rows = query.respond(answers), len(answers)
        except Exception as error:
            response = _failure(error)
        body, headers, status = response
        headers = [*headers, (b"content-length", b"%d" % len(body))]
        if model is not None:
            headers.append(model.version_header)
        seconds = time.perf_counter() - started
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})
        if read is not None:  # The client need not wait for this.
            self._metrics.count_request(status, rows, seconds)

    def _check(self, scope: Scope, path: str) -> None:
        """Refuse what can be refused before the body is read."""
        for name, value in scope["headers"]:
            if name in _CHECKED_HEADERS:
                self._check_header(name, value, scope)
        if path in self._readers:
            if scope["method"] != "POST":
                raise RequestError(405, "use POST", [(b"allow", b"POST")])
        elif path not in self._pages and path != "/metrics":
            routes = f"POST {' or '.join(self._readers)}, or GET /v1/models/{self._options.name}"
            raise RequestError(404, f"there is no {shown(scope['path'])} here; use {routes}")
        elif scope["method"] not in ("GET", "HEAD"):
            raise RequestError(405, "use GET", [(b"allow", b"GET, HEAD")])
        if scope.get("query_string"):
            raise ValueError(
                'the URL takes no query; an option goes in the body, as "parameters": {"top": 3}'
            )

    def _check_header(self, name: bytes, value: bytes, scope: Scope) -> None:
        if name == b"content-length":
            self._check_size(int(value))
        elif name == b"content-encoding":
            if value.lower() != b"identity":
                raise RequestError(415, "send the body without compression")
        else:
            own_address = server[0] if (server := scope.get("server")) else None
            if not allowed_hosts.is_allowed(value, self._options.allowed_hosts, own_address):
                header = f"{name.decode().title()} {shown(value.decode('latin-1'))}"
                raise RequestError(403, f"the {header} is foreign; name it with --allow-host")

    def _check_size(self, size: int) -> None:
        if size > (limit := self._options.max_bytes):
            raise RequestError(413, f"the body is past the limit of {limit:,} bytes (--max-bytes)")

    async def _body(self, receive: Receive) -> bytes:
        pieces, size = [], 0
        while True:
            message = await receive()
            pieces.append(piece := cast(bytes, message.get("body", b"")))
            self._check_size(size := size + len(piece))
            if not message.get("more_body"):
                return b"".join(pieces)

    def _page(self, path: str, model: LoadedModel) -> Response:
        if path == "/metrics":
            return Response(self._metrics.exposition(), [(b"content-type", metrics.CONTENT_TYPE)])
        return json_response(self._pages[path](model))


def _without_version(path: str) -> tuple[str, str | None]:
    """Split a path into its route and its `versions/N` or `labels/NAME`, if it has one."""
    path = path.removesuffix("/") or "/"
    if match := _VERSIONED.fullmatch(path):
        return match[1] + match[4], f"{match[2]}/{match[3]}"
    return path, None


def _failure(error: Exception) -> Response:
    # A message may quote half of a surrogate pair, which UTF-8 cannot hold.
    body = orjson.dumps({"error": str(error).encode(errors="backslashreplace").decode()})
    if isinstance(error, RequestError):
        return Response(body, [*JSON_HEADERS, *error.headers], error.status)
    if isinstance(error, ValueError | TypeError):
        return Response(body, status=400)
    log.error("a request failed", exc_info=error)
    return Response(body, status=500)
