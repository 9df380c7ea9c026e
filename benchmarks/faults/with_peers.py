"""The job on HF Trainer and on Lightning, with every documented setting that helps a run survive."""

from pathlib import Path

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from benchmarks.faults.job import BATCH_SIZE, SAVE_EVERY, Digits, Job, Network


def hf_trainer(job: Job, network: Network, out: Path) -> None:
    arguments = transformers.TrainingArguments(
        output_dir=str(out),
        use_cpu=True,
        max_steps=job.steps,
        learning_rate=job.lr,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        eval_strategy="steps",
        eval_steps=SAVE_EVERY,
        save_steps=SAVE_EVERY,
        save_total_limit=3,
        full_determinism=True,
        data_seed=0,
        enable_jit_checkpoint=True,
        restore_callback_states_from_checkpoint=True,
        load_best_model_at_end=job.patience is not None,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(
        network,
        arguments,
        train_dataset=Digits(job, training=True),
        eval_dataset=Digits(job, training=False),
        callbacks=[transformers.EarlyStoppingCallback(job.patience)] if job.patience else [],
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(out) if out.exists() else None)


class Module(lightning.LightningModule):
    def __init__(self, job: Job, network: Network) -> None:
        super().__init__()
        self.job, self.network = job, network

    def training_step(self, batch: dict) -> torch.Tensor:
        return self.network(**batch)["loss"]

    def validation_step(self, batch: dict) -> None:
        self.log("loss", self.network(**batch)["loss"], batch_size=len(batch["labels"]))

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = torch.optim.AdamW(self.parameters(), self.job.lr)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, self.job.steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def lightning_trainer(job: Job, network: Network, out: Path) -> None:
    lightning.seed_everything(0, workers=True)
    saving = ModelCheckpoint(out, every_n_train_steps=SAVE_EVERY, save_last=True, save_on_exception=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        default_root_dir=out,
        max_steps=job.steps,
        val_check_interval=SAVE_EVERY,
        check_val_every_n_epoch=None,
        gradient_clip_val=1.0,
        deterministic=True,
        logger=False,
        enable_progress_bar=False,
        callbacks=[saving, *([EarlyStopping("loss", patience=job.patience)] if job.patience else [])],
    )
    rows = StatefulDataLoader(Digits(job, training=True), BATCH_SIZE, shuffle=True)
    held_out = torch.utils.data.DataLoader(Digits(job, training=False), BATCH_SIZE)
    trainer.fit(Module(job, network), rows, held_out, ckpt_path="last")
