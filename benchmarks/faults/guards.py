"""Fine-tuning all-MiniLM-L6-v2 on Banking77 under trouble, with and without the guards."""

import argparse
import csv
import random
import tempfile
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import stoker
from benchmarks.reporting import print_table
from stoker import Guard, Mean, Optim, Stage, Task
from stoker.nn.encoders import load_encoder
from stoker.nn.packing import Tokens

STEPS, BATCH_SIZE = 240, 16
# The peak learning rate, and the fraction of rows whose weight in the loss is NaN.
CASES = {
    "No fault": (2e-4, 0.0),
    "One row in 500 poisoned": (2e-4, 0.002),
    "A learning rate 10 times too high": (2e-3, 0.0),
    "A learning rate 25 times too high": (5e-3, 0.0),
}


def collate(rows: list[tuple]) -> tuple:
    ids, labels, weights = zip(*rows, strict=True)
    return Tokens.of(ids), torch.tensor(labels), torch.tensor(weights)


def loss(model: nn.Module, batch: tuple) -> Mean:
    tokens, labels, weights = batch
    return Mean((F.cross_entropy(model(tokens), labels, reduction="none") * weights).sum(), len(labels))


def accuracy(model: nn.Module, batch: tuple) -> dict[str, Mean]:
    return {"accuracy": Mean((model(batch[0]).argmax(dim=1) == batch[1]).sum(), len(batch[1]))}


def outcome(table: list[list[str]], lr: float, poisoned: float, guard: Guard | None) -> str:
    torch.manual_seed(0)
    encoder = load_encoder("sentence-transformers/all-MiniLM-L6-v2", 64)
    encoder.network.get_input_embeddings().requires_grad_(False)
    names, chance = sorted({name for _, name in table}), random.Random(0)
    model = nn.Sequential(encoder, nn.Linear(encoder.width, len(names)))
    ids = encoder.tokenize([text for text, _ in table])[0]
    rows = [
        (row, names.index(name), torch.nan if number >= 1000 and chance.random() < poisoned else 1.0)
        for number, (row, (_, name)) in enumerate(zip(ids, table, strict=True))
    ]
    task = Task(rows[1000:], loss, rows[:1000], collate=collate, score=accuracy)
    optim = Optim(lr=lr, warmup=0.5, rates={"1": 1e-2})
    with tempfile.TemporaryDirectory() as run:
        try:
            stage = Stage("main", task, STEPS, BATCH_SIZE, optim, guard=guard, eval_every=STEPS)
            [result] = stoker.fit(model, [stage], run).stages
        except stoker.StokerError as error:
            return (
                "fails, as diverged" if "diverged" in str(error) else "fails, keeping its last good weights"
            )
    notes = {
        "NaN weights": not model[1].weight.isfinite().all(),
        f"{result.skipped} steps skipped": result.skipped,
        f"{result.rollbacks} rollback{'s' * (result.rollbacks > 1)}": result.rollbacks,
    }
    return ", ".join([f"{result.metrics['accuracy']:.1%}", *(note for note in notes if notes[note])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="Banking77's train.csv")
    with parser.parse_args().train.open(newline="", encoding="utf-8") as file:
        table = list(csv.reader(file))[1:]
    random.Random(0).shuffle(table)
    warnings.simplefilter("ignore", stoker.StokerWarning)
    rows = (
        [name, *(outcome(table, *case, guard) for guard in (None, Guard()))] for name, case in CASES.items()
    )
    print_table(["Held-out accuracy", "Without guards", "With guards"], list(rows))


if __name__ == "__main__":
    main()
