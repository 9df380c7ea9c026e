"""The validation loss with lr="auto", beside the best of seven learning rates half a decade apart."""

import argparse
import dataclasses
import math
import warnings
from pathlib import Path

import torch

import stoker
from benchmarks.learning_rate.jobs import JOBS, Job
from benchmarks.reporting import print_table
from stoker.runs.events import read_events


def final_loss(job: Job, lr: float | str, out: Path) -> float:
    """Infinite for a run that diverges. A finished run in `out` is not trained again."""
    torch.manual_seed(0)
    optim = dataclasses.replace(job.stage.optim, lr=lr)
    stage = dataclasses.replace(job.stage, optim=optim, eval_every=job.stage.steps)
    try:
        return stoker.fit(job.build(), stage, out).metrics["loss"] or math.inf
    except stoker.StokerError as error:
        if isinstance(error, stoker.InputError):
            raise
        return math.inf


def row(name: str, job: Job, out: Path) -> list[str]:
    grid = [float(f"{job.stage.optim.lr * 10 ** (place / 2):.2g}") for place in range(-3, 4)]
    losses = {lr: final_loss(job, lr, out / f"{lr:g}") for lr in grid}
    best, auto = min(losses, key=losses.get), final_loss(job, "auto", out / "auto")
    events = list(read_events(out / "auto" / "metrics.jsonl"))
    chosen = next(event["lr"] for event in events if event["event"] == "lr")
    cost = sum(event["steps"] for event in events if event["event"] == "lr_trial") / job.stage.steps
    found = [
        f"{losses[best]:.4f} at {best:g}",
        f"{auto:.4f} at {chosen:g}",
        f"{auto / losses[best] - 1:+.1%}",
    ]
    return [name, f"{losses[grid[3]]:.4f} at {grid[3]:g}", *found, f"{cost:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has decide/{adult,banking77,clinc150} and distill/")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/learning-rate"))
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print_table(
        ["Job", "Middle of the grid", "Best of the grid", "auto", "Against the best", "Trial steps"],
        [row(name, JOBS[name](arguments.data), arguments.out / name) for name in arguments.only],
    )


if __name__ == "__main__":
    main()
