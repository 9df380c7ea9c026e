"""Real tokens a second on the tagging job, for Stoker and its peers in turn. Needs the `peers` extra.

Each entry runs in a fresh process, and is timed from its first forward pass to its last update.
"""

import argparse
import contextlib
import dataclasses
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.reporting import print_table, spread
from benchmarks.speed import trainers
from benchmarks.speed.tagging_job import BATCH_SIZE, Job

USUAL = ["stoker", "stoker-padded", "hf-eager", "hf-eager-4x16", "lightning-4x16"]


def measure(job: Job, entry: str) -> tuple[float, float]:
    """Tokens a second, and the validation loss afterwards."""
    # This pays for imports, and for compilation, which settles only after batches of several shapes.
    train_once(dataclasses.replace(job, rows=job.rows[: 8 if job.device == "cpu" else 4 * BATCH_SIZE]), entry)
    seconds, model = train_once(job, entry)
    return job.tokens / seconds, job.validation_loss(model)


def train_once(job: Job, entry: str) -> tuple[float, torch.nn.Module]:
    (attention, train), times = trainers.ENTRIES[entry], []

    def note(*_: object) -> None:
        torch.get_device_module(job.device).synchronize()
        times.append(time.perf_counter())

    model = job.model(attention)
    first = model.get_input_embeddings().register_forward_pre_hook(lambda *_: note() or first.remove())
    updates = register_optimizer_step_post_hook(note)
    with updates, tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        train(job, model, out, note)
    return times[-1] - times[0], model


def ceiling(job: Job) -> float:
    """The rate of the model's largest matrix product, over 6 times its non-embedding parameters."""
    options = {"device": job.device, "dtype": torch.bfloat16 if trainers.in_bf16(job) else torch.float32}
    left, right = (
        torch.randn(2048 if job.device == "cpu" else 65536, 1536, **options),
        torch.randn(1536, 384, **options),
    )
    rates = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(20):
            product = left @ right
        product[0, 0].item()
        rates.append(20 * 2 * left.numel() * 384 / (time.perf_counter() - started))
    return max(rates) / (6 * sum(p.numel() for p in job.model("eager").bert.encoder.parameters()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--articles", type=Path, help="a folder of Markdown; without it, nothing is downloaded"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--entries", nargs="+", choices=trainers.ENTRIES, default=USUAL)
    arguments = parser.parse_args()
    if any(entry.startswith("hf") for entry in arguments.entries):
        importlib.import_module("accelerate")  # which HF Trainer would miss only in its turn
    # HF Trainer would spread a larger batch over all the GPUs that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    job = Job.of(arguments.articles, arguments.steps, arguments.device)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([trainers.__name__, "transformers.trainer"])
    speeds, losses, ceilings = {entry: [] for entry in arguments.entries}, {}, []
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for _ in range(arguments.rounds):
            ceilings.append(pool.submit(ceiling, job).result())
            for entry in arguments.entries:
                speed, losses[entry] = pool.submit(measure, job, entry).result()
                speeds[entry].append(speed)
                print(f"{entry}: {speed:,.0f} tokens a second", file=sys.stderr)
    medians = {entry: statistics.median(values) for entry, values in speeds.items()}
    best = max((speed for entry, speed in medians.items() if entry.startswith("hf")), default=float("nan"))
    print(f"{job.tokens / len(job.rows):.1f} tokens a row; ceiling {spread(ceilings)} tokens a second")
    top = statistics.median(ceilings)
    print_table(
        ["Entry", "Tokens a second", "Against HF Trainer's best", "Of the ceiling", "Validation loss"],
        (
            [e, spread(speeds[e]), f"{m / best:.2f}×", f"{m / top:.0%}", f"{losses[e]:.3f}"]
            for e, m in medians.items()
        ),
        arguments.device,
    )


if __name__ == "__main__":
    main()
