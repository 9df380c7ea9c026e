"""After training: the files that transformers loads, and the table that compares the models."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics.pairwise import cosine_similarity
from torch import nn

from stoker.engine.public import Device
from stoker.kit.summary import ScoredOn, Summary
from stoker.recipes.distill.data.vocabulary import Vocabulary
from stoker.recipes.distill.data.windows import Ids, Windower
from stoker.recipes.distill.evaluation.probe import Probe, centred, spearman, tf_idf
from stoker.recipes.distill.evaluation.rivals import StaticVectors
from stoker.recipes.distill.model.losses import Objective
from stoker.recipes.distill.model.network import Student
from stoker.recipes.distill.model.start import Start
from stoker.recipes.distill.model.stored import save_setup
from stoker.recipes.distill.model.teacher import first_layers
from stoker.recipes.distill.predict import Embedder, batches_of
from stoker.report.pictures import Chart, Pictures, Series

_TIMINGS = 9
_STATIC = "static vectors (model2vec)"
Encode = Callable[[list[str]], Any]


@dataclass(frozen=True)
class HeldOut:
    split: str
    texts: list[str]
    windows: list[Ids]
    """Each text's first window, as the student's own tokenizer gives it."""

    @classmethod
    def of(cls, split: str, texts: list[str], windower: Windower) -> "HeldOut":
        return cls(split, texts, [own[0] for own in windower.windows(texts)])


@dataclass(frozen=True)
class Comparison:
    objective: Objective
    start: Start
    windower: Windower
    """The student's."""
    held_out: HeldOut
    probe: Probe | None
    device: Device

    @property
    def vocabulary(self) -> Vocabulary:
        return self.start.vocabulary

    def __call__(self, student: Student, folder: Path) -> Summary:
        teacher, probe, layers = self.objective.teacher, self.probe, student.albert.config.num_hidden_layers
        save_setup(folder, student.albert.config, self.windower, teacher.special_tokens)
        losses = self._losses(student)
        encoders: dict[str, Encode] = {"model": Embedder(student.albert, self.windower, self.device).vectors}
        table: dict[str, dict[str, Any]] = {"model": _size(student.albert)}
        depth = teacher.network.config.num_hidden_layers
        cuts = {"teacher": depth} | (
            {f"teacher cut to {layers} of {depth} layers": layers} if layers < depth else {}
        )
        for name, count in cuts.items():
            network = first_layers(teacher.network, count)
            encoders[name] = Embedder(network, self.start.teacher_windower, self.device).vectors
            table[name] = _size(network)
        static = StaticVectors.of(
            self.start.lone_vectors, self.vocabulary, self.windower, table["model"]["parameters"]
        )
        encoders[_STATIC] = static.vectors
        table[_STATIC] = {"parameters": static.table.size, "megabytes": static.table.nbytes / 1e6}
        # Truncated, as the teacher would take long over whole articles.
        texts = [text[: 4 * self.windower.max_tokens] for text in self.held_out.texts]
        terms = tf_idf(probe.texts if probe else texts)
        encoders["TF-IDF"], table["TF-IDF"] = terms.transform, _size_of_terms(terms)

        pairs = np.triu_indices(len(texts), k=1)
        cosines = {
            name: cosine_similarity(centred(encode(texts)))[pairs] for name, encode in encoders.items()
        }
        outcomes = {name: probe.outcomes(encode(probe.texts)) for name, encode in encoders.items() if probe}
        latencies = _latencies_ms(encoders, sorted(texts, key=len)[len(texts) // 2])
        for name, size in table.items():
            scores = {"agreement": spearman(cosines[name], cosines["teacher"]) if len(texts) > 2 else None}
            scores |= {probe.metric: probe.score(outcomes[name])} if probe else {}
            table[name] = scores | size | {"latency_ms": latencies[name]}
        table["model"] |= losses
        chart = _size_against_score(table, probe.metric if probe else "agreement")
        rivals = {name: own for name, own in outcomes.items() if name not in ("model", "teacher")}
        intervals, verdict = probe.compare(outcomes["model"], rivals) if probe else ({}, None)
        vocabulary, remark = self._vocabulary_facts()
        return Summary(
            table.pop("model"),
            ScoredOn(self.held_out.split, len(texts), self._unit),
            baselines=table,
            verdict=verdict,
            intervals=intervals,
            remarks=[remark],
            pictures=Pictures([chart]),
            details={"vocabulary": vocabulary},
        )

    @property
    def _unit(self) -> str:
        return "texts" if self.held_out.split == "test" else "held-out texts"

    @torch.no_grad()
    def _losses(self, student: Student) -> dict[str, float]:
        totals = defaultdict[str, float](float)
        for tokens in batches_of(self.held_out.windows, self.device):
            terms = self.objective.terms(student, tokens, self.objective.teacher_view(tokens))
            for name in (name for name in ("hidden_loss", "relation_loss") if name in terms):
                totals[name] += terms[name].item()
        return {name: total / sum(map(len, self.held_out.windows)) for name, total in totals.items()}

    def _vocabulary_facts(self) -> tuple[dict[str, Any], str]:
        datasets = {"held-out": self.held_out.texts} | ({"probe": self.probe.texts} if self.probe else {})
        rates = {name: self._unknown_rate(texts) for name, texts in datasets.items()}
        kept, offered = len(self.vocabulary), self.objective.teacher.tokenizer.get_vocab_size()
        unknown = " and ".join(f"{rate:.2%} of the {name} tokens" for name, rate in rates.items())
        remark = f"The student keeps {kept:,} of the teacher's {offered:,} tokens. Unknown are {unknown}."
        return {"tokens": kept, "teacher_tokens": offered, "unknown_rate": rates}, remark

    def _unknown_rate(self, texts: list[str]) -> float:
        rows = self.windower.ids(texts)
        unknown = sum(number == self.vocabulary.unknown for ids in rows for number in ids)
        return unknown / max(1, sum(map(len, rows)))


def _size_against_score(table: Mapping[str, Mapping[str, Any]], metric: str) -> Chart:
    series = [Series.of(name, [row["megabytes"]], [row[metric]], "dots") for name, row in table.items()]
    return Chart("Size against score", "megabytes", metric.replace("_", " "), series, log_x=True)


def _size(network: nn.Module) -> dict[str, Any]:
    weights = list(network.parameters())
    return {"parameters": sum(w.numel() for w in weights), "megabytes": sum(w.nbytes for w in weights) / 1e6}


def _size_of_terms(terms: Any) -> dict[str, Any]:
    spelling = sum(len(term.encode()) for term in terms.vocabulary_)
    return {"parameters": len(terms.idf_), "megabytes": (terms.idf_.nbytes + spelling) / 1e6}


def _latencies_ms(encoders: Mapping[str, Encode], text: str) -> dict[str, float]:
    """In turns, so that other programs slow all alike. A turn's first call fills the CPU's caches."""
    seconds = defaultdict[str, list[float]](list)
    for name, encode in [*encoders.items()] * _TIMINGS:
        encode([text])
        started = time.perf_counter()
        encode([text])
        seconds[name].append(time.perf_counter() - started)
    return {name: 1000 * statistics.median(own) for name, own in seconds.items()}
