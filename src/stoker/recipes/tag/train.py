"""The one stage of `tag`, and what follows it: tuning the threshold and scoring."""

import dataclasses
import functools
import itertools
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.engine.public import Mean, Optim, Result, Select, Stage, Step, Task
from stoker.errors import InputError, Say, suggest
from stoker.inputs.names import folded
from stoker.kit.launch import Launch
from stoker.kit.parent import Parent
from stoker.kit.summary import Summary
from stoker.nn.encoders import load_pretrained
from stoker.nn.fresh_encoder import FRESH, fresh_encoder
from stoker.nn.transfers import to_device
from stoker.recipes.tag.config import MAX_TOKENS, Config
from stoker.recipes.tag.data.portable.units import Form, Normal, Units
from stoker.recipes.tag.data.prepare import Corpus, encode_split, place_of, read_corpus
from stoker.recipes.tag.data.windows import Encoded, as_tagged
from stoker.recipes.tag.evaluation import metrics
from stoker.recipes.tag.evaluation.finish import THRESHOLDS, decoded, finish
from stoker.recipes.tag.links.learning import learn_targets
from stoker.recipes.tag.links.pages import read_pages
from stoker.recipes.tag.model.network import Batch, Tagger, Windows, collate, length
from stoker.recipes.tag.model.parent import Inherited, find_inherited, keep_copy, with_defaults
from stoker.recipes.tag.model.teacher import Teacher
from stoker.recipes.tag.predict import Setup
from stoker.runs.files import digest_of
from stoker.runs.folder import RunFolder

_TOKENS_PER_STEP = 1536
_MIN_STEPS = 100
_EPOCHS = 3
_WORDS_A_SECOND = 50_000  # in learning the phrases and the targets
# Up to this fraction of spans may begin or end inside a word before characters are tagged instead of words.
_MAX_FRACTION_INSIDE_WORDS = 0.02


def train(config: Config, launch: Launch) -> Result:
    device, in_format = launch.scoring_device(), launch.began_in_format
    inherited = find_inherited(config, launch)
    config = with_defaults(config, inherited if in_format > 1 else None)
    pages = read_pages(config.pages, config.encoding, config.sheet, launch.say) if config.pages else []
    teacher = Teacher(config.teacher, device) if config.teacher else None
    if teacher is not None:
        config = dataclasses.replace(
            config,
            label_names=config.label_names or tuple(teacher.setup.label_names),
            units=config.units or teacher.setup.units,
        )
    known = [label for other in (teacher, inherited) if other for label in other.setup.labels]
    ancestors, teachers = launch.ancestors(config), teacher.lineage if teacher else None
    corpus = read_corpus(launch.data, config, ancestors, launch.say, known, in_format, teachers)
    if teacher is not None:
        labels = teacher.labels_for(corpus.labels)
        corpus = dataclasses.replace(corpus, labels=labels, has_links=corpus.has_links and len(labels) == 1)
    for label in config.given_weights() or ():
        if folded(label) not in map(folded, [*corpus.labels, "O"]):
            raise InputError(f'--class-weights: there is no label "{label}". {suggest(label, corpus.labels)}')
    parent, model = launch.parent(config), _model(corpus, config, inherited, in_format)
    if parent is not None:
        same_tokens = inherited is None or inherited.vocabulary() == model.encoder.tokenizer.get_vocab()
        if not (same_tokens and model.load_matching(parent.weights())):
            raise InputError(
                f"The encoder of {config.init} does not fit this one. Pass that run's --encoder."
            )
    data = _encoded(corpus, model, launch.say)
    counts = _tag_counts(data["train"], len(corpus.labels))
    weights = class_weights(counts, corpus.labels, config)
    if (
        parent is None
    ):  # start the bias at the log of the tag frequencies, so that no step goes to learning it
        model.head.bias.data[: len(counts)] = ((counts + 1) * weights / (counts * weights).sum()).log()
    fingerprints = {name: split.fingerprint for name, split in corpus.splits.items()}
    rows = Windows(data["train"], fingerprints["train"])
    if teacher is not None:
        # A teacher counts by its files: on another machine, its probabilities differ in their last bits.
        fingerprints["teacher"] = teacher.digest
        fingerprints |= {"unlabelled": corpus.unlabelled.fingerprint} if corpus.unlabelled else {}
        windows, taught = teacher.teach(corpus, model, config.teacher_weight)
        rows = dataclasses.replace(rows, data=windows, taught=taught)
    fingerprints |= {"pages": digest_of(pages)} if pages else {}

    def finish_run(model: Tagger, folder: Path) -> Summary:
        fresh, targets = config.encoder == FRESH, None
        setup = Setup(model.labels, list(config.label_names), 0.5, model.form, model.units, fresh)
        if corpus.has_links or pages:
            targets = learn_targets(corpus.splits["train"], pages, launch.data.resolve().name, launch.say)
        return finish(model, folder, corpus, data, setup, targets, device)

    favours_spans = _favours_spans(config, launch)
    return launch.fit(
        model,
        [_stage(model, corpus, rows, data["val"], weights, config, favours_spans)],
        config,
        finish_run,
        fingerprints,
        corpus.trained,
        closing_rows=sum(len(data[name].windows) for name in data.keys() - {"train"}),
        closing_seconds=len(data["train"].words) / _WORDS_A_SECOND * corpus.has_links,
        settings={"favours_spans": True} if favours_spans else None,
        init=(lambda _: keep_copy(inherited, launch.out)) if config.init else None,
        teacher=config.teacher,
    )


def _favours_spans(config: Config, launch: Launch) -> bool:
    """Whether only the windows with a span get all the epochs, and the others one. A run keeps its choice."""
    if (run := RunFolder(launch.out)).has_begun():
        return "favours_spans" in run.require_record()["config"]
    return (config.epochs, config.steps, config.budget) == (None, None, None) and config.encoder != FRESH


def _encoded(corpus: Corpus, model: Tagger, say: Say) -> dict[str, Encoded]:
    if model.units == "characters":
        say(f"Characters are tagged; {corpus.inside_words:.0%} of the spans begin or end inside a word")
    windower, data = model.windower(), {}
    for name, split in corpus.splits.items():
        data[name], ragged = encode_split(split, windower)
        if not data[name].tags.any():
            raise InputError(f"No span of the {name} data holds a word that the encoder can read.")
        if ragged:
            way_out = "; --units characters can find them" * (model.units == "words")
            say(f"{ragged:,} {name} spans are not whole {model.units}, and count as missed{way_out}")
    return data


def _model(corpus: Corpus, config: Config, inherited: Inherited | None, in_format: int) -> Tagger:
    torch.manual_seed(config.seed)
    needs_characters = in_format > 1 and corpus.inside_words > _MAX_FRACTION_INSIDE_WORDS
    units: Units = config.units or ("characters" if needs_characters else "words")
    form: Form = "NFKC" if in_format > 1 else None
    name, max_tokens = config.encoder, config.max_tokens or MAX_TOKENS
    if name is None or (name == FRESH and config.init is not None):  # its weights go with its vocabulary
        if inherited is None:
            assert config.init is not None
            Parent(config.init, "tag").require_model("Leave out --init, or name its --encoder.")
            raise InputError(f"{config.init} lacks its encoder's files. Name its --encoder.")
        encoder = inherited.encoder(max_tokens if in_format > 1 else inherited.max_tokens)
    elif name == FRESH:
        documents = itertools.chain(*corpus.training)
        texts = (Normal.of(as_tagged(document, units).text, form).text for document in documents)
        encoder = fresh_encoder(texts, max_tokens)
    else:
        encoder = load_pretrained(name, max_tokens, offline=FRESH)
    encoder.network.get_input_embeddings().requires_grad_(config.train_embeddings or name == FRESH)
    return Tagger(encoder, corpus.labels, form, units)


def _tag_counts(data: Encoded, labels: int) -> Tensor:
    blocks = (data.tags[start : start + (1 << 20)] for start in range(0, len(data.tags), 1 << 20))
    return torch.tensor(sum(np.bincount(block, minlength=1 + 2 * labels) for block in blocks)).float()


def class_weights(counts: Tensor, labels: list[str], config: Config) -> Tensor:
    """The loss weight of each tag: O, then B and I of each label."""
    if (given := config.given_weights()) is None:
        rarities = (counts[0].clamp(min=1) / (counts[1::2] + counts[2::2]).clamp(min=1)).sqrt()
        given = dict(zip(labels, rarities.tolist(), strict=True))
    given = {folded(label): weight for label, weight in given.items()} | given
    own = (given.get(label, given.get(folded(label), 1.0)) for label in labels for _ in "BI")
    return torch.tensor([given.get("o", 1.0), *own])


def log_tags(step: Step, found: Tensor, true: Tensor) -> None:
    """Of the tags other than O, which is tag 0 and so common that accuracy would say little."""
    right = ((found == true) & (true > 0)).sum()
    step.log("tag_precision", Mean(right, (found > 0).sum()))
    step.log("tag_recall", Mean(right, (true > 0).sum()))


def _stage(
    model: Tagger,
    corpus: Corpus,
    rows: Windows,
    val: Encoded,
    weights: Tensor,
    config: Config,
    favours_spans: bool,
) -> Stage:
    def cross_entropy(logits: Tensor, batch: Batch) -> Mean:
        on_device, soft = to_device(weights, logits.device), batch.soft_labels
        target = batch.tags if soft is None else soft
        total = F.cross_entropy(
            logits, target, on_device, reduction="sum", label_smoothing=config.label_smoothing
        )
        return Mean(total, (on_device[batch.tags] if soft is None else soft * on_device).sum())

    def loss(model: Tagger, batch: Batch, step: Step) -> Mean:
        logits = model(batch)
        log_tags(step, logits.argmax(dim=1), batch.tags)
        return cross_entropy(logits, batch)

    def score(model: Tagger, batch: Batch) -> dict[str, Mean | Tensor]:
        logits = model(batch)
        known = dataclasses.replace(batch, tags=batch.tags.where(batch.tags < len(weights), 0))
        return {
            "loss": cross_entropy(logits, known),
            "log_probs": logits.log_softmax(dim=1),
            "words": batch.words,
        }

    def summarize(outputs: dict[str, Tensor]) -> dict[str, float]:
        find = functools.partial(decoded, outputs["log_probs"][outputs["words"].argsort()].numpy(), val)
        found = find(metrics.best_threshold(find, val, THRESHOLDS))
        token, span = metrics.f1(metrics.total(found, val)).tolist()
        return {"token_f1": token, "span_f1": span, "mean_f1": (token + span) / 2}

    windows = len(rows)
    if favours_spans:
        rows = dataclasses.replace(rows, again=rows.data.windows_with_spans().repeat(_EPOCHS - 1))
    task = Task(
        rows,
        loss,
        Windows(val, corpus.splits["val"].fingerprint),
        collate=collate,
        length=length,
        packed=model.encoder.packed,
        score=score,
        summarize=summarize,
        place=lambda row: place_of(corpus.training, rows.data, rows[row][1]),
    )
    mean_length = len(rows.data.windows.values) / windows
    batch_size = config.batch_size or int(np.clip(round(_TOKENS_PER_STEP / mean_length), 4, 32))
    fresh, steps_per_epoch = config.encoder == FRESH, math.ceil(windows / batch_size)
    if config.epochs is not None:
        steps = config.stage_steps(config.epochs * steps_per_epoch)
    elif favours_spans:
        steps = config.stage_steps(len(rows) / batch_size, _MIN_STEPS)
    else:  # also the most under a budget, as more would only overfit
        epochs = 15 if fresh else 4 if config.budget else _EPOCHS
        steps = config.stage_steps(epochs * steps_per_epoch, _MIN_STEPS)
    default_lr = 1e-3 if fresh else 2e-4 * min(1, 384 / model.encoder.width) ** 2
    if favours_spans:  # to go about as far in fewer steps
        default_lr *= math.sqrt(max(1, _EPOCHS * windows / max(len(rows), _MIN_STEPS * batch_size)))
    lr = default_lr if config.lr is None else config.lr
    optim = Optim(
        lr=lr,
        weight_decay=config.weight_decay,
        schedule="linear",
        warmup=config.warmup,
        clip=config.clip,
        eps=config.adam_eps,
        rates={"head": lr if fresh else 5 * (default_lr if lr == "auto" else lr)},
    )
    select = Select("mean_f1", patience=config.patience)
    return Stage("main", task, steps, batch_size, optim, select=select)
