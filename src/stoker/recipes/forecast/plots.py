"""Charts, from numbers that a summary or a prediction holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

MOST_FANS = 24
_BLUE = "#2166ac"
_BANDS = (("0.01", "0.99"), ("0.05", "0.95"), ("0.25", "0.75"))


def calibration(pit_counts: Sequence[int], coverage: Mapping[str, Sequence[float]]) -> Figure:
    """The histogram of the probability transforms, and each interval's coverage by step."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    density = np.array(pit_counts) / np.mean(pit_counts)
    left.stairs(density, np.linspace(0, 1, len(density) + 1), fill=True, color=_BLUE, alpha=0.7)
    left.axhline(1, color="black", linestyle="--", linewidth=1)
    left.set(
        title="Probability transforms (flat is right)", xlabel="probability", ylabel="density", xlim=(0, 1)
    )
    for width, shares in coverage.items():
        steps, stated = np.arange(1, len(shares) + 1), float(width)
        [line] = right.plot(steps, 100 * np.array(shares), marker=".", label=f"{stated:.0%}")
        right.axhline(100 * stated, color=line.get_color(), linestyle="--", linewidth=1)
    right.set(title="Coverage by step (dashed is right)", xlabel="step", ylabel="% of returns inside")
    right.xaxis.set_major_locator(MaxNLocator(integer=True))
    right.legend(title="interval", loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def fans(lines: Sequence[Mapping[str, Any]]) -> Figure:
    """A fan of cumulative returns for each asset, from one origin's lines of `predict`."""
    assets = list(dict.fromkeys(line["asset"] for line in lines))[:MOST_FANS]
    columns = min(len(assets), 4)
    rows = -(-len(assets) // columns)
    figure = Figure(figsize=(max(3 * columns, 7), 2.2 * rows + 1.4), layout="constrained")
    for place, asset in enumerate(assets, 1):
        axes = figure.add_subplot(rows, columns, place)
        own = [line["cumulative"]["quantiles"] for line in lines if line["asset"] == asset]
        curves = {level: [0.0, *(step[level] for step in own)] for level in own[0]}
        for low, high in _BANDS:
            axes.fill_between(range(len(own) + 1), curves[low], curves[high], color=_BLUE, alpha=0.22, lw=0)
        axes.plot(curves["0.5"], color=_BLUE)
        axes.set_title(asset[:30], parse_math=False)
        axes.set_xlim(0, len(own))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.suptitle(f"From {lines[0]['origin']}: the median, and 50%, 90% and 98% intervals")
    figure.supxlabel("steps ahead")
    figure.supylabel("cumulative log return, %")
    return figure
