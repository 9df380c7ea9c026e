"""From a chart to the coordinates of an SVG.

No plotting library, as every `fit` ends here. Eight charts take 5 ms and 35 kB. With matplotlib they take
0.9 s and 130 kB, and the install grows by 100 MB; with pygal, which has no band between two curves, 0.14 s
and 165 kB. The browser renders the text, and so has a font for any label.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stoker.report.pictures import Chart, Mark, Series

WIDTH, WIDE, HEIGHT = 460, 960, 250
LEFT, RIGHT, TOP, BOTTOM = 62, 16, 10, 42
_COLOURS = 8
# Beyond this, the distance between two numbers could overflow.
_LARGEST = 1e300


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    log: bool
    """If so, `low` and `high` are base-10 logarithms."""
    start: float
    end: float

    @classmethod
    def over(cls, values: Iterable[float | None], log: bool, start: float, end: float) -> "Axis":
        known = [value for value in values if value is not None and abs(value) < _LARGEST]
        log = log and bool(known) and min(known) > 0
        low, high = (math.log10(v) if log else v for v in (min(known, default=0), max(known, default=1)))
        margin = (high - low) / 30 if high - low > 1e-9 * abs(high) + 1e-30 else abs(high) / 10 or 0.5
        return cls(low - margin, high + margin, log, start, end)

    def at(self, value: float | None) -> float | None:
        if value is None or not abs(value) < _LARGEST:
            return None
        fraction = ((math.log10(value) if self.log else value) - self.low) / (self.high - self.low)
        return round(self.start + fraction * (self.end - self.start), 1)

    def ticks(self, plain: bool = False) -> list[tuple[float | None, str]]:
        if self.log and self.high - self.low > 1:
            every = math.ceil((self.high - self.low) / 6)
            factors = (1, 3) if self.high - self.low < 3 else (1,)
            powers = range(math.floor(self.low), math.ceil(self.high), every)
            every_value = (factor * 10.0**power for power in powers for factor in factors)
            values = [value for value in every_value if value and self.low <= math.log10(value) <= self.high]
        else:
            values = _linear_ticks(*((10**self.low, 10**self.high) if self.log else (self.low, self.high)))
        return [(self.at(value), f"{value:.10g}" if plain else _tick_label(value)) for value in values]


def _linear_ticks(low: float, high: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 6)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _tick_label(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.5g}{letter}"
    return f"{value:.5g}".replace("e-0", "e-")


@dataclass(frozen=True)
class Shape:
    classes: str
    path: str
    name: str


@dataclass(frozen=True)
class Drawing:
    chart: Chart
    width: int
    x: Axis
    y: Axis
    shapes: list[Shape]
    marks: list[tuple[float | None, Mark]]
    legend: dict[str, str]
    """Each series name's CSS class."""


def draw(chart: Chart) -> Drawing:
    width, series = WIDE if chart.wide else WIDTH, chart.series
    xs = [x for one in series for x in one.x + one.to * (one.style == "notes")]
    ys = [y for one in series for y in one.y + one.to * (one.style == "area")]
    x = Axis.over(xs + [mark.x for mark in chart.marks], chart.log_x, LEFT, width - RIGHT)
    y = Axis.over(ys, chart.log_y, HEIGHT - BOTTOM, TOP)
    names = dict.fromkeys(one.name for one in series if one.name)
    legend = {name: f"colour{place % _COLOURS}" for place, name in enumerate(names)}
    shapes = [
        Shape(f"{style} {legend.get(one.name, 'grey')}", path, one.name)
        for one in series
        for style, path in _paths(one, x, y)
        if path
    ]
    return Drawing(chart, width, x, y, shapes, [(x.at(mark.x), mark) for mark in chart.marks], legend)


def _paths(series: Series, x: Axis, y: Axis) -> Iterator[tuple[str, str]]:
    ends = map((x if series.style == "notes" else y).at, series.to) if series.to else itertools.repeat(0)
    points = zip(map(x.at, series.x), map(y.at, series.y), ends, strict=False)
    runs = [list(run) for whole, run in itertools.groupby(points, lambda point: None not in point) if whole]

    def through(pairs: Iterable[tuple[object, ...]]) -> str:
        return "M" + " ".join(f"{pair[0]},{pair[1]}" for pair in pairs)

    if series.style == "area":
        yield "area", "".join(through([*run, *((a, c) for a, _, c in run[::-1])]) + "Z" for run in runs)
    elif series.style == "notes":
        yield "notes", "".join(f"M{a},{b}H{c}" for run in runs for a, b, c in run)
    else:
        if series.style != "dots":
            yield series.style.split()[0], "".join(through(run) for run in runs if len(run) > 1)
        dotted = (run for run in runs if len(run) == 1 or series.style.endswith("dots"))
        yield "dots", "".join(f"M{a},{b}h0" for run in dotted for a, b, _ in run)
