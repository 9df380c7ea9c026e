"""What each group of features adds to the second stage of a `tag` model of links, cross-validated.

Give it the run and its validation articles.
"""

import argparse
import dataclasses
from pathlib import Path

from benchmarks.reporting import print_table
from stoker.kit.lineage import Lineage
from stoker.kit.stored import predicting_on
from stoker.recipes.tag.config import Config
from stoker.recipes.tag.data.portable.features import beyond_the_encoder, candidates
from stoker.recipes.tag.data.portable.scoring import Scorer
from stoker.recipes.tag.data.prepare import encode_split, read_for_evaluation
from stoker.recipes.tag.evaluation import metrics
from stoker.recipes.tag.evaluation.finish import THRESHOLDS, decoded
from stoker.recipes.tag.model.scorer import Examples, tagged_texts
from stoker.recipes.tag.predict import load_model, log_probabilities
from stoker.runs.model_folder import open_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "articles"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    model, setup = load_model(folder := open_model(given.run))
    split = read_for_evaluation(given.articles, Config(), setup.labels, Lineage(), lambda note: None)
    data, phrases = encode_split(split, model.windower())[0], Scorer.load(folder.path).phrases
    log_probs = log_probabilities(model, data, predicting_on("auto"))
    texts = list(tagged_texts(split, map(model.windower().text_of, split), data, log_probs, hide_links=True))
    examples = Examples.of(texts, data, phrases)
    groups = beyond_the_encoder(texts[0], candidates(texts[0], phrases), phrases)
    left_out = {"All features": set(), **{f"Without {name}": set(own) for name, own in groups.items()}}
    left_out["Without all four"] = set().union(*groups.values())
    ways = {"Viterbi decoding": lambda threshold: decoded(log_probs, data, threshold)}
    for name, own in left_out.items():
        columns = {key: values for key, values in examples.columns.items() if key not in own}
        ways[name] = dataclasses.replace(examples, columns=columns).cross_validated()
    table = []
    for name, find in ways.items():
        counts = metrics.total(find(metrics.best_threshold(find, data, THRESHOLDS)), data)
        table.append([name, *(f"{value:.3f}" for value in metrics.f1(counts))])
    print_table(["Spans", "Token F1", "Span F1"], table)


if __name__ == "__main__":
    main()
