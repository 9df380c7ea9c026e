"""A whole training step of `distill` on 16 windows of 128 tokens, with its chunked loss and the plain one."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.profiler import profile

import stoker
from benchmarks.reporting import print_table, spread
from stoker.nn.inference import prepack_weights
from stoker.nn.packing import Tokens
from stoker.recipes.distill.config import PRESETS, Config
from stoker.recipes.distill.data.vocabulary import Vocabulary
from stoker.recipes.distill.model import losses
from stoker.recipes.distill.model.network import Student
from stoker.recipes.distill.model.relations import relation_loss
from stoker.recipes.distill.model.teacher import load_teacher

ROWS, TOKENS, STEPS = 16, 128, 8
Loss = Callable[[Tensor, Tensor, Sequence[int], int], tuple[Tensor, Tensor]]


def plain_loss(student: Tensor, teacher: Tensor, lengths: Sequence[int], heads: int) -> tuple[Tensor, Tensor]:
    """The paper's formula on a padded batch, in fp32, with autograd's gradient."""

    def padded(values: Tensor) -> Tensor:
        return pad_sequence(list(values.split(list(lengths))), batch_first=True)

    real = padded(student.new_ones(len(student), dtype=torch.bool))[:, None]  # [row, 1, position]

    def log_relations(values: Tensor) -> Tensor:
        split = padded(values.float()).unflatten(2, (heads, -1)).transpose(1, 2)
        scores = split @ split.mT / split.shape[-1] ** 0.5
        return scores.masked_fill(~real[:, :, None], -1e4).log_softmax(dim=-1)

    totals = []
    with torch.autocast(student.device.type, enabled=False):
        for ours, theirs in zip(student.unbind(1), teacher.unbind(1), strict=True):
            pairs = F.kl_div(log_relations(ours), log_relations(theirs), log_target=True, reduction="none")
            totals.append((pairs.sum(dim=-1) * real).sum() / heads)
    by_kind = torch.stack(totals)
    return by_kind.mean(), by_kind


def no_loss(student: Tensor, teacher: Tensor, lengths: Sequence[int], heads: int) -> tuple[Tensor, Tensor]:
    """To time all the rest of a step."""
    return student.float().square().mean(), student.new_zeros(3)


def step_seconds(function: Loss, config: Config) -> list[float]:
    teacher = load_teacher(config)
    vocabulary = Vocabulary(teacher.tokenizer, np.ones(teacher.tokenizer.get_vocab_size(), int), 19_200)
    student, device = Student(config, vocabulary, teacher), stoker.Device.of(stoker.Runtime())
    student.axes.normal_()
    prepack_weights(teacher.network.to(device.where), bf16=device.precision == "bf16")
    ids = torch.from_numpy(vocabulary.teacher_ids).to(device.where)
    objective, starts = losses.Objective(teacher, ids, config.relation_heads, 1.0, config.hidden_weight), []

    def timed(student: Student, tokens: Tokens, step: stoker.Step) -> stoker.Mean:
        starts.append(time.perf_counter())
        return objective.loss(student, tokens, step)

    rows = list(np.random.default_rng(0).choice(vocabulary.ordinary, (ROWS, TOKENS)))
    task = stoker.Task(rows, timed, collate=Tokens.of, length=len, packed=True)
    stage = stoker.Stage("main", task, STEPS + 2, ROWS, stoker.Optim(kind=config.optimizer))
    with tempfile.TemporaryDirectory() as out, mock.patch.object(losses, "relation_loss", function):
        stoker.fit(student, stage, out)
    return np.diff(starts)[1:].tolist()


def megabytes(function: Loss, config: Config) -> tuple[float, float]:
    """What the loss keeps for the backward pass, and the most that it holds at once in both passes."""
    student = torch.randn(ROWS * TOKENS, 3, config.width, requires_grad=True)
    teacher, kept = torch.randn(ROWS * TOKENS, 3, 384), {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with profile(profile_memory=True) as profiled:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            value, _ = function(student, teacher, [TOKENS] * ROWS, config.relation_heads)
        value.backward()
    changes = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = itertools.accumulate(
        event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())
    )
    return sum(kept.values()) / 1e6, max(held) / 1e6


def main() -> None:
    table = []
    methods = {
        "both": Config(layers=3, relation_weight=1),
        "minilmv2": Config(layers=3, **PRESETS["minilmv2"]),
    }
    for method, config in methods.items():
        for name, function in (("plain", plain_loss), ("chunked", relation_loss), ("none", no_loss)):
            seconds = step_seconds(function, config)
            if function is plain_loss:
                plain = statistics.median(seconds)
            memory = [f"{size:.1f} MB" for size in megabytes(function, config)]
            table.append(
                [method, name, spread(seconds, ".3f"), f"{plain / statistics.median(seconds):.1f}×", *memory]
            )
    print_table(["Method", "Relation loss", "Seconds a step", "Speed", "Kept", "Peak"], table)


if __name__ == "__main__":
    main()
