"""Spans in a list, or highlighted for a terminal or a browser. The user's text stays text in all."""

import html
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

Answer = dict[str, Any]

_CONTEXT = 60
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_HEAD = """<!doctype html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Spans</title>
<style>
  :root { color-scheme: light dark }
  body { font: 17px/1.7 system-ui, sans-serif; max-width: 44em; margin: 2em auto; padding: 0 1em }
  h2 { font-size: 1em; border-bottom: 1px solid gray; margin-top: 2.5em }
  p { white-space: pre-wrap; overflow-wrap: anywhere }
  mark { background: #ffe28a; color: black; border-radius: 3px; padding: 0 2px }
  mark::after { content: " " attr(title); font-size: 0.7em; color: #5c4a00 }
</style>"""


def by_span(answer: Answer) -> Iterator[Answer]:
    """A line for each span, with its first target and some of the text around it."""
    origin: Answer = {key: answer[key] for key in ("row", "file", "id") if key in answer}
    text = answer["text"]
    for span in answer["spans"]:
        line = {**origin, **{key: span[key] for key in ("text", "label", "score", "start", "end")}}
        if "source" in span:
            line |= {key: span["source"][key] for key in ("line", "column")}
        if "targets" in span:
            [best, *_] = span["targets"] or [{"url": None, "score": None}]
            line |= {"target": best["url"], "target_score": best["score"]}
        yield line | {"context": text[max(0, span["start"] - _CONTEXT) : span["end"] + _CONTEXT]}


def _stretches(answer: Answer) -> Iterator[tuple[str, Answer | None]]:
    """The whole text in order, each stretch with the span or the existing link that it is."""
    at = 0
    for marked in sorted([*answer["spans"], *answer.get("links", ())], key=lambda marked: marked["start"]):
        yield answer["text"][at : marked["start"]], None
        yield answer["text"][marked["start"] : marked["end"]], marked
        at = marked["end"]
    yield answer["text"][at:], None


def _printable(text: object) -> str:
    return _CONTROL.sub("\ufffd", str(text).replace("\r\n", "\n").encode(errors="replace").decode())


def _note(span: Answer) -> str:
    first = (f" → {target['url']} {target['score']:.2f}" for target in span.get("targets", ())[:1])
    return f"{span['label']} {span['score']:.2f}{''.join(first)}"


def for_terminal(answers: Iterable[Answer], to_file: bool) -> Iterator[str]:
    coloured = sys.stdout.isatty() and not to_file and not os.environ.get("NO_COLOR")

    def styled(code: str, text: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if coloured else text

    def shown(text: str, marked: Answer | None) -> str:
        if marked is None or "label" not in marked:
            return text if marked is None else styled("4", text)
        note = f"{{{_printable(_note(marked))}}}"
        return (styled("30;43", text) if coloured else f"[{text}]") + styled("2", note)

    for answer in answers:
        yield styled("1", f"== {_printable(answer['id'])}")
        yield "".join(shown(_printable(text), marked) for text, marked in _stretches(answer)) + "\n"


def as_html(answers: Iterable[Answer]) -> Iterator[str]:
    def safe(text: object) -> str:
        return html.escape(_printable(text))

    def shown(text: str, marked: Answer | None) -> str:
        if marked is None or "label" not in marked:
            return text if marked is None else f"<u>{text}</u>"
        return f'<mark title="{safe(_note(marked))}">{text}</mark>'

    yield _HEAD
    for answer in answers:
        yield f"<h2>{safe(answer['id'])}</h2>"
        yield f'<p dir="auto">{"".join(shown(safe(text), marked) for text, marked in _stretches(answer))}</p>'
