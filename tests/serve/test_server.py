"""`POST /predict`, and what the server lets in."""

import contextlib
import gzip
import http.client
import inspect
import json
import os
import re
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openapi_spec_validator import validate
from support.commands import as_program, command
from support.processes import Process
from support.serving import Client, serving

import stoker
from stoker.kit.config import Reading
from stoker.kit.registry import find_recipe
from stoker.serve import admission, server
from stoker.serve.admission import zstd
from stoker.serve.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
STORED = Path(__file__).parents[1] / "stored"
RUNS = {
    name: STORED / "format-2" / f"{name}-finished"
    for name in ("decide", "decide-table", "tag", "distill", "forecast", "music", "own")
}
ONE = {"inputs": ["my card"]}
ROW = {"age": 42, "region": "south"}


def rows_of(name):
    return [json.loads(line) for line in (STORED / "format-1" / name).read_text().splitlines()]


@pytest.fixture(scope="module")
def servers():
    with contextlib.ExitStack() as stack:
        flags = ["--max-body-mb", 1, "--max-queue", 12]
        yield {name: stack.enter_context(serving(RUNS[name], *flags)) for name in list(RUNS)[:5]}


@pytest.fixture
def client(servers):
    return servers["decide"]


def rounded(value):
    """For comparing nested results."""
    if isinstance(value, dict):
        return {name: rounded(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(rounded, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def held(client):
    """The model's thread is busy, so requests queue up. It yields a function that sends one."""
    release, app = threading.Event(), client.server.app
    app._batcher._thread.submit(release.wait)

    def send(body):
        before, future = app._admission.in_progress, pool.submit(client, "/predict", body)
        until(lambda: future.done() or app._admission.in_progress > before)
        return future

    with ThreadPoolExecutor(16) as pool:
        try:
            yield send
        finally:
            release.set()


def together(client, bodies):
    """The replies when all wait at once, and the number of batches that they took."""
    with held(client) as send:
        send({"inputs": []})
        before = client("/stats").json["batches"]
        futures = [send(body) for body in bodies]
    return [future.result() for future in futures], client("/stats").json["batches"] - before


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("decide", ["my card", "", {"text": "refund"}], {"choices": {"card": None, "new": "a pin"}}),
        ("decide-table", [ROW, ROW | {"age": "61"}], {"max_error": 0.5, "coverage": 0.5}),
        ("tag", ["my *card* is [here](x)", {"id": "b", "text": "pin"}], {"markup": "markdown"}),
        ("distill", ["my card", None], {}),
        ("forecast", rows_of("forecast.jsonl"), {"weights": "equal", "samples": 200}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_outputs_are_the_lines_of_predict(servers, name, inputs, options):
    lines = stoker.load(RUNS[name]).predict(inputs, **options)
    assert lines and servers[name]("/predict", {"inputs": inputs, **options}).json == {
        "outputs": rounded(lines)
    }


def test_a_request_may_have_every_option_of_predict(servers):
    for name in ("decide", "tag", "forecast"):
        own = list(inspect.signature(stoker.load(RUNS[name]).predict).parameters)[1:]
        own = vars(find_recipe(name).predict.options()) if own == ["options"] else own
        assert {*servers[name].server.app._predicting._names} == {*own} - {*vars(Reading())}


def test_waiting_requests_share_a_batch_and_a_bad_one_fails_alone(client):
    bodies = [{"inputs": [f"card {'pin ' * count}", "refund"]} for count in range(4)]
    bodies += [{"inputs": [{"text": "pin", "choices": choices}]} for choices in (["card", "x"], [""], "a|b")]
    replies, batches = together(client, bodies)
    assert [reply.status for reply in replies] == [200] * 5 + [422, 200] and batches == 2
    assert "row 1:" in replies[5].json["detail"][0]["msg"]
    assert [reply.json for reply in replies] == [rounded(client("/predict", body).json) for body in bodies]


def test_a_neighbour_changes_no_decimal_mark_column_option_or_id(servers):
    ages = [["1,5"], ["9.001"], [None, None], [42]]
    tables = [[{"region": "south"}], *([ROW | {"age": age} for age in own] for own in ages)]
    for name, bodies in {
        "decide-table": [{"inputs": rows} for rows in tables],
        "decide": [ONE, ONE | {"choices": ["card", "pin"]}],
        "tag": [{"inputs": ["a card", "a pin"]}, {"inputs": [{"text": "b"}, {"ID": 7, "text": "c"}]}],
    }.items():
        alone = [servers[name]("/predict", body).json for body in bodies]
        assert [reply.json for reply in together(servers[name], bodies)[0]] == rounded(alone)


def test_a_full_queue_is_refused_while_the_model_is_busy(client):
    with held(client) as send:
        futures = [send(ONE) for _ in range(12)]
        refused = client("/predict", ONE)
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        assert client("/health").status == 200
    assert {future.result().status for future in futures} == {200}


BODY = json.dumps(ONE).encode()
BOMB = b'{"inputs": ["' + b"a" * 2**22 + b'"]}'


def nested(levels):
    return b'{"inputs": [{"text": "a", "more": ' + b"[" * levels + b"]" * levels + b"}]}"


@pytest.mark.parametrize(
    ("status", "body", "headers"),
    [
        (200, gzip.compress(BODY), {"content_encoding": "gzip"}),
        (200, zstd.compress(BODY), {"content_encoding": "zstd"}),
        (200, iter([BODY[:5], BODY[5:]]), {}),
        (200, nested(64), {"content_type": "Application/JSON; charset=utf-8", "host": "[::1]:1"}),
        (413, BOMB, {}),
        (413, iter([BOMB]), {}),
        (413, gzip.compress(BOMB), {"content_encoding": "gzip"}),
        (413, zstd.compress(BOMB), {"content_encoding": "zstd"}),
        (400, gzip.compress(BODY)[:-3], {"content_encoding": "gzip"}),
        (400, BODY, {"content_encoding": "zstd"}),
        (415, BODY, {"content_encoding": "gzip, gzip"}),
        (415, BODY, {"content_type": "text/plain"}),
        (403, BODY, {"host": "rebound.example:8000"}),
        (403, BODY, {"origin": "null"}),
        (422, nested(101), {}),
        (422, nested(100_000), {}),
        *((400, b'{"inputs": [%s]}' % bad, {}) for bad in (b"NaN", b"1e999", b'"\\ud800"', b'"\xff"', b",")),
        (422, {"inputs": ["a"] * 1025}, {}),
        (422, {"inputs": [{"n" * 100_000: {str(n): 0 for n in range(1000)}}]}, {}),
        (422, {"inputs": ["a"] * 1000, "question": "why " * 10_000}, {}),
        (422, ["a"], {}),
        (422, {"inputs": "a"}, {}),
        (422, ONE | {"max_error": 2}, {}),
        (422, ONE | {"choices": "card"}, {}),
        (422, ONE | {"choises": ["card"]}, {}),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_a_body_gets_its_status(client, status, body, headers):
    reply = client("/predict", body, **headers)
    assert reply.status == status
    assert reply.json["outputs" if status == 200 else "detail"]


NAMES = "text id tokens input_ids labels attention_mask data choices question task Date close income plan"
VALUES = st.recursive(
    st.sampled_from(
        [None, True, -1, 0, 3, 2**63, 1e308, 0.5, "", "a", "\0", "[", "1,5", "2020-01-02", "html"]
    ),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES.split()), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(max_examples=60)
@given(st.lists(VALUES, max_size=3), st.integers(0, 20), VALUES)
def test_no_json_is_a_fault_of_the_server(servers, inputs, option, value):
    for client in servers.values():
        names = client.server.app._predicting._names[option : option + 1]
        assert client("/predict", {"inputs": inputs, **dict.fromkeys(names, value)}).status in (200, 422)


def test_no_text_is_taken_for_a_path(servers):
    prices, opened = str(STORED / "format-1" / "forecast.jsonl"), []
    sys.addaudithook(lambda event, details: event == "open" and details[0] == prices and opened.append(1))
    for client in servers.values():
        options = client("/openapi.json").json["paths"]["/predict"]["post"]["requestBody"]["content"]
        names = options["application/json"]["schema"]["properties"]
        for body in ({"inputs": [prices]}, *({"inputs": [{"text": prices}], name: prices} for name in names)):
            assert client("/predict", body).status in (200, 422)
    assert not opened
    stoker.load(RUNS["forecast"]).predict(prices, samples=200)
    assert opened


def test_a_small_request_for_a_huge_forecast_is_refused(servers):
    for body, way_out in (
        ({"inputs": rows_of("forecast.jsonl"), "paths": 20_000}, "fewer paths"),
        ({"inputs": [{str(asset): 1} for asset in range(2000)]}, "fewer columns"),
    ):
        assert way_out in servers["forecast"]("/predict", body).json["detail"][0]["msg"]


def test_slow_and_endless_clients_are_cut_off_and_hold_no_place_in_the_queue(client, monkeypatch):
    def sent(data):
        (connection := socket.create_connection(("127.0.0.1", client.port), 60)).sendall(data)
        return stack.enter_context(connection)

    def rest_of(connection):
        with contextlib.suppress(ConnectionResetError):
            return connection.recv(1000)

    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            sent(head + b"\r\n{")
        assert client("/predict", ONE).status == 200
        assert not rest_of(sent(head + b"X: " + b"a" * 70_000))
        monkeypatch.setattr(admission, "BODY_SECONDS", 0.05)
        monkeypatch.setattr(server, "IDLE_SECONDS", 0.3)
        assert rest_of(sent(head + b"\r\n{")).startswith(b"HTTP/1.1 408")
        assert not rest_of(sent(head))


def test_the_description_is_valid_openapi_and_its_page_loads_nothing(servers):
    for client in (servers["decide"], servers["distill"]):
        validate(described := client("/openapi.json").json)
        page = client("/docs")
        assert all(path in page.body.decode() for path in described["paths"])
        assert page.headers["content-security-policy"].startswith("default-src 'none'")
        assert not re.search(rb"<script|<link|src=|//", page.body)
    assert "Abstain as needed" in servers["decide"]("/docs").body.decode()
    assert "/v1/systemone" not in described["paths"] and client.ask("a").status == 404


def test_with_a_key_only_its_holder_gets_in_under_any_name(monkeypatch):
    monkeypatch.setenv("KEY", "s3cret")
    with serving(RUNS["decide"], "--key-env", "KEY", "--max-error", 0.001) as client:
        for path, body in (("/predict", ONE), ("/v1/systemone", ONE), ("/v1/models", None), ("/stats", None)):
            for wrong in ("", "s3cret", "Bearer s3cre", "Bearer s3crét", "Basic s3cret"):
                assert client(path, body, authorization=wrong).status == 401
        assert client("/health").status == 200
        reply = client("/predict", ONE, authorization="Bearer s3cret", host="models.example")
        assert reply.json["outputs"][0]["abstain"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name a run"),
        ([RUNS["decide"], "--key-env", "sk-secret"], "Export it first"),
        ([RUNS["decide"], "--log", "log.jsonl"], "needs --upstream"),
        (["--upstream", "http://me:sk-secret@HOST"], "base URL"),
        ([RUNS["decide"], "--upstream", "http://HOST"], "--max-error 0.02"),
        (
            [RUNS["decide"], "--upstream", "http://HOST", "--max-error", 0.1],
            "did not learn from a log",
        ),
        ([RUNS["tag"], "--max-error", 0.1], "need a decide model"),
        ([RUNS["music"]], "no lines of JSON"),
        ([RUNS["own"]], "your own model"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_way_out(client, arguments, words):
    arguments = [str(argument).replace("HOST", f"127.0.0.1:{client.port}") for argument in arguments]
    error = command("serve", *arguments, "--port", 0, code=2).err
    assert words in error and "secret" not in error


def test_an_address_beyond_loopback_needs_a_key():
    for host in ("0.0.0.0", "::", "", "localhost.example"):
        with pytest.raises(stoker.InputError, match="needs a key"):
            Settings(host=host)


def test_a_port_in_use_and_a_missing_extra_are_plain_errors(client, monkeypatch):
    assert "Change --host or --port" in command("serve", RUNS["tag"], "--port", client.port, code=2).err
    monkeypatch.delitem(sys.modules, "stoker.serve.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install "stoker[serve]"' in command("serve", RUNS["tag"], code=2).err


def test_sigterm_finishes_the_request_in_flight():
    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", client.port))

    process = Process(as_program, "serve", RUNS["decide"], "--port", 0)
    try:
        process.until(lambda: "/docs" in process.output)
        client = Client(re.search(r"http://[\d.:]+", process.output)[0])
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.port)) as connection:
            headers = {"content-type": "application/json", "content-length": len(BODY)}
            connection.request("POST", "/predict", BODY[:3], headers)
            assert client("/health").status == 200
            os.kill(process.pid, signal.SIGTERM)
            until(refuses)
            connection.send(BODY[3:])
            assert json.load(connection.getresponse())["outputs"][0]["choice"]
        assert process.wait() == 128 + signal.SIGTERM and "Traceback" not in process.output
    finally:
        process.kill()
