"""`POST /predict`: a request's inputs and options, checked and given to the model."""

import dataclasses
import functools
from types import GenericAlias
from typing import Any

import orjson
from pydantic import ConfigDict, TypeAdapter, ValidationError

from stoker.errors import suggest
from stoker.kit.spec import Service
from stoker.serve.batching import Batcher
from stoker.serve.replies import Unprocessable
from stoker.serve.settings import Settings


@dataclasses.dataclass(frozen=True)
class _NoOptions:
    pass


class Predicting:
    def __init__(self, service: Service, settings: Settings, batcher: Batcher) -> None:
        self._service, self._batcher = service, batcher
        self._max_rows = settings.max_rows or service.max_rows
        self._defaults = {} if settings.max_error is None else {"max_error": settings.max_error}
        options: Any = service.options or _NoOptions
        self._names = [field.name for field in dataclasses.fields(options)]
        # Within another type, a plain dataclass takes that one's configuration.
        self._options = TypeAdapter[Any](options | None, config=ConfigDict(use_attribute_docstrings=True))
        inputs: Any = GenericAlias(list, service.input)
        self._inputs = TypeAdapter[Any](inputs)

    def schema(self) -> dict[str, Any]:
        """The body's JSON Schema."""
        inputs = self._inputs.json_schema() | {"maxItems": self._max_rows}
        [options] = self._options.json_schema()["$defs"].values()
        fields = {"inputs": inputs, **options["properties"]}
        return {"type": "object", "properties": fields, "required": ["inputs"], "additionalProperties": False}

    async def outputs(self, body: Any) -> list[Any]:
        if not isinstance(body, dict) or not isinstance(inputs := body.pop("inputs", None), list):
            raise Unprocessable([(["inputs"], 'Send an object with a list of "inputs", even of one.')])
        if len(inputs) > self._max_rows:
            raise Unprocessable([(["inputs"], f"The limit is {self._max_rows:,} inputs (--max-rows).")])
        for name in body.keys() - self._names:
            known = suggest(name[:100], self._names) if self._names else "This model takes none."
            raise Unprocessable([([name], f"There is no such option. {known}")])
        options = self._defaults | {name: value for name, value in body.items() if value is not None}
        spelt = orjson.dumps(options, option=orjson.OPT_SORT_KEYS)
        _require(functools.partial(self._options.validate_json, spelt, strict=True))
        _require(functools.partial(self._inputs.validate_python, inputs, strict=True), "inputs")
        key, rows = self._service.batchable(inputs) or (None, inputs)
        run = functools.partial(self._service.predict, **options)
        return await self._batcher.submit(None if key is None else (key, spelt), rows, run)


def _require(validate: Any, *place: str) -> None:
    try:
        validate()
    except ValidationError as error:
        found = error.errors(include_url=False, include_context=False, include_input=False)
        raise Unprocessable(([*place, *own["loc"]], own["msg"]) for own in found) from None
