"""Strike runs with all kinds of fault at random moments, and compare each with a run left alone.

It needs Linux, the test dependencies, and MinIO's program in STOKER_TEST_MINIO.
"""

import argparse
import gc
import itertools
import os
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.faults.mixed.jobs import JOBS, Job, write_shards
from benchmarks.faults.mixed.machine import Machine
from benchmarks.faults.mixed.store import BUCKET, FORK, client
from benchmarks.faults.mixed.trial import Outcome, Trial
from benchmarks.reporting import print_table
from tests.support.s3 import KEY, MINIO, SECRET, Minio

_WARNED = "so that checkpoint cannot be used"


@dataclass(frozen=True)
class Order:
    method: str
    """Of `Trial`."""
    job: Job
    in_bucket: bool
    seed: int


class Machines:
    """Each is a process without threads, so that it can fork runs that have nothing left to import."""

    def __init__(self, count: int, scratch: Path, port: int) -> None:
        self._orders, self._outcomes = FORK.SimpleQueue(), FORK.SimpleQueue()
        self._scratch, self._port = scratch, port
        self._processes = [FORK.Process(target=self._work, args=(number,)) for number in range(count)]
        for process in self._processes:
            process.start()

    def _work(self, number: int) -> None:
        machine, s3 = Machine(self._scratch / f"machine{number}", self._port), client(self._port)
        gc.freeze()
        while order := self._orders.get():
            out, data = str(machine.folder / "run"), str(self._scratch / "shards")
            if order.in_bucket:
                out, data = f"s3://{BUCKET}/{order.method}{order.seed}", f"s3://{BUCKET}/shards"
            try:
                outcome = getattr(Trial(machine, s3, order.job, out, data, order.seed), order.method)()
            except Exception as error:
                machine.send(9)
                outcome = RuntimeError(f"{order}: {error!r}")
            self._outcomes.put((order, outcome))

    def run(self, orders: Iterator[Order]) -> Iterator[tuple[Order, Outcome]]:
        """It takes the next order only once a machine is free."""
        busy = 0
        while True:
            for order in itertools.islice(orders, len(self._processes) - busy):
                self._orders.put(order)
                busy += 1
            if not busy:
                return
            order, outcome = self._outcomes.get()
            if isinstance(outcome, Exception):
                raise outcome
            busy -= 1
            yield order, outcome

    def close(self) -> None:
        for _ in self._processes:
            self._orders.put(None)
        while any(process.is_alive() for process in self._processes):
            self._processes[0].join(0.1) if self._outcomes.empty() else self._outcomes.get()


def differing_bits(ours: dict[str, bytes], theirs: dict[str, bytes]) -> int:
    return sum(
        (int.from_bytes(ours.get(name, b"")) ^ int.from_bytes(data)).bit_count()
        for name, data in theirs.items()
    )


def judge(order: Order, outcome: Outcome, straight: Any) -> Counter[str]:
    """It prints the story of a run that went wrong."""
    found = Counter({"Runs": 1, "Faults": outcome.hits.total(), "Misses": outcome.misses})
    found["Runs lost"] = outcome.result is None or outcome.started_over
    found["Tracebacks"] = sum(line.startswith("@crash") for line in outcome.story)
    if outcome.result is not None:
        found["Differing bits"] = sum(map(differing_bits, outcome.result[0], straight[0]))
        found["Differing logs"] = outcome.result[1] != straight[1]
    if found["Differing bits"] or found["Differing logs"]:
        found["Differs, with a warning" if _WARNED in "".join(outcome.story) else "Differs silently"] = 1
    if found["Runs lost"] or found["Tracebacks"] or found["Differing bits"] or found["Differing logs"]:
        print(f"\n{order}: {dict(+found)}", *outcome.story, sep="\n    ", file=sys.stderr)
    return found


def measure(machines: Machines, jobs: list[Job], arguments: argparse.Namespace) -> bool:
    straight = {}
    for order, outcome in machines.run(Order("undisturbed", job, False, 0) for job in jobs):
        assert outcome.result is not None, "\n".join(outcome.story)
        straight[order.job] = outcome.result
    hits, mixed, only_copy = Counter[str](), Counter[str](), Counter[str]()
    seeds, places = itertools.count(arguments.seed), itertools.cycle(itertools.product((True, False), jobs))
    orders = (Order("with_all_faults", job, in_bucket, next(seeds)) for in_bucket, job in places)
    for order, outcome in machines.run(
        itertools.takewhile(lambda _: hits.total() < arguments.faults, orders)
    ):
        hits.update(outcome.hits)
        mixed.update(judge(order, outcome, straight[order.job]))
        print(f"{hits.total()} faults in {mixed['Runs']} runs", file=sys.stderr)
    relying = itertools.cycle(job for job in jobs if job.name in ("average", "rollback", "adapter"))
    orders = (Order("without_the_only_copy", job, False, next(seeds)) for job in relying)
    for order, outcome in machines.run(itertools.islice(orders, arguments.only_copy)):
        if outcome.hits.total():
            only_copy.update(judge(order, outcome, straight[order.job]))
    print_table(["Fault", "Hits"], hits.most_common(), device="cpu")
    columns = ["Faults", "Misses", "Runs", "Runs lost", "Tracebacks", "Differing bits", "Differing logs"]
    columns += ["Differs, with a warning", "Differs silently"]
    series = {"Mixed": mixed, "The only copy of the best or of a rollback target": only_copy}
    print_table(["", *columns], [[name, *(row[c] for c in columns)] for name, row in series.items()], "cpu")
    wrong = ("Runs lost", "Tracebacks", "Differs silently")
    return not any(row[c] for row in series.values() for c in wrong) and not mixed["Differs, with a warning"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--only-copy", type=int, default=60, help="runs that lose such a checkpoint")
    parser.add_argument("--machines", type=int, default=8, help="runs at a time, as they often wait")
    parser.add_argument("--jobs", nargs="+", choices=[job.name for job in JOBS])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not MINIO:
        parser.error("set STOKER_TEST_MINIO to MinIO's program, which .ci/real-s3 installs")
    jobs = [job for job in JOBS if not arguments.jobs or job.name in arguments.jobs]
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET, AWS_REGION="us-east-1")
    os.environ.update(STOKER_BUCKET_LEASE="1.2s", STOKER_BUCKET_PATIENCE="2s", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        scratch, server = Path(folder), Minio()
        os.environ.update(STOKER_CACHE=str(scratch / "cache"), AWS_EC2_METADATA_DISABLED="true")
        write_shards(scratch / "shards")
        (s3 := client(server.port)).create_bucket(Bucket=BUCKET)
        for path in (scratch / "shards").iterdir():
            s3.put_object(Bucket=BUCKET, Key=f"shards/{path.name}", Body=path.read_bytes())
        with warnings.catch_warnings(action="ignore"):
            for job in jobs:  # for their imports
                job.fit(str(scratch / "warm-up" / job.name), str(scratch / "shards"))
        machines = Machines(arguments.machines, scratch, server.port)
        try:
            passed = measure(machines, jobs, arguments)
        finally:
            machines.close()
            server.stop()
    print(f"\n{sum(os.times()[:4]) / 60:.1f} CPU-minutes, with the server but without orphaned processes")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
