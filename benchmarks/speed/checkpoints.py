"""What checkpoints cost: the stall while training 100M parameters, and the time to resume far into a run."""

import argparse
import contextlib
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


def squares(model: nn.Module, batch: list[torch.Tensor]) -> Mean:
    return Mean((model(batch[0]).float() - batch[0]).square().sum(), batch[0].numel())


def stall(device: str, seconds: float) -> None:
    """Everything between one step and the next counts, at the default cadence of a 2,000-step stage."""
    model = nn.Sequential(*(layer for _ in range(24) for layer in (nn.Linear(2048, 2048), nn.GELU())))
    stage, steps = Stage("main", Task(TensorDataset(torch.randn(4096, 2048)), squares), 2000, 256), []
    with tempfile.TemporaryDirectory() as out:
        with contextlib.suppress(stoker.Stopped):
            stoker.fit(
                model, [stage], out, runtime=Runtime(device, stop_after=seconds), on_event=steps.append
            )
        serials = [int(path.name[:6]) for path in (Path(out) / "checkpoints").iterdir()]
    steps = [event for event in steps if event["event"] == "train"]
    wall, each = steps[-1]["time"] - steps[0]["time"], [256 / event["rows_per_second"] for event in steps[1:]]
    row = [
        f"{sum(p.numel() for p in model.parameters()) / 1e6:.0f}M",
        f"{wall:.0f} s",
        len(each),
        max(serials) - 2,
    ]
    shares = [f"{1 - sum(each) / wall:.1%}", f"{1 - len(each) * statistics.median(each) / wall:.1%}"]
    header = [
        "Parameters",
        "Wall time",
        "Steps",
        "Checkpoints",
        "Stalled",
        "With all steps slower than the median",
    ]
    print_table(header, [row + shares], device)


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
    parser.add_argument("--seconds", type=float, default=200)
    parser.add_argument("--step", type=int, default=1_000_000)
    arguments = parser.parse_args()
    if arguments.what == "stall":
        stall(arguments.device, arguments.seconds)
    else:
        resume(arguments.device, arguments.step)


if __name__ == "__main__":
    main()
