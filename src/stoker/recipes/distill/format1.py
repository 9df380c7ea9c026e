"""The texts of a run that began in format 1, which drew its own hold-out and spared only what it scored."""

from collections.abc import Mapping, Sequence

import numpy as np

from stoker.errors import Say
from stoker.inputs.cache import key_of
from stoker.recipes.distill import splits
from stoker.recipes.distill.config import Config
from stoker.recipes.distill.data import NO_KEYS, Corpus
from stoker.recipes.distill.probe import read_probe
from stoker.recipes.distill.sources import Source
from stoker.recipes.distill.windows import Windower
from stoker.recipes.lineage import Lineage
from stoker.runs.files import digest_of


def prepare(
    sources: Mapping[str, Sequence[Source]], windower: Windower, config: Config, say: Say
) -> splits.Splits:
    probe = read_probe(config.probe, config, splits.MOST_PROBE_ROWS, say) if config.probe else None
    given = {n: splits.read_scored(sources[n], config, say, Lineage())[0] for n in sources if n != "train"}
    entries, documents = splits.read_corpus(sources["train"], windower, config, say), NO_KEYS
    val, test = given.get("val", []), given.get("test", [])
    if not val:
        held = splits.lowest(entries, by_document=True, count=splits.MOST_SCORED)
        texts = sum(e.facts["texts"] for e in entries) if len(held) == splits.MOST_SCORED else len(held)
        held = held[: max(1, int(splits.HELD_OUT_SHARE * texts))]
        val = splits.texts_of(entries, held)
        documents = held[:, 0] if splits.is_small_part(entries, held[:, 0]) else NO_KEYS
    corpus = Corpus.of(sources["train"], entries, np.array([*map(key_of, val + test)], np.int64), documents)
    return splits.Splits(corpus, val, test, probe, {name: digest_of(own) for name, own in given.items()})
