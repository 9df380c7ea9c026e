"""Measuring a command, and printing results with the machine that gave them."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], device: str = "auto") -> None:
    import torch

    import stoker

    where = stoker.Device.of(stoker.Runtime(device))
    print(f"{where.name}, {os.cpu_count()} cores, torch {torch.__version__}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    output: str

    @property
    def cost(self) -> list[str]:
        return [f"{int(self.seconds) // 60}m{int(self.seconds) % 60:02}s", f"{self.peak_bytes / 1e9:.2f} GB"]


def run_stoker(*arguments: object, cache: Path) -> Measured:
    """The whole command, from the interpreter's start, with its own cache of prepared data."""
    started = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "stoker", *map(str, arguments)],
        env=os.environ | {"STOKER_CACHE": str(cache)},
        stdout=subprocess.PIPE,
        text=True,
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"stoker {arguments[0]} failed")
    return Measured(
        time.monotonic() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output
    )


def spread(values: Sequence[float], form: str = ",.0f") -> str:
    """The median, then the least and the most."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def chosen_jobs(description: str, names: Sequence[str]) -> Iterator[tuple[str, Path, Path]]:
    """Each job that the command line asks for: its name, the data's folder, and a new folder of its own."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--only", choices=names)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else names:
        (folder := arguments.out / name).mkdir(parents=True)
        yield name, arguments.data, folder


def read_summary(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())
