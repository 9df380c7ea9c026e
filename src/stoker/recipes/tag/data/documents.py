"""A text with its spans, whatever file it came from."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from stoker.errors import InputError
from stoker.inputs.names import folded
from stoker.inputs.tables import cell_text
from stoker.recipes.tag.data.portable.units import UNSPACED

IGNORED = -100
LINK = "link"
_SPAN_KEYS, _TAG_KEYS = ("spans", "entities", "label", "labels"), ("tags", "ner_tags")
LABELLING_KEYS = _SPAN_KEYS + _TAG_KEYS
_PREFIX = regex.compile(r"([BIESLUMbi][-_]|[eslum]-).")
_LABEL_KEYS = ("label", "labels", "type", "tag", "entity", "entity_group")
_INSIDE_A_WORD = regex.compile(r"(?<=[\p{L}\p{N}]\p{M}{0,3})[\p{L}\p{N}]")
_SPELT_OUT = regex.compile(rf"[ {UNSPACED}\p{{Hangul}}]")


class Span(NamedTuple):
    start: int
    end: int
    label: str


class Page(NamedTuple):
    """What an article has beside its prose, as in `Prose`."""

    file: str = ""
    """Its path within the folder or the archive that was read."""
    title: str = ""
    address: str = ""
    slug: str = ""
    date: str = ""
    addresses: Sequence[str] = ()
    """Of each span."""
    code: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class Document:
    id: Any
    place: str
    """Its file and line, for messages."""
    text: str
    spans: list[Span]
    """In order, and not overlapping."""
    article: str | None = None
    """Documents of one article stay together in splits and in the bootstrap. By default, equal texts do."""
    words: list[tuple[int, int]] | None = None
    """Where the file gives its own tokens."""
    ids: list[int] | None = None
    """Of a pre-tokenised window. It has no text, and its words and spans count tokens."""
    is_article: bool = False
    """No span crosses from one of its paragraphs to the next."""
    row: tuple[str, int] | None = None
    """For predictions: its file, and its number among that file's rows or sentences."""
    page: Page | None = None

    def size(self) -> int:
        """Its approximate size in characters, plus a fixed overhead, for chunking."""
        return 100 + len(self.text) + 4 * len(self.ids or ())


def spans_of_tags(tags: Sequence[str], words: Sequence[tuple[int, int]]) -> list[Span]:
    """Reads BIO, IOB1, BIOES and BILOU. A tag with no such prefix is inside its label."""
    spans: list[Span] = []
    open_label = None
    for tag, (start, end) in zip(tags, words, strict=True):
        if is_outside(tag := tag.strip()):
            open_label = None
            continue
        role, label = (tag[0].upper(), tag[2:] or "span") if is_tag(tag) else ("I", tag)
        goes_on = folded(label) == open_label and role in "IELM"
        spans.append(Span(spans.pop().start if goes_on else start, end, label))
        open_label = None if role in "ELSU" else folded(label)
    return spans


def is_outside(tag: str) -> bool:
    return tag in ("O", "o", "")


def is_tag(tag: str) -> bool:
    return tag in ("O", "o", "B", "I") or bool(_PREFIX.match(tag))


def joined(document: Document) -> Document:
    """Rejoin the text of a Chinese, Japanese or Korean dataset that has one token per character."""
    text, words = document.text, document.words
    if (
        not words
        or document.ids is not None
        or len(text) != 2 * len(words) - 1
        or not _SPELT_OUT.search(text[::2])
    ):
        return document
    spans = (Span(start // 2, (end + 1) // 2, label) for start, end, label in document.spans)
    running = text[::2]
    kept = [_trimmed(span, running) for span in spans if running[span.start : span.end].strip()]
    return dataclasses.replace(document, text=running, spans=kept, words=None)


def spans_inside_words(document: Document) -> int:
    """How many begin or end between two letters."""
    text, spans = (whole := joined(document)).text, whole.spans
    return sum(any(_INSIDE_A_WORD.match(text, edge) for edge in span[:2]) for span in spans if text)


def _trimmed(span: Span, text: str) -> Span:
    covered = text[span.start : span.end]
    return Span(span.end - len(covered.lstrip()), span.start + len(covered.rstrip()), span.label)


def from_tokens(
    id_: Any, place: str, tokens: Sequence[str], tags: Sequence[str], article: str | None
) -> Document:
    starts = itertools.accumulate((len(token) + 1 for token in tokens), initial=0)
    words = [(start, start + len(token)) for start, token in zip(starts, tokens, strict=False)]
    return Document(id_, place, " ".join(tokens), spans_of_tags(tags, words), article, words)


def from_record(
    record: Mapping[str, Any], number: int, place: str, label_names: Sequence[str], labelled: bool
) -> Document:
    """A text with spans, tokens with tags, or a pre-tokenised window."""
    fields = {str(key).strip().lower(): value for key, value in record.items()}
    id_, article = fields.get("id", number), None if fields.get("id") is None else f"id {fields['id']}"
    if "input_ids" in fields:
        return _window(fields, id_, place, label_names, labelled, article)
    span_key = next((name for name in _SPAN_KEYS if name in fields), None)
    only_tags = labelled and fields.keys() & _TAG_KEYS and not isinstance(fields.get(span_key or ""), list)
    if "tokens" in fields and ("text" not in fields or only_tags):
        tokens = _list_of(str, fields, "tokens", place)
        name = next((name for name in _TAG_KEYS if name in fields), "labels")
        tags = _tags(fields, name, len(tokens), place, label_names) if labelled else ["O"] * len(tokens)
        return from_tokens(id_, place, [token or " " for token in tokens], [t or "O" for t in tags], article)
    text = fields.get("text")
    if isinstance(text, list | tuple | dict) or (fields and "text" not in fields):
        raise InputError(f'{place}: a row needs "text", "tokens" or "input_ids", and this has no such text.')
    text = text if isinstance(text, str) else cell_text(text)
    if not labelled:
        return Document(id_, place, text, [], article)
    if span_key is None or not isinstance(fields[span_key] or [], list):
        raise InputError(f'{place}: there is no list of "spans". For a text without any, write "spans": [].')
    spans = sorted({_span(item, text, place) for item in fields[span_key] or []})
    for one, other in itertools.pairwise(spans):
        if other.start < one.end:
            raise InputError(
                f"{place}: the spans {one.start}-{one.end} and {other.start}-{other.end} overlap. Keep one."
            )
    return Document(id_, place, text, spans, article)


def _span(item: Any, text: str, place: str) -> Span:
    fields = dict(zip(Span._fields, item, strict=False)) if isinstance(item, list) else item
    start, end = (
        _whole(fields.get(key, fields.get(f"{key}_offset"))) if isinstance(fields, dict) else None
        for key in ("start", "end")
    )
    if not isinstance(start, int) or not isinstance(end, int):
        raise InputError(
            f'{place}: write a span as {{"start": 0, "end": 5, "label": "..."}}, not {str(item)[:60]}.'
        )
    advice = "Offsets count Unicode characters from 0, and the end is not included."
    if not 0 <= start < end <= len(text) or text[start:end].isspace():
        raise InputError(
            f"{place}: the span {start}-{end} is empty or not within {len(text)} characters. {advice}"
        )
    covered = text[start:end]
    if fields.get("text") not in (None, covered):
        raise InputError(
            f'{place}: the span {start}-{end} is "{covered[:40]}", not "{str(fields["text"])[:40]}". {advice}'
        )
    given = next((fields[key] for key in _LABEL_KEYS if fields.get(key) not in (None, "", [])), "span")
    label = str(given[0] if isinstance(given, list) else given)
    return _trimmed(Span(start, end, label), text)


def _whole(value: Any) -> Any:
    """A whole number as a data frame or a spreadsheet may write it: 5.0, or "5"."""
    spelt = str(value).removesuffix(".0")
    return int(spelt) if spelt.removeprefix("-").isdecimal() and len(spelt) < 20 else value


def _window(
    fields: Mapping[str, Any], id_: Any, place: str, names: Sequence[str], labelled: bool, article: str | None
) -> Document:
    ids = _list_of(int, fields, "input_ids", place)
    mask = (
        _list_of(int, fields, "attention_mask", place, len(ids))
        if "attention_mask" in fields
        else [1] * len(ids)
    )
    kept = [at for at, real in enumerate(mask) if real]
    if not labelled and "labels" not in fields:
        return Document(id_, place, "", [], article, ids=[ids[at] for at in kept])
    tags = _tags(fields, "labels", len(ids), place, names)
    scored = {number: tag for number, at in enumerate(kept) if (tag := tags[at]) is not None}
    words = [(number, number + 1) for number in scored]
    spans = spans_of_tags(list(scored.values()), words) if labelled else []
    return Document(id_, place, "", spans, article, words, [ids[at] for at in kept])


def _tags(
    fields: Mapping[str, Any], name: str, count: int, place: str, names: Sequence[str]
) -> list[str | None]:
    """None where ignored."""
    tags: list[str | None] = []
    for value in map(_whole, _list_of(int | float | str, fields, name, place, count)):
        if isinstance(value, str) or value == IGNORED:
            tags.append(value if isinstance(value, str) else None)
        elif not isinstance(value, int) or value < 0 or value >= len(names) > 0:
            known = f"one of the {len(names)} --label-names" if names else "0 or more"
            raise InputError(f"{place}: the label {value} is neither {known} nor {IGNORED}. Fix it.")
        elif name == "ner_tags" and value > 1 and not names:
            raise InputError(
                f"{place}: the tag {value} has no name. Pass them all, as in --label-names O B-PER I-PER."
            )
        else:
            tags.append(names[value] if names else str(value or "O"))
    return tags


def _list_of(
    kind: Any, fields: Mapping[str, Any], name: str, place: str, count: int | None = None
) -> list[Any]:
    values = fields.get(name)
    if not isinstance(values, list) or not all(isinstance(value, kind) for value in values):
        raise InputError(
            f'{place}: "{name}" must be a list of {"texts" if kind is str else "whole numbers"}.'
        )
    if count is not None and len(values) != count:
        raise InputError(f'{place}: "{name}" has {len(values)} entries for {count} tokens. Give one a token.')
    return values
