"""What checkpoints cost: the stall while training 100M parameters, and the time to resume far into a run."""

import argparse
import contextlib
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import stoker
from benchmarks.reporting import print_table, spread
from stoker import Mean, Runtime, Stage, Task

_DRAG_SECONDS = 10


def squares(model: nn.Module, batch: list[torch.Tensor]) -> Mean:
    return Mean((model(batch[0]).float() - batch[0]).square().sum(), batch[0].numel())


def stall(device: str, seconds: float) -> None:
    """At the default cadence. The copy counts, and so does the writer's drag on the steps that follow it."""
    model = nn.Sequential(*(layer for _ in range(24) for layer in (nn.Linear(2048, 2048), nn.GELU())))
    stage = Stage("main", Task(TensorDataset(torch.randn(4096, 2048)), squares), 10_000, 256)
    ends, saved = [], set()
    with tempfile.TemporaryDirectory() as out, contextlib.suppress(stoker.Stopped):

        def note(event: dict) -> None:
            if event["event"] == "train":
                ends.append(time.perf_counter())
                saved.update(
                    int(path.name.rpartition("step")[2]) for path in Path(out).glob("checkpoints/0*")
                )

        stoker.fit(model, [stage], out, runtime=Runtime(device, stop_after=seconds), on_event=note)
    saves, wall = [ends[step - 1] for step in saved if step], ends[-1] - ends[0]
    near, clear = [], []
    for start, end in itertools.pairwise(ends):
        (near if any(0 <= start - save < _DRAG_SECONDS for save in saves) else clear).append(end - start)
    lost = sum(near) - len(near) * statistics.mean(clear)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    row = [
        f"{parameters / 1e6:.0f}M",
        f"{wall:.0f} s",
        len(ends),
        len(saves),
        f"{lost:.1f} s",
        f"{lost / wall:.1%}",
    ]
    print_table(["Parameters", "Wall time", "Steps", "Checkpoints", "Time lost", "Share"], [row], device)


def resume(device: str, far: int) -> None:
    def go_on(out: Path, steps: int) -> float:
        """Seconds from the call to the end of its first step."""
        task, first = Task(TensorDataset(torch.linspace(0, 1, 100_000)[:, None]), squares), []
        runtime, started = Runtime(device, "fp32", stop_after=f"{steps} steps"), time.perf_counter()

        def note(event: dict) -> None:
            if event["event"] == "train" and not first:
                first.append(time.perf_counter() - started)

        with contextlib.suppress(stoker.Stopped):
            stoker.fit(
                nn.Linear(1, 1), [Stage("main", task, 2 * far, 4)], out, runtime=runtime, on_event=note
            )
        return first[0]

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        runs = {steps: Path(scratch) / str(steps) for steps in (10, far)}
        for steps, out in runs.items():
            go_on(out, steps)
            assert json.loads((out / "summary.json").read_text())["steps"] == steps
        rounds = [[1000 * go_on(out, 1) for out in runs.values()] for _ in range(15)]
    rows = (
        [f"{steps:,}", spread(each, ".1f")]
        for steps, each in zip(runs, zip(*rounds, strict=True), strict=True)
    )
    print_table(["Resumed at step", "Milliseconds to the end of the next step"], rows, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["stall", "resume"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--step", type=int, default=1_000_000)
    arguments = parser.parse_args()
    if arguments.what == "stall":
        stall(arguments.device, arguments.seconds)
    else:
        resume(arguments.device, arguments.step)


if __name__ == "__main__":
    main()
