"""Six unlike jobs, each with the learning rate that its field would try first."""

import csv
import gzip
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from stoker import Mean, Optim, Stage, Task


@dataclass(frozen=True)
class Job:
    build: Callable[[], nn.Module]
    stage: Stage
    """Its learning rate is the middle of the grid."""


def _table(path: Path) -> list[list[str]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))[1:]
    random.Random(0).shuffle(rows)
    return rows


def _codes(values: list[str]) -> Tensor:
    numbers = {value: number for number, value in enumerate(sorted(set(values)))}
    return torch.tensor([numbers[value] for value in values])


def _cross_entropy(model: nn.Module, batch: list[Tensor]) -> Mean:
    logits, labels = model(batch[0]).flatten(0, -2), batch[1].flatten()
    return Mean(F.cross_entropy(logits, labels, reduction="sum"), len(labels))


def _task(x: Tensor, y: Tensor, held_out: int) -> Task:
    rows, val = TensorDataset(x[:-held_out], y[:-held_out]), TensorDataset(x[-held_out:], y[-held_out:])
    return Task(rows, _cross_entropy, val)


def _windows(ids: Tensor, length: int, held_out: int) -> Task:
    windows = ids.unfold(0, length + 1, length)
    return _task(windows[:, :-1], windows[:, 1:], held_out)


def _wikitext(data: Path) -> str:
    return gzip.decompress((data / "distill/wikitext2-valid.txt.gz").read_bytes()).decode()


def mlp(data: Path) -> Job:
    *columns, labels = map(list, zip(*_table(data / "decide/adult/train.csv.gz"), strict=True))
    features = [
        torch.tensor([[float(value)] for value in column]).log1p()
        if column[0].isdecimal()
        else F.one_hot(_codes(column)).float()
        for column in columns
    ]
    x = torch.cat([(own - own.mean(0)) / own.std(0) if own.shape[1] == 1 else own for own in features], dim=1)

    def build() -> nn.Module:
        return nn.Sequential(
            nn.Linear(x.shape[1], 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
        )

    return Job(build, Stage("main", _task(x, _codes(labels), 6000), 2000, 64, Optim(1e-3)))


class _CharacterCNN(nn.Module):
    def __init__(self, classes: int, width: int = 64) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, width), nn.Linear(2 * width, classes)
        self.layers = nn.Sequential(
            *(nn.Conv1d(width, width, 5, padding=2), nn.BatchNorm1d(width), nn.ReLU(), nn.MaxPool1d(2)),
            *(nn.Conv1d(width, 2 * width, 3, padding=1), nn.BatchNorm1d(2 * width), nn.ReLU()),
        )

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.layers(self.embedding(ids).mT).amax(dim=2))


def cnn(data: Path) -> Job:
    texts, labels = map(list, zip(*_table(data / "decide/clinc150/train.csv"), strict=True))
    x = torch.tensor([list(text.encode()[:64].ljust(64, b"\0")) for text in texts])
    stage = Stage("main", _task(x, _codes(labels), 3000), 1000, 32, Optim(1e-3))
    return Job(lambda: _CharacterCNN(len(set(labels))), stage)


class _GPT(nn.Module):
    def __init__(self, width: int = 64, length: int = 64) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(length, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0, "gelu", batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, 256)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1], ids.device)
        return self.head(self.layers(self.tokens(ids) + self.positions.weight, mask, is_causal=True))


def gpt(data: Path) -> Job:
    task = _windows(torch.tensor(list(_wikitext(data).encode())), 64, 1000)
    return Job(_GPT, Stage("main", task, 1000, 16, Optim(1e-3, betas=(0.9, 0.95), weight_decay=0.1)))


class _LSTM(nn.Module):
    def __init__(self, words: int, width: int = 64) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(ids))[0])


def sgd(data: Path) -> Job:
    words = _wikitext(data).lower().split()
    known = {word: number for number, (word, _) in enumerate(Counter(words).most_common(1999), 1)}
    task = _windows(torch.tensor([known.get(word, 0) for word in words]), 32, 800)
    return Job(lambda: _LSTM(2000), Stage("main", task, 1000, 16, Optim(1.0, "sgd", weight_decay=0)))


def _padded(rows: list[dict[str, Any]]) -> dict[str, Tensor]:
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row["ids"]) for row in rows], True, -100)
    return {"ids": ids, "labels": torch.tensor([row["label"] for row in rows])}


def _banking_task(data: Path, name: str, loss: Callable[..., Mean], held_out: int) -> Task:
    import transformers

    texts, labels = map(list, zip(*_table(data / "decide/banking77/train.csv"), strict=True))
    tokens = transformers.AutoTokenizer.from_pretrained(name)(texts, truncation=True, max_length=32)
    pairs = zip(tokens["input_ids"], _codes(labels).tolist(), strict=True)
    rows = [{"ids": ids, "label": label} for ids, label in pairs]
    return Task(rows[held_out:], loss, rows[:held_out], collate=_padded, length=lambda row: len(row["ids"]))


def encoder(data: Path) -> Job:
    import transformers

    def loss(model: nn.Module, batch: dict[str, Tensor]) -> Mean:
        logits = model(batch["ids"].clamp(min=0), batch["ids"] >= 0).logits
        return Mean(F.cross_entropy(logits, batch["labels"], reduction="sum"), len(logits))

    def build() -> nn.Module:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=77)
        model.get_input_embeddings().requires_grad_(False)
        return model

    name = "sentence-transformers/all-MiniLM-L6-v2"
    stage = Stage("main", _banking_task(data, name, loss, 1000), 400, 16, Optim(1e-4, schedule="linear"))
    return Job(build, stage)


def lora(data: Path) -> Job:
    import peft
    import transformers

    def loss(model: nn.Module, batch: dict[str, Tensor]) -> Mean:
        logits, labels = model(batch["ids"][:, :-1].clamp(min=0)).logits, batch["ids"][:, 1:].flatten()
        return Mean(F.cross_entropy(logits.flatten(0, 1), labels, reduction="sum"), (labels >= 0).sum())

    def build() -> nn.Module:
        adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True)
        return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), adapter)

    name = "distilbert/distilgpt2"
    return Job(build, Stage("main", _banking_task(data, name, loss, 300), 250, 4, Optim(3e-4)))


JOBS = {job.__name__: job for job in (mlp, gpt, encoder, cnn, lora, sgd)}
