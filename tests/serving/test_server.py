"""The application is called in this process. One test starts the command, on loopback."""

import asyncio
import concurrent.futures
import contextlib
import http.client
import itertools
import json
import logging
import os
import shlex
import signal
import socket
import sys
import threading
import time
import urllib.request
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

import rowmill as rm
from benchmarks import load
from rowmill import recipes
from rowmill.recipes.models.folder import commit
from rowmill.recipes.serving.server import hosting, reloading, sharing
from rowmill.recipes.serving.server.app import ModelApp, ServerOptions
from rowmill.recipes.tasks import catalogue
from tests.serving.conftest import KINDS
from tests.serving.support import LABELS, assert_same, log

PREDICT = "/v1/models/m:predict"
RECORDS = log(20, seed=5, users=60).drop(LABELS).to_dicts()


def ask(app, body=None, path=PREDICT, method=None, headers=(), **scope):
    """`body` is JSON's Python form, bytes, or an iterator of pieces."""
    body = (
        body if isinstance(body, bytes) or hasattr(body, "__next__") else json.dumps(body).encode()
    )
    method = method or ("GET" if body == b"null" else "POST")
    sent = []

    async def receive():
        if isinstance(body, bytes):
            return {"type": "http.request", "body": body}
        piece = next(body, b"")
        return {"type": "http.request", "body": piece, "more_body": bool(piece)}

    async def send(message):
        sent.append(message)

    scope |= {"type": "http", "method": method, "path": path, "headers": headers}
    asyncio.run(app(scope, receive, send))
    headers, text = dict(sent[0]["headers"]), sent[1]["body"]
    assert int(headers[b"content-length"]) == len(text)
    parsed = json.loads(text) if b"json" in headers[b"content-type"] else text
    return SimpleNamespace(
        status=sent[0]["status"],
        version=headers.get(b"model-version"),
        body=parsed,
        headers=headers,
    )


def metrics(text):
    samples = (
        s for family in text_string_to_metric_families(text.decode()) for s in family.samples
    )
    return {" ".join([s.name, *s.labels.values()]): s.value for s in samples}


@pytest.mark.parametrize("kind", KINDS)
def test_predictions_are_the_tasks(folders, kind):
    app, model = ModelApp(ServerOptions(folders(kind), "m")), recipes.load(folders(kind))
    body = json.dumps({"instances": RECORDS, "signature_name": "serving_default"}).encode()
    for sent in (body, iter([body[:100], body[100:]])):
        answer = ask(app, sent)
        assert (answer.status, list(answer.body)) == (200, ["predictions"])
        assert_same(answer.body["predictions"], model.predict(RECORDS))
    ranked = ask(app, {"instances": RECORDS, "parameters": {"top": 2}})
    if kind == "regression":
        assert (ranked.status, "predicts a number" in ranked.body["error"]) == (400, True)
    else:
        assert_same(ranked.body["predictions"], model.predict(RECORDS, top=2))
    assert ask(app, {"instances": []}).body == {"predictions": []}
    assert ask(app, {"instances": [app.model.current.example]}).status == 200


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("faulty", [None, 0, 3])
def test_requests_that_arrive_together_get_their_own_answers(folders, kind, faulty):
    app, model = ModelApp(ServerOptions(folders(kind), "m")), recipes.load(folders(kind))
    scorer = Mock(wraps=app.model.current.scorer)
    app.model.current = app.model.current._replace(scorer=scorer)
    cuts = [0, 1, 3, 3, 4, 9, 10, 17, 18, 20]
    requests = [RECORDS[start:end] for start, end in itertools.pairwise(cuts)]
    if faulty is not None:
        requests[faulty] = [RECORDS[0] | {"price": "dear"}]

    async def post(client, records):
        receive = AsyncMock(return_value={"body": json.dumps({"instances": records}).encode()})
        scope = {"type": "http", "method": "POST", "path": PREDICT, "headers": (), "client": client}
        await app(scope, receive, send := AsyncMock())
        return json.loads(send.call_args.args[0]["body"])

    async def post_all():
        return await asyncio.gather(*itertools.starmap(post, enumerate(requests)))

    answers = asyncio.run(post_all())
    if faulty is not None:
        assert answers.pop(faulty)["error"].startswith("the numeric column 'price'")
        del requests[faulty]
    predictions = [answer["predictions"] for answer in answers]
    assert list(map(len, predictions)) == list(map(len, requests))
    assert_same([*itertools.chain(*predictions)], model.predict([*itertools.chain(*requests)]))
    if faulty is None:
        assert sorted(len(call.args[0]) for call in scorer.many.call_args_list) == [0, 3, 17]


@pytest.mark.parametrize("kind", ["binary", "classes"])
def test_bad_requests_are_told_the_cause(folders, kind):
    app = ModelApp(ServerOptions(folders(kind), "m", max_bytes=9000, max_rows=5))

    def with_values(**values):
        return {"instances": [RECORDS[0], RECORDS[0] | values]}

    cases = [
        (b"", 400, "not valid JSON"),
        (b'{"instances": [{"price": nan}]}', 400, "not valid JSON"),
        (b'{"instances": [{"price": ' + b"1" * 5000 + b"}]}", 400, "4300 digits"),
        (with_values(ad={"b64": "a b"}), 400, "not base64"),
        ({"inputs": {"ad": ["x"], "price": [1, 2]}}, 400, "'ad' has 1 and 'price' has 2"),
        ({"inputs": {"ad": ["x"], "price": 1}}, 400, "must be a list"),
        ({"inputs": {}}, 400, "no inputs"),
        ({"inputs": {"ad": ["x"] * 6}}, 413, "limit of 5 rows"),
        (b'{"instances": ["\xff"]}', 400, "not valid JSON"),
        (b"[" * 4000 + b"]" * 4000, 400, "nested"),
        ([RECORDS[0]], 400, '"instances"'),
        ({"instances": RECORDS[0]}, 400, '"instances"'),
        ({"instances": [[1, 2]]}, 400, "not be a list"),
        ({"instances": [RECORDS[0], None]}, 400, "record 2"),
        ({"instances": [{}]}, 400, "none of the model's columns"),
        (with_values(price="dear"), 400, "record 2: the numeric column 'price': 'dear'"),
        (with_values(price=[1]), 400, "not a list"),
        (with_values(ad=["x"]), 400, "not a list"),
        (with_values(ad={"x": 1}), 400, "'ad': an object"),
        (with_values() | {"inputs": 1}, 400, "either"),
        (with_values() | {"top": 1}, 400, "unknown key, 'top'"),
        (with_values() | {"signature_name": "other"}, 400, "serving_default"),
        (with_values() | {"parameters": {"k": 1}}, 400, "'top'"),
        (with_values() | {"parameters": {"top": True}}, 400, "whole number"),
        ({"instances": RECORDS[:6]}, 413, "limit of 5 rows"),
        (b" " * 9001, 413, "limit of 9,000 bytes"),
        (iter(lambda: b" " * 100, None), 413, "limit of 9,000 bytes"),
    ]
    if kind == "classes":
        cases.append((with_values(tags=[["a"]]), 400, "nested too deeply"))
    for body, status, cause in cases:
        answer = ask(app, body)
        assert (answer.status, cause in answer.body["error"]) == (status, True), answer
    assert ask(app, iter(pytest.fail, None), headers=[(b"content-length", b"9001")]).status == 413
    assert ask(app).status == ask(app, {}, "/metrics").status == 405
    assert PREDICT in ask(app, {}, "/v1/models/other:predict").body["error"]
    assert "no query" in ask(app, with_values(), query_string=b"top=2").body["error"]
    assert ask(app, with_values(), headers=[(b"content-encoding", b"gzip")]).status == 415
    assert ask(app, {"instances": RECORDS[:5]}).status == 200
    counts = metrics(ask(app, path="/metrics").body)
    assert [counts[f"rowmill_requests_total {code}"] for code in (200, 405, 413)] == [1, 1, 5]
    assert counts["rowmill_request_seconds_bucket +Inf"] == len(cases) + 5
    assert counts["rowmill_rows_total"] == 5


def test_a_new_commit_is_taken_up_and_a_damaged_one_is_not(copy_of, caplog, monkeypatch):
    monkeypatch.setattr(reloading, "_FIRST_RETRY_SECONDS", 0)
    folder, request = copy_of("binary"), {"instances": RECORDS}
    app = ModelApp(ServerOptions(folder, "m", mmap=True))
    first, status = ask(app, request), ask(app, path="/v1/models/m").body
    assert (status["name"], status["ready"], status["version"]) == (
        "m",
        True,
        first.version.decode(),
    )
    assert status["model_version_status"][0]["state"] == "AVAILABLE"

    recipes.update(folder, log(200, seed=1, users=60))
    expected, saved = recipes.load(folder).predict(RECORDS), catalogue.read(folder)
    newest = max(saved.weights.glob("data*"), key=lambda path: path.stat().st_mtime_ns)
    for path in (newest, folder / saved.files["vocabulary"][-1], folder / "model.json"):
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2])
        (folder / "model.json").touch()
        caplog.clear()
        app.model.refresh()
        app.model.refresh()
        assert ask(app, request) == first
        [record] = [r for r in caplog.records if r.levelno == logging.ERROR]
        assert path.name in record.getMessage()
        path.write_bytes(whole)

    old = weakref.ref(app.model.current.scorer.module.tables)
    app.model.refresh()
    second = ask(app, request)
    assert_same(second.body["predictions"], expected)
    assert int(second.version) == saved.version > int(first.version)
    assert old() is None
    counts = metrics(ask(app, path="/metrics").body)
    assert (counts["rowmill_reloads_total loaded"], counts["rowmill_reloads_total failed"]) == (
        1,
        3,
    )
    assert counts["rowmill_model_version"] == saved.version


def test_the_server_follows_a_rollback(copy_of, tmp_path):
    folder, request = copy_of("binary"), {"instances": RECORDS}
    (scratch := tmp_path / "scratch").mkdir()
    app = ModelApp(ServerOptions(folder, "m", scratch=scratch))
    first = ask(app, request)
    recipes.update(folder, log(200, seed=1, users=60), epochs=1)
    app.model.refresh()
    assert ask(app, request).body != first.body
    recipes.rollback(folder)
    app.model.refresh()
    last = ask(app, request)
    assert (last.body, int(last.version)) == (first.body, catalogue.read(folder).version)


def test_under_load_each_answer_is_wholly_one_versions(copy_of):
    app, stop = (
        ModelApp(ServerOptions(folder := copy_of("binary"), "m", mmap=True)),
        threading.Event(),
    )
    expected, answers = {}, []

    def keep_asking():
        while not stop.wait(0.02):
            answers.append(ask(app, {"instances": RECORDS}))

    with concurrent.futures.ThreadPoolExecutor() as threads:
        asking = threads.submit(keep_asking)
        try:
            for day in range(3):
                if day:
                    recipes.update(folder, log(50, seed=day, users=30 + 15 * day))
                expected[catalogue.read(folder).version] = recipes.load(folder).predict(RECORDS)
                app.model.refresh()
                answers.append(ask(app, {"instances": RECORDS}))
        finally:
            stop.set()
        asking.result()
    assert {int(answer.version) for answer in answers} == expected.keys()
    for answer in answers:
        assert_same(answer.body["predictions"], expected[int(answer.version)])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_share_one_whole_copy_of_an_updated_model(copy_of, tmp_path, monkeypatch, caplog):
    (scratch := tmp_path / "scratch").mkdir()
    options = ServerOptions(folder := copy_of("binary"), "m", scratch=scratch)
    apps = [ModelApp(options) for _ in range(2)]
    assert str(folder) not in Path("/proc/self/maps").read_text()  # so `cp` onto it does no harm
    for day in range(2):
        saved, module = catalogue.read(folder), recipes.load(folder).module
        module.tables.weight("user").data[0] += 1
        rm.save(folder / (weights := commit.adopt(folder, saved.weights)), module, incremental=True)
        commit.publish(folder, saved.description, weights)
        if day:
            monkeypatch.setattr(sharing, "rm", Mock(save=Mock(side_effect=OSError("No space"))))
        for app in apps:
            app.model.refresh()
            answers = ask(app, {"instances": RECORDS}).body["predictions"]
            assert_same(answers, recipes.load(folder).predict(RECORDS))
        if not day:
            [copy] = scratch.glob("copy-*/weights*/data*")
            assert Path("/proc/self/maps").read_text().count(str(copy)) >= 2
    assert "No space" in caplog.text


def test_the_curl_line_has_no_value_from_the_data(folders):
    example = ModelApp(ServerOptions(folders("classes"), "m")).model.current.example
    numbers = dict.fromkeys(["price", "level"], 0.5)
    ids = dict.fromkeys(["user", "movie", "day", "paid", "ad"], "example")
    assert example == numbers | ids | {"tags": ["example"], "note": "some words"}


def test_the_curl_line_keeps_the_datas_text_as_text():
    record = {"it's": "$(date) `x` \x1b[0m\n"}
    with hosting.listen("127.0.0.1", 0) as listener:
        line, port = hosting.curl_line(listener, "a b[1]", record), listener.getsockname()[1]
    assert line.isprintable()
    _, url, _, body = shlex.split(line)
    assert url == f"http://127.0.0.1:{port}/v1/models/a%20b%5B1%5D:predict"
    assert json.loads(body) == {"instances": [record]}


def test_refusals_at_start(folders, tmp_path, rowmill, monkeypatch):
    monkeypatch.setattr(hosting, "_load", ModelApp)  # which leaves this process's settings alone
    assert "not a model" in rowmill("serve", tmp_path, "--port", 0, status=2).err
    assert "--name" in rowmill("serve", folders("binary"), "--name", "a/b", status=2).err
    said = rowmill("serve", folders("binary"), "--allow-host", "http://a.example", status=2)
    assert "without a scheme" in said.err
    with hosting.listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        assert "in use" in rowmill("serve", folders("binary"), "--port", port, status=2).err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "rowmill[serve]" in rowmill("serve", folders("binary"), status=2).err


def test_workers_serve_reload_add_up_counts_and_finish_requests_at_sigterm(copy_of, tmp_path):
    folder, asked = copy_of("binary"), itertools.count()
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with load.serving(folder, "--workers", 2, env=environment) as (process, port):
        _, url, _, body = shlex.split(process.announced)
        client = http.client.HTTPConnection("127.0.0.1", port, timeout=60)

        def version():
            next(asked)
            client.request("POST", url.partition(str(port))[2], body)
            with client.getresponse() as response:
                assert 0 < json.load(response)["predictions"][0]["probability"] < 1
                return int(response.headers["model-version"])

        assert version() == catalogue.read(folder).version
        client.close()
        while len(list(tmp_path.glob("rowmill-*/gauge*"))) < 2:  # Both workers have started.
            time.sleep(0.05)
        recipes.update(folder, log(50, seed=1))
        while version() != catalogue.read(folder).version:
            time.sleep(0.05)

        counts = {}
        while counts.get("rowmill_model_version") != catalogue.read(folder).version:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
                counts = metrics(response.read())
        assert counts["rowmill_requests_total 200"] == counts["rowmill_rows_total"] == next(asked)
        assert counts["rowmill_reloads_total loaded"] == 2

        client.putrequest("POST", "/v1/models/model:predict")
        client.putheader("content-length", len(body))
        client.putheader("expect", "100-continue")
        client.endheaders()
        assert client.sock.recv(1, socket.MSG_PEEK)  # The server has begun on the request.
        process.send_signal(signal.SIGTERM)
        with contextlib.suppress(ConnectionError):
            while True:
                socket.create_connection(("127.0.0.1", port)).close()
                time.sleep(0.05)
        client.send(body.encode())
        assert client.getresponse().status == 200
        client.close()
        assert process.wait(60) == 0
    assert not list(tmp_path.glob("rowmill-*"))
