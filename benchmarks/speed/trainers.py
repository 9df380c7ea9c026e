"""A job on each trainer: AdamW, linear decay, clipping at 1, dropout and checkpoints on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import stoker
from benchmarks.speed.jobs import CHAT_MODEL, Job, Row
from stoker import Mean, Optim, Runtime, Stage, Task, Tokens

_SWITCHES = {"eager", "sdpa", "compiled", "nondeterministic", "checkpointing", "packing", "flattened"}
Note = Callable[[], None]
"""Called before the first step, and after each."""


@dataclass(frozen=True)
class Entry:
    """A trainer and its settings, joined by dashes, such as hf-eager-16.

    A number is the most in a forward pass: rows for a peer, and tokens for Stoker.
    """

    name: str

    def __post_init__(self) -> None:
        trainer, *words = self.name.split("-")
        if trainer not in TRAINERS or not all(word in _SWITCHES or word.isdecimal() for word in words):
            raise ValueError(self.name)

    def __contains__(self, word: str) -> bool:
        return word in self.name.split("-")

    @property
    def limit(self) -> int | None:
        return next((int(word) for word in self.name.split("-") if word.isdecimal()), None)

    @property
    def is_peer(self) -> bool:
        return any(trainer in self for trainer in ("hf", "lightning", "trl"))

    def train(self, job: Job, out: str, note: Note) -> nn.Module:
        model = job.model("eager" if "eager" in self else "sdpa")
        TRAINERS[self.name.split("-")[0]](job, self, model, out, note)
        return model


def in_bf16(job: Job) -> bool:
    return stoker.Device.of(Runtime(job.device)).precision == "bf16"


def pack(rows: list[Row]) -> tuple[Tokens, Tensor]:
    labels = torch.tensor([y for row in rows for y in row["labels"]])
    return Tokens.of([row["input_ids"] for row in rows]), labels


def packed_loss(model: nn.Module, batch: tuple[Tokens, Tensor]) -> Mean:
    tokens, labels = batch
    logits = model.classifier(model.dropout(stoker.token_states(model.base_model, tokens)))
    return Mean(F.cross_entropy(logits, labels, reduction="sum"), len(labels))


def padded_loss(model: nn.Module, batch: dict[str, Tensor]) -> Mean:
    count = (batch["labels"] != -100).sum()
    return Mean(model(**batch).loss * count, count)


def by_hf_task(job: Job) -> Task:
    return stoker.hf_task(job.rows, collate=job.collator())


def by_plain_task(job: Job) -> Task:
    return Task(job.rows, padded_loss, collate=job.collator())


def by_token_states(job: Job) -> Task:
    """As the recipes do. Only for tagging."""
    return Task(job.rows, packed_loss, collate=pack, length=lambda row: len(row["labels"]), packed=True)


def on_stoker(
    task: Callable[[Job], Task], job: Job, entry: Entry, model: nn.Module, out: str, note: Note
) -> None:
    if "checkpointing" in entry:
        model.gradient_checkpointing_enable()
    optim = Optim(lr=job.lr, schedule="linear", warmup=0, weight_decay=0)
    switches = {"compile": "compiled" in entry, "deterministic": "nondeterministic" not in entry}
    stoker.fit(
        model,
        [Stage("main", task(job), epochs=1, batch_size=job.batch_size, optim=optim)],
        out,
        runtime=Runtime(job.device, micro_tokens=entry.limit, **switches),
        on_event=lambda event: event["event"] in ("stage", "train") and note(),
    )


def _arguments(job: Job, entry: Entry, out: str) -> dict[str, Any]:
    rows = entry.limit or job.batch_size
    return {
        "output_dir": out,
        "use_cpu": job.device == "cpu",
        "bf16": in_bf16(job),
        "num_train_epochs": 1,
        "learning_rate": job.lr,
        "optim": "adamw_torch_fused",
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": job.batch_size // rows,
        "train_sampling_strategy": "sequential",  # the rows are grouped by length already
        "gradient_checkpointing": "checkpointing" in entry,
        "torch_compile": "compiled" in entry,
        "report_to": "none",
        "disable_tqdm": True,
    }


def _noting(note: Note) -> list[Any]:
    class Noting(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            note()

        on_epoch_begin = on_step_end

    return [Noting()]


def on_hf_trainer(job: Job, entry: Entry, model: nn.Module, out: str, note: Note) -> None:
    arguments = transformers.TrainingArguments(**_arguments(job, entry, out))
    transformers.Trainer(model, arguments, job.collator(), job.rows, callbacks=_noting(note)).train()


def on_trl(job: Job, entry: Entry, model: nn.Module, out: str, note: Note) -> None:
    """Its loss is always in chunks. With packing, a row is several chats, so there are fewer steps."""
    import datasets
    import trl

    options = {"packing": "packing" in entry, "padding_free": "flattened" in entry}
    options["max_length"] = 512 if "packing" in entry else None
    trl.SFTTrainer(
        model,
        trl.SFTConfig(**_arguments(job, entry, out), **options),
        train_dataset=datasets.Dataset.from_list(job.rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(CHAT_MODEL),
        callbacks=_noting(note),
    ).train()


def on_lightning(job: Job, entry: Entry, model: nn.Module, out: str, note: Note) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = torch.compile(model, dynamic=True) if "compiled" in entry else model

        def training_step(self, batch: dict[str, Tensor]) -> Tensor:
            return self.model(**batch).loss

        def on_train_batch_end(self, *_: object) -> None:
            note()

        on_train_epoch_start = on_train_batch_end

        def on_before_optimizer_step(self, optimizer: object) -> None:
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)  # its own clipping refuses a fused optimiser

        def configure_optimizers(self) -> tuple[list, list]:
            optimizer = torch.optim.AdamW(self.parameters(), job.lr, weight_decay=0, fused=True)
            steps = max(1, len(job.rows) // job.batch_size)
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    rows = entry.limit or job.batch_size
    trainer = lightning.Trainer(
        accelerator=job.device,
        devices=1,
        default_root_dir=out,
        max_epochs=1,
        precision="bf16-mixed" if in_bf16(job) else 32,
        accumulate_grad_batches=job.batch_size // rows,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(job.rows, rows, collate_fn=job.collator()))


TRAINERS: dict[str, Callable[[Job, Entry, nn.Module, str, Note], None]] = {
    "stoker": functools.partial(on_stoker, by_hf_task),
    "task": functools.partial(on_stoker, by_plain_task),
    "states": functools.partial(on_stoker, by_token_states),
    "hf": on_hf_trainer,
    "lightning": on_lightning,
    "trl": on_trl,
}
