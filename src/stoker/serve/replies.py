"""Replies in JSON. Errors have the shape of Jev's, which its client reads."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import orjson
from starlette.responses import Response

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_MOST_PROBLEMS = 10


class Refusal(Exception):
    """Ends a request with an error status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def detail(self) -> Any:
        usual = "api_usage_error" if self.status < 500 else "api_error"
        return {"error_type": _ERROR_TYPES.get(self.status, usual), "message": str(self)}

    def reply(self) -> Response:
        return reply({"detail": self.detail()}, self.status, _HEADERS.get(self.status))


class Unprocessable(Refusal):
    """Each problem is its place in the body, and a message."""

    def __init__(self, problems: Iterable[tuple[Sequence[str | int], str]]) -> None:
        super().__init__(422, "")
        self._problems = list(problems)[:_MOST_PROBLEMS]

    def detail(self) -> Any:
        return [{"loc": ["body", *at], "msg": text, "type": "value_error"} for at, text in self._problems]


def reply(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A number that is not finite becomes null."""
    body = orjson.dumps(content, default=str, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)
    return Response(body, status, headers, "application/json")
