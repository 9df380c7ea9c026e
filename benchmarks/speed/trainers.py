"""The tagging job on each trainer: AdamW, linear decay, clipping at 1, dropout and checkpoints on."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import stoker
from benchmarks.speed.tagging_job import BATCH_SIZE, LR, Job, Row, pad
from stoker import Mean, Optim, Runtime, Stage, Task, Tokens


def in_bf16(job: Job) -> bool:
    return stoker.Device.of(Runtime(job.device)).precision == "bf16"


def pack(rows: list[Row]) -> tuple[Tokens, Tensor]:
    return Tokens.of([row["input_ids"] for row in rows]), torch.tensor(
        [y for row in rows for y in row["labels"]]
    )


def packed_loss(model: nn.Module, batch: tuple[Tokens, Tensor]) -> Mean:
    tokens, labels = batch
    logits = model.classifier(model.dropout(stoker.token_states(model.bert, tokens)))
    return Mean(F.cross_entropy(logits, labels, reduction="sum"), len(labels))


def padded_loss(model: nn.Module, batch: dict[str, Tensor]) -> Mean:
    count = batch["attention_mask"].sum()
    return Mean(model(**batch).loss * count, count)


def on_stoker(
    job: Job, model: nn.Module, out: str, updated: Callable[[], None], packed: bool, **runtime: object
) -> None:
    loss, collate = (packed_loss, pack) if packed else (padded_loss, pad)
    task = Task(job.rows, loss, collate=collate, length=lambda row: len(row["labels"]), packed=packed)
    optim = Optim(lr=LR, schedule="linear", warmup=0, weight_decay=0)
    stage = Stage("main", task, epochs=1, batch_size=BATCH_SIZE, optim=optim)
    stoker.fit(
        model,
        [stage],
        out,
        runtime=Runtime(job.device, **runtime),
        on_event=lambda event: event["event"] == "train" and updated(),
    )


def on_hf_trainer(
    job: Job, model: nn.Module, out: str, _: object, tuned: bool, parts: int = 1, **more: object
) -> None:
    if tuned:
        more |= {
            "bf16": in_bf16(job),
            "train_sampling_strategy": "group_by_length",
            "optim": "adamw_torch_fused",
        }
    arguments = transformers.TrainingArguments(
        output_dir=out,
        use_cpu=job.device == "cpu",
        num_train_epochs=1,
        learning_rate=LR,
        per_device_train_batch_size=BATCH_SIZE // parts,
        gradient_accumulation_steps=parts,
        report_to="none",
        disable_tqdm=True,
        **more,
    )
    transformers.Trainer(model, arguments, pad, job.rows).train()


def on_lightning(job: Job, model: nn.Module, out: str, _: object) -> None:
    import lightning
    from transformers.trainer_pt_utils import LengthGroupedSampler

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: dict[str, Tensor]) -> Tensor:
            return self.model(**batch).loss

        def on_before_optimizer_step(self, optimizer: object) -> None:
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)  # its own clipping refuses a fused optimiser

        def configure_optimizers(self) -> tuple[list, list]:
            optimizer = torch.optim.AdamW(self.parameters(), LR, weight_decay=0, fused=True)
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(job.rows) // BATCH_SIZE)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    sampler = LengthGroupedSampler(BATCH_SIZE * 50, lengths=[len(row["labels"]) for row in job.rows])
    trainer = lightning.Trainer(
        accelerator=job.device,
        devices=1,
        default_root_dir=out,
        max_epochs=1,
        precision="bf16-mixed" if in_bf16(job) else 32,
        accumulate_grad_batches=4,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(
        Module(), torch.utils.data.DataLoader(job.rows, BATCH_SIZE // 4, sampler=sampler, collate_fn=pad)
    )


# Each entry's attention kernel, and its trainer. Stoker has no torch.optim to hook, so it calls back.
ENTRIES: dict[str, tuple[str, Callable[..., None]]] = {
    "stoker": ("sdpa", partial(on_stoker, packed=True)),
    "stoker-padded": ("eager", partial(on_stoker, packed=False)),
    "stoker-nondeterministic": ("sdpa", partial(on_stoker, packed=True, deterministic=False)),
    "stoker-compiled": ("sdpa", partial(on_stoker, packed=False, compile=True)),
    "hf-defaults": ("sdpa", partial(on_hf_trainer, tuned=False)),
    "hf-sdpa": ("sdpa", partial(on_hf_trainer, tuned=True)),
    "hf-eager": ("eager", partial(on_hf_trainer, tuned=True)),
    "hf-eager-4x16": ("eager", partial(on_hf_trainer, tuned=True, parts=4)),
    "hf-eager-8x8": ("eager", partial(on_hf_trainer, tuned=True, parts=8)),
    "hf-compiled": ("sdpa", partial(on_hf_trainer, tuned=True, torch_compile=True)),
    "lightning-4x16": ("eager", on_lightning),
}
