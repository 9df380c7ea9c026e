"""A tiny run with all that makes resuming hard, and with faults that can be planted in it."""

import dataclasses
import functools
import json
import os
import random
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import stoker
from stoker import Guard, Mean, Optim, Runtime, Select, Stage, Task
from stoker.engine.data.sampler import StepSampler
from stoker.engine.data.seeds import derive

CLASS_WEIGHTS = torch.tensor([1.0, 25.0, 3.0])
_signalled = []


class Counter(nn.Module):
    """Running statistics that a forward pass writes, as BatchNorm's are, but that couple no rows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, states):
        if self.training:
            self.seen += states.detach().float().sum()
        return states


class Net(nn.Module):
    def __init__(self, width=8, dropout=0.2, buffers=True):
        super().__init__()
        self.embedding = nn.Embedding(12, width)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh(), nn.Dropout(dropout))
            for _ in range(2)
        )
        self.counter = Counter() if buffers else nn.Identity()
        self.head = nn.Linear(width, 3)
        self.unused = nn.Linear(width, 2)

    def forward(self, ids, noise):
        states = self.embedding(ids) + noise[:, None, None]
        for layer in self.layers:
            states = layer(states)
        return self.head(self.counter(states))


@dataclass(frozen=True)
class Sequences:
    """Rows of unequal length. Reading one draws from all three global generators."""

    count: int
    salt: int = 0
    noisy: bool = True
    raising: int | None = None
    dying: int | None = None

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index == self.raising:
            raise KeyError("no such picture")
        if index == self.dying and (Path.cwd() / "armed").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        ids = np.random.default_rng([self.salt, index]).integers(1, 12, size=1 + index % 7)
        noise = (random.random() + np.random.rand() + torch.rand(()).item()) / 30 if self.noisy else 0.0
        return {"ids": ids.tolist(), "noise": noise, "index": index}


def drop_a_token(row):
    ids = list(row["ids"])
    if len(ids) > 1 and random.random() < 0.5:
        del ids[np.random.randint(len(ids))]
    return {**row, "ids": ids}


def length(row):
    return len(row["ids"])


def collate(rows):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row["ids"]) for row in rows], batch_first=True)
    return ids, torch.tensor([row["noise"] for row in rows]), [row["index"] for row in rows]


def token_loss(logits, ids):
    labels = (ids % 3).masked_fill(ids == 0, -100).flatten()
    weights = CLASS_WEIGHTS.to(ids.device, torch.promote_types(logits.dtype, torch.float32))
    total = F.cross_entropy(logits.flatten(0, 1).to(weights.dtype), labels, weights, reduction="sum")
    return Mean(total, weights[labels[labels >= 0]].sum())


def loss(model, batch):
    ids, noise, _ = batch
    return token_loss(model(ids, noise), ids)


def score(model, batch):
    ids, noise, _ = batch
    right = (model(ids, noise).argmax(dim=-1) == ids % 3) & (ids > 0)
    return {"accuracy": Mean(right.sum(), (ids > 0).sum())}


@dataclass(frozen=True)
class Toy:
    """Steps in the fault fields count from 1 and belong to the first stage."""

    steps: tuple[int, ...] = (12,)
    rows: int | None = None
    """By default enough for one epoch, so that poisoning a step's rows touches no other step."""
    val_rows: int = 11
    batch_size: int = 6
    width: int = 8
    dropout: float = 0.2
    buffers: bool = True
    noisy: bool = True
    salt: int = 0
    optim: Optim = field(default_factory=lambda: Optim(lr=0.02))
    guard: Guard | None = field(default_factory=Guard)
    select: Select | None = None
    eval_every: int = 4
    runtime: Runtime = field(default_factory=lambda: Runtime(device="cpu", precision="fp32"))
    extend: bool = False
    nan_loss: tuple[int, ...] = ()
    nan_gradient: tuple[int, ...] = ()
    spike: tuple[int, ...] = ()
    most_rows: int | None = None
    """More in one training pass run out of memory."""
    raising: int | None = None
    dying: int | None = None
    signal_at: tuple[str, int, int] | None = None
    """("train" | "eval" | "derive", step, signal): the process signals itself there."""
    signalled_rank: int = 0
    pause: float = 0.0

    def but(self, **changes):
        names = {f.name for f in dataclasses.fields(Runtime)}
        runtime = dataclasses.replace(self.runtime, **{k: v for k, v in changes.items() if k in names})
        return dataclasses.replace(
            self, runtime=runtime, **{k: v for k, v in changes.items() if k not in names}
        )

    @property
    def row_count(self):
        return self.rows or self.steps[0] * self.batch_size

    @functools.cached_property
    def _plan(self):
        return StepSampler({"": Task(range(self.row_count), loss)}, self.batch_size, derive(0, "stage1"))

    def rows_of(self, step):
        return self._plan.at(step - 1).rows.tolist()

    def _hit(self, steps, indices):
        """Whether the micro-batch holds the first row of one of `steps`."""
        return any(self.rows_of(step)[0] in indices for step in steps)

    def _signal(self, place):
        here = int(os.environ.get("RANK", 0)) == self.signalled_rank and self.signal_at[0] == place
        if here and not _signalled:
            _signalled.append(place)
            os.kill(os.getpid(), self.signal_at[2])

    def _faulty_loss(self, model, batch):
        ids, noise, indices = batch
        if not model.training:
            if self.signal_at:
                self._signal("eval")
            return loss(model, batch)
        time.sleep(self.pause)
        if self.signal_at and self.rows_of(self.signal_at[1])[self.signalled_rank] in indices:
            self._signal("train")
        logits = model(ids, noise * torch.nan if self._hit(self.nan_loss, indices) else noise)
        if self.most_rows and len(ids) > self.most_rows:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        mean = token_loss(logits, ids)
        if self._hit(self.nan_gradient, indices):
            return Mean(mean.total + (logits * 0).sum().sqrt(), mean.weight)
        return Mean(mean.total + 500 * mean.weight, mean.weight) if self._hit(self.spike, indices) else mean

    def _task(self, task_loss, salt):
        rows = Sequences(self.row_count, salt, self.noisy, self.raising, self.dying)
        val = Sequences(self.val_rows, salt + 1, self.noisy)
        augment = drop_a_token if self.noisy else None
        return Task(rows, task_loss, val, collate=collate, length=length, augment=augment, score=score)

    def _derived(self, model):
        if self.signal_at:
            self._signal("derive")
        return self._task(loss, salt=int(model.head.weight.abs().sum() * 1e6))

    def model(self):
        torch.manual_seed(0)
        return Net(self.width, self.dropout, self.buffers)

    def stages(self):
        shared = {"batch_size": self.batch_size, "optim": self.optim, "guard": self.guard}
        shared |= {"select": self.select, "eval_every": self.eval_every}
        first = Stage("stage1", self._task(self._faulty_loss, self.salt), self.steps[0], **shared)
        later = [
            Stage(f"stage{number}", self._derived, steps, trains=["head", "layers.1"], **shared)
            for number, steps in enumerate(self.steps[1:], 2)
        ]
        return [first, *later]

    def fit(self, out, **arguments):
        model = self.model()
        stoker.fit(model, self.stages(), out, runtime=self.runtime, extend=self.extend, **arguments)
        return model

    def fit_through_stops(self, out, **arguments):
        """The model, and how many times the run was started."""
        for starts in range(1, 200):
            try:
                return self.fit(out, **arguments), starts
            except stoker.Stopped:
                pass
        raise AssertionError("the run never finishes")


def events(run, *kinds):
    logged = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    return [event for event in logged if not kinds or event["event"] in kinds]


def history(run):
    """What the log says of the training itself, without times and restarts."""
    keys = ("event", "stage", "step", "loss", "lr", "grad_norm", "rows", "metrics", "to_step")
    return [[event.get(key) for key in keys] for event in events(run, "train", "skip", "eval", "rollback")]


def summary(run):
    return json.loads((Path(run) / "summary.json").read_text())


def checkpoints(run):
    """Oldest first."""
    return sorted(path for path in (Path(run) / "checkpoints").glob("0*") if not path.suffix)


def weights(source):
    return (
        source.state_dict() if isinstance(source, nn.Module) else stoker.read_weights(Path(source) / "model")
    )


def assert_identical(one, other):
    one, other = weights(one), weights(other)
    assert one.keys() == other.keys()
    assert [name for name in one if not torch.equal(one[name], other[name])] == []


def largest_difference(one, other):
    one, other = weights(one), weights(other)
    return max(float((one[name] - other[name]).abs().max()) for name in one)


def flip_a_bit(path, at=0.6):
    data = bytearray(path.read_bytes())
    data[int(len(data) * at)] ^= 1
    path.write_bytes(data)
