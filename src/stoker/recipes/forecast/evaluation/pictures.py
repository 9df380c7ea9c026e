"""Charts, from numbers that a summary or a prediction holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from stoker.recipes.forecast.data.features import Flags, Floats, Indices
from stoker.recipes.forecast.data.panel import Panel
from stoker.recipes.forecast.evaluation import metrics
from stoker.recipes.forecast.model.risk import Risk
from stoker.recipes.forecast.model.units import MONEY, RETURNS
from stoker.report.pictures import Chart, Series

MOST_FANS = 24
_LABELS = {RETURNS: "log return, %", MONEY: "profit or loss, money"}
_BLUE = "#2166ac"
_BANDS = (("0.01", "0.99"), ("0.05", "0.95"), ("0.25", "0.75"))


def calibration(pit_counts: Sequence[int], coverage: Mapping[str, Sequence[float]]) -> list[Chart]:
    """The histogram of the probability integral transforms (PIT), and each interval's coverage by step."""
    edges = np.linspace(0, 1, len(pit_counts) + 1).repeat(2)[1:-1]
    density = np.repeat(pit_counts, 2) / np.mean(pit_counts)
    bars = [Series.of("model", edges, density, "area", 0 * density), Series.of("", [0, 1], [1, 1], "dashed")]
    lines = []
    for width, fractions in coverage.items():
        steps, name = np.arange(1, len(fractions) + 1), f"{float(width):.0%} interval"
        lines.append(Series.of(name, steps, 100 * np.array(fractions), "line with dots"))
        lines.append(Series.of(name, steps, [100 * float(width)] * len(steps), "dashed"))
    return [
        Chart("Probability transforms (flat is right)", "probability", "density", bars),
        Chart("Coverage by step (dashed is right)", "step", "% of returns inside", lines),
    ]


def backtest(
    panel: Panel,
    rows: Indices,
    title: str,
    unit: str,
    returns: Floats,
    risk: Risk,
    breaches: Mapping[str, Flags],
) -> list[Chart]:
    """Of one asset's or portfolio's returns in these rows. `breaches` has each model's, Stoker's first."""
    times, label = rows + 1.0, "row"
    if panel.dated and panel.times[rows[-1]] - panel.times[rows[0]] > np.timedelta64(365, "D"):
        times, label = (
            1970 + (panel.times[rows] - np.datetime64("1970")) / np.timedelta64(31_556_952, "s"),
            "year",
        )
    own, ends = next(iter(breaches.values())), times[[0, -1]]
    series = [
        Series.of("", times, returns),
        Series.of("1% value at risk", times, risk.quantiles[:, 0]),
        Series.of("breach", times[own], returns[own], "dots"),
    ]
    so_far = np.arange(1, len(rows) + 1)
    low, high = stats.binom.interval(0.95, so_far, 0.01)
    counts = [Series.of("", times, low, "area", high), Series.of("", ends, so_far[[0, -1]] / 100, "dashed")]
    counts += _first_on_top([Series.of(name, times, flags.cumsum()) for name, flags in breaches.items()])
    charts = [
        (f"Returns of the {title}, and the model's value at risk", _LABELS[unit], series),
        ("1% breaches so far (a right model is within the grey 95% of the time)", "breaches", counts),
    ]
    if len(rows) >= metrics.BASEL_ROWS:
        later = times[metrics.BASEL_ROWS - 1 :]
        years = [Series.of(name, later, metrics.breaches_a_year(flags)) for name, flags in breaches.items()]
        years = _first_on_top(years)
        years += [Series.of("", ends, [start - 0.5] * 2, "dashed") for start in metrics.ZONE_STARTS]
        charts.append(
            (
                "Basel's traffic light (the dashed lines part green, yellow and red)",
                "breaches in 250 rows",
                years,
            )
        )
    return [Chart(name, label, y_label, own, wide=True, plain_x=True) for name, y_label, own in charts]


def _first_on_top(lines: list[Series]) -> list[Series]:
    """Drawn last, but with the first colour."""
    return [Series(lines[0].name, [], []), *lines[1:], lines[0]]


def _curves(lines: Sequence[Mapping[str, Any]], asset: str) -> dict[str, list[float]]:
    own = [line["cumulative"]["quantiles"] for line in lines if line["asset"] == asset]
    return {level: [0.0, *(step[level] for step in own)] for level in own[0]}


def fan(lines: Sequence[Mapping[str, Any]], asset: str, origin: object, returns: Floats) -> Chart:
    """A fan chart from one origin's lines of `predict`, with the `returns` that followed."""
    curves, steps = _curves(lines, asset), range(len(returns) + 1)
    series = [Series.of("50%, 90% and 98% intervals", steps, curves[a], "area", curves[b]) for a, b in _BANDS]
    series.append(Series.of("what followed", steps, [0, *returns.cumsum()], "line with dots"))
    return Chart(f"{asset}, from {origin}", "steps ahead", "cumulative log return, %", series)


def fans(lines: Sequence[Mapping[str, Any]]) -> Any:
    """A matplotlib figure of each asset's cumulative returns, from one origin's lines of `predict`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    assets = list(dict.fromkeys(line["asset"] for line in lines))[:MOST_FANS]
    columns = min(len(assets), 4)
    rows = -(-len(assets) // columns)
    figure = Figure(figsize=(max(3 * columns, 7), 2.2 * rows + 1.4), layout="constrained")
    for position, asset in enumerate(assets, 1):
        axes = figure.add_subplot(rows, columns, position)
        curves = _curves(lines, asset)
        for low, high in _BANDS:
            axes.fill_between(
                range(len(curves[low])), curves[low], curves[high], color=_BLUE, alpha=0.22, lw=0
            )
        axes.plot(curves["0.5"], color=_BLUE)
        axes.set_title(asset[:30], parse_math=False)
        axes.margins(x=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.suptitle(f"From {lines[0]['origin']}: the median, and 50%, 90% and 98% intervals")
    figure.supxlabel("steps ahead")
    figure.supylabel(f"cumulative {_LABELS[lines[0]['unit']]}")
    return figure
