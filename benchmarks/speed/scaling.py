"""Ten times the data: memory apart from mapped files, and time, to prepare and start training. Linux only.

It also streams rows through `predict`. The data is made up, and nothing is downloaded.
"""

import argparse
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.reporting import print_table

_CHANCE = random.Random(0)
_WORDS = ["".join(_CHANCE.choices("etaoinshrdlu", k=_CHANCE.randint(2, 9))) for _ in range(5000)]
_ZIPF = list(itertools.accumulate(1 / rank for rank in range(1, 5001)))


def write_rows(path: Path, count: int) -> Path:
    """Rows that both recipes read."""
    with path.open("w") as file:
        for _ in range(count):
            words = _CHANCE.choices(_WORDS, cum_weights=_ZIPF, k=12)
            row = {"text": " ".join(words), "size": _CHANCE.random(), "answer": words[0][0]}
            print(json.dumps(row | {"spans": [[0, len(words[0]), "first"]]}), file=file)
    return path


def watch(scratch: Path, *arguments: object) -> tuple[float, float]:
    """A command's seconds, and its peak of anonymous memory in MB."""
    started, peak = time.monotonic(), 0
    process = subprocess.Popen(
        [sys.executable, "-m", "stoker", *map(str, arguments)],
        env=os.environ | {"STOKER_CACHE": str(scratch / "cache")},
        stdout=subprocess.DEVNULL,
    )
    while process.poll() is None:
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = max(peak, int(found[1]))
        time.sleep(0.02)
    assert process.returncode in (0, 75)
    return time.monotonic() - started, peak / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--predicted", type=int, default=1_000_000)
    arguments, table = parser.parse_args(), []
    flags = {"decide": ["--label", "answer", "--ignore", "spans"], "tag": []}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        files = {
            rows: write_rows(scratch / f"{rows}.jsonl", rows)
            for rows in (arguments.rows, 10 * arguments.rows)
        }
        for recipe, (rows, data) in itertools.product(flags, files.items()):
            command = [
                "train",
                recipe,
                data,
                *flags[recipe],
                "--preset",
                "offline",
                "--stop-after",
                "20 steps",
            ]
            first = watch(scratch, *command, "--out", scratch / f"{recipe}{rows}")
            written = {path: path.stat().st_mtime_ns for path in scratch.glob("cache/*/*")}
            second = watch(scratch, *command, "--out", scratch / f"{recipe}{rows}")
            assert written == {path: path.stat().st_mtime_ns for path in scratch.glob("cache/*/*")}
            table.append(
                [
                    f"train {recipe}",
                    f"{rows:,}",
                    f"{first[0]:.0f} s",
                    f"{second[0]:.0f} s",
                    f"{first[1]:.0f} MB",
                ]
            )
        small = write_rows(scratch / "small.jsonl", 500)
        watch(
            scratch,
            "train",
            "decide",
            small,
            *flags["decide"],
            "text",
            "--steps",
            9,
            "--out",
            scratch / "model",
        )
        for rows in (arguments.predicted // 10, arguments.predicted):
            (scratch / "sizes.csv").write_text(
                "size\n" + "".join(f"{_CHANCE.random():.4f}\n" for _ in range(rows))
            )
            seconds, peak = watch(scratch, "predict", scratch / "model", scratch / "sizes.csv")
            table.append(["predict, records", f"{rows:,}", f"{seconds:.0f} s", "", f"{peak:.0f} MB"])
    print_table(["Command", "Rows", "First launch", "Second launch", "Peak memory"], table)


if __name__ == "__main__":
    main()
