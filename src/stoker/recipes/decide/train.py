"""The stages of `decide`: an n-gram model if there is text, then the model itself."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.engine.public import Mean, Optim, Result, Select, Stage, Step, Task
from stoker.engine.settings import LearningRate
from stoker.errors import InputError, Say
from stoker.kit.launch import Launch
from stoker.kit.lineage import Trained
from stoker.nn.encoders import BYTES, PretrainedEncoder, load_encoder
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.batches import Batch, Row, Rows, as_array, collate
from stoker.recipes.decide.data.prepare import Prepared, prepare_all
from stoker.recipes.decide.data.splits.origin import Origin, origins
from stoker.recipes.decide.data.tasks import read_tasks
from stoker.recipes.decide.data.teacher import Teacher
from stoker.recipes.decide.data.texts import encoded, tokenized
from stoker.recipes.decide.evaluation.baselines import baseline_logits
from stoker.recipes.decide.evaluation.finish import finish
from stoker.recipes.decide.evaluation.metrics import Answers
from stoker.recipes.decide.model import plugins
from stoker.recipes.decide.model.boosting import boosted_trees
from stoker.recipes.decide.model.calibration import Logits, fit_calibration
from stoker.recipes.decide.model.losses import Loss
from stoker.recipes.decide.model.network import Decider
from stoker.recipes.decide.model.start import initialize
from stoker.recipes.decide.model.unseen.fitting import texts_to_read
from stoker.runs.files import checksum

_SPLITS = ("train", "val")
_MIN_STEPS = 200


def train(config: Config, launch: Launch) -> Result:
    device = launch.scoring_device()
    if config.freeze_encoder and config.encoder == BYTES:
        raise InputError(
            "The bytes encoder is not pretrained, so it cannot be frozen. Name a pretrained one."
        )
    parent = launch.parent(config)
    stored = parent.weights() if parent else None
    tasks, before = prepared_tasks(config, launch)
    model = _build(tasks, config)
    stages = [_words_stage(model, tasks, config)] if model.lexicons else []
    stages.append(_main_stage(model, tasks, config, launch.say))
    baselines = {name: baseline_logits(data) for name, data in tasks.items()}
    trees = {name: boosted_trees(data, config) for name, data in tasks.items()}
    return launch.fit(
        model,
        stages,
        config,
        functools.partial(
            finish, tasks=tasks, trees=trees, baseline_logits=baselines, config=config, device=device
        ),
        fingerprints_of(tasks),
        _trained(tasks),
        closing_rows=sum(
            data.drawn("val") + data.drawn("test") + texts_to_read(data) for data in tasks.values()
        ),
        settings=_settings(tasks, before),
        init=functools.partial(initialize, tasks=tasks, stored=stored, say=launch.say),
        teacher=config.teacher,
    )


def prepared_tasks(config: Config, launch: Launch) -> tuple[dict[str, Prepared], dict[str, Origin]]:
    specs, device = read_tasks(launch.data, config), launch.scoring_device()
    teachers = {name: Teacher(s.teacher, name, device) if s.teacher else None for name, s in specs.items()}
    before = origins(launch, config, specs)
    tasks = prepare_all(specs, teachers, before)
    for name, data in tasks.items():
        for note in data.notes:
            launch.say(f"{name}: {note}" if len(tasks) > 1 else note)
    return tasks, before


def fingerprints_of(tasks: Mapping[str, Prepared]) -> dict[str, dict[str, str]]:
    fingerprints = {name: data.fingerprints for name, data in tasks.items()}
    for name, data in tasks.items():
        if code := plugins.source_file(data.spec.state_encoder or ""):
            fingerprints[name] = data.fingerprints | {"state_encoder": checksum(code)}
    return fingerprints


def _settings(tasks: Mapping[str, Prepared], before: Mapping[str, Origin]) -> dict[str, Any]:
    """Also records the columns' roles, for a later --init, and the inherited ones, for a resume."""
    settings: dict[str, Any] = {"tasks": {name: data.spec.defining() for name, data in tasks.items()}}
    for part, roles in (
        ("roles", {name: data.schema.roles for name, data in tasks.items() if data.schema.folds}),
        ("inherited", {name: origin.roles for name, origin in before.items()}),
    ):
        if recorded := {name: dataclasses.asdict(own) for name, own in roles.items() if own}:
            settings[part] = recorded
    return settings


def _trained(tasks: Mapping[str, Prepared]) -> dict[str, Trained]:
    kinds = sorted({kind for data in tasks.values() for kind in data.trained})
    return {
        kind: Trained(np.concatenate([data.trained[kind] for data in tasks.values() if kind in data.trained]))
        for kind in kinds
    }


def _build(tasks: Mapping[str, Prepared], config: Config) -> Decider:
    torch.manual_seed(config.seed)
    reads_text = any(data.schema.text for data in tasks.values())
    encoder = load_encoder(config.encoder, config.max_tokens) if reads_text else None
    if isinstance(encoder, PretrainedEncoder):
        # Most token embeddings occur in no batch, and updating them all would take a tenth of each step.
        (encoder if config.freeze_encoder else encoder.network.get_input_embeddings()).requires_grad_(False)
    # N-grams can only tell apart the choices that have an embedding.
    lexicons = {
        name: data.lexicon
        for name, data in tasks.items()
        if config.lexical
        and config.steps != 1
        and len(data.lexicon.keys)
        and not data.rows("train").most_new_choices
    }
    own = {name: data.spec.state_encoder for name, data in tasks.items() if data.spec.state_encoder}
    return Decider({name: data.schema for name, data in tasks.items()}, encoder, lexicons, own)


@dataclass(frozen=True)
class _Objective:
    """The n-gram model or the main one. Trained jointly, the stronger would leave the other no gradient."""

    name: str
    data: Prepared
    words: bool

    @functools.cached_property
    def _loss(self) -> Loss:
        return Loss.of(self.data.spec, self.data.schema, self.data.splits["train"])

    def _logits(self, model: Decider, batch: Batch) -> Tensor:
        logits = model.lexical(self.name, batch) if self.words else model(self.name, batch)
        assert logits is not None
        return logits

    def loss(self, model: Decider, batch: Batch, step: Step) -> Mean:
        return self._loss(self._logits(model, batch), batch, step)

    def score(self, model: Decider, batch: Batch) -> dict[str, Mean | Tensor]:
        logits, lexical = self._logits(model, batch), None if self.words else model.lexical(self.name, batch)
        outputs = {name: getattr(batch, name) for name in ("offered", "soft_labels", "acceptable", "any_of")}
        outputs |= {"loss": self._loss(logits, batch), "logits": logits}
        return outputs | ({} if lexical is None else {"lexical": lexical})

    def summarize(self, outputs: dict[str, Tensor]) -> dict[str, float]:
        """After calibration, as the raw loss rises with overconfidence while the model still improves."""
        arrays = {name: as_array(tensor) for name, tensor in outputs.items()}
        logits = Logits(self.data.schema, arrays["logits"], arrays.get("lexical"), arrays["offered"])
        answers = Answers(arrays["soft_labels"], arrays["acceptable"], arrays["any_of"])
        calibration = fit_calibration(logits, answers)
        found = {"nll": calibration.log_loss(logits, answers)}
        if not logits.multi_label:
            found["accuracy"] = float(
                answers.accepts(calibration.probabilities(logits).argmax(axis=1)).mean()
            )
        return found

    def task(self, rows: Mapping[str, Rows], packed: bool = False) -> Task:
        return Task(
            train := rows["train"].dataset(),
            self.loss,
            rows["val"].dataset(),
            collate=collate,
            length=None if rows["train"].tokens is None else Row.length,
            packed=packed and rows["train"].tokens is not None,
            score=self.score,
            summarize=self.summarize,
            weight=self.data.spec.weight,
            place=train.place,
        )


def _mixture(tasks: dict[str, Task], model: Decider) -> Task | dict[str, Task]:
    return tasks if len(model.schemas) > 1 else next(iter(tasks.values()))


def _words_stage(model: Decider, tasks: Mapping[str, Prepared], config: Config) -> Stage:
    tasks = {name: tasks[name] for name in model.lexicons}
    batch_size = _batch_size(tasks)
    mixed = {
        name: _Objective(name, data, words=True).task({split: data.rows(split) for split in _SPLITS})
        for name, data in tasks.items()
    }
    return Stage(
        "words",
        _mixture(mixed, model),
        steps=_steps(tasks, dict.fromkeys(tasks, 15), batch_size),
        batch_size=batch_size,
        optim=Optim(lr=0.05, schedule="linear", eps=1e-4, clip=None),
        trains="words",
        select=Select("nll", patience=config.patience),
        share=0.1,
    )


def _main_stage(model: Decider, tasks: Mapping[str, Prepared], config: Config, say: Say) -> Stage:
    encoder = model.encoder
    tuned = encoder is not None and not config.freeze_encoder
    fine_tuned = encoder is not None and encoder.pretrained and tuned

    def mixture(model: Decider) -> Task | dict[str, Task]:
        mixed = {}
        for name, data in tasks.items():
            # A frozen encoder reads the test texts now, so that the budget counts that time.
            rows = {split: data.rows(split) for split in (_SPLITS if tuned else data.splits)}
            if encoder is not None and data.schema.text:
                rows = {
                    s: tokenized(part, encoder, s, say) if tuned else encoded(part, model, say)
                    for s, part in rows.items()
                }
            mixed[name] = _Objective(name, data, words=False).task(
                rows, encoder is not None and encoder.packed
            )
        return _mixture(mixed, model)

    epochs: dict[str, float] = {}
    for name, data in tasks.items():
        reads_text = tuned and bool(data.schema.text)
        epochs[name] = (
            4 if reads_text and fine_tuned else 10 if reads_text else 40 if data.schema.grid else 20
        )
        if config.budget is not None:
            epochs[name] *= 1.5 if reads_text and fine_tuned else 3  # at most, as more would only overfit
    lr, rates = config.lr, dict[str, LearningRate]()
    if encoder is not None and fine_tuned:
        default: LearningRate = 1e-4 * min(2, 384 / encoder.width) ** 1.5
        if lr == "auto" and config.encoder_lr is None:  # the encoder's is the one that matters
            lr, default = Config.lr, "auto"
        rates["encoder"] = rates["core"] = default if config.encoder_lr is None else config.encoder_lr
    batch_size = config.batch_size or (32 if tuned else _batch_size(tasks))
    frozen = {"words"} if tuned else {"words", "encoder"}
    return Stage(
        "main",
        mixture if encoder is not None and not tuned else mixture(model),
        steps=config.stage_steps(_steps(tasks, epochs, batch_size)),
        batch_size=batch_size,
        optim=Optim(lr=lr, schedule="linear", warmup=0.06, rates=rates),
        trains=[name for name, part in model.named_children() if name not in frozen and [*part.parameters()]],
        select=Select("nll", patience=config.patience),
        share=0.9,
    )


def _batch_size(tasks: Mapping[str, Prepared]) -> int:
    return int(np.clip(min(data.drawn("train") for data in tasks.values()) // 64, 32, 256))


def _steps(tasks: Mapping[str, Prepared], epochs: Mapping[str, float], batch_size: int) -> int:
    """Enough for each task to have its epochs at its sampling weight, up to twice what they take alone."""
    own = np.array(
        [max(_MIN_STEPS, epochs[name] * d.drawn("train") / batch_size) for name, d in tasks.items()]
    )
    weights = np.array([data.spec.weight for data in tasks.values()])
    return int(min((own / weights).max() * weights.sum(), 2 * own.sum()) + 1e-6)
