"""From the log of `stoker serve --upstream` to a table for each recurring question."""

import contextlib
import json
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InputError, warn
from stoker.inputs.cache import key_of
from stoker.inputs.names import folded
from stoker.inputs.tables import cell_text
from stoker.kit.holdout import MAX_ROWS, quantile_of
from stoker.kit.jev import Question
from stoker.kit.jev_log import read_log
from stoker.recipes.decide.config import Repeats
from stoker.recipes.decide.data.splits.repeats import recurring
from stoker.recipes.decide.data.values import category_value, text_value
from stoker.recipes.decide.evaluation.metrics import Bools
from stoker.recipes.decide.jev.matching import logged_choices, logged_name
from stoker.recipes.decide.jev.states import as_text
from stoker.runs.files import writing

_LEAST_ROWS = 30
_MOST_TASKS = 100
# More than the usual tenth, as the bound on the error grows tighter with the validation rows.
_HELD_OUT = 0.15
_STATE = "state"


@dataclass(frozen=True)
class LoggedTask:
    settings: dict[str, Any]
    files: dict[str, Iterator[str]]
    """Lines of JSON, by the setting that names their file."""


_ROW = np.dtype([(name, np.int64) for name in ("offset", "state", "answer", "draw", "is_sampled")])
"""A row's place in the spool; keys of its state, its likeliest answer and itself; and whether it belongs to
a random sample of the requests, as one that an earlier model was unsure of does not."""


@dataclass
class _Asked:
    question: Question | None = None
    """Kept once it recurs, as a log may have a new question in every line."""
    numbers: "array[int]" = field(default_factory=lambda: array("q"))

    @property
    def rows(self) -> NDArray[Any]:
        return np.frombuffer(self.numbers, _ROW)


@contextlib.contextmanager
def logged_tasks(logs: Mapping[str, Path], repeats: Repeats | None) -> Iterator[dict[str, LoggedTask]]:
    """`logs` has "data", and perhaps "val" and "test". The tasks' lines can be read until the exit."""
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as spool:
        found = {split: _spooled(path, spool) for split, path in logs.items()}
        tasks = {}
        for name, (question, rows) in _learnable(logs["data"], found.pop("data")).items():
            given = {split: own[name].rows for split, own in found.items()}
            parts = {split: own[own["is_sampled"] == 1] for split, own in given.items()} | {"data": rows}
            settings = _settings(question) | {"weight": float(len(rows))}
            if not len(parts.get("val", ())):
                recurs = _recurring(rows, repeats)
                parts["data"], parts["val"] = _split(rows, recurs)
                settings["repeats"] = "real" if recurs.any() else "copies"
            files = {split: _lines(spool, own["offset"]) for split, own in parts.items()}
            tasks[name] = LoggedTask(settings, files | {"choices": _choices(question)})
        yield tasks


def _spooled(path: Path, spool: IO[bytes]) -> defaultdict[str, _Asked]:
    found = defaultdict[str, _Asked](_Asked)
    for entry in read_log(path, warn):
        state = as_text(entry.request.state)
        state_key, draw = key_of(category_value(state)), key_of(f"{entry.line} {state}")
        for name, p in entry.answers.items() if text_value(cell_text(state)) else ():
            question, answer = entry.request.questions[name], key_of(max(p, key=p.__getitem__))
            asked, choices = found[logged_name(question, entry.request.model)], logged_choices(question)
            asked.numbers.extend([spool.tell(), state_key, answer, draw, name not in entry.unsure])
            if asked.question is None and len(asked.rows) == _LEAST_ROWS:
                asked.question = question
            row = {_STATE: state, "label": {choices[label]: share for label, share in p.items()}}
            spool.write(json.dumps(row).encode() + b"\n")
    return found


def _learnable(path: Path, found: Mapping[str, _Asked]) -> dict[str, tuple[Question, NDArray[Any]]]:
    kept, left_out = dict[str, tuple[Question, NDArray[Any]]](), Counter[str]()
    for name, asked in sorted(found.items(), key=lambda item: -len(item[1].numbers)):
        question, rows = asked.question, asked.rows
        if question is None or rows["is_sampled"].sum() < _LEAST_ROWS:
            left_out[f"were asked fewer than {_LEAST_ROWS} times, apart from the model's unsure cases"] += 1
        elif len(np.unique(rows["answer"])) < 2:
            left_out["always had the same answer"] += 1
        elif len({*map(folded, logged_choices(question).values())} - {""}) < len(question.criteria):
            left_out["have a blank label, or labels that differ only in case or spaces"] += 1
        elif len(kept) == _MOST_TASKS:
            left_out[f"are not among the {_MOST_TASKS} most frequent"] += 1
        else:
            kept[name] = question, rows
    causes = "; ".join(f"{count:,} questions {cause}" for cause, count in left_out.items())
    if not kept:
        raise InputError(f"{path} has no question to learn: {causes or 'it has no answer'}. Record more.")
    if left_out:
        warn(f"{path}: {causes}. They get no task, and a stand-in forwards them.")
    return dict(sorted(kept.items()))


def _recurring(rows: NDArray[Any], repeats: Repeats | None) -> Bools:
    """As for a table, except that a long text can recur too: an application sends the same ones."""
    if repeats is not None:
        return np.full(len(rows), repeats == "real")
    return recurring(rows["state"][:, None], rows["state"], rows["answer"], np.ones(len(rows), bool))


def _split(rows: NDArray[Any], recurs: Bools) -> tuple[NDArray[Any], NDArray[Any]]:
    """Training and validation rows. The latter stand for the requests to come, so that the bound holds.

    A state that recurs is on both sides, and weighs as much as it is asked. Any other is on one side, and
    counts once in validation, however often it was sent again.
    """
    sampled = rows["is_sampled"] == 1
    fraction = min(_HELD_OUT, MAX_ROWS / sampled.sum())
    held = ~recurs & (quantile_of(rows["state"]) < fraction)
    others = np.flatnonzero(sampled & ~recurs)
    firsts = others[np.unique(rows["state"][others], return_index=True)[1]]
    thinning = len(firsts) / len(others) if len(others) else 1
    validating = sampled & recurs & (quantile_of(rows["draw"]) < fraction * thinning)
    validating[firsts] = held[firsts]
    return rows[~held & ~validating] if validating.any() else rows, rows[validating]


def _lines(spool: IO[bytes], offsets: NDArray[np.int64]) -> Iterator[str]:
    for offset in offsets.tolist():
        spool.seek(offset)
        yield spool.readline().decode()


def _settings(question: Question) -> dict[str, Any]:
    return {
        "question": as_text(question.instructions).strip() or question.type,
        "kind": {"choice": "one", "noul": "yes-no", "score": "score"}[question.type],
        "levels": tuple(question.criteria) if question.type == "score" else (),
        "text": (_STATE,),
    }


def _choices(question: Question) -> Iterator[str]:
    choices = logged_choices(question)
    # Sorted, as the order of a question's labels may differ from request to request.
    for label in sorted(choices) if question.type == "choice" else choices:
        yield json.dumps({"choice": choices[label], "description": as_text(question.criteria[label])}) + "\n"
