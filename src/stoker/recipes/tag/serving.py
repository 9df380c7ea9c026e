"""A `tag` model behind `stoker serve`."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

from stoker.kit.spec import Service
from stoker.recipes.tag.predict import Predictor


@dataclass(frozen=True)
class Options:
    markup: Literal["markdown", "html"] | None = None
    """The texts' markup, if they have any. Spans then keep clear of the links that are there."""
    threshold: float | None = None
    """From 0 to 1: a higher one gives fewer and surer spans. By default as tuned on validation."""
    max_spans: int | None = None
    """The most spans for one text. Those with the highest scores are kept."""


def service(predictor: Predictor) -> Service:
    return Service(predictor.predict, str | dict[str, Any], Options, _batchable)


def _batchable(inputs: list[Any]) -> tuple[Hashable, list[Any]] | None:
    """A row without an id gets its number, which has to be that within its own request."""
    rows = [{"text": row} if isinstance(row, str) else row for row in inputs]
    if not all("text" in row for row in rows):
        return None
    return (), [{"id": number, **row} for number, row in enumerate(rows, 1)]
