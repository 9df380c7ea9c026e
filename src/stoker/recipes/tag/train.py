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
from stoker.errors import InputError, Say, suggest
from stoker.inputs.names import folded
from stoker.kit.launch import Launch
from stoker.nn.encoders import load_pretrained
from stoker.nn.fresh_encoder import FRESH, fresh_encoder
from stoker.nn.transfers import to_device
from stoker.recipes.tag.config import MAX_TOKENS, Config
from stoker.recipes.tag.data.portable.decoding import Floats, decode, in_characters
from stoker.recipes.tag.data.portable.units import Form, Ints, Normal, Units
from stoker.recipes.tag.data.prepare import Corpus, encode_split, place_of, read_corpus
from stoker.recipes.tag.data.windows import Encoded, as_tagged
from stoker.recipes.tag.evaluation import baselines, metrics, pictures
from stoker.recipes.tag.model.network import Batch, Tagger, Windows, collate, length
from stoker.recipes.tag.model.parent import Parent, find_parent, keep_copy, settled
from stoker.recipes.tag.predict import Setup, log_probabilities, save_setup
from stoker.report.pictures import Pictures
from stoker.runs.model_folder import open_model

_THRESHOLDS = (0.02, 0.05, 0.075, *(n / 20 for n in range(2, 20)), 0.98)
_TOKENS_A_STEP = 1536
_LEAST_STEPS = 100
# Fewer spans inside words than this cost less as misses than it costs to learn where words end.
_MOST_INSIDE_WORDS = 0.02


def train(config: Config, launch: Launch) -> Result:
    device = Device.of(dataclasses.replace(launch.runtime, precision="fp32"))
    parent, in_format = find_parent(config, launch), launch.began_in_format
    config = settled(config, parent if in_format > 1 else None)
    known = parent.setup.labels if parent else ()
    corpus = read_corpus(launch.data, config, launch.ancestors(config), launch.say, known, in_format)
    for label in config.given_weights() or ():
        if folded(label) not in map(folded, [*corpus.labels, "O"]):
            raise InputError(f'--class-weights: there is no label "{label}". {suggest(label, corpus.labels)}')
    stored = launch.first_weights(config)
    model = _model(corpus, config, parent, in_format)
    if stored is not None:
        same_tokens = parent is None or parent.vocabulary() == model.encoder.tokenizer.get_vocab()
        if not (same_tokens and model.take_over(stored)):
            raise InputError(
                f"The encoder of {config.init} does not fit this one. Pass that run's --encoder."
            )
    data = _encoded(corpus, model, launch.say)
    counts = _tag_counts(data["train"], len(corpus.labels))
    weights = class_weights(counts, corpus.labels, config)
    if stored is None:  # the head starts at the tags' shares, so that no step goes to learning those
        model.head.bias.data[: len(counts)] = ((counts + 1) * weights / (counts * weights).sum()).log()
    fingerprints = {name: split.fingerprint for name, split in corpus.splits.items()}
    finish = functools.partial(_finish, corpus=corpus, data=data, config=config, device=device)
    budget = launch.budget(config, sum(len(data[name].windows) for name in data.keys() - {"train"}))
    stage = _stage(model, corpus, data, weights, config)
    recipe = Recipe("tag", data=fingerprints, finish=finish)
    begin = (lambda _: keep_copy(parent, launch.out)) if config.init else None
    return launch.fit(recipe, model, [stage], config, budget, begin, trained=corpus.trained)


def _encoded(corpus: Corpus, model: Tagger, say: Say) -> dict[str, Encoded]:
    if model.units == "characters":
        say(f"Characters are tagged; {corpus.share_inside_words:.0%} of the spans begin or end inside a word")
    windower, data = model.windower(), {}
    for name, split in corpus.splits.items():
        data[name], ragged = encode_split(split, windower)
        if not data[name].tags.any():
            raise InputError(f"No span of the {name} data holds a word that the encoder can read.")
        if ragged:
            way_out = "; --units characters can find them" * (model.units == "words")
            say(f"{ragged:,} {name} spans are not whole {model.units}, and count as missed{way_out}")
    return data


def _model(corpus: Corpus, config: Config, parent: Parent | None, in_format: int) -> Tagger:
    torch.manual_seed(config.seed)
    is_needed = in_format > 1 and corpus.share_inside_words > _MOST_INSIDE_WORDS
    units: Units = config.units or ("characters" if is_needed else "words")
    form: Form = "NFKC" if in_format > 1 else None
    name, max_tokens = config.encoder, config.max_tokens or MAX_TOKENS
    if name is None or (name == FRESH and config.init is not None):  # its weights go with its vocabulary
        if parent is None:
            open_model(str(config.init))  # which says what is missing, if anything is
            raise InputError(f"{config.init} is no tag model. Leave out --init, or name its --encoder.")
        encoder = parent.encoder(max_tokens if in_format > 1 else parent.max_tokens)
    elif name == FRESH:
        texts = (Normal.of(as_tagged(document, units).text, form).text for document in corpus.splits["train"])
        encoder = fresh_encoder(texts, max_tokens)
    else:
        encoder = load_pretrained(name, max_tokens, offline=FRESH)
    encoder.network.get_input_embeddings().requires_grad_(config.train_embeddings or name == FRESH)
    return Tagger(encoder, corpus.labels, form, units)


def _tag_counts(data: Encoded, labels: int) -> Tensor:
    blocks = (data.tags[start : start + (1 << 20)] for start in range(0, len(data.tags), 1 << 20))
    return torch.tensor(sum(np.bincount(block, minlength=1 + 2 * labels) for block in blocks)).float()


def class_weights(counts: Tensor, labels: list[str], config: Config) -> Tensor:
    """One a tag."""
    if (given := config.given_weights()) is None:
        rarities = (counts[0].clamp(min=1) / (counts[1::2] + counts[2::2]).clamp(min=1)).sqrt()
        given = dict(zip(labels, rarities.tolist(), strict=True))
    given = {folded(label): weight for label, weight in given.items()} | given
    own = (given.get(label, given.get(folded(label), 1.0)) for label in labels for _ in "BI")
    return torch.tensor([given.get("o", 1.0), *own])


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
    names, fresh = list(config.label_names), config.encoder == FRESH
    save_setup(folder, model, Setup(model.labels, names, threshold, model.form, model.units, fresh))
    dictionary = baselines.Dictionary(data["train"])
    least = metrics.best_threshold(
        functools.partial(dictionary.find, data["val"]), data["val"], baselines.THRESHOLDS
    )
    found, untuned = (_find(scores[final], data[final], value) for value in (threshold, 0.5))
    looked_up = dictionary.find(data[final], least)
    texts = map(model.windower().text_of, corpus.splits[final])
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
