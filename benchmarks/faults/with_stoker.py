"""The job on Stoker. Only the cadence of checkpoints is set, to match the peers'."""

from pathlib import Path

import stoker
from benchmarks.faults.job import BATCH_SIZE, SAVE_EVERY, Digits, Job, Network
from stoker import Mean, Optim, Runtime, Select, Stage, Task


def loss(network: Network, batch: dict) -> Mean:
    return Mean(network(**batch)["loss"] * len(batch["labels"]), len(batch["labels"]))


def train(job: Job, network: Network, out: Path) -> None:
    task = Task(Digits(job, training=True), loss, Digits(job, training=False))
    select = Select("loss", patience=job.patience) if job.patience else None
    optim = Optim(lr=job.lr, schedule="linear", warmup=0)
    stage = Stage("main", task, job.steps, BATCH_SIZE, optim, select=select, eval_every=SAVE_EVERY)
    stoker.fit(network, [stage], out, runtime=Runtime("cpu", "fp32", checkpoint_every=SAVE_EVERY))
