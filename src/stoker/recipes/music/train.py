"""The four stages of `music`: infilling, autoencoder, VAE, and the prior over the frozen VAE's latents."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker.engine.public import Optim, Result, Stage, Task
from stoker.engine.settings import LearningRate
from stoker.errors import InputError, Say
from stoker.kit.launch import Launch
from stoker.kit.lineage import Trained
from stoker.kit.parent import Parent
from stoker.kit.stored import read_setup, write_setup
from stoker.kit.summary import Summary
from stoker.recipes.music.config import Config
from stoker.recipes.music.data import format1
from stoker.recipes.music.data.phrases import Phrase, augment, collate
from stoker.recipes.music.data.prepare import Split
from stoker.recipes.music.data.sequences import Slots, collate_slots, forget_labels
from stoker.recipes.music.data.splits import prepare
from stoker.recipes.music.evaluation.assessment import COMPARED_BARS, assess
from stoker.recipes.music.model.latents import (
    count_stretches,
    encoder_digest,
    fit_scale,
    repertoire_of,
    stretches,
)
from stoker.recipes.music.model.losses import (
    KL_WEIGHT,
    Reconstruction,
    infilling_loss,
    note_prior_loss,
    prior_loss,
)
from stoker.recipes.music.model.network import Composer, Setup
from stoker.recipes.music.model.notes.lessons import Lessons
from stoker.recipes.music.model.notes.questions import Lesson, collate_lessons

_VALIDATION_PHRASES = 2000
_MIN_STEPS = 50
_LABELS, _KINDS = "prior.labels.weight", "prior.kinds.weight"
# What an epoch of each stage costs against one of the autoencoder. It divides a budget.
_EPOCH_COSTS = (0.4, 1.0, 1.0)


class _PriorDefaults(NamedTuple):
    songs_per_step: int
    lr: float
    epoch_cost: float
    average: float | None
    """The best weights may come before the learning rate has decayed, and its noise would bias the songs."""


_OF_NOTES, _OF_LATENTS = _PriorDefaults(2, 5e-3, 1.5, 0.98), _PriorDefaults(4, 2e-3, 0.25, None)


def train(config: Config, launch: Launch) -> Result:
    if launch.began_in_format == 1:
        splits, notes = format1.prepare(launch.data, config)
    else:
        splits, notes = prepare(launch.data, config, launch.ancestors(config))
    for note in notes:
        launch.say(note)
    torch.manual_seed(config.seed)
    sizes = {field.name: getattr(config, field.name) for field in dataclasses.fields(Setup)[:-1]}
    model = Composer(Setup(**sizes, repertoire=repertoire_of(splits["train"])))
    if parent := launch.parent(config):
        _take_over(model, parent, config, launch.say)
        if config.freeze_vae and splits["train"].encoder not in ("", encoder_digest(model)):
            launch.say(f"The latents in {launch.data} are of another VAE, so the songs are encoded again")
    final = "test" if "test" in splits else "val"
    fingerprints = {name: split.fingerprint for name, split in splits.items()}
    finish = functools.partial(_finish, splits=splits, final=final)
    stages = [*([] if config.freeze_vae else _vae_stages(splits, config)), _prior_stage(splits, config)]
    # Scoring a song, and writing one like it, costs about as much as validating this many rows.
    closing_rows = len(splits[final]) * COMPARED_BARS // 8
    trained = {kind: Trained(keys) for kind, keys in splits["train"].keys.items()}
    return launch.fit(model, stages, config, finish, fingerprints, trained, closing_rows=closing_rows)


def _take_over(model: Composer, parent: Parent, config: Config, say: Say) -> None:
    """Load the parent's VAE, which has to fit, and unless --freeze-vae what fits of its prior."""
    own, stored = model.state_dict(), parent.weights()
    if (_KINDS in stored) != (_KINDS in own):  # one prior writes notes and the other latents
        stored = {name: tensor for name, tensor in stored.items() if not name.startswith("prior.")}
    if _LABELS in stored and stored[_LABELS].shape[1] == own[_LABELS].shape[1]:
        stored[_LABELS] = _with_own_styles(model, stored[_LABELS], parent)
    fitting = {
        name: tensor for name, tensor in stored.items() if name in own and own[name].shape == tensor.shape
    }
    if {name for name in {*own, *stored} if name.startswith(("encoder.", "decoder."))} - fitting.keys():
        raise InputError(
            f"The VAE of {config.init} does not fit. Pass that run's --width, --layers and --sigma-reparam."
        )
    unfit = {name for name in {*own, *stored} if name.startswith("prior.")} - fitting.keys()
    if unfit and not config.freeze_vae:
        say(
            f"The Mamba of {config.init} differs from this one, which starts partly anew. To go on with it, "
            "pass that run's --prior-width, --prior-layers and --head."
        )
    kept = {name: t for name, t in fitting.items() if not (config.freeze_vae and name.startswith("prior."))}
    model.load_state_dict(kept, strict=False)


def _with_own_styles(model: Composer, theirs: Tensor, parent: Parent) -> Tensor:
    """The parent's label embeddings, matched by style name. Row 0 is for no style; the styles follow."""
    repertoire, rows = model.setup.repertoire, model.prior.labels.weight.detach().clone()
    others = len(rows) - 1 - len(repertoire.styles)
    rows[0], rows[-others:] = theirs[0], theirs[-others:]
    if (folder := parent.model()) is None:  # a checkpoint has no style names
        return theirs if len(theirs) == len(rows) else rows
    for row, name in enumerate(read_setup(folder, Setup).repertoire.styles, 1):
        if style := repertoire.known_style(name):
            rows[1 + repertoire.styles.index(style)] = theirs[row]
    return rows


def _optim(config: Config, lr: LearningRate, average: float | None = None) -> Optim:
    schedule: Any = "restarts" if config.restarts else "linear"
    return Optim(
        lr,
        config.optimizer,
        config.weight_decay,
        schedule,
        warmup=0.03,
        zclip=True,
        betas=(0.9, 0.98),
        average=average,
    )


def _length(config: Config, stage: int, steps_per_epoch: float, epoch_cost: float) -> dict[str, Any]:
    epochs = config.stage_epochs[stage]
    steps = config.stage_steps(epochs * steps_per_epoch, _MIN_STEPS, fills_budget=True)
    return {"steps": steps, "share": epochs * epoch_cost}


def _vae_stages(splits: Mapping[str, Split], config: Config) -> list[Stage]:
    rows, val = splits["train"].phrases(), splits["val"].phrases(_VALIDATION_PHRASES)
    task = functools.partial(
        Task,
        rows,
        val=val,
        collate=collate,
        length=Phrase.length,
        packed=True,
        augment=augment,
        place=rows.place,
    )
    plain = Reconstruction(rows.mean_notes(), config.label_smoothing, kl_weight=0)
    variational = dataclasses.replace(plain, kl_weight=KL_WEIGHT)
    last_lr = config.lr if config.lr == "auto" else config.lr / 10
    stages = (
        ("infilling", task(infilling_loss), config.lr, ["encoder", "infilling"]),
        ("autoencoder", task(plain), config.lr, ["encoder", "decoder"]),
        ("vae", task(variational), last_lr, ["encoder", "decoder"]),
    )
    return [
        Stage(
            name,
            own,
            batch_size=config.batch_size,
            optim=_optim(config, lr),
            trains=trains,
            **_length(config, number, len(rows) / config.batch_size, _EPOCH_COSTS[number]),
        )
        for number, (name, own, lr, trains) in enumerate(stages)
        if config.stage_epochs[number]
    ]


def _prior_stage(splits: Mapping[str, Split], config: Config) -> Stage:
    def on_latents(model: Composer) -> Task:
        fit_scale(model, splits["train"])
        rows, val = (stretches(model, splits[name]) for name in ("train", "val"))
        task = functools.partial(Task, augment=forget_labels, place=rows.place)
        if config.head == "notes":
            return task(
                Lessons(rows), note_prior_loss, Lessons(val), collate=collate_lessons, length=Lesson.length
            )
        return task(rows, prior_loss, val, collate=collate_slots, length=Slots.length)

    usual = _OF_NOTES if config.head == "notes" else _OF_LATENTS
    return Stage(
        "prior",
        on_latents,
        batch_size=usual.songs_per_step,
        optim=_optim(config, usual.lr if config.prior_lr is None else config.prior_lr, usual.average),
        trains="prior",
        select="loss",
        **_length(config, 3, count_stretches(splits["train"]) / usual.songs_per_step, usual.epoch_cost),
    )


def _finish(model: Composer, folder: Path, splits: Mapping[str, Split], final: str) -> Summary:
    write_setup(folder, "music", model.setup)
    return assess(model, splits[final], final, splits["train"])
