"""What σReparam, infilling and warm restarts each give to a small VAE of `music`, on validation songs.

DATA holds pop909_aligned.tar.xz and pop909_songs.csv. The job speed times steps at the default size.
"""

import contextlib
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.reporting import chosen_jobs, print_table
from stoker.kit.launch import Launch
from stoker.recipes.music.config import Config
from stoker.recipes.music.train import train

Event = dict[str, Any]
# The autoencoder gets 3,000 steps, which are two whole periods of restarts. The later stages never run.
SMALL = {"width": 96, "batch_size": 24, "steps": 3500, "epochs": (0.5, 12, 1, 3.2)}
OPTIONS = {
    "default": {},
    "sigma-reparam": {"sigma_reparam": True},
    "no-infilling": {"epochs": (0, 12.2, 1, 3.2)},
    "restarts": {"restarts": True},
}


class Enough(BaseException):
    pass


def events(data: Path, run: Path, until: Callable[[Event], bool], **settings: Any) -> list[Event]:
    found = []

    def watch(event: Event) -> None:
        found.append(event)
        if event["stage"] == "autoencoder" and until(event):
            raise Enough

    with contextlib.suppress(Enough):
        config = Config(songs=data / "pop909_songs.csv", **settings)
        train(config, Launch("music", data / "pop909_aligned.tar.xz", run, on_event=watch))
    return found


def speed(data: Path, folder: Path) -> None:
    rows = []
    for reparam in (False, True):
        settings = {"sigma_reparam": reparam, "epochs": (0, 12, 2, 20)}
        taken = events(data, folder / str(reparam), lambda event: event["step"] == 30, **settings)
        rows.append([reparam, f"{statistics.median(e['tokens_per_second'] for e in taken[-25:]):,.0f}"])
    print_table(["σReparam", "Notes a second"], rows)


def main() -> None:
    for job, data, folder in chosen_jobs(__doc__, [*OPTIONS, "speed"]):
        if job == "speed":
            speed(data, folder)
            continue
        end = events(data, folder, lambda event: event["event"] == "stage_end", **SMALL | OPTIONS[job])[-1]
        scores = (f"{end['metrics'][name]:.4f}" for name in ("loss", "note_accuracy"))
        print_table(["VAE", "Steps", "Loss", "Note accuracy"], [[job, end["steps"], *scores]])


if __name__ == "__main__":
    main()
