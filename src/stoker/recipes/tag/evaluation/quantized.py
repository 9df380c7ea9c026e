"""How far an int8 export's tags lie from those of the export that it was made of."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stoker.errors import Say, StokerError
from stoker.kit.lineage import Lineage
from stoker.recipes.tag.config import Config
from stoker.recipes.tag.data import portable
from stoker.recipes.tag.data.portable.decoding import Floats
from stoker.recipes.tag.data.portable.scoring import Scorer
from stoker.recipes.tag.data.prepare import encode_split, read_for_evaluation
from stoker.recipes.tag.data.windows import Encoded, Windower
from stoker.recipes.tag.evaluation import metrics
from stoker.recipes.tag.model.scorer import find_all, tagged_texts
from stoker.recipes.tag.predict import Setup

_LARGEST_CHANGE = 0.2


def scores(
    export: Path,
    setup: Setup,
    windower: Windower,
    made_up: Encoded,
    sessions: Mapping[str, Any],
    test: Path | None,
    say: Say,
) -> dict[str, dict[str, float]]:
    """On all the texts of `test`, or else on the `made_up` ones. One window at a time."""
    config, scorer = Config(label_names=tuple(setup.label_names)), Scorer.load(export)
    split = read_for_evaluation(test, config, setup.labels, Lineage(), say) if test else None
    data = made_up if split is None else encode_split(split, windower)[0]
    table, outputs = {}, {name: _log_probabilities(own, export, data) for name, own in sessions.items()}
    for name, log_probs in outputs.items():
        if not (change := probability_change(np.exp(log_probs), np.exp(outputs["fp32"]))) <= _LARGEST_CHANGE:
            raise StokerError(
                f"In {name}, the probabilities of the words in spans change by {change:.2g}, so the export "
                "was not written. Leave out --int8."
            )
        table[name] = {"probability_change": change}
        if split is not None:
            texts = tagged_texts(split, map(windower.text_of, split), data, log_probs, hide_links=True)
            found, _ = find_all(texts, data, scorer, (scorer or setup).threshold)
            token, span = metrics.f1(metrics.total(found, data)).tolist()
            table[name] |= {"token_f1": token, "span_f1": span}
    return table


def _log_probabilities(session: Any, export: Path, data: Encoded) -> Floats:
    tagger, rows = portable.Tagger(lambda feed: session.run(None, feed)[0], export), range(len(data.windows))
    return tagger.of_windows([data.windows[row] for row in rows], [data.places[row] for row in rows])


def probability_change(ours: Floats, theirs: Floats) -> float:
    """For each word that either expects in a span. A mean over all would be small, as most are plainly O."""
    in_spans = (1 - np.minimum(ours[:, 0], theirs[:, 0])).sum()
    return float(np.abs(ours - theirs).max(axis=1).sum() / max(in_spans, 1))
