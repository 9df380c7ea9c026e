"""Kill runs at random moments, and compare each result with that of a run left alone."""

import argparse
import json
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.faults import with_stoker
from benchmarks.faults.job import CONTEXT, Attempt, Job
from benchmarks.reporting import print_table

JOB = Job(steps=400)


def logged_losses(attempt: Attempt) -> list[tuple[int, float]]:
    events = map(json.loads, (attempt.folder / "run" / "metrics.jsonl").read_text().splitlines())
    return [(event["step"], event["loss"]) for event in events if event["event"] == "train"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    wanted, chance = parser.parse_args().kills, random.Random(0)
    CONTEXT.set_forkserver_preload([with_stoker.__name__])
    kills = inside_saves = runs = lost = bits = wrong_logs = 0
    with tempfile.TemporaryDirectory() as scratch:
        straight = Attempt(with_stoker.train, Path(scratch) / "straight")
        assert Attempt(with_stoker.train, Path(scratch) / "warm-up").run(Job(steps=1)) == 0
        started = time.monotonic()
        assert straight.run(JOB) == 0
        seconds = time.monotonic() - started
        while kills < wanted:
            runs += 1
            attempt, code = Attempt(with_stoker.train, Path(scratch) / str(runs)), -signal.SIGKILL
            while code == -signal.SIGKILL:
                process = attempt.start(JOB)
                process.join(chance.uniform(0, seconds / 3) if kills < wanted else None)
                process.kill()
                process.join()
                code = process.exitcode
                kills += code == -signal.SIGKILL
                inside_saves += any(attempt.folder.rglob("*.partial"))
            if code:
                lost += 1
                continue
            ours, theirs = (each.weights().numpy().view(np.uint32) for each in (attempt, straight))
            bits += int(np.bitwise_count(ours ^ theirs).sum())
            wrong_logs += logged_losses(attempt) != logged_losses(straight)
    header = ["Kills", "Leaving a save half written", "Runs", "Runs lost", "Differing bits", "Differing logs"]
    print_table(header, [[kills, inside_saves, runs, lost, bits, wrong_logs]], device="cpu")


if __name__ == "__main__":
    main()
