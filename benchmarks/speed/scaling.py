"""Ten times the data: memory apart from mapped files, and time, to prepare and start training. Linux only.

It also streams rows through `predict`, and makes an input ten times as wide or as long. The data is made up,
and nothing is downloaded.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.reporting import print_table

_CHANCE = random.Random(0)
_WORDS = ["".join(_CHANCE.choices("etaoinshrdlu", k=_CHANCE.randint(2, 9))) for _ in range(5000)]
_ZIPF = list(itertools.accumulate(1 / rank for rank in range(1, 5001)))
_FOUR_STEPS = ["--preset", "offline", "--steps", 4]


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


def stoker(*arguments: object) -> None:
    """In this process."""
    from stoker.cli.main import run

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(said := io.StringIO()):
        assert run(list(map(str, arguments))) == 0, said.getvalue()


def prose(words: int) -> str:
    return " ".join(_CHANCE.choices(_WORDS, cum_weights=_ZIPF, k=words))


def deciding(folder: Path, header: list[str], rows: list[list[object]]) -> list[object]:
    (folder / "rows.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in [header, *rows]))
    return ["train", "decide", folder / "rows.csv", *_FOUR_STEPS, "--out", folder / "run"]


def wide_table(folder: Path, columns: int) -> list[object]:
    rows: list[list[object]] = [
        ["ab"[row % 2], *(round(_CHANCE.random(), 3) for _ in range(columns))] for row in range(60)
    ]
    return deciding(folder, ["label", *(f"x{column}" for column in range(columns))], rows)


def long_text(folder: Path, words: int) -> list[object]:
    return deciding(folder, ["label", "text"], [["ab"[n % 2], prose(12 if n else words)] for n in range(60)])


def many_classes(folder: Path, classes: int) -> list[object]:
    return deciding(folder, ["label", "text"], [[f"c{n % classes}", prose(12)] for n in range(3 * classes)])


def long_paragraph(folder: Path, words: int) -> list[object]:
    stoker("train", "tag", write_rows(folder / "rows.jsonl", 60), *_FOUR_STEPS, "--out", folder / "run")
    (folder / "article.txt").write_text(prose(words))
    return ["predict", folder / "run", folder / "article.txt"]


GROWTH: dict[str, tuple[Callable[[Path, int], list[object]], int]] = {
    "`train decide`: columns of 60 rows": (wide_table, 400),
    "`train decide`: words of one text": (long_text, 220_000),
    "`train decide`: classes of 3 rows": (many_classes, 900),
    "`predict`, `tag`: words of one paragraph": (long_paragraph, 5000),
}


def grow(case: str) -> list[str]:
    """A first, small run pays for the imports."""
    (command, size), seconds = GROWTH[case], []
    for count in (size // 100, size, 10 * size):
        with tempfile.TemporaryDirectory() as name:
            os.environ["STOKER_CACHE"] = f"{name}/cache"
            arguments, started = command(Path(name), count), time.process_time()
            stoker(*arguments)
            seconds.append(time.process_time() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    sizes, ratio = f"{size:,} to {10 * size:,}", f"{seconds[2] / seconds[1]:.1f}×"
    return [case, sizes, ratio, f"{seconds[2]:.0f} s", f"{peak:,.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--predicted", type=int, default=1_000_000)
    parser.add_argument("--only", choices=["rows", "growth"])
    arguments = parser.parse_args()
    if arguments.only != "growth":
        more_rows(arguments)
    if arguments.only != "rows":
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # so that each has its own peak
            table = list(pool.map(grow, GROWTH))
        print_table(["Command", "Size", "CPU time grows", "The larger takes", "Peak memory"], table)


def more_rows(arguments: argparse.Namespace) -> None:
    table = []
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
