"""The one stage of `distill`."""

import functools
import math
from pathlib import Path

import numpy as np
import torch

from stoker.engine.public import Device, Optim, Result, Stage, Task
from stoker.kit.launch import Launch
from stoker.kit.summary import Summary
from stoker.nn.inference import drop_prepacked, prepack_weights
from stoker.nn.packing import Tokens
from stoker.recipes.distill.config import Config
from stoker.recipes.distill.data import format1
from stoker.recipes.distill.data.prepare import Noise, Rows
from stoker.recipes.distill.data.sources import sources_of
from stoker.recipes.distill.data.splits import KIND, prepare
from stoker.recipes.distill.data.vocabulary import Vocabulary
from stoker.recipes.distill.data.windows import Windower
from stoker.recipes.distill.evaluation.finish import Comparison, HeldOut
from stoker.recipes.distill.model.losses import Objective
from stoker.recipes.distill.model.network import Student
from stoker.recipes.distill.model.parent import take_over, with_defaults
from stoker.recipes.distill.model.teacher import Teacher, load_teacher
from stoker.recipes.distill.predict import batches_of

_TOKENS_PER_STEP = 1024
_MIN_STEPS = 2000
# The teacher's principal axes are found from this many tokens for each of the student's dimensions.
_TOKENS_PER_AXIS = 100


def train(config: Config, launch: Launch) -> Result:
    device = Device.of(launch.runtime)
    paths = config.split_paths(launch.data)
    config, launch = with_defaults(config, launch)
    sources = {name: sources_of(path, config.field, config.sheet) for name, path in paths.items()}
    teacher = load_teacher(config)
    teacher_windower = Windower(teacher.tokenizer, config.max_tokens)
    if launch.began_in_format == 1:
        splits = format1.prepare(sources, teacher_windower, config, launch.say)
    else:
        splits = prepare(sources, teacher_windower, config, launch.ancestors(config), launch.say)
    corpus, probe = splits.corpus, splits.probe
    launch.say(corpus.sizes())
    vocabulary = Vocabulary(teacher.tokenizer, corpus.counts, config.vocabulary)
    windower, rows = (
        Windower(vocabulary.tokenizer, config.max_tokens),
        Rows(corpus, vocabulary, teacher_windower),
    )
    val = HeldOut.of("held-out", splits.val, windower)
    final = HeldOut.of("test", splits.test, windower) if splits.test else val

    undistilled = functools.partial(_new_student, config, vocabulary, teacher)
    student = undistilled()
    if parent := launch.parent(config):
        take_over(student, vocabulary, parent)
    count = sum(parameter.numel() for parameter in student.parameters())
    launch.say(f"The student has {count:,} parameters and {len(vocabulary):,} tokens")
    fingerprints = {"train": corpus.fingerprint, "teacher": teacher.fingerprint(), **splits.fingerprints}
    teacher_ids = torch.from_numpy(vocabulary.teacher_ids).to(device.where)
    objective = Objective(teacher, teacher_ids, config.relation_heads, config.hidden_weight)
    noise = Noise(config.noise, vocabulary.ordinary, (len(windower.before), len(windower.after)))
    task = Task(
        rows,
        objective.loss,
        val.windows,
        collate=Tokens.of,
        length=len,
        packed=True,
        augment=noise if config.noise else None,
        place=rows.place,
    )
    compare = Comparison(objective, vocabulary, windower, final, probe, undistilled, launch.scoring_device())
    fixed = prepack_weights(teacher.network.to(device.where), bf16=device.precision == "bf16")

    def finish(student: Student, folder: Path) -> Summary:
        drop_prepacked(fixed)  # the teacher is scored in fp32, as the student is
        return compare(student, folder)

    probe_tokens = sum(map(len, windower.ids(probe.texts))) if probe else 0
    closing_rows = 2 * len(final.texts) + int(probe_tokens / np.mean(list(map(len, val.windows))))
    return launch.fit(
        student,
        [_stage(task, rows, config)],
        config,
        finish,
        fingerprints,
        {KIND: corpus.trained()},
        closing_rows=closing_rows,
        init=functools.partial(_choose_targets, objective=objective, rows=rows, noise=noise, device=device),
        keeps="albert",
    )


def _new_student(config: Config, vocabulary: Vocabulary, teacher: Teacher) -> Student:
    torch.manual_seed(config.seed)
    student = Student(config, vocabulary, teacher)
    if config.svd:
        student.start_embeddings(teacher, vocabulary)
    return student


def _choose_targets(student: Student, objective: Objective, rows: Rows, noise: Noise, device: Device) -> None:
    if not objective.hidden_weight:
        return
    windows = [noise(window) for window in rows.drawn(_TOKENS_PER_AXIS * student.axes.shape[1])]
    with device.autocast():
        passes = [(objective.teacher_view(t).states, student(t).states) for t in batches_of(windows, device)]
    student.choose_targets(*(torch.cat(states) for states in zip(*passes, strict=True)))


def _stage(task: Task, rows: Rows, config: Config) -> Stage:
    batch_size = config.batch_size or math.ceil(_TOKENS_PER_STEP / rows.mean_length)
    steps = config.stage_steps(len(rows) / batch_size, _MIN_STEPS, fills_budget=True)
    optim = Optim(
        lr=config.lr, kind=config.optimizer, schedule="linear", warmup=config.warmup, betas=(0.9, 0.98)
    )
    return Stage("main", task, steps, batch_size, optim)
