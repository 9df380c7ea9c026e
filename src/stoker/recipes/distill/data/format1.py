"""The corpus and the hold-out of a run that began in format 1, so that it resumes on the same texts."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from stoker.errors import Say
from stoker.inputs.cache import key_of
from stoker.inputs.sniffing import Sniffed
from stoker.kit.lineage import Lineage, Trained
from stoker.recipes.distill.config import Config
from stoker.recipes.distill.data import splits
from stoker.recipes.distill.data.prepare import NO_KEYS, Corpus
from stoker.recipes.distill.data.reading import Reader
from stoker.recipes.distill.data.sources import Source
from stoker.recipes.distill.data.windows import Windower
from stoker.recipes.distill.evaluation.probe import read_probe
from stoker.runs.files import digest_of


class _Reader(Reader):
    """Only equal texts are copies, and a text file is a table only if its header names a field."""

    @staticmethod
    def key(text: str) -> int:
        return key_of(text)

    def _is_table(self, found: Sniffed) -> bool:
        header = found.start.partition("\n")[0]
        return dataclasses.replace(found, start=header).is_table_with(self._fields) or (
            any(field.casefold() in header.casefold() for field in self._fields) and super()._is_table(found)
        )


class _Corpus(Corpus):
    def trained(self) -> Trained:
        """Its keys are not those that later runs look up, so it records none."""
        return Trained(NO_KEYS, listed_below=0.0)


def prepare(
    sources: Mapping[str, Sequence[Source]], windower: Windower, config: Config, say: Say
) -> splits.Splits:
    probe = read_probe(config.probe, config, splits.MOST_PROBE_ROWS, say) if config.probe else None
    given = {
        name: splits.read_scored(own, config, say, Lineage(), kind=_Reader)[0]
        for name, own in sources.items()
        if name != "train"
    }
    entries, documents = splits.read_corpus(sources["train"], windower, config, say, _Reader), NO_KEYS
    val, test = given.get("val", []), given.get("test", [])
    if not val:
        held = splits.lowest(entries, by_document=True, count=splits.MOST_SCORED)
        texts = sum(e.facts["texts"] for e in entries) if len(held) == splits.MOST_SCORED else len(held)
        held = held[: max(1, int(splits.HELD_OUT_FRACTION * texts))]
        val = splits.texts_of(entries, held)
        documents = held[:, 0] if splits.is_small_part(entries, held[:, 0]) else NO_KEYS
    corpus = _Corpus.of(sources["train"], entries, np.array([*map(key_of, val + test)], np.int64), documents)
    return splits.Splits(corpus, val, test, probe, {name: digest_of(own) for name, own in given.items()})
