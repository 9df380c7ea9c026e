"""Copies of a run's numbers in TensorBoard and in Weights & Biases. Neither can stop the training."""

import contextlib
import html
import importlib.util
import math
import os
import re
import textwrap
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from stoker.errors import warn
from stoker.runs.events import Event
from stoker.runs.files import write_text
from stoker.runs.folder import RunFolder

_OF_A_STEP = ("loss", "lr", "grad_norm", "rows_per_second", "tokens_per_second", "loss_scale")
_WAIT_SECONDS = 30
_FINISH_SECONDS = 30


class _Tracker(Protocol):
    def log(self, numbers: Mapping[str, float], step: int) -> None: ...

    def show(self, texts: Mapping[str, str], images: Mapping[str, Path], step: int) -> None: ...

    def close(self, summary: Mapping[str, Any]) -> None: ...


class _TensorBoard:
    def __init__(self, folder: RunFolder, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # The steps after the checkpoint are about to be taken again.
        self._writer = SummaryWriter(folder.record.with_name("tensorboard"), purge_step=steps_done + 1)

    def log(self, numbers: Mapping[str, float], step: int) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)

    def show(self, texts: Mapping[str, str], images: Mapping[str, Path], step: int) -> None:
        import numpy as np
        from PIL import Image

        for name, text in texts.items():
            self._writer.add_text(
                name, textwrap.indent(text, "    "), step
            )  # or it would be read as Markdown
        for name, file in images.items():
            with Image.open(file) as image:
                self._writer.add_image(name, np.array(image.convert("RGB")), step, dataformats="HWC")

    def close(self, summary: Mapping[str, Any]) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, folder: RunFolder, steps_done: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        record, name = folder.require_record(), folder.record.with_name("wandb") / "run-id"
        if not name.exists():
            name.parent.mkdir(exist_ok=True)
            write_text(name, uuid.uuid4().hex[:12])
        self._run = wandb.init(
            id=name.read_text().strip(),
            resume="allow",
            reinit="create_new",  # the user's script may have a run of its own
            project=os.environ.get("WANDB_PROJECT", "stoker"),
            name=os.environ.get("WANDB_NAME", folder.path.resolve().name),
            dir=folder.record.parent,
            config=record["config"] or {key: record["plan"][key] for key in ("seed", "budget", "stages")},
            allow_val_change=True,
            settings=wandb.Settings(
                console="off",
                init_timeout=_WAIT_SECONDS,
                login_timeout=_WAIT_SECONDS,
                finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", _FINISH_SECONDS)),
                finish_timeout_raises=True,
            ),
        )
        # W&B drops whatever goes back on its own count, as steps do after a rollback or a kill.
        self._run.define_metric("*", step_metric="step")

    def log(self, numbers: Mapping[str, float], step: int) -> None:
        self._run.log({**numbers, "step": step})

    def show(self, texts: Mapping[str, str], images: Mapping[str, Path], step: int) -> None:
        import wandb

        shown: dict[str, Any] = {name: wandb.Image(str(file)) for name, file in images.items()}
        shown |= {name: wandb.Html(f"<pre>{html.escape(text)}</pre>") for name, text in texts.items()}
        self._run.log({**shown, "step": step})

    def close(self, summary: Mapping[str, Any]) -> None:
        self._run.summary.update(
            {key: summary[key] for key in ("status", "metrics", "verdict") if key in summary}
        )
        self._run.finish(exit_code=int(summary.get("status") == "failed"))


_KINDS: dict[str, Callable[[RunFolder, int], _Tracker]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WeightsAndBiases,
}


class Trackers:
    def __init__(self, names: Sequence[str], folder: RunFolder, steps_done: int) -> None:
        self._folder, self._open = folder, dict[str, _Tracker]()
        for name in dict.fromkeys(names):
            with self._failing(name):
                if importlib.util.find_spec(name) is None:
                    raise ModuleNotFoundError('it is not installed. Run: pip install "stoker[tracking]"')
                self._open[name] = _KINDS[name](folder, steps_done)

    def log(self, event: Event, steps_before_stage: int) -> None:
        step = steps_before_stage + event["step"]
        for name, tracker in list(self._open.items()):
            with self._failing(name):
                if event["event"] == "watch":
                    texts = {f"{event['stage']}/{key}": text for key, text in event["texts"].items()}
                    files = {
                        f"{event['stage']}/{k}": self._folder.sample(f) for k, f in event["images"].items()
                    }
                    tracker.show(texts, files, step)
                elif numbers := _numbers(event):
                    tracker.log(numbers, step)

    def close(self) -> None:
        for name, tracker in list(self._open.items()):
            with self._failing(name):
                tracker.close(self._folder.read_summary() or {})

    @contextlib.contextmanager
    def _failing(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a client passes on whatever its disk and its network raise
            self._open.pop(name, None)
            cause = re.sub(r"\s+", " ", str(error)).rstrip(". ") or type(error).__name__
            warn(f"The run goes on without {name}, which failed: {cause}. metrics.jsonl has every event.")


def _numbers(event: Event) -> dict[str, float]:
    if event["event"] == "train":
        task = f"{event['task']}/" if "task" in event else ""
        numbers = {task + key: event.get(key) for key in _OF_A_STEP}
        numbers |= {f"{task}terms/{name}": value for name, value in event.get("terms", {}).items()}
    elif event["event"] == "eval":
        numbers = {f"val/{key}": value for key, value in event["metrics"].items()}
    else:
        numbers = {event["event"]: 1} if event["event"] in ("skip", "rollback", "out_of_memory") else {}
    return {f"{event['stage']}/{k}": v for k, v in numbers.items() if v is not None and math.isfinite(v)}
