"""Answering Jev's requests with a trained model."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.errors import InputError, listing
from stoker.inputs.grids import column_key
from stoker.kit.jev import Answer, Question, Request
from stoker.recipes.decide.evaluation.assessment import unreachable
from stoker.recipes.decide.jev.matching import Match, Matcher
from stoker.recipes.decide.jev.states import as_text, has_decimal_comma, reads_numbers, row_of
from stoker.recipes.decide.predict import TASK_COLUMN, Predictor


@dataclass
class _Row:
    """One state for one task. Questions on several of its labels share it."""

    task: str
    cells: dict[str, Any]
    line: dict[str, Any] | None = None


class JevAnswerer:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._tasks = predictor, predictor._setup.tasks
        schemas = {name: task.schema for name, task in self._tasks.items()}
        self._matcher = Matcher(schemas)
        self._rows_name_tasks = all(column_key(c) != TASK_COLUMN for s in schemas.values() for c in s.columns)
        self._reads_numbers = reads_numbers(schemas.values())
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
        calls = defaultdict[Hashable, list[_Row]](list)
        for row in {id(row): row for _, row in found}.values():
            # The rows of one call share their states' encodings, whatever their tasks.
            alone = self._reads_numbers and has_decimal_comma(list(row.cells.values()))
            calls[id(row) if alone else None if self._rows_name_tasks else row.task].append(row)
        for rows in calls.values():
            records = [row.cells | ({TASK_COLUMN: row.task} if self._rows_name_tasks else {}) for row in rows]
            lines = self._predictor.predict(records, task=rows[0].task, max_error=max_error)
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
        # A matcher may be sure of a question that it misreads, and Jev's client would hide that it is new.
        if match.is_new_wording and (row.line["abstain"] or "unseen_question" in row.line):
            return self._matcher.untrained
        if not {*match.choices.values()} <= row.line["probabilities"].keys():
            return "The model reads one of these labels as the number of a choice. Use the choice's name."
        p = {label: row.line["probabilities"][choice] for label, choice in match.choices.items()}
        if self._tasks[match.task].schema.kind == "several":
            p = {"no": 1 - p["yes"], **p}
        total = sum(p.values())  # below 1 if the question does not offer the model's "none of these"
        return Answer(match.task, {label: own / total for label, own in p.items()}, row.line["abstain"])
