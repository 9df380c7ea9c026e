"""Pictures as plain data. A recipe describes them, the run folder keeps them, and the page draws them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

Style = Literal["line", "dashed", "dots", "line with dots", "area", "notes"]


@dataclass(frozen=True)
class Series:
    name: str
    """Series of one name share a colour. Without a name, one is grey and stays out of the legend."""
    x: list[float | None]
    y: list[float | None]
    """None, or a number that is not finite, leaves a gap."""
    style: Style = "line"
    to: list[float | None] = field(default_factory=list)
    """For an area, the other y; for notes, the x at which each ends."""

    @classmethod
    def of(
        cls, name: str, x: Iterable[Any], y: Iterable[Any], style: Style = "line", to: Iterable[Any] = ()
    ) -> "Series":
        """From any numbers, rounded to what a picture can show."""

        def plain(values: Iterable[Any]) -> list[float | None]:
            return [None if value is None else float(f"{float(value):.6g}") for value in values]

        return cls(name, plain(x), plain(y), style, plain(to))


@dataclass(frozen=True)
class Mark:
    """An event, such as a rollback, drawn as a vertical line."""

    x: float
    kind: str
    text: str


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    marks: list[Mark] = field(default_factory=list)
    log_x: bool = False
    log_y: bool = False
    wide: bool = False
    plain_x: bool = False
    """Label x with all digits, as for years, and not as in 2k."""
    sound: str = ""
    """A WAV file in Base64, to play under the chart."""


@dataclass(frozen=True)
class Counts:
    """A confusion matrix. A cell is shaded by its fraction of its row."""

    title: str
    columns: list[str]
    rows: dict[str, list[int]]


@dataclass(frozen=True)
class Listing:
    """A table of names and numbers."""

    title: str
    header: list[str]
    rows: list[list[Any]]
    bars: int | None = None
    """The column whose numbers are also drawn as bars."""


@dataclass(frozen=True)
class Stretch:
    """A part of a passage: plain text, or a span with its outcome."""

    text: str
    kind: Literal["", "right", "wrong", "missed"] = ""
    label: str = ""


@dataclass(frozen=True)
class Passages:
    title: str
    passages: list[list[Stretch]]


@dataclass(frozen=True)
class Pictures:
    charts: list[Chart] = field(default_factory=list)
    counts: list[Counts] = field(default_factory=list)
    passages: list[Passages] = field(default_factory=list)
    listings: list[Listing] = field(default_factory=list)

    def __add__(self, other: "Pictures") -> "Pictures":
        return Pictures(**{name: own + vars(other)[name] for name, own in vars(self).items()})
