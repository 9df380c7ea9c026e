"""What a stage's `watch` gave, at a few evaluations from its first to its last."""

import base64
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from stoker.runs.events import Event
from stoker.runs.folder import RunFolder

_SHOWN = 4


@dataclass(frozen=True)
class Sample:
    name: str
    step: int
    text: str = ""
    png: str = ""
    """In base64."""


def shown_samples(folder: RunFolder, by_step: Mapping[int, Event], kept: int | None) -> list[Sample]:
    """`kept` is the step whose weights the stage ended with. It takes the place of the nearest other."""
    steps, samples = sorted(by_step), []
    shown = {steps[n * (len(steps) - 1) // (_SHOWN - 1)] for n in range(_SHOWN) if steps}
    if kept is not None and kept in by_step:
        shown = shown - {min(shown, key=lambda step: abs(step - kept))} | {kept}
    for step in sorted(shown):
        samples += [Sample(name, step, text) for name, text in by_step[step]["texts"].items()]
        for name, file in by_step[step]["images"].items():
            with contextlib.suppress(OSError):  # the user may have deleted it
                png = folder.sample(file).read_bytes()
                samples.append(Sample(name, step, png=base64.b64encode(png).decode()))
    return sorted(samples, key=lambda sample: sample.name)
