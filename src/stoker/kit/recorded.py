"""The command that started a recipe's run, as run.json has it."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from stoker.decoding import decode
from stoker.engine.settings import Runtime
from stoker.errors import InputError
from stoker.inputs.patterns import is_pattern
from stoker.kit.config import TrainConfig
from stoker.kit.registry import find_recipe, recipes
from stoker.runs.buckets import is_url
from stoker.runs.folder import RunFolder


def recorded_command(folder: RunFolder) -> tuple[TrainConfig, Path, Runtime]:
    """The settings, the training data and the runtime. --stop-after is not repeated."""
    settings, data = _settings_and_data(folder)
    if not data.exists() and not is_pattern(data):
        raise InputError(
            f"{data} is gone. Repeat the train command with the data's new path, which resumes the run."
        )
    recorded = folder.require_record()["command"]["runtime"]
    return settings, data, decode(Runtime, {**recorded, "stop_after": None}, str(folder.record))


def recorded_paths(folder: RunFolder) -> list[Path]:
    """The files and folders that a recipe's run reads, except --init."""
    if folder.require_record()["recipe"] not in recipes():
        return []
    settings, data = _settings_and_data(folder)
    within = find_recipe(folder.require_record()["recipe"]).files_named_by
    return [
        data,
        *(within(data) if within else ()),
        *(path for name, path in settings.paths().items() if name != "init"),
    ]


def _settings_and_data(folder: RunFolder) -> tuple[TrainConfig, Path]:
    record = folder.require_record()
    command = record["command"]

    def find(path: Path) -> Path:
        """Data that was moved along with the run is found by its path relative to the run."""
        if is_url(path):
            return path
        beside = (folder.path.resolve() / os.path.relpath(path, command["out"])).resolve()
        return beside if beside.exists() and not path.exists() else path

    kind = find_recipe(record["recipe"]).config
    settings = decode(kind, command["settings"], str(folder.record))
    found: dict[str, Any] = {
        n: type(getattr(settings, n))(find(path)) for n, path in settings.paths().items()
    }
    return dataclasses.replace(settings, **found), find(Path(command["data"]))
