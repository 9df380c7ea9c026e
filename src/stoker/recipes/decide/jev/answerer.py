"""Answering Jev's requests with a trained model."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stoker.errors import InputError, listing
from stoker.kit.jev import Answer, Question, Request
from stoker.recipes.decide.evaluation.assessment import unreachable
from stoker.recipes.decide.jev.matching import Match, Matcher
from stoker.recipes.decide.jev.states import as_text, batch_key, row_of
from stoker.recipes.decide.model.network import Decider
from stoker.recipes.decide.predict import Predictor


@dataclass
class _Row:
    """One state for one task. Questions on several of its labels share it."""

    task: str
    cells: dict[str, Any]
    line: dict[str, Any] | None = None


class JevAnswerer:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._tasks = predictor, predictor._setup.tasks
        self._matcher = Matcher({name: task.schema for name, task in self._tasks.items()})
        self.description, self.logged_tasks = self._matcher.description, self._matcher.logged_tasks

    def notes(self, max_error: float | None) -> list[str]:
        bounds = {name: max_error or task.policy.max_error for name, task in self._tasks.items()}
        causes = {n: unreachable(self._tasks[n].policy, bound) for n, bound in bounds.items() if bound}
        return [f"Task {name}: {cause}" for name, cause in causes.items() if cause]

    def answer(
        self, requests: Sequence[Request], max_error: float | None, only_logged: bool
    ) -> list[dict[str, Answer | str]]:
        planned = [self._plan(request, only_logged) for request in requests]
        found = (own for plan in planned for own in plan.values() if not isinstance(own, str))
        groups = defaultdict[tuple[str, Hashable], list[_Row]](list)
        for row in {id(row): row for _, row in found}.values():
            schema = self._tasks[row.task].schema
            key = batch_key([row.cells], bool(schema.numeric or schema.grid))
            groups[row.task, id(row) if key is None else key].append(row)
        with _encoding_once(self._predictor._model):
            for (task, _), rows in groups.items():
                lines = self._predictor.predict([row.cells for row in rows], task=task, max_error=max_error)
                for row, line in zip(rows, lines, strict=True):
                    row.line = line
        return [
            {name: own if isinstance(own, str) else self._answer(*own) for name, own in plan.items()}
            for plan in planned
        ]

    def _plan(self, request: Request, only_logged: bool) -> dict[str, tuple[Match, _Row] | str]:
        plan, states, rows = dict[str, tuple[Match, _Row] | str](), dict[str, Any](), dict[str, _Row]()
        for name, question in request.questions.items():
            try:
                match = self._match(request, question, only_logged, states)
            except InputError as error:
                plan[name] = str(error)
            else:
                row = _Row(match.task, states[match.task] | match.fields)
                plan[name] = match, rows.setdefault(repr((match.task, match.fields)), row)
        return plan

    def _match(
        self, request: Request, question: Question, only_logged: bool, states: dict[str, Any]
    ) -> Match:
        """The one task that knows the question and can read the state. Adds its cells to `states`."""
        matches = self._matcher.match(question, request.model, only_logged)
        for task in (match.task for match in matches if match.task not in states):
            schema = self._tasks[task].schema
            try:
                state = as_text(request.state) if task in self.logged_tasks else request.state
                states[task] = row_of(state, schema)
            except InputError as error:
                states[task] = str(error)
        fitting = [match for match in matches if not isinstance(states[match.task], str)]
        if len(fitting) > 1:
            tasks = listing(match.task for match in fitting)
            raise InputError(f'The tasks {tasks} all fit this question. Use /predict, with a "task".')
        if not fitting:
            raise InputError(states[matches[0].task])
        return fitting[0]

    def _answer(self, match: Match, row: _Row) -> Answer | str:
        assert row.line is not None
        if match.is_new_wording and row.line["abstain"]:
            return self._matcher.untrained
        p = {label: row.line["probabilities"][choice] for label, choice in match.choices.items()}
        if self._tasks[match.task].schema.kind == "several":
            p = {"no": 1 - p["yes"], **p}
        total = sum(p.values())  # below 1 if the question does not offer the model's "none of these"
        return Answer(match.task, {label: own / total for label, own in p.items()}, row.line["abstain"])


@contextlib.contextmanager
def _encoding_once(model: Decider) -> Iterator[None]:
    """Tasks share the encoder, so a text that one has read need not be encoded for the next."""
    encode, known = model.encode, dict[str, Tensor]()

    def remembering(texts: Sequence[str]) -> Tensor:
        if new := [text for text in texts if text not in known]:
            known.update(zip(new, encode(new), strict=True))
        return torch.stack([known[text] for text in texts])

    vars(model)["encode"] = remembering
    try:
        yield
    finally:
        del vars(model)["encode"]
