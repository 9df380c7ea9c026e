"""Writes the runs that tests/stored keeps of a new format.

    PYTHONPATH=tests python -m support.store /project

They record their paths, so write them to a neutral place, and then move its format-N into tests/stored.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import torch

import stoker
from benchmarks.commits.runs import DATA, RECIPES
from stoker.runs.files import FORMAT
from support.commands import command

INPUTS = {"decide-table": "table-test.csv", "music": None}


def input_of(recipe):
    return INPUTS.get(recipe, f"{recipe}.jsonl")


def main(root):
    from test_stored import own_script

    data, folder = shutil.copytree(DATA, root / DATA.name), root / f"format-{FORMAT}"
    for name, stop_after in (("own-finished", None), ("own-paused", "36 steps")):
        torch.manual_seed(0)
        with contextlib.suppress(stoker.Stopped):
            own_script(folder / name, stop_after)
    for recipe, words in RECIPES.items():
        train = ["train", *words.format(data=data).split(), "--precision", "fp32", "--keep", 2]
        command(*train, "--out", folder / f"{recipe}-paused", "--stop-after", "2 steps", code=75)
        command(*train, "--out", finished := folder / f"{recipe}-finished")
        shutil.rmtree(finished / "checkpoints")
        if name := input_of(recipe):
            lines = command("predict", finished, data / name).lines[:3]
            (folder / f"{recipe}-predictions.json").write_text(json.dumps(lines) + "\n")
    for page in [*folder.glob("*/report.html"), *folder.glob("*/.pictures.json"), *folder.glob("*/.lock")]:
        page.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
