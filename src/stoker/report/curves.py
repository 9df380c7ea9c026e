"""From the event log to each stage's charts, in memory that does not grow with the log."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from stoker.report.pictures import Chart, Mark, Series
from stoker.runs.events import Event

_POINTS = 200
_MAX_MARKS_PER_KIND = 60
_MAX_METRICS = 8
_CURVES = {"loss": "Loss", "lr": "Learning rate", "grad_norm": "Gradient norm, before clipping"}
_SPEEDS = {"tokens_per_second": "tokens per second", "rows_per_second": "rows per second"}
_INCIDENTS = ("skip", "rollback", "fork", "resume", "stop", "out_of_memory", "warning", "error")


@dataclass
class _Bucket:
    """Consecutive steps, drawn as one point. The extremes are kept, so that no spike is averaged away."""

    step: int = 0
    count: int = 0
    mean: float = 0.0
    low: float = math.inf
    high: float = -math.inf

    def add(self, step: int, value: float) -> None:
        self.step, self.count = step, self.count + 1
        self.mean += (value - self.mean) / self.count
        self.low, self.high = min(self.low, value), max(self.high, value)


_Trace = dict[tuple[int, int], _Bucket]
"""Keyed by (rollbacks so far, the bucket's first step)."""


@dataclass
class StageCurves:
    name: str
    incidents: list[Mark] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    watched: dict[int, Event] = field(default_factory=dict)
    """The events with samples, by step. After a rollback, the later one counts."""
    _lr_trials: list[Event] = field(default_factory=list)
    _chosen_lr: float | None = None
    _steps_per_point: int = 1
    _traces: dict[str, dict[str, _Trace]] = field(default_factory=lambda: defaultdict(dict))
    """By quantity, then by the name of the line."""

    def add(self, event: Event) -> None:
        kind, step = event["event"], event["step"]
        if kind == "stage":
            self._steps_per_point = math.ceil(event["steps"] / _POINTS)
        elif kind == "train":
            line = event.get("task", "training")
            for key in (*_CURVES, *_SPEEDS):
                self._record(key, line, step, event.get(key))
            for name, value in event.get("terms", {}).items():
                self._record(f"training {name}", line, step, value)
        elif kind == "eval":
            for name, value in event["metrics"].items():
                task, _, metric = name.rpartition("/")
                self._record(f"validation {metric}", task or "validation", step, value)
        elif kind == "watch":
            self.watched[step] = event
        elif kind == "lr_trial":
            self._lr_trials.append(event)
        elif kind == "lr":
            self._chosen_lr = event["lr"]
        elif kind in _INCIDENTS:
            self.counts[kind] += 1
            if self.counts[kind] <= _MAX_MARKS_PER_KIND:
                text = event.get("message") or event.get("reason") or event.get("checkpoint") or ""
                text = text or "; ".join([event["parent"], *event["changes"]] if kind == "fork" else [])
                self.incidents.append(Mark(step, kind.replace("_", " "), text))

    def _record(self, quantity: str, line: str, step: int, value: float | None) -> None:
        if value is not None:
            trace = self._traces[quantity].setdefault(line, {})
            key = self.counts["rollback"], step - (step - 1) % self._steps_per_point
            (trace.get(key) or trace.setdefault(key, _Bucket())).add(step, value)

    def charts(self) -> list[Chart]:
        speed = next((key for key in _SPEEDS if key in self._traces), "")
        titles = {
            key: title for key, title in (_CURVES | {speed: "Throughput"}).items() if key in self._traces
        }
        validation = [key for key in self._traces if key.startswith("validation ")][:_MAX_METRICS]
        terms = [key for key in self._traces if key.startswith("training ")][:_MAX_METRICS]
        marks = [mark for mark in self.incidents if mark.kind != "warning"]
        return [
            self._chart(key, title, marks)
            for key, title in (titles | {k: k[0].upper() + k[1:] for k in terms + validation}).items()
        ] + ([self._search_chart()] if self._lr_trials else [])

    def _search_chart(self) -> Chart:
        trials = sorted(self._lr_trials, key=lambda trial: trial["lr"])
        rates, losses = ([trial[key] for trial in trials] for key in ("lr", "loss"))
        series = [Series.of(f"trials of {trials[0]['steps']:,} steps", rates, losses, "line with dots")]
        if self._chosen_lr is not None:
            finite = [loss for loss in losses if loss is not None]
            name = f"chosen: {self._chosen_lr:g}"
            series.append(Series.of(name, [self._chosen_lr] * 2, [min(finite), max(finite)], "dashed"))
        return Chart("Choosing the learning rate", "peak learning rate", "training loss", series, log_x=True)

    def _chart(self, quantity: str, title: str, marks: list[Mark]) -> Chart:
        series, validation = [], quantity.startswith("validation ")
        for line, trace in self._traces[quantity].items():
            for attempt in dict.fromkeys(attempt for attempt, _ in trace):
                buckets = [bucket for (own, _), bucket in trace.items() if own == attempt]
                steps, means, lows, highs = zip(
                    *((b.step, b.mean, b.low, b.high) for b in buckets), strict=True
                )
                series += [Series.of(line, steps, lows, "area", highs)] * (lows != highs and quantity != "lr")
                series.append(Series.of(line, steps, means, "line with dots" if validation else "line"))
        values = [y for one in series for y in one.y if y is not None]
        is_plain = quantity in ("lr", *_SPEEDS) or quantity.endswith(("accuracy", "f1"))
        log = not is_plain and max(values) > 30 * min(values) > 0
        return Chart(title, "step", _SPEEDS.get(quantity, ""), series, marks, log_y=log)


def together(runs: Mapping[str, Sequence[StageCurves]]) -> dict[str, list[Chart]]:
    """By stage: each chart with the lines of all runs that have it, and no bands, which would hide them."""
    stages: dict[str, dict[str, Chart]] = defaultdict(dict)
    for run, stage in ((run, stage) for run, own in runs.items() for stage in own):
        for chart in stage.charts():
            lines = [one for one in chart.series if one.style != "area"]
            is_alone = len({one.name for one in lines}) == 1
            series = [
                dataclasses.replace(one, name=run if is_alone else f"{run}: {one.name}") for one in lines
            ]
            marks = [dataclasses.replace(m, text=f"{run}: {m.text}") for m in chart.marks if m.kind == "fork"]
            known = stages[stage.name].get(chart.title, dataclasses.replace(chart, series=[], marks=[]))
            stages[stage.name][chart.title] = dataclasses.replace(
                known,
                series=known.series + series,
                marks=known.marks + marks,
                log_y=known.log_y or chart.log_y,
            )
    return {name: list(charts.values()) for name, charts in stages.items()}


def curves(events: Iterable[Event]) -> list[StageCurves]:
    stages: dict[str, StageCurves] = {}
    for event in events:
        name = event["stage"]
        (stages.get(name) or stages.setdefault(name, StageCurves(name))).add(event)
    return list(stages.values())
