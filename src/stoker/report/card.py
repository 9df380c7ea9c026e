"""The model card: a model's description and scores. It holds no path and no row of the dataset."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.report.scores import sections
from stoker.units import format_seconds


def model_card(
    name: str,
    about: str,
    header: Mapping[str, object],
    usage: str,
    record: Mapping[str, Any] | None,
    summary: Mapping[str, Any] | None,
) -> str:
    """`header` is the hub's metadata. `record` and `summary` are the run's, if that is at hand."""
    metadata = "\n".join(f"{key}: {json.dumps(value)}" for key, value in header.items())
    parts = [f"---\n{metadata}\n---", f"# {_escape(name)}", about, "## Use", usage, "## Scores"]
    if summary is None or record is None:
        return "\n\n".join([*parts, "The model was exported without its run, which holds its scores.\n"])
    for section in sections(summary):
        parts += [f"### {_escape(section.title)}"] * bool(section.title)
        parts += map(markdown_table, section.tables)
        parts.append(_escape(" ".join(filter(None, [section.verdict, *section.sentences]))))
    versions, hardware = record["versions"], record["hardware"]
    training = (
        f"{summary['steps']:,} steps in {format_seconds(summary['seconds'])} on {hardware['device']}, in "
        f"{hardware['precision']}, with Stoker {versions['stoker']} and torch {versions['torch']}."
    )
    return "\n\n".join(filter(None, [*parts, "## Training", _escape(training)])) + "\n"


def _escape(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&$~]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = ("| " + " | ".join(map(_escape, row)) + " |" for row in rows)
    return "\n".join([header, "|---" + "|--:" * (len(rows[0]) - 1) + "|", *body])
