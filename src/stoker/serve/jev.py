"""Jev's routes, answered by the model alone."""

import functools
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response

from stoker.kit.jev import Answer, Answerer, Invalid, Request, read_request, written_answer
from stoker.serve.admission import parsed
from stoker.serve.batching import Batcher
from stoker.serve.replies import Unprocessable, reply


@dataclass(frozen=True)
class LocalJev:
    answerer: Answerer
    batcher: Batcher
    name: str
    release_date: str
    max_error: float | None
    max_questions: int

    async def models(self, headers: Headers) -> Response:
        own = {"name": self.name, "description": self.answerer.description, "release_date": self.release_date}
        return reply({"models": [own]}, headers=_identified())

    async def system_one(self, body: bytes, headers: Headers) -> Response:
        request = read_request(parsed(body, headers))
        answers = await self.answers(request, only_logged=False)
        if causes := [(("questions", name), own) for name, own in answers.items() if isinstance(own, str)]:
            raise Unprocessable(causes)
        return self.reply(request, {name: own for name, own in answers.items() if isinstance(own, Answer)})

    async def answers(self, request: Request, only_logged: bool) -> dict[str, Answer | str]:
        if len(request.questions) > self.max_questions:
            raise Invalid(f"The limit is {self.max_questions:,} questions (--max-rows).", "questions")
        run = functools.partial(self.answerer.answer, max_error=self.max_error, only_logged=only_logged)
        [answers] = await self.batcher.submit(("jev", only_logged), [request], run)
        return answers

    def reply(self, request: Request, answers: Mapping[str, Answer]) -> Response:
        usage = {"input_tokens": 0, "output_tokens": 0}  # what is billed
        content = {"model": self.name, "usage": usage, "answers": written_answers(request, answers)}
        return reply(content, headers=_identified())


def written_answers(request: Request, answers: Mapping[str, Answer]) -> dict[str, Any]:
    return {
        name: written_answer(request.questions[name], answer.probabilities) | {"abstain": answer.abstain}
        for name, answer in answers.items()
    }


def _identified() -> dict[str, str]:
    return {"x-typesafe-request-id": str(uuid.uuid4())}
