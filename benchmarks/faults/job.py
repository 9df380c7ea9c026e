"""One small job with faults to plant in it, and real processes to run it in."""

import dataclasses
import multiprocessing
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits
from torch import Tensor, nn

BATCH_SIZE = 32
SAVE_EVERY = 10
CONTEXT = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class Job:
    """A convolutional network with dropout, on handwritten digits. An epoch has 47 steps."""

    steps: int = 120
    lr: float = 3e-3
    augment: bool = True
    other_data: bool = False
    patience: int | None = None
    """With it, the validation labels are wrong, so that the run stops early."""
    nan_at: int | None = None
    signal_at: tuple[int, int] | None = None
    largest_file: int | None = None
    pause: float = 0.0


class Digits(torch.utils.data.Dataset):
    def __init__(self, job: Job, training: bool) -> None:
        pixels, labels = load_digits(return_X_y=True)
        part = slice(0, 1500) if training else slice(1500, None)
        wrong = job.other_data if training else job.patience is not None
        self.pixels = torch.tensor(pixels[part] / 16).float().view(-1, 1, 8, 8)
        self.labels = torch.tensor((labels[part] + wrong) % 10)
        self.noise = 0.1 * (training and job.augment)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        noise = self.noise * torch.randn(1, 8, 8) if self.noise else 0
        return {"pixels": self.pixels[index] + noise, "labels": self.labels[index]}


class Network(nn.Module):
    """It notes each training pass in `trace`, so that steps are counted alike for every trainer."""

    def __init__(self, job: Job, trace: Path) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 256), nn.ReLU()),
            *(nn.Dropout(0.2), nn.Linear(256, 10)),
        )
        self.job, self.trace, self.passes = job, trace, 0

    def forward(self, pixels: Tensor, labels: Tensor) -> dict[str, Tensor]:
        if self.training:
            self.passes += 1
            with self.trace.open("a") as file:
                file.write(".")
            time.sleep(self.job.pause)
            if self.passes == self.job.nan_at:
                pixels = pixels * torch.nan
            if self.job.signal_at and self.passes == self.job.signal_at[0]:
                os.kill(os.getpid(), self.job.signal_at[1])
                self.job = dataclasses.replace(self.job, pause=0.1)  # HF Trainer waits 3 s before it saves
        return {"loss": F.cross_entropy(self.layers(pixels), labels)}


Trainer = Callable[[Job, Network, Path], None]


def _main(trainer: Trainer, job: Job, folder: Path) -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits "ignore"
    with (folder / "output.txt").open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    if job.largest_file:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (job.largest_file, job.largest_file))
    network = Network(job, folder / "trace")
    try:
        trainer(job, network, folder / "run")
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    save_file(network.state_dict(), folder / "final.safetensors")


@dataclass(frozen=True)
class Attempt:
    """A folder in which one trainer is started, as often as a drill asks."""

    trainer: Trainer
    folder: Path

    def start(self, job: Job) -> multiprocessing.Process:
        self.folder.mkdir(parents=True, exist_ok=True)
        process = CONTEXT.Process(target=_main, args=(self.trainer, job, self.folder))
        process.start()
        return process

    def run(self, job: Job) -> int:
        (process := self.start(job)).join()
        return process.exitcode

    def wait_for_steps(self, process: multiprocessing.Process, steps: int) -> None:
        while process.is_alive() and self.steps < steps:
            time.sleep(0.001)

    @property
    def steps(self) -> int:
        trace = self.folder / "trace"
        return trace.stat().st_size if trace.exists() else 0

    def weights(self) -> Tensor:
        tensors = load_file(self.folder / "final.safetensors")
        return torch.cat([tensors[name].flatten() for name in sorted(tensors)])
