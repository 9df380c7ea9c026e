"""Real tokens a second on one job, for Stoker and its peers. Needs the `peers` extra.

Each entry has a fresh process, and they take a step each in turn. All the steps are timed.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import stoker
from benchmarks.reporting import print_table, spread
from benchmarks.speed import trainers
from benchmarks.speed.jobs import JOBS, LAYOUTS, Job
from benchmarks.speed.trainers import Entry
from benchmarks.speed.turns import Turn, in_turns

# By job and layout. The peers' settings are the fastest found on a CPU in fp32. In bf16, try eager too.
USUAL = {
    ("tagging", "bert"): "stoker states task hf-sdpa-16 lightning-sdpa-16",
    ("tagging", "modernbert"): "stoker hf-sdpa-32 lightning-sdpa-16",
    ("tagging", "deberta-v2"): "stoker hf-16 lightning-16",
    ("intents", "bert"): "stoker task hf-sdpa lightning-sdpa",
    ("intents", "modernbert"): "stoker hf-sdpa lightning-sdpa",
    ("intents", "deberta-v2"): "stoker hf lightning",
    ("chat", "bert"): "stoker stoker-512 trl-1-packing trl-1",
}
_STEPS = {"tagging": 6, "intents": 24, "chat": 3}


@dataclasses.dataclass(frozen=True)
class Measured:
    tokens_a_second: float
    peak_bytes: int
    validation_loss: float | None


def measure(job: Job, entry: Entry, validate: bool, turn: Turn) -> Measured:
    # This pays for imports, and for compilation, which settles only after batches of several shapes.
    warm_up = (
        job.rows if "compiled" in entry else job.rows[-2 if job.device == "cpu" else -4 * job.batch_size :]
    )
    train_once(dataclasses.replace(job, rows=warm_up), entry, lambda: None)
    gc.collect()
    model = train_once(job, entry, turn.pass_on)
    peak = stoker.Device.of(stoker.Runtime(job.device)).peak_memory_bytes() or 0
    return Measured(job.tokens / turn.seconds, peak, job.validation_loss(model) if validate else None)


def train_once(job: Job, entry: Entry, between_steps: Callable[[], None]) -> torch.nn.Module:
    def note() -> None:
        torch.get_device_module(job.device).synchronize()
        between_steps()

    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        return entry.train(job, out, note)


def ceiling(job: Job, turn: Turn) -> float:
    """The tokens a second, if all linear layers ran at the rate of the encoders' largest matrix product."""
    options = {"device": job.device, "dtype": torch.bfloat16 if trainers.in_bf16(job) else torch.float32}
    left = torch.randn(2048 if job.device == "cpu" else 65536, 1536, **options)
    right, flops = torch.randn(1536, 384, **options), flops_a_token(job)
    product, steps, repeats = left @ right, len(job.rows) // job.batch_size, 40
    for _ in range(steps):
        product[0, 0].item()
        turn.pass_on()
        for _ in range(repeats):
            torch.mm(left, right, out=product)
    product[0, 0].item()
    turn.pass_on()
    return steps * repeats * 2 * left.numel() * 384 / flops / turn.seconds


def flops_a_token(job: Job) -> int:
    """In the linear layers: 6 for each weight that trains, and 4 for a frozen one."""
    layers = (module for module in job.model("eager").modules() if isinstance(module, torch.nn.Linear))
    return sum((6 if layer.weight.requires_grad else 4) * layer.weight.numel() for layer in layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=JOBS, default="tagging")
    about = "a folder of Markdown, Banking77's train.csv, or GSM8K's .jsonl.gz; tagging can do without"
    parser.add_argument("data", nargs="?", type=Path, help=about)
    parser.add_argument("--layout", choices=LAYOUTS, default="bert", help="only bert is pretrained")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--entries", nargs="+", type=Entry, help=Entry.__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    given = parser.parse_args()
    if (given.job, given.layout) not in USUAL or (given.job != "tagging" and not given.data):
        parser.error("Only tagging needs no data, and chat has no other layout.")
    entries = given.entries or [Entry(name) for name in USUAL[given.job, given.layout].split()]
    if any("hf" in entry for entry in entries):
        importlib.import_module("accelerate")  # which HF Trainer would miss only in its turn
    # HF Trainer would spread a larger batch over all the GPUs that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    job = Job.of(given.job, given.layout, given.data, given.steps or _STEPS[given.job], given.device)
    clock = time.process_time if given.cpu_time else time.perf_counter
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([trainers.__name__, "transformers.trainer"])
    results, rates = {entry: [] for entry in entries}, []
    for number in range(given.rounds):
        programs = {entry: functools.partial(measure, job, entry, number == 0) for entry in entries}
        found = in_turns(programs | {"ceiling": functools.partial(ceiling, job)}, context, clock)
        rates.append(found["ceiling"])
        for entry in entries:
            results[entry].append(found[entry])
            print(f"{entry.name}: {found[entry]}", file=sys.stderr)
    print(f"{job.tokens / len(job.rows):.1f} tokens a row; ceiling {spread(rates)} tokens a second")
    speeds = {entry: np.array([own.tokens_a_second for own in results[entry]]) for entry in entries}
    best = max((speeds[entry] for entry in entries if entry.is_peer), key=np.median, default=np.nan)
    print_table(
        [
            "Entry",
            "Tokens a second",
            "Against the best peer",
            "Of the ceiling",
            "Peak memory",
            "Validation loss",
        ],
        (
            [
                entry.name,
                spread(speeds[entry]),
                spread(speeds[entry] / best, ".2f"),
                f"{np.median(speeds[entry] / rates):.0%}",
                f"{max(own.peak_bytes for own in results[entry]) / 1e9:.2f} GB",
                f"{results[entry][0].validation_loss:.3f}",
            ]
            for entry in entries
        ),
        given.device,
    )


if __name__ == "__main__":
    main()
