"""After training: the files that transformers loads, and the table that compares the models."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sklearn.metrics.pairwise import cosine_similarity
from tokenizers import Tokenizer
from torch import nn

from stoker.engine.public import Device
from stoker.kit.summary import ScoredOn, Summary
from stoker.recipes.distill.data.vocabulary import Vocabulary
from stoker.recipes.distill.data.windows import Ids, Windower
from stoker.recipes.distill.evaluation.probe import Probe, centred, spearman, tf_idf
from stoker.recipes.distill.model.losses import Objective
from stoker.recipes.distill.model.network import Student
from stoker.recipes.distill.model.relations import relation_loss
from stoker.recipes.distill.predict import Embedder, batches_of
from stoker.report.pictures import Chart, Pictures, Series

_TIMINGS = 15
_NOT_DISTILLED = "undistilled student"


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
    vocabulary: Vocabulary
    windower: Windower
    """The student's."""
    held_out: HeldOut
    probe: Probe | None
    undistilled: Callable[[], Student]
    device: Device

    def __call__(self, student: Student, folder: Path) -> Summary:
        teacher, probe = self.objective.teacher, self.probe
        save_setup(folder, student, self.windower, teacher.wrapper)
        students = {"model": student, _NOT_DISTILLED: self.undistilled().to(self.device.where).eval()}
        networks = {"teacher": teacher.network} | {name: one.albert for name, one in students.items()}
        windowers = dict.fromkeys(students, self.windower)
        windowers["teacher"] = Windower(teacher.tokenizer, self.windower.max_tokens)
        encoders = {
            n: Embedder(network, windowers[n], self.device).vectors for n, network in networks.items()
        }
        # Truncated, as the teacher would take long over whole articles.
        texts = [text[: 4 * self.windower.max_tokens] for text in self.held_out.texts]
        terms = tf_idf(probe.texts if probe else texts)
        encoders["TF-IDF"] = terms.transform

        table: dict[str, dict[str, Any]] = {name: {} for name in encoders}
        for name, loss in self._relation_losses(students).items():
            table[name]["relation_loss"] = loss
        pairs = np.triu_indices(len(texts), k=1)
        cosines = {
            name: cosine_similarity(centred(encode(texts)))[pairs] for name, encode in encoders.items()
        }
        outcomes = {name: probe.outcomes(encode(probe.texts)) for name, encode in encoders.items() if probe}
        median_text = sorted(texts, key=len)[len(texts) // 2]
        for name, row in table.items():
            row["agreement"] = spearman(cosines[name], cosines["teacher"]) if len(texts) > 2 else None
            row |= {probe.metric: probe.score(outcomes[name])} if probe else {}
            row |= _size(networks[name]) if name in networks else _size_of_terms(terms)
            row["latency_ms"] = _latency_ms(encoders[name], median_text)
        chart = _size_against_score(table, probe.metric if probe else "agreement")
        intervals, verdict = probe.compare(outcomes["model"], outcomes["TF-IDF"]) if probe else ({}, None)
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
    def _relation_losses(self, students: Mapping[str, Student]) -> dict[str, float]:
        totals = dict.fromkeys(["teacher", *students], 0.0)
        for tokens in batches_of(self.held_out.windows, self.device):
            theirs = self.objective.teacher_view(tokens)
            for name, view in ({"teacher": theirs} | {n: one(tokens) for n, one in students.items()}).items():
                sides = view.projections, theirs.projections
                totals[name] += relation_loss(*sides, tokens.lengths, self.objective.relation_heads)[0].item()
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


def save_setup(folder: Path, student: Student, windower: Windower, teachers: Any) -> None:
    """Write all but the weights. `teachers` is the teacher's tokenizer, which names the special tokens."""
    student.albert.config.to_json_file(folder / "config.json")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(windower.tokenizer.to_str()),
        model_max_length=windower.max_tokens,
        **{role: token for role, token in teachers.special_tokens_map.items() if isinstance(token, str)},
    ).save_pretrained(folder)


def _size_against_score(table: Mapping[str, Mapping[str, Any]], metric: str) -> Chart:
    series = [Series.of(name, [row["megabytes"]], [row[metric]], "dots") for name, row in table.items()]
    return Chart("Size against score", "megabytes", metric.replace("_", " "), series, log_x=True)


def _size(network: nn.Module) -> dict[str, float]:
    weights = list(network.parameters())
    return {"parameters": sum(w.numel() for w in weights), "megabytes": sum(w.nbytes for w in weights) / 1e6}


def _size_of_terms(terms: Any) -> dict[str, float]:
    spelling = sum(len(term.encode()) for term in terms.vocabulary_)
    return {"parameters": len(terms.idf_), "megabytes": (terms.idf_.nbytes + spelling) / 1e6}


def _latency_ms(encode: Callable[[list[str]], object], text: str) -> float:
    seconds = []
    for _ in range(_TIMINGS):
        started = time.perf_counter()
        encode([text])
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds)
