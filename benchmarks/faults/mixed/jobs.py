"""Tiny jobs that together use all that the engine has to resume."""

import gzip
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stoker
from stoker import Guard, Mean, Optim, Runtime, Select, Stage, Step, Task

STEPS, BATCH_SIZE, WIDTH = 40, 8, 16
Row = dict[str, Any]
Built = tuple[nn.Module, list[Stage]]


def rows(count: int, seed: int) -> list[Row]:
    points = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return [{"x": x.tolist(), "y": int(x[0] * x[1] > 0)} for x in points]


def write_shards(folder: Path) -> None:
    folder.mkdir()
    lines = ["".join(json.dumps(row) + "\n" for row in rows(60, seed)).encode() for seed in (1, 2)]
    (folder / "plain.jsonl").write_bytes(lines[0])
    (folder / "packed.jsonl.gz").write_bytes(gzip.compress(lines[1]))
    pq.write_table(pa.Table.from_pylist(rows(60, 3)), folder / "table.parquet", row_group_size=30)


def collate(batch: list[Row]) -> tuple[Tensor, Tensor]:
    x = torch.tensor([row["x"] for row in batch])
    return x + 0.05 * torch.randn_like(x), torch.tensor([row["y"] for row in batch])


def network(outputs: int = 2) -> nn.Module:
    return nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh(), nn.Dropout(0.2), nn.Linear(WIDTH, outputs))


def loss(model: nn.Module, batch: tuple[Tensor, Tensor], step: Step) -> Mean:
    logits, labels = model(batch[0]), batch[1]
    step.log("size", size := Mean(logits.square().sum(), len(labels)))
    total = F.cross_entropy(logits, labels, reduction="sum") + 0.01 * step.index / step.total * size.total
    # Validation favours the middle of the stage, so that the best weights are not the last.
    return Mean(total + (not model.training) * len(labels) * abs(step.index - step.total / 2), len(labels))


def unstable_loss(model: nn.Module, batch: tuple[Tensor, Tensor], step: Step) -> Mean:
    mean = loss(model, batch, step)
    return Mean(mean.total * (torch.nan if model.training and 27 <= step.index < 33 else 1), mean.weight)


def task(of: Any = loss, train: Any = None, **settings: Any) -> Task:
    return Task(train or rows(100, 0), of, rows(8, 9), collate=collate, **settings)


def watch(model: nn.Module, step: Step) -> dict[str, str | Tensor]:
    output = model(torch.randn(4, 4))
    return {"text": str(output.tolist()), "picture": output.sigmoid()}


def averaged(data: str) -> Built:
    optim, select = Optim(lr=0.02, average=0.9), Select("loss")
    return network(), [Stage("main", task(), STEPS, BATCH_SIZE, optim, select=select, watch=watch)]


def unstable(data: str) -> Built:
    optim, guard = Optim(lr=0.02, zclip=True), Guard(anchor_every=10)
    return network(), [Stage("main", task(unstable_loss), STEPS, BATCH_SIZE, optim, guard=guard)]


def searching(data: str) -> Built:
    return network(), [Stage("main", task(), STEPS, BATCH_SIZE, Optim(lr="auto"))]


def streamed(data: str) -> Built:
    optim = Optim(0.01, torch.optim.NAdam, schedule=lambda index, total: 1 - index / total)
    shards = stoker.Shards(f"{data}/*", lanes=2, window_mb=0.02)
    return network(), [Stage("main", task(train=shards), STEPS, BATCH_SIZE, optim)]


def adversarial(data: str) -> Built:
    def critic(model: Any, batch: tuple[Tensor, Tensor]) -> Mean:
        fake = model.critic(model.generator(torch.randn_like(batch[0])))
        return Mean((F.softplus(fake) + F.softplus(-model.critic(batch[0]))).sum(), len(fake))

    def generator(model: Any, batch: tuple[Tensor, Tensor]) -> Mean:
        fake = model.critic(model.generator(torch.randn_like(batch[0])))
        return Mean(F.softplus(-fake).sum(), len(fake))

    tasks = {
        "critic": task(critic, trains="critic"),
        "generator": task(generator, trains="generator", optim=Optim(lr=0.01, kind="sgd")),
    }
    model = nn.ModuleDict({"critic": network(1), "generator": network(4)})
    return model, [Stage("gan", tasks, STEPS, BATCH_SIZE, order=["critic", "critic", "generator"])]


class Adapted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.base = network(WIDTH).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(4, 2, bias=False), nn.Linear(2, WIDTH, bias=False))
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.head((self.base(x) + self.adapter(x)).tanh())


def adapted(data: str) -> Built:
    first = Stage("adapter", task(), STEPS // 3, BATCH_SIZE, Optim(lr=0.02))
    return Adapted(), [first, Stage("head", task(), STEPS, BATCH_SIZE, trains="head", select="loss")]


@dataclass(frozen=True)
class Job:
    name: str
    build: Callable[[str], Built] = field(repr=False)
    """From the folder or URL of the shards."""
    workers: int = 0
    ranks: int = 1

    def fit(self, out: str, data: str, on_event: Callable[[Row], None] | None = None) -> nn.Module:
        torch.manual_seed(0)
        model, stages = self.build(data)
        runtime = Runtime("cpu", "fp32", workers=self.workers, checkpoint_every=6)
        stoker.fit(model, stages, out, runtime=runtime, on_event=on_event)
        return model


JOBS = [
    Job("average", averaged),
    Job("rollback", unstable),
    Job("shards", streamed),
    Job("gan", adversarial),
    Job("adapter", adapted),
    Job("auto", searching),
    Job("workers", streamed, workers=2),
    Job("ranks", adapted, ranks=2),
]
