"""The command that started a recipe's run, as run.json has it."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from stoker.decoding import decode
from stoker.engine.settings import Runtime
from stoker.errors import InputError
from stoker.recipes import recipe_module
from stoker.recipes.config import TrainConfig
from stoker.runs.folder import RunFolder


def recorded_command(folder: RunFolder) -> tuple[TrainConfig, Path, Runtime]:
    """The settings, the training data and the runtime. A pause is asked for anew each time."""
    record, source = folder.require_record(), str(folder.record)
    command = record["command"]

    def find(path: Path) -> Path:
        """Data that was moved along with the run is found by its place relative to it."""
        beside = (folder.path.resolve() / os.path.relpath(path, command["out"])).resolve()
        return beside if beside.exists() and not path.exists() else path

    settings = decode(recipe_module(record["recipe"], "config").Config, command["settings"], source)
    found: dict[str, Any] = {
        n: type(getattr(settings, n))(find(path)) for n, path in settings.paths().items()
    }
    if not (data := find(Path(command["data"]))).exists():
        raise InputError(
            f"{data} is gone. Repeat the train command with the data's new place, which resumes the run."
        )
    runtime = decode(Runtime, {**command["runtime"], "stop_after": None}, source)
    return dataclasses.replace(settings, **found), data, runtime
