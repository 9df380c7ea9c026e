"""The jobs that every trainer gets: tagging links, classifying queries, and LoRA on chats."""

import csv
import gzip
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models
from torch import nn

ENCODER, CHAT_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_BATCH_SIZES = {"tagging": 64, "intents": 64, "chat": 16}
_VALIDATION_ROWS = {"tagging": 128, "intents": 256, "chat": 8}
JOBS = list(_BATCH_SIZES)
_SHAPE = {"vocab_size": 30522, "hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12}
# The options of ModernBERT-base and DeBERTa-v3, at MiniLM's size.
LAYOUTS = {
    "bert": {"intermediate_size": 1536},
    "modernbert": {"intermediate_size": 1024, "classifier_pooling": "mean"}
    | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0),
    "deberta-v2": {"intermediate_size": 1536, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
    | {"position_buckets": 256, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
    | {"position_biased_input": False},
}
_LEAST_TOKENS = 27  # which makes the mean 64
_BATCHES_SORTED_TOGETHER = 50

Row = dict[str, Any]


@dataclass(frozen=True)
class Job:
    name: str
    layout: str
    rows: list[Row]
    """In batches of like length."""
    held_out: list[Row]
    pretrained: bool
    device: str

    @classmethod
    def of(cls, name: str, layout: str, data: Path | None, steps: int, device: str) -> "Job":
        """Without data, random rows to tag and a model with random weights, so that nothing is downloaded.

        In a long run, HF Trainer sorts 50 batches' rows together, and then has almost no padding. A short run
        would deny it that, so the rows are evenly spaced batches from such a sort.
        """
        size, held = _BATCH_SIZES[name], _VALIDATION_ROWS[name]
        batches = max(steps, _BATCHES_SORTED_TOGETHER)
        read = {"tagging": _paragraphs, "intents": _queries, "chat": _chats}[name] if data else _random_rows
        rows = read(data, batches * size + held)
        ordered = sorted(rows[held:], key=lambda row: -len(row["input_ids"]))
        starts = (size * int((step + 0.5) * batches / steps) for step in range(steps))
        chosen = [row for start in starts for row in ordered[start : start + size]]
        return cls(name, layout, chosen, rows[:held], data is not None and layout == "bert", device)

    @property
    def batch_size(self) -> int:
        return _BATCH_SIZES[self.name]

    @property
    def lr(self) -> float:
        return 1e-3 if self.name == "chat" else 2e-4

    @property
    def tokens(self) -> int:
        return sum(len(row["input_ids"]) for row in self.rows)

    def model(self, attention: str) -> nn.Module:
        torch.manual_seed(0)
        if self.name == "chat":
            return _with_lora(attention)
        kind, classes = {
            "tagging": (transformers.AutoModelForTokenClassification, 2),
            "intents": (transformers.AutoModelForSequenceClassification, 77),
        }[self.name]
        if self.pretrained:
            return kind.from_pretrained(ENCODER, attn_implementation=attention, num_labels=classes).train()
        options = _SHAPE | LAYOUTS[self.layout] | {"num_labels": classes}
        attention = "eager" if self.layout == "deberta-v2" else attention  # it has no other
        config = transformers.AutoConfig.for_model(self.layout, **options)
        return kind.from_config(config, attn_implementation=attention)

    def collator(self) -> Callable[[list[Row]], Any]:
        """The usual one. It only pads, so its tokenizer needs no vocabulary."""
        backend = Tokenizer(models.WordLevel({"[PAD]": 0}, "[PAD]"))
        return {
            "tagging": transformers.DataCollatorForTokenClassification,
            "intents": transformers.DataCollatorWithPadding,
            "chat": transformers.DataCollatorForSeq2Seq,
        }[self.name](transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]"))

    @torch.no_grad()
    def validation_loss(self, trained: nn.Module) -> float:
        """By a fresh model with these weights, called as usual, as a trainer may have patched its own."""
        (model := self.model("sdpa").to(self.device).eval()).load_state_dict(trained.state_dict())
        rows, collate = sorted(self.held_out, key=lambda row: len(row["input_ids"])), self.collator()
        total, count, size = 0.0, 0, self.batch_size // 8
        for start in range(0, len(rows), size):
            batch = collate(rows[start : start + size]).to(self.device)
            labels = int((batch["labels"] != -100).sum())
            total, count = total + model(**batch).loss.item() * labels, count + labels
        return total / count


def _with_lora(attention: str) -> nn.Module:
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(
        CHAT_MODEL, dtype=torch.float32, attn_implementation=attention
    )
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    return peft.get_peft_model(base, adapter).train()


def _paragraphs(articles: Path, count: int) -> list[Row]:
    from stoker.recipes.tag.data.reading import Reader

    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(ENCODER), []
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


def _queries(table: Path, count: int) -> list[Row]:
    with table.open(encoding="utf-8", newline="") as file:
        records = list(csv.DictReader(file))
    classes = sorted({record["category"] for record in records})
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    return [
        {"input_ids": tokenizer(record["text"])["input_ids"], "labels": classes.index(record["category"])}
        for record in random.Random(0).sample(records, count)
    ]


def _chats(problems: Path, count: int) -> list[Row]:
    """The file's last rows come first, for validation."""
    with gzip.open(problems, "rt", encoding="utf-8") as file:
        records = [json.loads(line) for line in file]
    held = _VALIDATION_ROWS["chat"]
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL), []
    for record in records[-held:] + random.Random(0).sample(records[:-200], count - held):
        question = [{"role": "user", "content": record["question"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        chat = tokenizer.apply_chat_template([*question, {"role": "assistant", "content": record["answer"]}])
        ids = chat["input_ids"]
        rows.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]})
    return rows


def _random_rows(_: None, count: int) -> list[Row]:
    chance = random.Random(0)
    lengths = (min(512, round(chance.lognormvariate(4.04, 0.48))) for _ in range(count))
    every = ([chance.randrange(1000, 3000) for _ in range(length)] for length in lengths)
    return [{"input_ids": ids, "labels": [int(id_ < 1100) for id_ in ids]} for ids in every]
