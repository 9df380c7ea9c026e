"""A text with its spans, whatever file it came from."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.errors import InputError

IGNORED = -100
LINK = "link"
_LABEL_KEYS = ("label", "labels", "type", "tag", "entity", "entity_group")


class Span(NamedTuple):
    start: int
    end: int
    label: str


@dataclass(frozen=True)
class Document:
    id: Any
    place: str
    """Its file and line, for messages."""
    text: str
    spans: list[Span]
    """In order, and not overlapping."""
    article: str | None = None
    """Documents that share it stay together in a split and in an interval. By default, equal texts do."""
    words: list[tuple[int, int]] | None = None
    """Where the file gives its own tokens."""
    ids: list[int] | None = None
    """Of a pre-tokenised window. It has no text, and its words and spans count tokens."""
    is_article: bool = False
    """No span crosses from one of its paragraphs to the next."""

    def size(self) -> int:
        """About its characters, and some for being there at all."""
        return 100 + len(self.text) + 4 * len(self.ids or ())


def spans_of_tags(tags: Sequence[str], words: Sequence[tuple[int, int]]) -> list[Span]:
    """Reads BIO, IOB1, BIOES and BILOU. A tag with no such prefix is inside its label."""
    spans: list[Span] = []
    open_label = None
    for tag, (start, end) in zip(tags, words, strict=True):
        role, label = (tag[0], tag[2:] or "span") if is_tag(tag) else ("I", tag)
        if tag != "O":
            goes_on = label == open_label and role in "IELM"
            spans.append(Span(spans.pop().start if goes_on else start, end, label))
        open_label = None if tag == "O" or role in "ELSU" else label
    return spans


def is_tag(tag: str) -> bool:
    return tag in ("O", "B", "I") or (len(tag) > 2 and tag[0] in "BIESLUM" and tag[1] in "-_")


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
    if "text" not in fields and "tokens" in fields:
        tokens = _list_of(str, fields, "tokens", place)
        name = next((name for name in ("tags", "ner_tags") if name in fields), "labels")
        tags = _tags(fields, name, len(tokens), place, label_names) if labelled else ["O"] * len(tokens)
        return from_tokens(id_, place, [token or " " for token in tokens], [t or "O" for t in tags], article)
    if not isinstance(text := fields.get("text"), str):
        raise InputError(f'{place}: a row needs "text", "tokens" or "input_ids", and this has no such text.')
    if not labelled:
        return Document(id_, place, text, [], article)
    name = next((name for name in ("entities", "label") if name in fields and "spans" not in fields), "spans")
    if name not in fields or not isinstance(fields[name] or [], list):
        raise InputError(f'{place}: there is no list of "spans". For a text without any, write "spans": [].')
    spans = sorted(_span(item, text, place) for item in fields[name] or [])
    for one, other in itertools.pairwise(spans):
        if other.start < one.end:
            raise InputError(
                f"{place}: the spans {one.start}-{one.end} and {other.start}-{other.end} overlap. Keep one."
            )
    return Document(id_, place, text, spans, article)


def _span(item: Any, text: str, place: str) -> Span:
    fields = dict(zip(Span._fields, item, strict=False)) if isinstance(item, list) else item
    start, end = (_whole(fields.get(key)) if isinstance(fields, dict) else None for key in ("start", "end"))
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
    return Span(end - len(covered.lstrip()), start + len(covered.rstrip()), label)


def _whole(value: object) -> object:
    """Offsets as a data frame or a spreadsheet may write them: 5.0, or "5"."""
    spelt = str(value).removesuffix(".0")
    return int(spelt) if spelt.isdecimal() and len(spelt) < 20 else value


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
    for value in _list_of(int | str, fields, name, place, count):
        if isinstance(value, str) or value == IGNORED:
            tags.append(value if isinstance(value, str) else None)
        elif value < 0 or value >= len(names) > 0:
            known = f"one of the {len(names)} --label-names" if names else "0 or more"
            raise InputError(f"{place}: the label {value} is neither {known} nor {IGNORED}. Mend it.")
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
