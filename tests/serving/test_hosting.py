"""Connections, host names and workers. The server is a thread of this process, on loopback."""

import functools
import http.client
import json
import os
import signal
import socket
import sys
import threading
import time

import psutil
import pytest
import uvicorn

from rowmill.recipes.serving.server import hosting, supervisor
from rowmill.recipes.serving.server.app import ModelApp, ServerOptions
from tests.serving.heartbeat_worker import leave_mark_and_wait
from tests.serving.test_server import PREDICT, RECORDS, ask

BODY = json.dumps({"instances": RECORDS[:2]}).encode()
OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"


@pytest.fixture(scope="module")
def app(folders):
    hosts = hosting.hosts_to_allow("127.0.0.1", ["Models.Example"])
    return ModelApp(ServerOptions(folders("binary"), "m", allowed_hosts=hosts))


@pytest.fixture(scope="module")
def address(app):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hosting, "_LOGGING", None)  # Other tests read this process's log.
        server = uvicorn.Server(hosting.uvicorn_config(lambda: app))
    assert server.config.timeout_keep_alive > 3600  # the longest that a common proxy waits
    with hosting.listen("127.0.0.1", 0) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        yield listener.getsockname()
        server.should_exit = True
        thread.join()


def read_response(stream):
    status = int(stream.readline().split()[1])
    return status, stream.read(int(http.client.parse_headers(stream)["content-length"]))


@pytest.mark.parametrize("piece", [1 << 20, 97])
def test_an_offer_of_http_2_is_declined_and_the_body_is_kept(app, address, piece):
    start = b"POST %s HTTP/1.1\r\nHost: localhost\r\n" % PREDICT.encode()
    sized = b"Content-Length: %d\r\n\r\n%s" % (len(BODY), BODY)
    chunked = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)
    closing = OFFER.replace(b"Upgrade,", b"close, Upgrade,")
    ends = [OFFER + sized, OFFER + chunked, sized, closing + sized]
    data = b"".join(start + end for end in ends)
    with socket.create_connection(address, timeout=30) as link, link.makefile("rb") as stream:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for first in range(0, len(data), piece):
            link.sendall(data[first : first + piece])
            time.sleep(0.002)
        responses = [read_response(stream) for _ in ends]
    expected = ask(app, BODY).body
    assert [(status, json.loads(body)) for status, body in responses] == [(200, expected)] * 4


@pytest.mark.parametrize("start", [b"CONNECT localhost:1 HTTP/1.1", b"PRI * HTTP/2.0\r\n\r\nSM"])
def test_other_protocols_are_refused(address, start):
    with socket.create_connection(address, timeout=30) as link, link.makefile("rb") as stream:
        link.sendall(start + b"\r\n\r\n")
        assert read_response(stream)[0] == 400


def test_on_loopback_a_foreign_host_or_origin_is_refused(address):
    link = http.client.HTTPConnection(*address, timeout=30)

    def statuses(**headers):
        found = set()
        for request in (("POST", PREDICT, BODY), ("GET", "/metrics", None)):
            link.request(*request, headers)
            with link.getresponse() as response:
                found.add(response.status)
                assert (b"--allow-host" in response.read()) == (response.status == 403)
        return found

    own = "localhost", "LOCALHOST.:80", "127.0.0.1:1", "[::1]:8000", "models.example:443"
    foreign = "site.example", "localhost.site.example", "127.0.0.1.site.example", "a@localhost"
    for name in (*own, *foreign, "x.models.example", "192.0.2.1"):
        expected = {200 if name in own else 403}
        assert statuses(Host=name) == statuses(Origin=f"https://{name}") == expected, name
    assert statuses(Origin="null") == {403}
    link.close()


@pytest.mark.parametrize(
    ("host", "named", "status"),
    [("::1", [], 403), ("0.0.0.0", [], 200), ("0.0.0.0", ["a.example"], 403), ("::1", ["*"], 200)],
)
def test_elsewhere_hosts_are_checked_only_if_some_are_named(folders, host, named, status):
    hosts = hosting.hosts_to_allow(host, named)
    app = ModelApp(ServerOptions(folders("binary"), "m", allowed_hosts=hosts))
    assert ask(app, path="/", headers=[(b"host", b"site.example")]).status == status
    own = {"headers": [(b"host", b"192.0.2.1:80")], "server": ("192.0.2.1", 80)}
    assert ask(app, path="/", **own).status == 200  # as a cluster's health check asks


@pytest.mark.skipif(sys.platform == "win32", reason="stops processes with a signal")
def test_a_dead_worker_is_replaced_and_a_stalled_one_delays_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_RESTART_SECONDS", 0)
    monkeypatch.setattr(supervisor, "_STALL_SECONDS_AT_STOP", 0.3)
    deaths = []
    own = supervisor.Supervisor(functools.partial(leave_mark_and_wait, tmp_path), deaths.append)

    def started(count):
        while len(marks := list(tmp_path.iterdir())) < count:
            time.sleep(0.02)
        return [int(mark.name) for mark in marks]

    (thread := threading.Thread(target=own.run, args=(2,))).start()
    try:
        stalled, killed = started(2)
        os.kill(stalled, signal.SIGSTOP)
        os.kill(killed, signal.SIGKILL)
        everyone = started(3)
    finally:
        own.should_stop = True
        thread.join()
        own.stop(seconds=3600)
    assert deaths == [killed]
    assert not any(map(psutil.pid_exists, everyone))
