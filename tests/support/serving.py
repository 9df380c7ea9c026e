"""Servers on loopback, in threads of this process: Stoker's, and an upstream that speaks Jev."""

import contextlib
import http.client
import json
import random
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stoker.cli.serve import opened
from support.tables import FILLERS, TOPICS

JSON = {"content-type": "application/json"}
TOPIC = {"type": "choice", "instructions": "What is it about?", "criteria": dict.fromkeys(TOPICS)}
REFUND = {"type": "noul", "instructions": {"ask": "Money back?"}, "criteria": {"true": "They want a refund"}}
URGENCY = {"type": "score", "instructions": "How urgent?", "criteria": ["can wait", "soon", {"when": "now"}]}


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Client:
    def __init__(self, url, server=None):
        assert url.startswith("http://127.0.0.1:")
        self.url, self.server, self.port = url, server, int(url.rpartition(":")[2])

    def __call__(self, path, body=None, **headers):
        """A POST if there is a body, which may be JSON, bytes or an iterator of chunks."""
        body = json.dumps(body).encode() if isinstance(body, dict | list) else body
        headers = JSON | {name.replace("_", "-"): value for name, value in headers.items()}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def ask(self, state, model="jev-latest", headers=(), **questions):
        body = {"model": model, "state": state, "questions": questions}
        return self("/v1/systemone", body, **dict(headers))


@contextlib.contextmanager
def serving(*arguments):
    with opened([*map(str, arguments), "--port", "0"]) as server:
        (thread := threading.Thread(target=server.run)).start()
        try:
            yield Client(server.url, server)
        finally:
            server.stop()
            thread.join()


def states(count, seed=0):
    """A tenth has no telling word, and there the upstream's answer cannot be learnt."""
    chance = random.Random(seed)
    for _ in range(count):
        words = chance.sample(chance.choice(list(TOPICS.values())), 2) if chance.random() < 0.9 else []
        yield " ".join(words + chance.choices(FILLERS, k=6))


def verdicts(state, question):
    """The upstream's probabilities, for the question's options in their order."""
    words = json.dumps(state).replace('"', " ").split()
    found = [number for number, own in enumerate(TOPICS.values()) if {*own} & {*words}]
    topic = found[0] if found else random.Random(" ".join(words)).randrange(3)
    count = 2 if question["type"] == "noul" else len(question["criteria"])
    top = int(topic == 1) if question["type"] == "noul" else topic % count
    return [0.9 if option == top else 0.1 / (count - 1) for option in range(count)]


def upstream_answer(question, p):
    if question["type"] == "noul":
        return {"type": "noul", "noul": p[1]}
    labels = list(question["criteria"] if question["type"] == "choice" else map(str, range(len(p))))
    own = {"choice": labels[p.index(max(p))]}
    if question["type"] == "score":
        own = {"score": 1.0, "legend": dict(zip(labels, question["criteria"], strict=True))}
    probabilities = dict(zip(labels, p, strict=True))
    return {"type": question["type"], "confidence": 0.5, "probabilities": probabilities, **own}


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append((self.path, self.headers, body))
        status, headers, content = (self.server.reply or self.server.usual_reply)(self.headers, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (JSON | headers | {"content-length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Upstream(ThreadingHTTPServer):
    """`seen` has each request's path, headers and body. Set `reply` or `verdicts` to change its mind."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.seen = f"http://127.0.0.1:{self.server_port}", []
        self.reply, self.verdicts = None, verdicts
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def usual_reply(self, headers, body):
        if not body:
            return 200, {}, {"models": [{"name": "jev", "description": "", "release_date": "2026-01-01"}]}
        asked = json.loads(body)
        answers = {
            name: upstream_answer(question, self.verdicts(asked["state"], question))
            for name, question in asked["questions"].items()
        }
        content = {"model": "jev", "usage": {"input_tokens": 7, "output_tokens": 0}, "answers": answers}
        return 200, {"x-typesafe-request-id": "theirs", "set-cookie": "session=1"}, content

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class ManualServers(contextlib.ExitStack):
    """Runs the manual's `stoker serve` commands one after another, on a free port and this upstream."""

    url = ""

    def start(self, arguments):
        self.close()
        upstream = self.enter_context(Upstream())
        client = self.enter_context(serving(*(a.replace("$JEV_URL", upstream.url) for a in arguments)))
        self.url = client.url
        assert client("/health").status == 200
        for state in states(40 * ("--log" in arguments)):
            assert client.ask(state, topic=TOPIC).status == 200
