"""The wire format of TypeSafe's Jev API: typed questions about one state, answered with probabilities.

The server speaks it, and a recipe takes part through an `Answerer`.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from stoker.errors import InputError
from stoker.runs.files import digest_of

Probabilities = dict[str, float]
"""By label, in the order of the question's `criteria`."""

_CONTENT = (str, dict, list)
_OUTCOMES = {"no": "false", "yes": "true"}


class Invalid(InputError):
    """A field of a request is missing or has the wrong shape."""

    def __init__(self, message: str, *place: str) -> None:
        super().__init__(message)
        self.place = place


@dataclass(frozen=True)
class Question:
    type: str
    """choice, noul or score."""
    instructions: Any
    criteria: dict[str, Any]
    """Each label's description, or None. A noul's labels are no and yes, and a score's 0, 1 and so on."""

    @functools.cached_property
    def digest(self) -> str:
        """Equal for questions that differ only in the order of keys. Stored models hold these."""
        return digest_of([self.type, self.instructions, self.criteria])


@dataclass(frozen=True)
class Request:
    model: str
    state: Any
    questions: dict[str, Question]


@dataclass(frozen=True)
class Answer:
    task: str
    probabilities: Probabilities
    abstain: bool


class Answerer(Protocol):
    description: str
    """The questions that the model knows, in words."""
    logged_tasks: list[str]
    """The tasks that learned from a log, so that their error is their disagreement with the upstream."""

    def notes(self, max_error: float | None) -> list[str]:
        """On the tasks that cannot meet `max_error`."""

    def answer(
        self, requests: Sequence[Request], max_error: float | None, only_logged: bool
    ) -> list[dict[str, Answer | str]]:
        """For each request and question id, the answer or the reason why there is none."""


def read_request(body: Any) -> Request:
    _require_fields(body, ("model", "state", "questions"))
    if not isinstance(body.get("model"), str):
        raise Invalid("Give a model's name, as text.", "model")
    if not isinstance(body.get("state"), _CONTENT):
        raise Invalid("Give a state: text, an object or an array.", "state")
    if not (isinstance(questions := body.get("questions"), dict) and questions):
        raise Invalid("Give an object with at least one question, by its id.", "questions")
    read = {name: _read_question(question, "questions", name) for name, question in questions.items()}
    return Request(body["model"], body["state"], read)


def _require_fields(value: Any, known: Sequence[str], *place: str) -> None:
    """An unknown field, such as an image, may change what is asked."""
    if not isinstance(value, dict):
        raise Invalid(f"Give an object with the fields {', '.join(known)}.", *place)
    for name in (name for name in value if name not in known and value[name] is not None):
        raise Invalid(f"This field is not supported. Known: {', '.join(known)}.", *place, name)


def _read_question(question: Any, *place: str) -> Question:
    _require_fields(question, ("type", "instructions", "criteria"), *place)
    kind, instructions, criteria = map(question.get, ("type", "instructions", "criteria"))
    if kind not in ("choice", "noul", "score"):
        raise Invalid("The type must be choice, noul or score.", *place, "type")
    if kind == "noul":
        _require_fields({} if criteria is None else criteria, ("true", "false"), *place, "criteria")
        criteria = {label: (criteria or {}).get(outcome) for label, outcome in _OUTCOMES.items()}
    elif not (criteria and isinstance(criteria, dict if kind == "choice" else list)):
        wanted = "an object from labels to descriptions" if kind == "choice" else "an array of levels"
        raise Invalid(f"A {kind} needs {wanted}.", *place, "criteria")
    elif kind == "score":
        criteria = {str(level): content for level, content in enumerate(criteria)}
    for field, contents in (("instructions", [instructions]), ("criteria", criteria.values())):
        if not all(content is None or isinstance(content, _CONTENT) for content in contents):
            raise Invalid("Give text, an object or an array.", *place, field)
    return Question(kind, instructions, criteria)


def read_answer(question: Question, answer: Any) -> Probabilities | None:
    """None unless it is a well-formed answer to this question."""
    if not isinstance(answer, dict) or answer.get("type") != question.type:
        return None
    given = {"yes": answer.get("noul")} if question.type == "noul" else answer.get("probabilities")
    if not (isinstance(given, dict) and given.keys() <= question.criteria.keys()):
        return None
    if not all(type(p) in (int, float) and 0 <= p <= 1 for p in given.values()):
        return None
    if question.type == "noul":
        given["no"] = 1 - given["yes"]
    total = sum(given.values())  # they may be rounded
    return {label: given.get(label, 0) / total for label in question.criteria} if total else None


def written_answer(question: Question, probabilities: Probabilities) -> dict[str, Any]:
    """With the vendor's formulas for the confidence."""
    if question.type == "noul":
        return {"type": "noul", "noul": probabilities["yes"]}
    labels, p = list(probabilities), list(probabilities.values())
    count, top = len(p), p.index(max(p))
    if question.type == "choice":
        own: dict[str, Any] = {"choice": labels[top]}
        doubt, uniform_doubt = 1 - p[top], 1 - 1 / count
    else:
        own = {"score": sum(level * share for level, share in enumerate(p)), "legend": question.criteria}
        doubt = sum(abs(level - top) * share for level, share in enumerate(p))
        uniform_doubt = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    confidence = max(0.0, 1 - doubt / uniform_doubt) if count > 1 else 1.0
    return {"type": question.type, **own, "confidence": confidence, "probabilities": probabilities}
