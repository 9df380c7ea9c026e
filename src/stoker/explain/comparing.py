"""Several runs on one page: their scores, all that differs, their curves, and the rows that changed."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stoker.errors import InputError
from stoker.kit.bootstrap import bootstrap
from stoker.kit.summary import relation
from stoker.report import run_status
from stoker.report.curves import curves, together
from stoker.report.page import template
from stoker.report.pictures import Listing
from stoker.report.scores import format_metric
from stoker.runs.events import read_events
from stoker.runs.folder import RunFolder
from stoker.runs.scored import ScoredRow, read_scored
from stoker.units import format_seconds

_MOST_RUNS = 8
_MOST_CHANGED = 200
_LEAST_SHARED = 20
_LOWER_IS_BETTER = ("nll", "loss", "pinball")

Pairs = list[tuple[ScoredRow, ScoredRow]]


@dataclass(frozen=True)
class Pair:
    """One run against the first."""

    title: str
    verdict: str = ""
    remarks: list[str] = field(default_factory=list)
    listings: list[Listing] = field(default_factory=list)


def compared(folders: Sequence[RunFolder]) -> tuple[str, list[str]]:
    """The page, and what it says of each run against the first."""
    if len(folders) > _MOST_RUNS:
        raise InputError(
            f"A page has colours for {_MOST_RUNS} runs. Name fewer, or list them with stoker status."
        )
    records, names = [folder.require_record() for folder in folders], _names(folders)
    found = [run_status.read_status(folder) for folder in folders]
    rows = [
        read_scored(f.scored) if own["status"] == "finished" else []
        for f, own in zip(folders, found, strict=True)
    ]
    pairs = [
        _pair(names[0], names[at], rows[0], rows[at])
        for at in range(1, len(folders))
        if records[0]["recipe"] and records[0]["recipe"] == records[at]["recipe"]
    ]
    values = run_status.differing(records)
    differences = [[key, *(run_status.format_value(own[key]) for own in values)] for key in values[0]]
    page = template("comparison.html").render(
        names=names,
        overview=_overview(names, found),
        pairs=pairs,
        differences=Listing("", ["setting", *names], differences),
        sameness=run_status.sameness(records),
        stages=together({name: curves(read_events(f.log)) for name, f in zip(names, folders, strict=True)}),
    )
    return page, [sentence for pair in pairs for sentence in filter(None, [pair.verdict, *pair.remarks])]


def _names(folders: Sequence[RunFolder]) -> list[str]:
    """As short as tells them apart."""
    whole = [folder.name if "://" in folder.name else str(folder.path.resolve()) for folder in folders]
    for name, count in Counter(whole).items():
        if count > 1:
            raise InputError(f"{name} is named twice. Compare it with another run.")
    last = [Path(name).name for name in whole]
    return last if len(set(last)) == len(last) else [folder.name for folder in folders]


def _overview(names: list[str], found: list[dict[str, Any]]) -> Listing:
    metrics = list(dict.fromkeys(name for own in found for name in own["metrics"]))
    rows = [
        [
            *(name, own["status"], own.get("steps", own["saved_steps"])),
            format_seconds(own["seconds"]) if "seconds" in own else "-",
            run_status.scored_split(own) if own["metrics"] else "-",
            *(format_metric(metric, own["metrics"].get(metric)) for metric in metrics),
        ]
        for name, own in zip(names, found, strict=True)
    ]
    return Listing("", ["run", "status", "steps", "time", "scored on", *metrics], rows)


def _pair(first: str, other: str, before: list[ScoredRow], after: list[ScoredRow]) -> Pair:
    title = f"{other} against {first}"
    if not (before and after):
        lacking = other if before else first
        return Pair(title, remarks=[f"{lacking} has no scores by row, so there is no paired comparison."])
    # By what the models read, too, as a file may have gained or lost a column in between.
    pairs = max((_paired(before, after, key) for key in (lambda r: r.key, lambda r: r.content)), key=len)
    whole = max(len(before), len(after))
    if len(pairs) < min(_LEAST_SHARED, whole):
        advice = "Train both with the same --test or --val."
        return Pair(
            title, remarks=[f"{first} and {other} were scored on other rows, and cannot be paired. {advice}"]
        )
    remarks = [f"Only the {len(pairs):,} rows that both were scored on count, of {whole:,}."] * (
        len(pairs) < whole
    )
    names = [name for name in pairs[0][0].sums if name in pairs[0][1].sums]
    names += sorted({name for a, b in pairs for name in a.sums.keys() & b.sums.keys()} - {*names})
    scores, intervals = _differences(pairs, names)
    table = [
        [
            name,
            *(format_metric(name, value) for value in own),
            _signed(name, own[1] - own[0]),
            _between(name, bounds),
        ]
        for name, own, bounds in zip(names, scores, intervals, strict=True)
    ]
    main, sign = names[0], -1 if names[0].endswith(_LOWER_IS_BETTER) else 1
    low, high = sorted(sign * bound for bound in intervals[0])
    verdict = (
        f"{other} {relation(low, high)} {first}: {table[0][3]} in {main.replace('_', ' ')} "
        f"(95% interval {table[0][4]}) on {len(pairs):,} rows."
    )
    changed, counts = _changed(first, other, pairs, main, sign)
    listing = Listing("Paired bootstrap", ["metric", first, other, "difference", "95% interval"], table)
    caveat = "The interval is over rows. It does not cover what another seed would change."
    return Pair(title, verdict, [*remarks, counts, caveat], [listing, *[changed] * bool(changed.rows)])


def _paired(before: list[ScoredRow], after: list[ScoredRow], key: Callable[[ScoredRow], Hashable]) -> Pairs:
    """Copies of a row pair up in their order."""
    waiting: dict[Hashable, list[ScoredRow]] = {}
    for row in reversed(after):
        waiting.setdefault(key(row), []).append(row)
    return [(row, waiting[key(row)].pop()) for row in before if waiting.get(key(row))]


def _differences(pairs: Pairs, names: list[str]) -> tuple[list[list[float]], list[tuple[float, float]]]:
    """Each metric of both runs, and the interval of its change. Copies of a row are resampled as one."""
    groups: dict[str, int] = {}
    owners = [groups.setdefault(a.key, len(groups)) for a, _ in pairs]
    each = [
        [
            [row.sums[name] if name in a.sums and name in b.sums else (0, 0) for row in (a, b)]
            for name in names
        ]
        for a, b in pairs
    ]
    sums = np.zeros((len(groups), len(names), 2, 2))  # [row, metric, run, numerator and denominator]
    np.add.at(sums, owners, np.array(each, float))

    def scores(rows: Any) -> Any:
        totals = np.tensordot(np.bincount(rows, minlength=len(sums)), sums, 1)
        return totals[..., 0] / np.where(totals[..., 1] > 0, totals[..., 1], 1)

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of runs that agree on every row
        intervals = bootstrap(lambda rows: np.diff(scores(rows))[:, 0], len(sums))
    return scores(np.arange(len(sums))).tolist(), intervals


def _signed(name: str, value: float) -> str:
    return f"{100 * value:+z.2f} points" if name.endswith("accuracy") else f"{value:+z.4f}"


def _between(name: str, bounds: tuple[float, float]) -> str:
    return " to ".join(_signed(name, bound).removesuffix(" points") for bound in bounds)


def _changed(first: str, other: str, pairs: Pairs, main: str, sign: int) -> tuple[Listing, str]:
    """The rows whose prediction changed, those that got worse first; and a sentence that counts them."""

    def score(row: ScoredRow) -> float:
        total, weight = row.sums.get(main, (0, 0))
        return sign * total / weight if weight else 1.0  # nothing to find, and nothing found

    gains = [(score(b) - score(a), a, b) for a, b in pairs]
    gains = [(gain, a, b) for gain, a, b in gains if gain or a.prediction != b.prediction]  # which may be cut
    gains.sort(key=lambda own: (own[0] == 0, own[0] > 0, -abs(own[0])))
    kinds = {"worse": [g for g in gains if g[0] < 0], "better": [g for g in gains if g[0] > 0]}
    kinds["neither"] = [own for own in gains if own[0] == 0]
    rows = [
        [kind, Path(b.place).name, b.input, b.answer, a.prediction, b.prediction]
        for kind, own in kinds.items()
        for _, a, b in own[:_MOST_CHANGED]
    ]
    title = "The rows that changed" + f", up to {_MOST_CHANGED} of each kind" * (len(rows) < len(gains))
    counts = (
        f"The prediction changed on {len(gains):,} rows: {len(kinds['better']):,} got better, and "
        f"{len(kinds['worse']):,} worse."
    )
    return Listing(title, ["now", "place", "input", "true answer", first, other], rows), counts
