"""The one stage of `tag`, and what follows it: tuning the threshold and scoring."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.engine.public import Device, Mean, Optim, Recipe, Result, Select, Stage, Task
from stoker.errors import InputError, suggest
from stoker.nn.encoders import load_pretrained, rebuild_pretrained
from stoker.nn.fresh_encoder import FRESH, fresh_encoder
from stoker.nn.packing import to_device
from stoker.recipes.config import Launch
from stoker.recipes.tag import baselines, metrics, pictures
from stoker.recipes.tag.config import Config
from stoker.recipes.tag.data import Corpus, encode_split, place_of, read_corpus
from stoker.recipes.tag.decoding import Floats, decode, in_characters
from stoker.recipes.tag.model import Batch, Tagger, Windows, collate, length
from stoker.recipes.tag.predict import Setup, log_probabilities, save_setup
from stoker.recipes.tag.windows import Encoded, Ints
from stoker.report.pictures import Pictures
from stoker.runs.model_folder import open_model

_THRESHOLDS = (0.02, 0.05, 0.075, *(n / 20 for n in range(2, 20)), 0.98)
_TOKENS_A_STEP = 1536
_LEAST_STEPS = 100


def train(config: Config, launch: Launch) -> Result:
    device = Device.of(dataclasses.replace(launch.runtime, precision="fp32"))
    corpus = read_corpus(launch.data, config)
    for note in corpus.notes:
        launch.say(note)
    for label in (config.given_weights() or {}).keys() - {*corpus.labels, "O"}:
        raise InputError(f'--class-weights: there is no label "{label}". {suggest(label, corpus.labels)}')
    stored = launch.first_weights(config)
    model = _model(corpus, config)
    if stored is not None and not model.take_over(stored):
        raise InputError(f"The encoder of {config.init} does not fit this one. Pass that run's --encoder.")
    windower, data = model.windower(), {}
    for name, split in corpus.splits.items():
        data[name], ragged = encode_split(split, windower)
        if not data[name].tags.any():
            raise InputError(f"No span of the {name} data holds a word that the encoder can read.")
        if ragged:
            launch.say(f"{ragged:,} {name} spans begin or end inside a word; the model gives whole words")
    counts = _tag_counts(data["train"], len(corpus.labels))
    weights = class_weights(counts, corpus.labels, config)
    if stored is None:  # the head starts at the tags' shares, so that no step goes to learning those
        model.head.bias.data = ((counts + 1) * weights / (counts * weights).sum()).log()
    fingerprints = {name: split.fingerprint for name, split in corpus.splits.items()}
    finish = functools.partial(_finish, corpus=corpus, data=data, config=config, device=device)
    budget = launch.budget(config, sum(len(data[name].windows) for name in data.keys() - {"train"}))
    stage = _stage(model, corpus, data, weights, config)
    return launch.fit(Recipe("tag", data=fingerprints, finish=finish), model, [stage], config, budget)


def _model(corpus: Corpus, config: Config) -> Tagger:
    torch.manual_seed(config.seed)
    if config.encoder == FRESH and config.init is not None:  # its weights go with its vocabulary
        return Tagger(rebuild_pretrained(open_model(config.init).path / "encoder"), corpus.labels)
    if config.encoder == FRESH:
        texts = (document.text for document in corpus.splits["train"])
        return Tagger(fresh_encoder(texts, config.max_tokens), corpus.labels)
    encoder = load_pretrained(config.encoder, config.max_tokens, offline=FRESH)
    encoder.network.get_input_embeddings().requires_grad_(config.train_embeddings)
    return Tagger(encoder, corpus.labels)


def _tag_counts(data: Encoded, labels: int) -> Tensor:
    blocks = (data.tags[start : start + (1 << 20)] for start in range(0, len(data.tags), 1 << 20))
    return torch.tensor(sum(np.bincount(block, minlength=1 + 2 * labels) for block in blocks)).float()


def class_weights(counts: Tensor, labels: list[str], config: Config) -> Tensor:
    """One a tag."""
    if (given := config.given_weights()) is None:
        rarities = (counts[0].clamp(min=1) / (counts[1::2] + counts[2::2]).clamp(min=1)).sqrt()
        given = dict(zip(labels, rarities.tolist(), strict=True))
    return torch.tensor([given.get("O", 1.0), *(given.get(label, 1.0) for label in labels for _ in "BI")])


def _stage(
    model: Tagger,
    corpus: Corpus,
    data: Mapping[str, Encoded],
    weights: Tensor,
    config: Config,
) -> Stage:
    def cross_entropy(logits: Tensor, batch: Batch) -> Mean:
        placed = to_device(weights, logits.device)
        total = F.cross_entropy(
            logits, batch.tags, placed, reduction="sum", label_smoothing=config.label_smoothing
        )
        return Mean(total, placed[batch.tags].sum())

    def score(model: Tagger, batch: Batch) -> dict[str, Mean | Tensor]:
        logits = model(batch)
        known = dataclasses.replace(batch, tags=batch.tags.where(batch.tags < len(weights), 0))
        return {
            "loss": cross_entropy(logits, known),
            "scores": logits.log_softmax(dim=1),
            "words": batch.words,
        }

    def summarize(outputs: dict[str, Tensor]) -> dict[str, float]:
        find = functools.partial(_find, outputs["scores"][outputs["words"].argsort()].numpy(), data["val"])
        found = find(metrics.best_threshold(find, data["val"], _THRESHOLDS))
        token, span = metrics.f1(metrics.total(found, data["val"])).tolist()
        return {"token_f1": token, "span_f1": span, "mean_f1": (token + span) / 2}

    rows, held_out = (Windows(data[name], corpus.splits[name].fingerprint) for name in ("train", "val"))
    task = Task(
        rows,
        lambda model, batch: cross_entropy(model(batch), batch),
        held_out,
        collate=collate,
        length=length,
        packed=model.encoder.packed,
        score=score,
        summarize=summarize,
        place=functools.partial(place_of, corpus.splits["train"], data["train"]),
    )
    mean_length = len(rows.data.windows.values) / len(rows)
    batch_size = config.batch_size or int(np.clip(round(_TOKENS_A_STEP / mean_length), 4, 32))
    fresh, steps_an_epoch = config.encoder == FRESH, math.ceil(len(rows) / batch_size)
    if config.epochs is not None:
        steps = math.ceil(config.epochs * steps_an_epoch)
    else:  # under a budget, a limit: more would only fit the noise
        steps = max(_LEAST_STEPS, (15 if fresh else 4 if config.budget else 3) * steps_an_epoch)
    usual_lr = 1e-3 if fresh else 2e-4 * min(1, 384 / model.encoder.width) ** 2
    lr = usual_lr if config.lr is None else config.lr
    optim = Optim(
        lr=lr,
        weight_decay=config.weight_decay,
        schedule="linear",
        warmup=config.warmup,
        clip=config.clip,
        eps=config.adam_eps,
        rates={"head": lr if fresh else 5 * lr},
    )
    select = Select("mean_f1", patience=config.patience)
    return Stage("main", task, None if config.steps else steps, batch_size, optim, select=select)


def _find(scores: Floats, data: Encoded, threshold: float) -> Ints:
    return in_characters(decode(scores, data.firsts, threshold), data.words)


def _finish(
    model: Tagger, folder: Path, corpus: Corpus, data: Mapping[str, Encoded], config: Config, device: Device
) -> dict[str, Any]:
    """By the code that will serve predictions, so that the scores are those of the saved model."""
    final = "test" if "test" in data else "val"
    scores = {name: log_probabilities(model, data[name], device) for name in {"val", final}}
    find = functools.partial(_find, scores["val"], data["val"])
    threshold = metrics.best_threshold(find, data["val"], _THRESHOLDS)
    save_setup(folder, model, Setup(model.labels, list(config.label_names), threshold))
    dictionary = baselines.Dictionary(data["train"])
    least = metrics.best_threshold(
        functools.partial(dictionary.find, data["val"]), data["val"], baselines.THRESHOLDS
    )
    found, untuned = (_find(scores[final], data[final], value) for value in (threshold, 0.5))
    looked_up = dictionary.find(data[final], least)
    windower = model.windower()
    texts = ((d if d.ids is None else windower.spell_out(d)[0]).text for d in corpus.splits[final])
    drawn = Pictures(
        [pictures.trade(find, data["val"], _THRESHOLDS, threshold)],
        passages=[pictures.passages(texts, found, data[final], model.labels)],
    )
    return {
        "pictures": drawn,
        **metrics.report(found, data[final], model.labels, final),
        **metrics.compare(found, looked_up, data[final]),
        "threshold": threshold,
        "variants": {"untuned threshold": metrics.scores(metrics.total(untuned, data[final]))},
        "baselines": {"dictionary": metrics.scores(metrics.total(looked_up, data[final]))},
    }
