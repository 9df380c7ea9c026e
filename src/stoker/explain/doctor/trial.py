"""What the doctor's child processes do on the device: train a small transformer, die, and resume it."""

import os
import shutil
import signal
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.engine.hardware.ranks import join_ranks
from stoker.engine.public import Device, Mean, Optim, Runtime, Stage, Task, fit
from stoker.errors import StokerError
from stoker.nn.transformer import Block
from stoker.runs.events import Event, read_events
from stoker.runs.files import write_json
from stoker.runs.folder import RunFolder

KILLED_AT = 11
_STEPS = 20
_CHECKPOINT_EVERY = 5
_UNTIMED_STEPS = 5
_VOCABULARY = 256


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    tokens_a_row: int
    rows_a_rank: int


_ON_A_GPU, _ELSEWHERE = Size(384, 4, 512, 32), Size(128, 2, 64, 8)


@dataclass(frozen=True)
class Measured:
    """The uninterrupted run, and the resumed one against it."""

    device: str
    precision: str
    parameters: int
    losses: list[float]
    skipped_steps: int
    resumed_at: int
    differing_tensors: list[str]
    tokens_per_second: float
    tokens_per_second_nondeterministic: float


class _Transformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, size.width)
        self.blocks = nn.ModuleList(Block(size.width, size.width // 64, 0.1) for _ in range(size.layers))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, _VOCABULARY))

    def forward(self, ids: Tensor) -> Tensor:
        states = self.embedding(ids)
        for block in self.blocks:
            states = block(states, causal=True)
        return self.head(states)


def _next_token_loss(model: nn.Module, ids: Tensor) -> Mean:
    logits, targets = model(ids[:, :-1]), ids[:, 1:].flatten()
    return Mean(F.cross_entropy(logits.flatten(0, 1), targets, reduction="sum"), len(targets))


def _train(out: Path, runtime: Runtime, on_event: Callable[[Event], None] | None = None) -> nn.Module:
    where = Device.of(runtime).where
    size = _ON_A_GPU if where.type == "cuda" else _ELSEWHERE
    batch_size = size.rows_a_rank * int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(0)
    # Each token is the one before it plus 1 or 2, which a few steps suffice to learn.
    rows = torch.randint(1, 3, (4 * batch_size, size.tokens_a_row)).cumsum(dim=1) % _VOCABULARY
    task = Task(rows, _next_token_loss, length=len)
    stage = Stage("main", task, _STEPS, batch_size, Optim(lr=3e-3, schedule="constant"))
    fit(model := _Transformer(size), stage, out, runtime=runtime, on_event=on_event)
    return model


def killed_mark(scratch: Path) -> Path:
    return scratch / "killed.json"


def measured_file(scratch: Path) -> Path:
    return scratch / "measured.json"


def die(scratch: Path, device: str) -> None:
    """The first rank is killed, perhaps while it writes a checkpoint."""

    def kill(event: Event) -> None:
        if (event["event"], event["step"]) == ("train", KILLED_AT):
            killed_mark(scratch).touch()
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))  # on Windows, that is as sudden

    _train(scratch / "killed", Runtime(device, checkpoint_every=_CHECKPOINT_EVERY, keep=2), kill)


def resume_and_measure(scratch: Path, device: str) -> None:
    runtimes = {"killed": Runtime(device, keep=2), "straight": Runtime(device, keep=2)}
    runtimes["nondeterministic"] = Runtime(device, keep=2, deterministic=False)
    chosen, weights = Device.of(runtimes["killed"]), {}
    ranks = join_ranks(chosen.where)
    for name, runtime in runtimes.items():
        model = _train(scratch / name, runtime)
        weights[name] = {key: tensor.cpu() for key, tensor in model.state_dict().items()}
        if ranks.first:
            shutil.rmtree(RunFolder(scratch / name).checkpoints)

    def logged(name: str, kind: str) -> list[Event]:
        return [event for event in read_events(RunFolder(scratch / name).log) if event["event"] == kind]

    def speed(name: str) -> float:
        return statistics.median(e["tokens_per_second"] for e in logged(name, "train")[_UNTIMED_STEPS:])

    def write() -> None:
        found = Measured(
            device=chosen.name,
            precision=chosen.precision,
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            losses=[event["loss"] for event in logged("straight", "train")],
            skipped_steps=len(logged("straight", "skip")),
            resumed_at=sum(event["step"] for event in logged("killed", "resume")),
            differing_tensors=sorted({name for own in differing for name in own}),
            tokens_per_second=speed("straight"),
            tokens_per_second_nondeterministic=speed("nondeterministic"),
        )
        write_json(measured_file(scratch), vars(found))

    differing = ranks.gather(
        [
            name
            for name, tensor in weights["straight"].items()
            if not _same_bits(tensor, weights["killed"][name])
        ]
    )
    ranks.on_first(write)


def _same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))


if __name__ == "__main__":
    try:
        {"die": die, "resume": resume_and_measure}[sys.argv[1]](Path(sys.argv[2]), sys.argv[3])
    except StokerError as error:
        sys.exit(" ".join(f"error: {error}".split()))
