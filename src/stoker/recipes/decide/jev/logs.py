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

from stoker.errors import InputError, warn
from stoker.inputs.cache import key_of
from stoker.inputs.names import folded
from stoker.kit.holdout import hold_out
from stoker.kit.jev import Question
from stoker.kit.jev_log import read_log
from stoker.recipes.decide.data.values import text_value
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


@dataclass
class _Asked:
    """Where one question's rows lie in the spool."""

    question: Question | None = None
    """Kept once it recurs, as a log may have a new question in every line."""
    offsets: "array[int]" = field(default_factory=lambda: array("q"))
    random: "array[int]" = field(default_factory=lambda: array("q"))
    """Those of the offsets whose rows are a random sample of the requests."""
    keys: "array[int]" = field(default_factory=lambda: array("q"))
    """Of those rows."""
    likeliest: set[str] = field(default_factory=set)


@contextlib.contextmanager
def logged_tasks(logs: Mapping[str, Path]) -> Iterator[dict[str, LoggedTask]]:
    """`logs` has "data", and perhaps "val" and "test". The tasks' lines can be read until the exit."""
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as spool:
        found = {split: _spooled(path, spool) for split, path in logs.items()}
        tasks = {}
        for name, asked in _learnable(logs["data"], found.pop("data")).items():
            assert asked.question is not None
            rows = {split: own[name].random for split, own in found.items() if own[name].random}
            if "val" not in rows:
                rows["val"] = _validation(asked)
            held = set(rows["val"])
            rows["data"] = array("q", (offset for offset in asked.offsets if offset not in held))
            files = {split: _lines(spool, offsets) for split, offsets in rows.items()}
            tasks[name] = _task(asked.question, len(asked.offsets), files)
        yield tasks


def _spooled(path: Path, spool: IO[bytes]) -> defaultdict[str, _Asked]:
    found = defaultdict[str, _Asked](_Asked)
    for entry in read_log(path, warn):
        state = as_text(entry.request.state)
        for name, p in entry.answers.items() if text_value(state.strip()) else ():
            question = entry.request.questions[name]
            asked, choices = found[logged_name(question, entry.request.model)], logged_choices(question)
            asked.offsets.append(spool.tell())
            if name not in entry.unsure:
                asked.random.append(spool.tell())
                asked.keys.append(key_of(f"{entry.line} {state}"))
            if len(asked.offsets) == _LEAST_ROWS:
                asked.question = question
            asked.likeliest.add(max(p, key=p.__getitem__))
            row = {_STATE: state, "label": {choices[label]: share for label, share in p.items()}}
            spool.write(json.dumps(row).encode() + b"\n")
    return found


def _learnable(path: Path, found: Mapping[str, _Asked]) -> dict[str, _Asked]:
    kept, left_out = dict[str, _Asked](), Counter[str]()
    for name, asked in sorted(found.items(), key=lambda item: -len(item[1].offsets)):
        if asked.question is None or len(asked.random) < _LEAST_ROWS:
            left_out[f"were asked fewer than {_LEAST_ROWS} times, apart from the model's unsure cases"] += 1
        elif len(asked.likeliest) < 2:
            left_out["always had the same answer"] += 1
        elif len({*map(folded, logged_choices(asked.question).values())} - {""}) < len(
            asked.question.criteria
        ):
            left_out["have a blank label, or labels that differ only in case or spaces"] += 1
        elif len(kept) == _MOST_TASKS:
            left_out[f"are not among the {_MOST_TASKS} most frequent"] += 1
        else:
            kept[name] = asked
    causes = "; ".join(f"{count:,} questions {cause}" for cause, count in left_out.items())
    if not kept:
        raise InputError(f"{path} has no question to learn: {causes or 'it has no answer'}. Record more.")
    if left_out:
        warn(f"{path}: {causes}. They get no task, and a stand-in forwards them.")
    return dict(sorted(kept.items()))


def _validation(asked: _Asked) -> "array[int]":
    """A random sample of the requests, which the rows that an earlier model was unsure of are not."""
    fraction = min(0.5, _HELD_OUT * len(asked.offsets) / len(asked.random))
    return array("q", np.array(asked.random)[hold_out(np.array(asked.keys), fraction=fraction)].tolist())


def _lines(spool: IO[bytes], offsets: "array[int]") -> Iterator[str]:
    for offset in offsets:
        spool.seek(offset)
        yield spool.readline().decode()


def _task(question: Question, rows: int, files: dict[str, Iterator[str]]) -> LoggedTask:
    choices = logged_choices(question)
    settings = {
        "question": as_text(question.instructions).strip() or question.type,
        "kind": {"choice": "one", "noul": "yes-no", "score": "score"}[question.type],
        "levels": tuple(choices) if question.type == "score" else (),
        "text": (_STATE,),
        "weight": float(rows),
    }
    # Sorted, as the order of a question's labels may differ from request to request.
    labels = sorted(choices) if question.type == "choice" else choices
    listed = ({"choice": choices[own], "description": as_text(question.criteria[own])} for own in labels)
    return LoggedTask(settings, files | {"choices": (json.dumps(row) + "\n" for row in listed)})
