"""The stages of `decide`: an n-gram model if there is text, then the model itself."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from stoker.engine.public import Device, Mean, Optim, Recipe, Result, Select, Stage, Task, fit
from stoker.errors import InputError, listing
from stoker.inputs.cache import Ragged, Writer, streamed
from stoker.nn.encoders import BYTES, PretrainedEncoder, TextEncoder, load_encoder
from stoker.nn.inference import weights_fixed
from stoker.recipes.config import Launch
from stoker.recipes.decide import metrics
from stoker.recipes.decide.baselines import baseline_scores
from stoker.recipes.decide.calibration import fit_calibration
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data import Prepared, prepare
from stoker.recipes.decide.features import Batch, Row, Rows, collate
from stoker.recipes.decide.finish import finish
from stoker.recipes.decide.model import Decider
from stoker.recipes.decide.predict import probabilities_of
from stoker.recipes.decide.reading import in_chunks, stored_examples

_SPLITS = ("train", "val")
_LEAST_STEPS = 200
_EXAMPLES_FOR_CHOICES = 1024


def train(config: Config, launch: Launch) -> Result:
    device = Device.of(dataclasses.replace(launch.runtime, precision="fp32"))
    if config.freeze_encoder and config.encoder == BYTES:
        raise InputError(
            "The bytes encoder starts from nothing, so it cannot be frozen. Name a pretrained one."
        )
    data = prepare(launch.data, config)
    stored = launch.first_weights(config)
    for note in data.notes:
        launch.say(note)
    torch.manual_seed(config.seed)
    encoder = load_encoder(config.encoder, config.max_tokens) if data.schema.text else None
    if isinstance(encoder, PretrainedEncoder):
        # Most word vectors occur in no batch, and updating them all would take a tenth of each step.
        (encoder if config.freeze_encoder else encoder.network.get_input_embeddings()).requires_grad_(False)
    lexical = config.lexical and len(data.lexicon.keys) > 0 and config.steps != 1
    model = Decider(data.schema, encoder, data.lexicon if lexical else None)
    rows = {
        name: Rows(data.splits[name], len(data.schema.choices), data.fingerprints[name])
        for name in data.splits
    }
    stages = [_words_stage(rows, config)] if lexical else []
    stages.append(_main_stage(data, rows, encoder, config, launch))
    conclude = functools.partial(
        finish, data=data, baseline_scores=baseline_scores(data), max_tokens=config.max_tokens, device=device
    )
    return fit(
        model,
        stages,
        launch.out,
        seed=config.seed,
        runtime=launch.runtime,
        budget=launch.budget(config, closing_rows=data.size("val") + data.size("test")),
        init=functools.partial(_initialize, data=data, stored=stored, say=launch.say),
        extend=launch.extend,
        on_event=launch.on_event,
        recipe=Recipe("decide", launch.defining(config), data.fingerprints, launch.command, conclude),
    )


def _words_stage(rows: dict[str, Rows], config: Config) -> Stage:
    batch_size = _batch_size(len(rows["train"]))
    return Stage(
        "words",
        Task(
            rows["train"], _words_loss, rows["val"], collate=collate, score=_score_words, summarize=_summarize
        ),
        steps=max(_LEAST_STEPS, 15 * len(rows["train"]) // batch_size),
        batch_size=batch_size,
        optim=Optim(lr=0.05, schedule="linear", eps=1e-4, clip=None),
        trains="words",
        select=Select("nll", patience=config.patience),
        share=0.1,
    )


def _main_stage(
    data: Prepared, rows: dict[str, Rows], encoder: TextEncoder | None, config: Config, launch: Launch
) -> Stage:
    tuned = encoder is not None and not config.freeze_encoder
    fine_tuned = encoder is not None and encoder.pretrained and tuned
    if encoder is not None:
        rows = {name: _tokenized(data, name, rows[name], encoder, launch.say) for name in rows}

    def task(rows: dict[str, Rows]) -> Task:
        length = Row.length if tuned else None
        return Task(
            rows["train"],
            _loss,
            rows["val"],
            collate=collate,
            length=length,
            packed=encoder is not None and tuned and encoder.packed,
            score=_score,
            summarize=_summarize,
        )

    def on_encoded_texts(model: Decider) -> Task:
        return task({name: _encoded(model, rows[name]) for name in _SPLITS})

    batch_size = config.batch_size or (32 if tuned else _batch_size(len(rows["train"])))
    epochs: float = 4 if fine_tuned else 10 if tuned else 20
    if config.budget is not None:
        epochs *= 1.5 if fine_tuned else 3  # a limit: more would only fit the noise
    rates = {}
    if encoder is not None and fine_tuned:
        rates["encoder"] = (
            config.encoder_lr if config.encoder_lr is not None else 1e-4 * min(1, 384 / encoder.width) ** 1.5
        )
        rates["head.core"] = rates["encoder"]
    return Stage(
        "main",
        on_encoded_texts if encoder is not None and not tuned else task(rows),
        steps=None if config.steps else max(_LEAST_STEPS, int(epochs * len(rows["train"]) / batch_size)),
        batch_size=batch_size,
        optim=Optim(lr=config.lr, schedule="linear", warmup=0.06, rates=rates),
        trains=["head", "encoder"] if tuned else "head",
        select=Select("nll", patience=config.patience),
        share=0.9,
    )


def _batch_size(rows: int) -> int:
    return int(np.clip(rows // 64, 32, 256))


def _cross_entropy(scores: Tensor, batch: Batch) -> Mean:
    offered = scores.masked_fill(~batch.offered, -torch.inf)
    return Mean(F.cross_entropy(offered, batch.labels, reduction="sum"), len(batch.labels))


# Each model learns from its own loss. Trained as one, the stronger would leave the other nothing to learn.
def _loss(model: Decider, batch: Batch) -> Mean:
    return _cross_entropy(model(batch), batch)


def _words_loss(model: Decider, batch: Batch) -> Mean:
    assert model.words is not None
    return _cross_entropy(model.words(batch), batch)


def _outputs(scores: Tensor, batch: Batch) -> dict[str, Mean | Tensor]:
    offered = scores.masked_fill(~batch.offered, -torch.inf)
    return {"loss": _cross_entropy(scores, batch), "scores": offered, "labels": batch.labels}


def _score(model: Decider, batch: Batch) -> dict[str, Mean | Tensor]:
    return _outputs(model(batch), batch) | ({} if model.words is None else {"lexical": model.words(batch)})


def _score_words(model: Decider, batch: Batch) -> dict[str, Mean | Tensor]:
    assert model.words is not None
    return _outputs(model.words(batch), batch)


def _summarize(outputs: dict[str, Tensor]) -> dict[str, float]:
    """Calibrated, as the result will be: the raw loss rises with confidence while the model still gains."""
    scores, labels = outputs["scores"].double().numpy(), outputs["labels"].numpy()
    lexical = outputs["lexical"].double().numpy() if "lexical" in outputs else None
    scored = metrics.score(
        probabilities_of(scores, lexical, fit_calibration(scores, lexical, labels)), labels
    )
    return {"nll": scored["nll"], "accuracy": scored["accuracy"]}


def _tokenized(
    data: Prepared, split: str, rows: Rows, encoder: TextEncoder, say: Callable[[str], None]
) -> Rows:
    def write(writer: Writer) -> dict[str, int]:
        cut = 0
        for chunk in in_chunks(stored_examples(data.splits[split])):
            ids, cut_here = encoder.tokenize([example.text for example in chunk])
            writer.add_ragged("tokens", Ragged.of(ids, np.int32))
            cut += cut_here
        return {"cut": cut}

    entry = streamed("tokens", [rows.fingerprint, encoder.tokenizer_digest], write)
    if entry.facts["cut"]:
        say(f"{entry.facts['cut']:,} {split} texts were cut to what the encoder reads (--max-tokens)")
    return dataclasses.replace(rows, tokens=Ragged.named(entry.arrays, "tokens"))


def _encoded(model: Decider, rows: Rows) -> Rows:
    """With the frozen encoder's vectors. Each distinct text is read once, whatever the launches."""
    assert model.encoder is not None

    def write(writer: Writer) -> dict[str, int]:
        _, firsts, owners = np.unique(rows.arrays["texts"], return_index=True, return_inverse=True)
        writer.add("vector_rows", owners)
        with torch.autocast(model.head.log_scale.device.type, enabled=False), weights_fixed(model):
            for chunk in in_chunks(stored_examples(rows.arrays, firsts)):
                writer.add("vectors", model.encode([example.text for example in chunk]).cpu().numpy())
        return {}

    weights = xxhash.xxh3_64()
    for parameter in model.encoder.parameters():
        weights.update(parameter.detach().cpu().contiguous().numpy().data)
    arrays = streamed(
        "vectors", [rows.fingerprint, model.encoder.tokenizer_digest, weights.hexdigest()], write
    ).arrays
    return dataclasses.replace(
        rows, tokens=None, vectors=arrays["vectors"], vector_rows=arrays["vector_rows"]
    )


def _initialize(
    model: Decider, data: Prepared, stored: Mapping[str, Tensor] | None, say: Callable[[str], None]
) -> None:
    if stored is not None:
        left = model.take_over(stored)
        if len(left) == len(list(model.parameters())):
            raise InputError("No weight of the --init run fits this model. Is it a decide run?")
        if left:
            say(f"The --init run has nothing that fits {listing(left)}, which start afresh")
    if model.encoder is not None and model.encoder.pretrained:
        with weights_fixed(model):
            _start_choices_from_text(model, data)
        if stored is not None:
            model.take_over(stored)  # only the new choices keep their start


def _start_choices_from_text(model: Decider, data: Prepared) -> None:
    """Each choice starts between its own text and a few of its examples, which help where it is just "3"."""
    model.eval()
    choices, train = data.schema.choices, data.splits["train"]
    each = int(np.clip(_EXAMPLES_FOR_CHOICES // len(choices), 1, 16))
    order = np.random.default_rng(0).permutation(data.size("train"))
    order = order[np.argsort(train["labels"][order], kind="stable")]
    starts = np.searchsorted(train["labels"][order], np.arange(len(choices) + 1))
    vectors = model.encode_names(choices)
    for choice, (start, end) in enumerate(itertools.pairwise(starts)):
        if texts := [example.text for example in stored_examples(train, order[start:end][:each])]:
            vectors[choice] += F.normalize(model.encode(texts).mean(dim=0), dim=0)
    model.head.choices.weight.copy_(F.normalize(vectors, dim=-1))
    model.head.questions.weight.copy_(model.encode_names([data.schema.question]))
