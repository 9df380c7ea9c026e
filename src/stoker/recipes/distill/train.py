"""The one stage of `distill`."""

import functools
import math
from pathlib import Path

import numpy as np
import torch

from stoker.engine.public import Device, Optim, Result, Stage, Task
from stoker.errors import InputError
from stoker.kit.launch import Launch
from stoker.kit.summary import Summary
from stoker.kit.teaching import TeacherRun
from stoker.nn.inference import drop_prepacked, prepack_weights
from stoker.nn.packing import Tokens
from stoker.recipes.distill.config import Config
from stoker.recipes.distill.data import format1
from stoker.recipes.distill.data.prepare import Rows
from stoker.recipes.distill.data.sources import Source, sources_of
from stoker.recipes.distill.data.splits import KIND, prepare
from stoker.recipes.distill.data.variants import Variants
from stoker.recipes.distill.data.vocabulary import Vocabulary
from stoker.recipes.distill.data.windows import Windower
from stoker.recipes.distill.evaluation.finish import Comparison, HeldOut
from stoker.recipes.distill.model.losses import Objective
from stoker.recipes.distill.model.network import Student
from stoker.recipes.distill.model.parent import as_begun, take_over, with_defaults
from stoker.recipes.distill.model.start import Start
from stoker.recipes.distill.model.teacher import load_teacher

_TOKENS_PER_STEP = 1024
_MIN_STEPS = 2000


def train(config: Config, launch: Launch) -> Result:
    device = Device.of(launch.runtime)
    teachers = TeacherRun.at(path) if (path := config.teacher_run()) else None
    config, launch = with_defaults(config, launch, teachers)
    if config.teacher_run() and not teachers:
        raise InputError(f"The model of --init learnt from a run. Name it again: --teacher {config.teacher}")
    config, recorded = as_begun(config, launch)
    sources = None if teachers else _sources(config, launch)  # a wrong path is told before any download
    teacher = load_teacher(config, teachers)
    sources = sources or _sources_of_task(config, launch, teachers)
    teacher_windower = Windower(teacher.tokenizer, config.window)
    if launch.began_in_format == 1:
        splits = format1.prepare(sources, teacher_windower, config, launch.say)
    else:  # a teacher's recipe has already told of the files, and the sources are only copies in the cache
        say = (lambda note: None) if teachers else launch.say
        splits = prepare(sources, teacher_windower, config, launch.ancestors(config), say)
    corpus, probe = splits.corpus, splits.probe
    launch.say(corpus.sizes())
    vocabulary = Vocabulary(teacher.tokenizer, corpus.counts, config.vocabulary)
    windower, rows = Windower(vocabulary.tokenizer, config.window), Rows(corpus, vocabulary, teacher_windower)
    val = HeldOut.of("held-out", splits.val, windower)
    final = HeldOut.of("test", splits.test, windower) if splits.test else val

    torch.manual_seed(config.seed)
    student = Student(config, vocabulary, teacher)
    if parent := launch.parent(config):
        take_over(student, vocabulary, parent)
    count = sum(parameter.numel() for parameter in student.parameters())
    launch.say(f"The student has {count:,} parameters and {len(vocabulary):,} tokens")
    fingerprints = {"train": corpus.fingerprint, "teacher": teacher.fingerprint(), **splits.fingerprints}
    teacher_ids = torch.from_numpy(vocabulary.teacher_ids).to(device.where)
    objective = Objective(teacher, teacher_ids, config.relation_heads, config.relations, config.hidden_weight)
    frame = len(windower.before), len(windower.after)
    variants = Variants(config.crops, config.noise, vocabulary.ordinary, frame)
    start = Start(config, objective, vocabulary, teacher_windower, rows, variants, corpus.counts)
    task = Task(
        rows,
        objective.loss,
        val.windows,
        collate=Tokens.of,
        length=len,
        packed=True,
        augment=variants if config.noise or config.crops else None,
        place=rows.place,
    )
    compare = Comparison(objective, start, windower, final, probe, launch.scoring_device())
    fixed = prepack_weights(teacher.network.to(device.where), bf16=device.precision == "bf16")

    def finish(student: Student, folder: Path) -> Summary:
        drop_prepacked(fixed)  # the teacher is scored in fp32, as the student is
        return compare(student, folder)

    # The teacher embeds the probe, and its first layers take about half as long again.
    closing_tokens = 1.5 * sum(map(len, windower.ids(probe.texts))) if probe else 0
    if config.init or not config.svd:  # else the start has already asked for what the static rival needs
        closing_tokens += len(vocabulary) * (1 + sum(frame))
    closing_rows = 2 * len(final.texts) + int(closing_tokens / np.mean(list(map(len, val.windows))))
    return launch.fit(
        student,
        [_stage(task, variants.mean_length(rows.mean_length), config)],
        recorded,
        finish,
        fingerprints,
        {KIND: corpus.trained()},
        closing_rows=closing_rows,
        init=functools.partial(start.initialize, device=device, afresh=config.init is None),
        keeps="albert",
    )


def _sources(config: Config, launch: Launch) -> dict[str, list[Source]]:
    paths = config.split_paths(launch.data)
    return {name: sources_of(path, config.field, config.sheet) for name, path in paths.items()}


def _sources_of_task(config: Config, launch: Launch, teachers: TeacherRun | None) -> dict[str, list[Source]]:
    assert teachers is not None
    for name in (name for name in ("val", "test", "field", "encoding", "sheet") if getattr(config, name)):
        raise InputError(
            f"The student of a run is scored on that run's rows, and reads its texts as that run would. "
            f"Drop --{name}."
        )
    if not launch.data.exists():
        raise InputError(f"{launch.data}: there is no such file or folder.")
    return {name: [Source(path)] for name, path in teachers.write_texts(launch.data, launch).items()}


def _stage(task: Task, mean_length: float, config: Config) -> Stage:
    batch_size = config.batch_size or math.ceil(_TOKENS_PER_STEP / mean_length)
    steps = config.stage_steps(len(task.rows) / batch_size, _MIN_STEPS, fills_budget=True)
    # Fitted embeddings begin near their end, and a rare token's would follow its few texts too far.
    rates = {"albert.embeddings.word_embeddings": config.lr / 2} if config.svd and config.lr != "auto" else {}
    optim = Optim(
        lr=config.lr,
        kind=config.optimizer,
        schedule="linear",
        warmup=config.warmup,
        betas=(0.9, 0.98),
        rates=rates,
    )
    return Stage("main", task, steps, batch_size, optim)
