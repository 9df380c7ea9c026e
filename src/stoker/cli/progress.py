"""Showing a run's events on standard error: a live line in a terminal, plain lines elsewhere."""

import math
import shutil
import sys
import time
from typing import Any

from stoker.errors import printable
from stoker.units import format_seconds

_LIVE_SECONDS = 0.1
_PLAIN_SECONDS = 15.0
_SMOOTHING = 0.95
_BAR_WIDTH = 20
_CLEAR_LINE = "\r\x1b[K"


def say(message: str) -> None:
    """One line on standard error, over the live line if there is one."""
    print((_CLEAR_LINE if sys.stderr.isatty() else "") + printable(message), file=sys.stderr, flush=True)


class Progress:
    """Pass one as `fit(..., on_event=Progress())`."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._begin(step=0, steps=0)

    def _begin(self, step: int, steps: int) -> None:
        self._first_step, self._steps = step, steps
        self._started = self._shown_at = time.monotonic()
        self._loss = self._loss_weight = 0.0

    def __call__(self, event: dict[str, Any]) -> None:
        stage, step = event["stage"], event["step"]
        match event["event"]:
            case "train":
                self._step(event)
            case "start" | "resume":
                doing = "Training" if event["event"] == "start" else f"Resuming {stage} at step {step:,}"
                ranks = f", {event['ranks']} ranks" if event["ranks"] > 1 else ""
                say(f"{doing} on {event['device']} in {event['precision']}{ranks}")
            case "stage":
                self._begin(step, event["steps"])
                say(f"{stage}: {self._steps:,} steps, {self._steps / event['steps_an_epoch']:.1f} epochs")
            case "eval":
                overall = {name: value for name, value in event["metrics"].items() if "/" not in name}
                scores = "  ".join(f"{name} {value:.4g}" for name, value in overall.items())
                say(f"{stage} {step:,}/{self._steps:,}  validation: {scores}{'  (best)' * event['best']}")
            case "stage_end":
                how = "stopped early" if event["stopped_early"] else "done"
                kept = event["selected_step"]
                keeping = f", keeping the weights of step {kept:,}" if kept != step else ""
                say(f"{stage}: {how} in {format_seconds(event['seconds'])}{keeping}")
            case "stop":
                say(f"Saving {stage} at step {step:,}")
            case _ if self._live:  # a warning is about to be printed
                print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    def _step(self, event: dict[str, Any]) -> None:
        if math.isfinite(event["loss"]):
            self._loss = _SMOOTHING * self._loss + event["loss"]
            self._loss_weight = _SMOOTHING * self._loss_weight + 1
        now, step = time.monotonic(), event["step"]
        if now - self._shown_at < (_LIVE_SECONDS if self._live else _PLAIN_SECONDS) or not self._loss_weight:
            return
        self._shown_at = now
        left = (now - self._started) / max(1, step - self._first_step) * (self._steps - step)
        unit = "tokens" if event["tokens_per_second"] else "rows"
        loss = self._loss / self._loss_weight
        line = (
            f"{step:,}/{self._steps:,}  loss {loss:.4g}  {format_seconds(left)} left  "
            f"lr {event['lr']:.2g}  {event[f'{unit}_per_second']:,.0f} {unit}/s"
        )
        if not self._live:
            say(f"{event['stage']} {line}")
            return
        bar = ("#" * (_BAR_WIDTH * step // self._steps)).ljust(_BAR_WIDTH, "-")
        fitted = f"{event['stage']} [{bar}] {line}"[: shutil.get_terminal_size().columns - 1]
        print(_CLEAR_LINE + fitted, end="", file=sys.stderr, flush=True)
