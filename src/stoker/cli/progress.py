"""A run's events on standard error: a progress bar in a terminal, a line now and then in a log."""

import atexit
import contextlib
import functools
import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from stoker.errors import printable
from stoker.units import format_seconds

_REDRAW_SECONDS = 0.2
_LOG_SECONDS = 15.0
_LOSS_SMOOTHING = 0.95
_METRICS_IN_A_LOG_LINE = 3
_TASKS_SHOWN_APART = 4
_ERASE_BELOW = "\r\x1b[J"

_bar = contextlib.ExitStack()
"""Closing it takes the bar off the screen."""
atexit.register(_bar.close)


def say(message: str) -> None:
    """One line on standard error."""
    print(printable(message), file=sys.stderr, flush=True)


class _RecentSteps:
    """Moving averages of the loss and of its terms, and the last step's learning rate and speed."""

    def __init__(self) -> None:
        self._sums_and_weights = {"loss": (0.0, 0.0)}
        self._last: dict[str, Any] = {}

    def add(self, event: dict[str, Any]) -> None:
        self._last = event
        for name, value in {"loss": event["loss"], **event.get("terms", {})}.items():
            if math.isfinite(value):
                total, weight = self._sums_and_weights.get(name, (0.0, 0.0))
                self._sums_and_weights[name] = _LOSS_SMOOTHING * total + value, _LOSS_SMOOTHING * weight + 1

    def lines(self) -> list[str]:
        loss, *terms = (
            f"{name} {total / weight if weight else math.nan:.4g}"
            for name, (total, weight) in self._sums_and_weights.items()
        )
        unit = "tokens" if self._last["tokens_per_second"] else "rows"
        speed = f"{self._last[f'{unit}_per_second']:,.0f} {unit}/s"
        return [f"{loss}  lr {self._last['lr']:.2g}  {speed}", *(["  ".join(terms)] if terms else [])]


class Progress:
    """Pass one as `fit(..., on_event=Progress())`."""

    def __init__(self) -> None:
        self._in_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._begin_stage(step=0, steps=0)

    def _begin_stage(self, step: int, steps: int) -> None:
        self._first_step, self._steps = step, steps
        self._started = self._shown_at = time.monotonic()
        self._of_all, self._of_task = _RecentSteps(), defaultdict[str, _RecentSteps](_RecentSteps)
        self._validation: dict[str, Any] | None = None

    def __call__(self, event: dict[str, Any]) -> None:
        stage, step = event["stage"], event["step"]
        match event["event"]:
            case "train":
                self._on_step(event)
            case "eval" | "watch":
                self._validation = event if event["event"] == "eval" else self._validation
                if step == self._first_step:  # or the first steps would seem very slow
                    self._started = self._shown_at = time.monotonic()
            case "start" | "resume":
                doing = "Training" if event["event"] == "start" else f"Resuming {stage} at step {step:,}"
                ranks = f", {event['ranks']} ranks" if event["ranks"] > 1 else ""
                say(f"{doing} on {event['device']} in {event['precision']}{ranks}")
            case "fork":
                say(f"Forked {event['parent']} at step {step:,} of {stage}")
                for change in event["changes"] or ["nothing is changed"]:
                    say(f"  {change}")
            case "stage":
                self._begin_stage(step, event["steps"])
                epochs = self._steps / event["steps_an_epoch"]
                say(f"{stage}: {self._steps:,} steps, {epochs:{'.1f' if epochs >= 1 else '.2g'}} epochs")
                if self._in_terminal:
                    _draw_bar(stage, step, self._steps, "", [])
            case "lr_trial":
                loss = "not finite" if event["loss"] is None else f"{event['loss']:.4g}"
                say(f"{stage}: {event['steps']:,} steps at a learning rate of {event['lr']:.2g}, loss {loss}")
            case "lr":
                self._begin_stage(step, self._steps)
                say(f"{stage}: training at a learning rate of {event['lr']:g}")
            case "stage_end":
                how = "stopped early" if event["stopped_early"] else "done"
                kept, metrics = event["selected_step"], _format_metrics(event["metrics"])
                keeping = f", keeping the weights of step {kept:,}" if kept != step else ""
                validation = f"; validation {metrics}" if metrics else ""
                say(f"{stage}: {how} in {format_seconds(event['seconds'])}{keeping}{validation}")
            case "upload" if event.get("caught_up"):  # any other is also a warning
                say(event["message"])
            case "stop":
                say(f"Saving {stage} at step {step:,}")
            case "error":
                _bar.close()

    def _on_step(self, event: dict[str, Any]) -> None:
        self._of_all.add(event)
        self._of_task[event.get("task", "")].add(event)
        now, step, last = time.monotonic(), event["step"], self._validation
        if now - self._shown_at < (_REDRAW_SECONDS if self._in_terminal else _LOG_SECONDS):
            return
        self._shown_at = now
        seconds_left = (now - self._started) / max(1, step - self._first_step) * (self._steps - step)
        left = f"{format_seconds(seconds_left)} left"
        if 1 < len(self._of_task) <= _TASKS_SHOWN_APART:
            lines = [
                f"{task}: " * bool(task) + "  ".join(own.lines())
                for task, own in sorted(self._of_task.items())
            ]
        else:
            lines = self._of_all.lines()
        if last is not None:
            metrics = _format_metrics(last["metrics"], None if self._in_terminal else _METRICS_IN_A_LOG_LINE)
            lines.append(f"validation at step {last['step']:,}{' (best)' * last['best']}: {metrics}")
        if self._in_terminal:
            _draw_bar(event["stage"], step, self._steps, left, lines)
        else:
            say("  ".join([f"{event['stage']} {step:,}/{self._steps:,}", left, *lines]))
            self._validation = None  # a log has it once


def _format_metrics(metrics: dict[str, float | None], most: int | None = None) -> str:
    """Those of the whole stage, without each task's own. None stands for a value that is not finite."""
    own = {name: value for name, value in metrics.items() if name.partition("/")[2] not in metrics}
    return "  ".join([f"{name} {math.nan if v is None else v:.4g}" for name, v in own.items()][:most])


def _draw_bar(stage: str, step: int, steps: int, time_left: str, lines: list[str]) -> None:
    from rich.console import Console
    from rich.progress_bar import ProgressBar
    from rich.table import Column, Table
    from rich.text import Text

    console = Console(file=sys.stderr, force_jupyter=False)
    top = Table.grid(Column(no_wrap=True), Column(ratio=1), Column(no_wrap=True), padding=(0, 1), expand=True)
    top.add_row(Text(printable(stage)), ProgressBar(steps, step), Text(f"{step:,}/{steps:,}  {time_left}"))
    with console.capture() as captured:
        console.print(top, *(Text(printable(line)) for line in lines), sep="\n", width=100)
    _show_below_cursor(captured.get().rstrip("\n"))


def _show_below_cursor(frame: str) -> None:
    """Until anything else is written to the terminal: a warning, a traceback, a user's print.

    Not rich's Live, which hides the cursor and reformats all output until it is stopped. No event says that
    `fit` has raised, so nothing here may depend on being stopped.
    """
    terminal, height = sys.stderr, frame.count("\n") + 1

    def erase_and_write(write: Callable[[str], int], text: str) -> int:
        _bar.close()
        return write(text)

    _bar.close()
    _bar.callback(print, _ERASE_BELOW, end="", file=terminal, flush=True)
    print(f"\n{frame}\r\x1b[{height}A", end="", file=terminal, flush=True)
    for stream in (sys.stdout, terminal):
        if stream.isatty():
            _bar.callback(setattr, stream, "write", stream.write)
            stream.write = functools.partial(erase_and_write, stream.write)  # type: ignore[method-assign]
