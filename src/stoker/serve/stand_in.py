"""Jev's routes before an upstream: the model answers what its bound allows, and the rest is forwarded."""

import contextlib
import random
import traceback
from typing import Any

import orjson
from starlette.datastructures import Headers
from starlette.responses import Response

from stoker.errors import InputError, Say
from stoker.kit.jev import Answer, Probabilities, Request, read_answer, read_request
from stoker.kit.jev_log import Log
from stoker.serve.admission import media_type, parsed
from stoker.serve.agreement import TaskRecord, disagreement, share
from stoker.serve.jev import LocalJev, written_answers
from stoker.serve.replies import Refusal, reply
from stoker.serve.settings import Settings
from stoker.serve.upstream import UPSTREAM_SECONDS, Upstream

_PATH = "/v1/systemone"
# Well within the 10 seconds of Jev's client, which can then still be given the model's own answers.
_SPOT_CHECK_SECONDS = 5


class StandIn:
    def __init__(self, local: LocalJev | None, settings: Settings, say: Say) -> None:
        self._local, self._say, self._spot_check = local, say, settings.spot_check
        self.upstream, self._log = Upstream(settings), Log(settings.log) if settings.log else None
        tasks = local.answerer.logged_tasks if local else []
        self._records = {task: TaskRecord(settings.max_error or 0) for task in tasks}
        self._chance = random.Random()
        self._requests = self._answered_locally = self._logged = self._not_logged = 0

    async def models(self, headers: Headers) -> Response:
        return await self.upstream.ask("/v1/models", headers)

    async def system_one(self, raw: bytes, headers: Headers) -> Response:
        body: Any = None if media_type(headers) == "multipart/form-data" else parsed(raw, headers)
        self._requests += 1
        try:
            request = read_request(body)
        except InputError:  # such as one with an image: the upstream is the judge
            return await self.upstream.ask(_PATH, headers, raw)
        answers = await self._model_answers(request)
        sure = {name: answer for name, answer in answers.items() if not answer.abstain}
        # The draw ignores the model's confidence, so that the log gains a fair sample to validate on.
        is_check = self._chance.random() < self._spot_check
        can_answer_all = len(sure) == len(request.questions)
        if can_answer_all and not is_check:
            return self._local_reply(request, sure)
        kept = {} if is_check else sure
        if kept:
            body = body | {"questions": {n: q for n, q in body["questions"].items() if n not in kept}}
            raw = orjson.dumps(body)
        seconds = _SPOT_CHECK_SECONDS if can_answer_all else UPSTREAM_SECONDS
        response = await self.upstream.ask(_PATH, headers, raw, seconds)
        if (content := _content_of(response)) is None:
            return self._local_reply(request, sure) if can_answer_all else _as_failure(response)
        found = {n: read_answer(request.questions[n], content["answers"].get(n)) for n in body["questions"]}
        theirs = {name: probabilities for name, probabilities in found.items() if probabilities}
        self._record(body, request, theirs, [] if is_check else [n for n in answers if n not in sure])
        for name in sure.keys() & theirs.keys():
            self._check(sure[name], theirs[name])
        if not kept:
            return response
        self._count_local(kept)
        merged = content["answers"] | written_answers(request, kept)
        content["answers"] = {name: merged[name] for name in request.questions if name in merged}
        return reply(content, headers={n: v for n, v in response.headers.items() if n.startswith("x-")})

    async def _model_answers(self, request: Request) -> dict[str, Answer]:
        """To the questions that have a task whose bound still stands."""
        found = {}
        try:
            found = await self._local.answers(request, only_logged=True) if self._local else {}
        except Exception as error:  # whatever stops the model, the upstream can still answer
            if not isinstance(error, InputError):
                self._say(traceback.format_exc())
        answers = {name: answer for name, answer in found.items() if isinstance(answer, Answer)}
        for answer in answers.values():
            self._records[answer.task].asked += 1
        return {name: own for name, own in answers.items() if not self._records[own.task].suspended}

    def _local_reply(self, request: Request, answers: dict[str, Answer]) -> Response:
        assert self._local is not None
        self._answered_locally += 1
        self._count_local(answers)
        return self._local.reply(request, answers)

    def _count_local(self, answers: dict[str, Answer]) -> None:
        for answer in answers.values():
            self._records[answer.task].local += 1

    def _check(self, ours: Answer, theirs: Probabilities) -> None:
        record = self._records[ours.task]
        was_suspended = record.suspended
        record.check(ours.probabilities, theirs)
        if record.suspended and not was_suspended:
            self._say(
                f"Task {ours.task}: the latest spot checks disagree with the upstream more often than "
                "--max-error allows, so its questions are forwarded from now on. Train again on a new log."
            )

    def _record(
        self, body: Any, request: Request, answers: dict[str, Probabilities], unsure: list[str]
    ) -> None:
        if self._log is None or not answers:
            return
        try:
            self._log.add(body, request, answers, unsure)
            self._logged += 1
        except OSError as error:  # the application matters more than the log
            if not self._not_logged:
                self._say(f"{self._log.path}: cannot write ({error.strerror}). Requests are still answered.")
            self._not_logged += 1

    def stats(self) -> dict[str, Any]:
        return {
            "requests": self._requests,
            "answered_locally": self._answered_locally,
            "coverage": share(self._answered_locally, self._requests),
            **disagreement(self._records.values()),
            "logged": self._logged,
            "not_logged": self._not_logged,
            "tasks": {task: record.as_json() for task, record in self._records.items()},
        }

    def report(self) -> str:
        stats = self.stats()
        parts = [f"{stats['requests']:,} requests", f"{stats['coverage'] or 0:.1%} answered locally"]
        if stats["spot_checks"]:
            parts.append(
                "{disagreed:,} of {spot_checks:,} spot checks disagreed ({disagreement:.1%}; "
                "95% interval {interval[0]:.1%} to {interval[1]:.1%})".format(**stats)
            )
        return "; ".join(parts + [f"{stats['logged']:,} logged"] * (self._log is not None))

    async def close(self) -> None:
        await self.upstream.close()
        if self._log is not None:
            self._log.close()


def _content_of(response: Response) -> dict[str, Any] | None:
    """None unless it is a success with answers."""
    with contextlib.suppress(orjson.JSONDecodeError):
        content = orjson.loads(response.body) if response.status_code == 200 else None
        if isinstance(content, dict) and isinstance(content.get("answers"), dict):
            return content
    return None


def _as_failure(response: Response) -> Response:
    if response.status_code >= 400:
        return response
    return Refusal(502, "The upstream's reply has no answers. Is --upstream a Jev API?").reply()
