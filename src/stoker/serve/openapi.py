"""The OpenAPI description of the routes, and a page that shows it. The page loads and runs nothing."""

from typing import Any

import jinja2
from starlette.responses import HTMLResponse, Response

from stoker.serve.predicting import Predicting
from stoker.version import __version__

Schema = dict[str, Any]

_ERRORS = {
    400: "The body is not valid JSON, gzip or zstd",
    401: "The key is missing or wrong",
    403: "A server without a key was called by a web page, or under another name than localhost",
    408: "The body came too slowly",
    413: "The body is too large, packed or unpacked",
    415: "The content type is not application/json, or the compression is unknown",
    422: "The model cannot answer this, or it has too many rows or levels of nesting",
    429: "Too many requests are in progress",
}
_TEXT, _NUMBER = {"type": "string"}, {"type": "number"}
_CONTENT = {"type": ["string", "object", "array"]}

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{{ info.title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em }
td, th { text-align: left; vertical-align: top; padding: .2em 1em .2em 0 } h2 { font-family: monospace }
</style>
<h1>{{ info.title }}</h1>
<p>For programs, the same is in <a href="openapi.json">openapi.json</a>.
{% for path, methods in paths.items() %}{% for method, route in methods.items() %}
<h2>{{ method | upper }} {{ path }}</h2>
<p>{{ route.summary }}.{% if route.security %} It needs <code>Authorization: Bearer KEY</code>.{% endif %}
{% if route.requestBody %}<table><tr><th>Field<th>Type<th>Meaning
{% for name, field in route.requestBody.content["application/json"].schema.properties.items() %}
<tr><td><code>{{ name }}</code><td>{{ type_of(field) }}<td>{{ field.description }}
{% endfor %}</table>{% endif %}
<table>{% for status, own in route.responses.items() %}<tr><td>{{ status }}<td>{{ own.description }}
{% endfor %}</table>
{% endfor %}{% endfor %}
"""


def description(predicting: Predicting | None, has_jev: bool, has_key: bool) -> Schema:
    security: list[Schema] = [{"key": []}] if has_key else []

    def route(summary: str, gives: str, answer: Schema, body: Schema | None = None) -> Schema:
        responses = {"200": {"description": gives, "content": {"application/json": {"schema": answer}}}}
        own: Schema = {"summary": summary, "security": security, "responses": responses}
        if body is None:
            return {"get": own}
        responses |= {str(status): {"description": cause} for status, cause in _ERRORS.items()}
        content = {"application/json": {"schema": body}}
        return {"post": own | {"requestBody": {"required": True, "content": content}}}

    paths = {"/health": route("Whether the server is ready", "It is", _object(status=_TEXT))}
    paths["/health"]["get"]["security"] = []
    if predicting:
        outputs = _object(outputs={"type": "array", "items": {"type": "object"}})
        paths["/predict"] = route("Predict", "outputs: the lines of predict", outputs, predicting.schema())
    if has_jev:
        summary = "Answer typed questions about one state, as TypeSafe's Jev API does"
        paths["/v1/systemone"] = route(summary, "model, usage, and answers by id", _answers(), _questions())
        listed = {"type": "array", "items": _object(name=_TEXT, description=_TEXT, release_date=_TEXT)}
        paths["/v1/models"] = route("List the models", "models", _object(models=listed))
    counts = "Replies by status; with an upstream, also the coverage and the disagreement"
    paths["/stats"] = route("Counts since the start", counts, {"type": "object"})
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stoker", "version": __version__},
        "paths": paths,
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _object(**fields: Schema) -> Schema:
    return {"type": "object", "properties": fields, "required": list(fields)}


def _questions() -> Schema:
    fields = {"type": {"enum": ["choice", "noul", "score"]}, "instructions": _CONTENT}
    question = _object(**fields, criteria={"type": ["object", "array"]}) | {"required": ["type"]}
    about = "By id: each has a type (choice, noul or score), instructions and criteria"
    return _object(
        model=_TEXT | {"description": "Any name"},
        state=_CONTENT | {"description": "What the questions are about"},
        questions={"type": "object", "additionalProperties": question, "description": about},
    )


def _answers() -> Schema:
    numbers = dict.fromkeys(("noul", "score", "confidence"), _NUMBER)
    by_label = dict.fromkeys(("probabilities", "legend"), {"type": "object"})  # noqa: RUF024
    answer = _object(type=_TEXT, choice=_TEXT, **numbers, **by_label, abstain={"type": "boolean"})
    answers = {"type": "object", "additionalProperties": answer | {"required": ["type"]}}
    return _object(model=_TEXT, usage={"type": "object"}, answers=answers)


def _type_of(field: Schema) -> str:
    if "anyOf" in field:
        return " or ".join(map(_type_of, field["anyOf"]))
    if field.get("items"):
        return f"array of ({_type_of(field['items'])})"
    kinds = [f'"{value}"' for value in field.get("enum", ())] or field.get("type", "any")
    return kinds if isinstance(kinds, str) else " or ".join(kinds)


def page(described: Schema) -> Response:
    html = jinja2.Template(_PAGE, autoescape=True).render(described, type_of=_type_of)
    return HTMLResponse(
        html, headers={"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'"}
    )
