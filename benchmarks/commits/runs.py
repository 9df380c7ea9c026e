"""The short seeded runs. They use only what every release documents, and import whichever Stoker is first."""

import contextlib
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stoker
from stoker import Mean, Optim, Runtime, Stage, Task
from stoker.cli.main import main as command

DATA = Path(__file__).parents[2] / "tests" / "stored" / "format-1"
RECIPES = {
    "decide": "decide {data}/decide.jsonl --label label --encoder {data}/encoder --steps 20",
    "decide-table": "decide {data}/table.csv --label label --steps 20",
    "tag": "tag {data}/tag.jsonl --encoder {data}/encoder --steps 20 --lr 0.02",
    "forecast": "forecast {data}/forecast.jsonl --steps 16 --horizon 2 --width 16 --layers 1",
    "distill": "distill {data}/distill.jsonl --teacher {data}/encoder --steps 10 --max-tokens 32 --width 12 "
    "--embedding-width 8 --layers 2 --heads 2 --relation-heads 2 --batch-size 8",
    "music": "music {data}/songs --width 32 --layers 1 --prior-width 16 --prior-layers 1 --steps 12",
}
OWN: dict[str, tuple[Optim, Runtime]] = {
    "own-adamw": (Optim(lr=0.01, zclip=True), Runtime(precision="fp32")),
    "own-sgd": (Optim(lr=0.05, kind="sgd", schedule="linear"), Runtime(precision="fp32", micro_batch=3)),
    "own-muon": (Optim(lr=0.01, kind="muon"), Runtime(precision="bf16")),
}


def _loss(model: nn.Module, batch: Tensor) -> Mean:
    return Mean(F.cross_entropy(model(batch), batch.argmax(dim=1), reduction="sum"), len(batch))


def _own(out: Path, optim: Optim, runtime: Runtime) -> None:
    """Two stages, with dropout, augmentation, selection, derived data and a row that is not finite."""
    torch.manual_seed(0)
    rows = torch.randn(120, 4)
    rows[7] = torch.nan
    model = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 16), nn.Linear(16, 4))
    task = Task(rows[:100], _loss, rows[100:], augment=lambda row: row + torch.randn(4) / 10)

    def derived(model: nn.Module) -> Task:
        return Task(model(rows[10:]).float(), _loss)

    stages = [
        Stage("all", task, 60, 8, optim, select="loss"),
        Stage("head", derived, 20, 8, optim, trains="4"),
    ]
    stoker.fit(model, stages, out, runtime=runtime)


def main(folder: Path, names: list[str]) -> None:
    for name in names:
        if name in OWN:
            _own(folder / name, *OWN[name])
            continue
        words = [word.format(data=DATA) for word in RECIPES[name].split()]
        sys.argv = ["stoker", "train", *words, "--out", str(folder / name)]
        with contextlib.suppress(SystemExit):  # a run that fails has no model, which the comparison tells
            command()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
