"""What a trainer adds to a step of a tiny model: MLP 32-128-128-10, batch 64, a TensorDataset, one thread."""

import argparse
import contextlib
import operator
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import stoker
from benchmarks.reporting import print_table, spread
from stoker import Mean, Runtime, Stage, Task

ROWS, BATCH_SIZE = 64_000, 64


class Network(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))


def bare_loop(model: nn.Module, rows: TensorDataset, steps: int, device: str, out: str) -> None:
    optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=True)
    for step in range(steps):
        start = step * BATCH_SIZE % ROWS
        x, y = (tensor[start : start + BATCH_SIZE].to(device) for tensor in rows.tensors)
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def on_stoker(model: nn.Module, rows: TensorDataset, steps: int, device: str, out: str) -> None:
    def loss(model: nn.Module, batch: list[Tensor]) -> Mean:
        return Mean(F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1]))

    stoker.fit(
        model, [Stage("main", Task(rows, loss), steps, BATCH_SIZE)], out, runtime=Runtime(device, "fp32")
    )


def on_hf_trainer(model: nn.Module, rows: TensorDataset, steps: int, device: str, out: str) -> None:
    import transformers

    class WithLoss(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
            return {"loss": F.cross_entropy(self.model(x), labels)}

    def collate(batch: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        return dict(zip(("x", "labels"), torch.utils.data.default_collate(batch), strict=True))

    arguments = transformers.TrainingArguments(
        output_dir=out,
        use_cpu=device == "cpu",
        max_steps=steps,
        per_device_train_batch_size=BATCH_SIZE,
        report_to="none",
        disable_tqdm=True,
    )
    transformers.Trainer(WithLoss(), arguments, collate, rows).train()


def on_lightning(model: nn.Module, rows: TensorDataset, steps: int, device: str, out: str) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor]) -> Tensor:
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), fused=True)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator=device, devices=1, default_root_dir=out, max_steps=steps, gradient_clip_val=1.0, **quiet
    )
    trainer.fit(Module(), DataLoader(rows, BATCH_SIZE, shuffle=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows = TensorDataset(x := torch.randn(ROWS, 32), x[:, :10].argmax(dim=1))
    entries = {"Bare loop": bare_loop, "Stoker": on_stoker}
    entries |= {} if arguments.no_peers else {"HF Trainer": on_hf_trainer, "Lightning": on_lightning}
    times = {name: [] for name in entries}
    for steps in [10] + [arguments.steps] * arguments.rounds:  # the first round pays for imports
        for name, train in entries.items():
            with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
                started = time.perf_counter()
                train(Network(), rows, steps, arguments.device, out)
                torch.get_device_module(arguments.device).synchronize()
                times[name].append((time.perf_counter() - started) / steps * 1e6)
    # Round by round, as a shared machine's speed drifts.
    ratios = {name: list(map(operator.truediv, each, times["Bare loop"]))[1:] for name, each in times.items()}
    print_table(
        ["Trainer", "Microseconds a step", "Against the bare loop"],
        ([name, spread(each[1:]), spread(ratios[name], ".2f")] for name, each in times.items()),
        arguments.device,
    )


if __name__ == "__main__":
    main()
