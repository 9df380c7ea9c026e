"""A run's scores as a table for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

_SPLITS = {"test": "test rows", "val": "validation rows"}


def format_table(rows: Sequence[Sequence[str]], left_aligned: int = 1) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if place < left_aligned else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def format_metric(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2%}" if name.endswith("accuracy") else f"{value:.4f}"


def format_scores(summary: Mapping[str, Any]) -> str:
    scored, names = summary["scored_on"], list(summary["metrics"])
    lines = {"model": summary["metrics"]}
    lines |= {f"  {name}": values for name, values in summary.get("variants", {}).items()}
    lines |= summary.get("baselines", {})
    title = f"{scored['rows']:,} {_SPLITS.get(scored['split'], 'rows')}"
    table = [
        [title, *names],
        *([label, *(format_metric(n, values[n]) for n in names)] for label, values in lines.items()),
    ]
    low, high = summary["accuracy_interval"]
    text = [
        format_table(table),
        "",
        f"The model's accuracy lies between {low:.1%} and {high:.1%} (95% interval).",
    ]
    if "verdict" in summary:
        text.append(summary["verdict"])
    if scored["unknown_answers"]:
        text.append(f"{scored['unknown_answers']:,} more rows have an answer that the model cannot give.")
    if scored["split"] == "val":
        text.append("These rows also chose the weights and the temperature. Pass --test for unbiased scores.")
    return "\n".join(text)
