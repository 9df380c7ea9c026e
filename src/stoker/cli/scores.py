"""A run's scores as tables for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

_SPLITS = {"test": "test ", "val": "validation "}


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
    if value is None or isinstance(value, int):
        return "-" if value is None else f"{value:,}"
    return (
        f"{value:.2%}" if name.endswith(("accuracy", "coverage", "_rate", "none_recall")) else f"{value:.4f}"
    )


def _format_lines(title: str, lines: Mapping[str, Mapping[str, float]]) -> str:
    names = list(dict.fromkeys(name for values in lines.values() for name in values))
    body = (
        [label, *(format_metric(name, values.get(name)) for name in names)] for label, values in lines.items()
    )
    return format_table([[title, *names], *body])


def format_scores(summary: Mapping[str, Any]) -> str:
    if "tasks" in summary:
        parts = [f"Task {name}\n{format_scores(task)}\n" for name, task in summary["tasks"].items()]
        parts.append(_format_lines("all tasks", {"weighted mean": summary["metrics"]}))
        if sizes := summary.get("parameters", {}).get("parts"):
            parts.append("\nParameters: " + ", ".join(f"{name} {n:,}" for name, n in sizes.items() if n))
        return "\n".join(parts)
    scored = summary["scored_on"]
    lines = {"model": summary["metrics"]}
    lines |= {f"  {name}": values for name, values in summary.get("variants", {}).items()}
    lines |= summary.get("baselines", {})
    text = [
        _format_lines(f"{scored['rows']:,} {_SPLITS.get(scored['split'], '')}{scored['unit']}", lines),
        "",
    ]
    if len(summary.get("by_label", ())) > 1:
        text += [_format_lines("label", summary["by_label"]), ""]
    for title, table in summary.get("tables", {}).items():
        text += [_format_lines(title, table), ""]
    for name, bounds in summary.get("intervals", {}).items():
        low, high = (format_metric(name, bound) for bound in bounds)
        text.append(f"The model's {name.replace('_', ' ')} lies between {low} and {high} (95% interval).")
    if "verdict" in summary:
        text.append(summary["verdict"])
    text += summary.get("remarks", ())
    if scored.get("unknown_answers"):
        text.append(f"{scored['unknown_answers']:,} more rows have an answer that the model cannot give.")
    if scored["split"] == "val":
        text.append("The model was also chosen and tuned on these. Pass --test for unbiased scores.")
    return "\n".join(text)
