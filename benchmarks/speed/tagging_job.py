"""One job for every trainer: all-MiniLM-L6-v2 tagging link tokens, 64 paragraphs a step."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE, LR, VALIDATION_ROWS = 64, 2e-4, 256
_LEAST_TOKENS = 27  # which makes the mean 64

Row = dict[str, list[int]]


@dataclass(frozen=True)
class Job:
    rows: list[Row]
    held_out: list[Row]
    pretrained: bool
    device: str

    @classmethod
    def of(cls, articles: Path | None, steps: int, device: str) -> "Job":
        """Without articles, random rows and a model of the same shape, so that nothing is downloaded."""
        count = steps * BATCH_SIZE + VALIDATION_ROWS
        rows = _paragraphs(articles, count) if articles else _random_rows(count)
        return cls(rows[VALIDATION_ROWS:], rows[:VALIDATION_ROWS], articles is not None, device)

    @property
    def tokens(self) -> int:
        return sum(len(row["input_ids"]) for row in self.rows)

    def model(self, attention: str) -> nn.Module:
        torch.manual_seed(0)
        kind = transformers.AutoModelForTokenClassification
        if self.pretrained:
            return kind.from_pretrained(NAME, attn_implementation=attention).train()
        config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        return kind.from_config(config, attn_implementation=attention)

    @torch.no_grad()
    def validation_loss(self, model: nn.Module) -> float:
        model.to(self.device).eval()
        rows, total = sorted(self.held_out, key=lambda row: len(row["labels"])), 0.0
        for start in range(0, len(rows), 16):
            batch = {name: tensor.to(self.device) for name, tensor in pad(rows[start : start + 16]).items()}
            total += (model(**batch).loss * batch["attention_mask"].sum()).item()
        return total / sum(len(row["labels"]) for row in rows)


def pad(rows: list[Row]) -> dict[str, Tensor]:
    ids, labels = (
        nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, filler)
        for name, filler in (("input_ids", 0), ("labels", -100))
    )
    return {"input_ids": ids, "attention_mask": (labels != -100).long(), "labels": labels}


def _paragraphs(articles: Path, count: int) -> list[Row]:
    from stoker.recipes.tag.data.reading import Reader

    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(NAME), []
    for document, _ in Reader(labelled=True).read(articles):
        start = 0
        for text in document.text.split("\n\n"):
            found = tokenizer(text, truncation=True, max_length=512, return_offsets_mapping=True)
            links = [(span.start - start, span.end - start) for span in document.spans]
            labels = [
                int(any(a < d and c < b for c, d in links) and a < b) for a, b in found["offset_mapping"]
            ]
            if len(labels) >= _LEAST_TOKENS:
                rows.append({"input_ids": found["input_ids"], "labels": labels})
            start += len(text) + 2
    return random.Random(0).sample(rows, count)


def _random_rows(count: int) -> list[Row]:
    chance = random.Random(0)
    lengths = (min(512, round(chance.lognormvariate(4.04, 0.48))) for _ in range(count))
    every = ([chance.randrange(1000, 3000) for _ in range(length)] for length in lengths)
    return [{"input_ids": ids, "labels": [int(id_ < 1100) for id_ in ids]} for ids in every]
