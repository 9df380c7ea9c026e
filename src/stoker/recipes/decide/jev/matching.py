"""Which task answers a question, if any does."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stoker.errors import InputError, listing
from stoker.inputs.names import folded
from stoker.inputs.tables import cell_text
from stoker.kit.jev import Question
from stoker.recipes.decide.data.examples import is_trained_question, question_key, same_question
from stoker.recipes.decide.data.schema import CHOICES_COLUMN, QUESTION_COLUMN, Schema, choice_text
from stoker.recipes.decide.jev.states import as_text
from stoker.runs.files import digest_of

_LOGGED = re.compile(r".*-(?P<question>[0-9a-f]{16})-(?P<model>[0-9a-f]{4})")
_TYPES = {"one": "choice", "yes-no": "noul", "several": "noul", "score": "score"}


@dataclass(frozen=True)
class Match:
    task: str
    choices: dict[str, str]
    """The model's name for each of the question's labels. A `several` task has one only for yes."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The row's own question and choices."""
    is_new_wording: bool = False


def logged_name(question: Question, model: str) -> str:
    """The name of a log's task, which tells exactly what was asked, and of which of the upstream's models."""
    words = re.findall(r"[a-z0-9]+", as_text(question.instructions)[:100].lower())[:4] or [question.type]
    return f"{'_'.join(words)[:40]}-{question.digest}-{digest_of(model)[:4]}"


def logged_choices(question: Question) -> dict[str, str]:
    return {label: cell_text(label) for label in question.criteria}


class Matcher:
    def __init__(self, schemas: Mapping[str, Schema]) -> None:
        logged = {name: found for name in schemas if (found := _LOGGED.fullmatch(name))}
        self.logged_tasks = list(logged)
        self._by_question = {found["question"]: name for name, found in logged.items()}
        self._schemas = schemas
        self._others = {name: _Task(name, s) for name, s in schemas.items() if name not in logged}

    @property
    def description(self) -> str:
        known = (
            f'each label of "{s.question}" as a noul'
            if s.kind == "several"
            else f"the {_TYPES[s.kind]} questions of its training rows"
            if s.rows_ask
            else f'the {_TYPES[s.kind]} "{s.question[:200]}"' + " as it was logged" * (n not in self._others)
            for n, s in self._schemas.items()
        )
        return f"This model answers {listing(known, 20)}."

    def match(self, question: Question, model: str, only_logged: bool) -> list[Match]:
        """Every task that was trained for the question. Raises if there is none."""
        if (name := logged_name(question, model)) not in self._schemas:
            name = "" if only_logged else self._by_question.get(question.digest, "")
        if name:
            return [Match(name, logged_choices(question))]
        wording = as_text(question.instructions).strip()
        tasks = [task for task in self._others.values() if task.type == question.type and not only_logged]
        known = [task for task in tasks if task.knows(wording, question)]
        matches, causes = [], []
        # Only a task whose rows had their own questions may have learned to read a new one.
        for task in known or [t for t in tasks if t.schema.rows_ask and t.schema.text and wording]:
            try:
                matches.append(task.match(wording, question, is_new_wording=not known))
            except InputError as error:
                causes.append(str(error))
        if not matches:
            raise InputError(causes[0] if causes else self.untrained)
        return matches

    @property
    def untrained(self) -> str:
        return f"The model was not trained for this question. {self.description}"


class _Task:
    """A task that learned from a table, and so knows a question by its wording and its choices by name."""

    def __init__(self, name: str, schema: Schema) -> None:
        self.name, self.schema, self.type = name, schema, _TYPES[schema.kind]
        self._by_label = {folded(choice): choice for choice in schema.label_ids}
        self._by_wording = {
            question_key(words): choice
            for choice in schema.choices
            for words in (choice_text(choice), schema.descriptions.get(choice, choice), choice)
        }

    def knows(self, wording: str, question: Question) -> bool:
        if self.schema.kind == "several":
            return question_key(wording) in self._by_wording
        if wording or self.schema.rows_ask or question.type == "noul":
            return bool(wording) and is_trained_question(wording, self.schema)
        # Without instructions, the labels or levels have to say it all.
        labels = {self._choice(label) for label in question.criteria}
        return question.type == "score" or labels >= {*self.schema.choices}

    def match(self, wording: str, question: Question, is_new_wording: bool) -> Match:
        schema, fields = self.schema, dict[str, Any]()
        if schema.kind == "several":
            if is_new_wording or schema.question_column == "required":
                raise InputError(f"Ask for one of the labels {listing(schema.choices, 20)}, by its name.")
            return Match(self.name, {"yes": self._by_wording[question_key(wording)]})
        if schema.rows_ask and not same_question(wording, schema.question):
            fields[QUESTION_COLUMN] = wording
        if schema.kind == "score":
            return Match(self.name, self._levels(question), fields, is_new_wording)
        choices = {label: self._choice(label) for label in question.criteria}
        described = {choices[label]: cell_text(as_text(own)) for label, own in question.criteria.items()}
        if len(described) < len(choices) or "" in described:
            raise InputError("The labels must differ in more than case and spaces, and none may be blank.")
        for choice, description in described.items():
            self._require_known(choice, description)
        if described.keys() != schema.label_ids.keys():
            if not schema.reads_offers:
                raise InputError(f"Offer all the choices of training: {listing(schema.label_ids, 20)}.")
            fields[CHOICES_COLUMN] = described
        return Match(self.name, choices, fields, is_new_wording)

    def _choice(self, label: str) -> str:
        name = cell_text(label)
        return name if name in self.schema.label_ids else self._by_label.get(folded(name), name)

    def _require_known(self, choice: str, description: str) -> None:
        schema = self.schema
        if choice not in schema.label_ids and (schema.closed or not schema.takes_new_choices):
            raise InputError(
                f'The model was not trained for the choice "{choice[:80]}". '
                f"Its choices are {listing(schema.label_ids, 20)}."
            )
        trained = schema.descriptions.get(choice)
        if description and trained and not same_question(description, trained):
            raise InputError(f'In training, "{choice}" meant "{trained[:200]}". Describe it so, or as null.')

    def _levels(self, question: Question) -> dict[str, str]:
        wordings = (question_key(as_text(content)) for content in question.criteria.values())
        if list(map(self._by_wording.get, wordings)) != self.schema.choices:
            raise InputError(f"The levels must be those of training: {listing(self.schema.choices, 20)}.")
        return dict(zip(question.criteria, self.schema.choices, strict=True))
