"""A summary's scores as tables and sentences, for the terminal, the page and the model card alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.errors import printable

Table = list[list[str]]
"""Its first row is the header."""

_NO_LIMIT = 1 << 30
_SPLITS = {"test": "test ", "val": "validation "}


@dataclass(frozen=True)
class Section:
    title: str
    """Empty for a run's only section."""
    tables: list[Table]
    verdict: str | None
    sentences: list[str]


def format_table(rows: Sequence[Sequence[str]], left_aligned: int = 1, wrap_at: int | None = None) -> str:
    """Plain text. Nothing is cut or wrapped, except the last column if `wrap_at` gives a width."""
    import rich.console
    import rich.table
    import rich.text

    table, last = rich.table.Table.grid(padding=(0, 2)), len(rows[0]) - 1
    for place in range(last + 1):
        table.add_column(justify="left" if place < left_aligned else "right", no_wrap=place < last)
    table.columns[last].overflow = "fold"
    for row in rows:
        table.add_row(*(rich.text.Text(printable(cell).expandtabs()) for cell in row))
    console = rich.console.Console(width=wrap_at or _NO_LIMIT, height=_NO_LIMIT)
    return "\n".join(
        "".join(s.text for s in line).rstrip() for line in console.render_lines(table, pad=False)
    )


def format_metric(name: str, value: float | None) -> str:
    if value is None or isinstance(value, int):
        return "-" if value is None else f"{value:,}"
    return (
        f"{value:.2%}" if name.endswith(("accuracy", "coverage", "_rate", "none_recall")) else f"{value:.4f}"
    )


def metrics_table(title: str, lines: Mapping[str, Mapping[str, float]]) -> Table:
    names = list(dict.fromkeys(name for values in lines.values() for name in values))
    body = (
        [label, *(format_metric(name, values.get(name)) for name in names)] for label, values in lines.items()
    )
    return [[title, *names], *body]


def sections(summary: Mapping[str, Any]) -> list[Section]:
    if "tasks" in summary:
        parts = summary.get("parameters", {}).get("parts", {})
        sizes = ", ".join(f"{name} {count:,}" for name, count in parts.items() if count)
        mean = metrics_table("all tasks", {"weighted mean": summary["metrics"]})
        own = [_section(f"Task {name}", task) for name, task in summary["tasks"].items()]
        sentences = [*[f"Parameters: {sizes}"] * bool(sizes), *summary.get("remarks", ())]
        return [*own, Section("", [mean], None, sentences)]
    if "scored_on" in summary:
        return [_section("", summary)]
    metrics = summary.get("metrics")
    return [Section("", [metrics_table("validation", {"model": metrics})], None, [])] if metrics else []


def _section(title: str, summary: Mapping[str, Any]) -> Section:
    scored = summary["scored_on"]
    lines = {"model": summary["metrics"]}
    lines |= {f"  {name}": values for name, values in summary.get("variants", {}).items()}
    lines |= summary.get("baselines", {})
    tables = {f"{scored['rows']:,} {_SPLITS.get(scored['split'], '')}{scored['unit']}": lines}
    tables |= {"label": summary["by_label"]} if len(summary.get("by_label", ())) > 1 else {}
    tables |= summary.get("tables", {})
    shown = [metrics_table(name, table) for name, table in tables.items()]
    return Section(title, shown, summary.get("verdict"), list(_sentences(summary)))


def _sentences(summary: Mapping[str, Any]) -> Iterator[str]:
    for name, bounds in summary.get("intervals", {}).items():
        low, high = (format_metric(name, bound) for bound in bounds)
        yield f"The model's {name.replace('_', ' ')} lies between {low} and {high} (95% interval)."
    yield from summary.get("remarks", ())
    if unknown := summary["scored_on"].get("unknown_answers"):
        # A summary of format 1 left them out of its scores.
        if summary["scored_on"].get("unknown_count_as_wrong"):
            yield f"{unknown:,} of these rows have an answer that the model cannot give, and count as wrong."
        else:
            yield f"{unknown:,} more rows have an answer that the model cannot give."
    if summary["scored_on"]["split"] == "val":
        yield "The model was also chosen and tuned on these. Pass --test for unbiased scores."


def format_scores(summary: Mapping[str, Any]) -> str:
    parts = []
    for section in sections(summary):
        words = "\n".join(filter(None, [section.verdict, *section.sentences]))
        body = "\n\n".join(filter(None, [*map(format_table, section.tables), words]))
        parts.append(f"{section.title}\n{body}" if section.title else body)
    return printable("\n\n".join(parts))
