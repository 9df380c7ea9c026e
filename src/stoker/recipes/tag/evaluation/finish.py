"""What follows training: the second stage, the threshold, the targets and the scores."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

from stoker.engine.public import Device
from stoker.kit.summary import Summary
from stoker.recipes.tag.data.portable.decoding import Floats, decode, in_characters
from stoker.recipes.tag.data.portable.features import Tagged
from stoker.recipes.tag.data.portable.scoring import Scorer
from stoker.recipes.tag.data.portable.units import Ints
from stoker.recipes.tag.data.prepare import Corpus
from stoker.recipes.tag.data.windows import Encoded
from stoker.recipes.tag.evaluation import baselines, metrics, pictures, rows
from stoker.recipes.tag.links.learning import score_targets
from stoker.recipes.tag.links.targets import Targets
from stoker.recipes.tag.model.network import Tagger
from stoker.recipes.tag.model.scorer import Examples, are_right, count_phrases, find_all, tagged_texts
from stoker.recipes.tag.predict import Setup, log_probabilities, save_setup
from stoker.report.pictures import Pictures

THRESHOLDS = (0.02, 0.05, 0.075, *(n / 20 for n in range(2, 20)), 0.98)


def decoded(log_probs: Floats, data: Encoded, threshold: float) -> Ints:
    """The spans of the encoder alone."""
    return in_characters(decode(log_probs, data.firsts, threshold), data.words)


def finish(
    model: Tagger,
    folder: Path,
    corpus: Corpus,
    data: Mapping[str, Encoded],
    setup: Setup,
    targets: Targets | None,
    device: Device,
) -> Summary:
    """Tune and score with the prediction code, so that the scores are those of the saved model."""
    final, windower = "test" if "test" in data else "val", model.windower()
    log_probs = {name: log_probabilities(model, data[name], device) for name in {"val", final}}

    def texts(name: str) -> Iterator[str]:
        return map(windower.text_of, corpus.splits[name])

    def tagged(name: str) -> Iterator[Tagged]:
        return tagged_texts(corpus.splits[name], texts(name), data[name], log_probs[name], hide_links=True)

    find = functools.partial(decoded, log_probs["val"], data["val"])
    setup = dataclasses.replace(setup, threshold=metrics.best_threshold(find, data["val"], THRESHOLDS))
    phrases = count_phrases(texts("train"), data["train"]) if corpus.has_links else None
    examples = Examples.of(tagged("val"), data["val"], phrases)
    find_on_val = find if phrases is None else examples.cross_validated()
    scorer = Scorer(examples.fit(), metrics.best_threshold(find_on_val, data["val"], THRESHOLDS), phrases)
    save_setup(folder, model, setup)
    scorer.save(folder)
    found, scores = find_all(tagged(final), data[final], scorer, scorer.threshold)
    details = {"threshold": scorer.threshold}
    if final == "val":  # the scorer was fitted on these
        found = find_on_val(scorer.threshold)
    else:
        details["calibration_error"] = metrics.calibration_error(scores, are_right(found, data[final]))
    tables = {}
    if targets is not None:
        targets.save(folder)
        tables = score_targets(targets, corpus.splits[final])
    dictionary = baselines.Dictionary(data["train"])
    dictionary_threshold = metrics.best_threshold(
        functools.partial(dictionary.find, data["val"]), data["val"], baselines.THRESHOLDS
    )
    looked_up = dictionary.find(data[final], dictionary_threshold)
    variants = {"encoder alone": setup.threshold} if phrases else {}
    summary = metrics.report(found, data[final], model.labels, final)
    confused = rows.confusions(found, data[final], model.labels)
    return dataclasses.replace(
        summary,
        baselines={"dictionary": metrics.scores(metrics.total(looked_up, data[final]))},
        verdict=metrics.compare(found, looked_up, data[final]),
        variants={
            name: metrics.scores(
                metrics.total(decoded(log_probs[final], data[final], threshold), data[final])
            )
            for name, threshold in (variants | {"untuned threshold": 0.5}).items()
        },
        tables=tables,
        pictures=Pictures(
            [pictures.threshold_curves(find_on_val, data["val"], THRESHOLDS, scorer.threshold)],
            passages=[pictures.passages(texts(final), found, data[final], model.labels)],
            listings=rows.as_listings(confused),
        ),
        details={**summary.details, **details, "confusions": confused},
        rows=lambda: rows.scored_rows(
            corpus.splits[final], texts(final), found, data[final], log_probs[final], model.labels
        ),
    )
