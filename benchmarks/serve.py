"""`stoker serve` on Banking77, which is somewhere under DATA. It needs Linux, for /proc.

latency:  one client against the model's own time, and 32 clients against one
mixed:    100,000 requests with bad ones among them, and the server's memory
stand-in: the model as an upstream; a log of it, a model from the log, and that model's coverage
labels:   the same, with an upstream that gives the true labels
"""

import argparse
import asyncio
import contextlib
import gzip
import http.server
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import stoker
from benchmarks.decide.files import find, read
from benchmarks.reporting import print_table, run_stoker, spread
from stoker.serve.admission import zstd

QUESTION = "What does the customer want?"
CLIENTS = 32
TURN = 12
Rows = Iterator[list[object]]


@dataclass(frozen=True)
class Server:
    pid: int
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def resident_mb(self) -> float:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

    def send(
        self, requests: Iterable[bytes], clients: int, take: Callable[[int, int, bytes], None]
    ) -> list[float]:
        """Each client sends its next once it has a reply, which goes to `take(index, status, body)`.

        Returns the seconds of each. The clients are bare sockets, as they share the server's cores.
        """
        waiting, seconds = enumerate(requests), []

        async def client() -> None:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            for index, request in waiting:
                started = time.perf_counter()
                writer.write(request)
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
                seconds.append(time.perf_counter() - started)
                take(index, int(head[9:12]), body)
            writer.close()

        async def everyone() -> None:
            await asyncio.gather(*(client() for _ in range(clients)))

        asyncio.run(everyone())
        return seconds

    def replies(self, requests: list[bytes]) -> list[Any]:
        bodies = {}
        self.send(requests, CLIENTS, lambda index, *reply: bodies.update({index: succeeded(index, *reply)}))
        return [json.loads(bodies[index]) for index in range(len(requests))]


def succeeded(index: int, status: int, body: bytes) -> bytes:
    return body if status == 200 else sys.exit(f"Request {index}: {status} {body[:300]!r}")


@contextlib.contextmanager
def serving(*arguments: object) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile("a") as file:
        command = [sys.executable, "-m", "stoker", "serve", *map(str, arguments), "--port", "0"]
        process, output = subprocess.Popen(command, stderr=file), Path(file.name)
        try:
            while not (found := re.search(r"Serving on http://127.0.0.1:(\d+),", output.read_text())):
                if process.poll() is not None:
                    sys.exit("stoker serve failed")
                time.sleep(0.1)
            yield Server(process.pid, int(found[1]))
        finally:
            process.terminate()
            process.wait()
            print(output.read_text()[-3000:], file=sys.stderr)


def post(path: str, body: Any, *headers: str) -> bytes:
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = [*headers, "Host: localhost", "Content-Type: application/json", f"Content-Length: {len(body)}"]
    return "\r\n".join([f"POST {path} HTTP/1.1", *fields, "", ""]).encode() + body


STATS = b"GET /stats HTTP/1.1\r\nHost: localhost\r\n\r\n"


def banking77(data: Path, split: str) -> list[dict[str, str]]:
    rows = read(find(data, f"banking77/{split}.csv*"))
    return random.Random(0).sample(rows, len(rows))


def asking(data: Path) -> Callable[[Any], bytes]:
    """From a state to a request to Jev that offers all 77 intents."""
    criteria = dict.fromkeys(sorted({row["category"] for row in banking77(data, "test")}))
    questions = {"intent": {"type": "choice", "instructions": QUESTION, "criteria": criteria}}
    return lambda state: post(
        "/v1/systemone", {"model": "jev-latest", "state": state, "questions": questions}
    )


def latency(data: Path, run: Path, folder: Path, rounds: int = 7) -> Rows:
    """In rounds, each of which gives the same texts to the model here, to one client and to all.

    The model and the one client take short turns, so that a machine's drift hits both alike. A turn's first
    text is not timed, as the other process's threads may still be spinning.
    """
    texts, model, found = [row["text"] for row in banking77(data, "test")], stoker.load(run), {}
    routes = {"/predict": lambda text: post("/predict", {"inputs": [text]}), "/v1/systemone": asking(data)}

    def own_seconds(batch: list[str]) -> float:
        started = time.perf_counter()
        model.predict(batch)
        return time.perf_counter() - started

    with serving(run) as server:
        for number in range(1 + rounds):  # the first warms up
            some = texts[192 * number :][:192]
            own, over = [], {route: [] for route in routes}
            for at in range(0, len(some), TURN):
                turn = some[at : at + TURN]
                own += (here := [own_seconds([text]) for text in turn[:1] + turn][1:])
                for route, request in routes.items():
                    there = server.send(map(request, turn[:1] + turn), 1, succeeded)[1:]
                    over[route] += [a - b for a, b in zip(there, here, strict=True)]
            batched = sum(own_seconds(some[at : at + CLIENTS]) for at in range(0, len(some), CLIENTS))
            figures = {
                "The model's own time for one text, ms": 1000 * median(own),
                f"The model's own gain from batches of {CLIENTS}, ratio": sum(own) / batched,
            }
            for route, request in routes.items():
                figures[f"{route}, 1 client: over the model's own time, ms"] = 1000 * median(over[route])
                rates = []
                for clients, requests in ((1, [*map(request, some)]), (CLIENTS, [*map(request, some)] * 4)):
                    started, cpu = time.perf_counter(), server.cpu_seconds()
                    server.send(requests, clients, succeeded)
                    rates.append(len(requests) / (time.perf_counter() - started))
                    name = f"{route}, {clients} client{'s' * (clients > 1)}"
                    figures[f"{name}: requests a second"] = rates[-1]
                    figures[f"{name}: CPU ms a request"] = 1000 * (server.cpu_seconds() - cpu) / len(requests)
                figures[f"{route}: {CLIENTS} clients against one, ratio"] = rates[1] / rates[0]
            for name, value in figures.items() if number else ():
                found.setdefault(name, []).append(value)
    yield from ([name, spread(values, ".2f")] for name, values in found.items())


def mixed(data: Path, run: Path, folder: Path, count: int = 100_000) -> Rows:
    """A fifth is bad. Every text is new, so that no cache hides its growth."""
    chance, texts, ask = random.Random(0), [row["text"] for row in banking77(data, "train")], asking(data)
    bomb = b'{"inputs": ["' + b"a" * 2**25 + b'"]}'
    unknown = {"model": "", "state": "a", "questions": {"q": {"type": "noul", "instructions": "Rain?"}}}
    bad = [
        (413, post("/predict", gzip.compress(bomb), "Content-Encoding: gzip")),
        (413, post("/v1/systemone", zstd.compress(bomb), "Content-Encoding: zstd")),
        *[
            (400, post("/predict", b'{"inputs": ["a"', "Content-Encoding: gzip")),
            *(
                (400, post("/predict", b'{"inputs": [%s]}' % x))
                for x in (b"NaN", b'"\\ud800"', b'"\xff"', b"]")
            ),
            (403, post("/predict", {"inputs": ["a"]}, "Origin: null")),
            (404, post("/../etc/passwd", {})),
            (415, post("/predict", b"a", "Content-Encoding: br")),
            (422, post("/predict", b"[" * 5000 + b"]" * 5000)),
            (422, post("/predict", {"inputs": ["a"] * 2000})),
            (422, post("/predict", {"inputs": ["a"], "max_error": "high"})),
            (422, post("/predict", {"inputs": [["a", "list"]]})),
            (422, post("/predict", {"inputs": [{"text": "a", "choices": [""]}]})),
            (422, post("/v1/systemone", unknown)),
            (422, post("/v1/systemone", {"state": 1})),
        ]
        * 5,
    ]

    def request() -> tuple[int, bytes]:
        if (draw := chance.random()) < 0.2:
            return chance.choice(bad)
        text = f"{chance.choice(texts)} {chance.getrandbits(20)}"
        if draw < 0.3:
            return 200, post(
                "/predict", {"inputs": [{"text": text, "choices": ["card_arrival", "age_limit"]}]}
            )
        return 200, ask({"text": text}) if draw < 0.5 else post("/predict", {"inputs": [text]})

    statuses, memory = Counter[tuple[int, int]](), []
    with serving(run) as server:
        for _ in range(10):
            wanted, requests = zip(*(request() for _ in range(count // 10)), strict=True)
            server.send(requests, CLIENTS, lambda at, status, _, w=wanted: statuses.update([(w[at], status)]))
            memory.append(server.resident_mb())
    for (wanted, status), number in sorted(statuses.items()):
        yield [f"Status {status}" + f", where {wanted} is right" * (status != wanted), f"{number:,}"]
    yield ["Resident memory after each tenth, MB", ", ".join(f"{mb:.0f}" for mb in memory)]


@contextlib.contextmanager
def labeller(data: Path) -> Iterator[Server]:
    """An upstream that looks up the data set's own label, and so shares no blind spot with the model."""
    labels = {row["text"]: row["category"] for split in ("train", "test") for row in banking77(data, split)}

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self) -> None:
            label = labels[json.loads(self.rfile.read(int(self.headers["content-length"])))["state"]]
            answer = {"type": "choice", "choice": label, "confidence": 1, "probabilities": {label: 1}}
            body = json.dumps({"model": "labels", "usage": {}, "answers": {"intent": answer}}).encode()
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(4 * CLIENTS)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield Server(os.getpid(), server.server_port)
        server.shutdown()


def stand_in(data: Path, run: Path | None, folder: Path) -> Rows:
    """The training texts are logged, and the test texts are then asked of both the stand-in and upstream."""
    ask, test, name = asking(data), banking77(data, "test"), "model" if run else "labels"
    log, local = folder / f"{name}.jsonl", folder / f"for-{name}"
    with serving(run) if run else labeller(data) as upstream:
        if not log.exists():
            with serving("--upstream", upstream.url, "--log", log) as recorder:
                recorder.replies([ask(row["text"]) for row in banking77(data, "train")])
        run_stoker("train", "decide", log, "--preset", "fast", "--out", local, cache=folder / "cache")
        requests = [ask(row["text"]) for row in test]
        with serving(local, "--upstream", upstream.url, "--max-error", 0.02) as server:
            replies, [stats] = server.replies(requests), server.replies([STATS])
        direct = upstream.replies(requests)
    ours, theirs = ([reply["answers"]["intent"]["choice"] for reply in own] for own in (replies, direct))
    own = [index for index, reply in enumerate(replies) if reply["model"] == local.name]
    yield ["Answered locally", f"{len(own) / len(test):.1%} of {len(test):,}"]
    yield [
        "Of those, unlike the upstream",
        f"{sum(ours[i] != theirs[i] for i in own) / max(1, len(own)):.2%}",
    ]
    yield ["Spot checks that disagreed", f"{stats['disagreed']} of {stats['spot_checks']}"]
    for name, choices in (("the upstream", theirs), ("the stand-in with it", ours)):
        right = sum(choice == row["category"] for choice, row in zip(choices, test, strict=True))
        yield [f"Accuracy of {name}", f"{right / len(test):.2%}"]


def labels(data: Path, run: Path, folder: Path) -> Rows:
    return stand_in(data, None, folder)


JOBS = {"latency": latency, "mixed": mixed, "stand-in": stand_in, "labels": labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/serve"), help="keeps the models")
    parser.add_argument("--only", choices=list(JOBS))
    arguments = parser.parse_args()
    data, folder, run = arguments.data, arguments.out, arguments.out / "banking77"
    if not (run / "model" / "stoker.json").exists():
        flags = ["--label", "category", "--question", QUESTION, "--preset", "fast", "--out", run]
        run_stoker("train", "decide", find(data, "banking77/train.csv*"), *flags, cache=folder / "cache")
    names = [arguments.only] if arguments.only else JOBS
    print_table(["Job", "Figure", "Value"], [[n, *row] for n in names for row in JOBS[n](data, run, folder)])


if __name__ == "__main__":
    main()
