"""A recipe's model in its folder: the weights, and all the rest as RECIPE.json."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from stoker.decoding import decode
from stoker.engine.public import Device, Runtime
from stoker.runs.files import read_json, write_json
from stoker.runs.model_folder import ModelFolder

Setup = TypeVar("Setup")
Model = TypeVar("Model", bound=torch.nn.Module)


def write_setup(folder: Path, recipe: str, setup: Any) -> None:
    write_json(folder / f"{recipe}.json", dataclasses.asdict(setup))


def read_setup(folder: ModelFolder, kind: type[Setup]) -> Setup:
    name = f"{folder.recipe}.json"
    return decode(kind, read_json(folder.path / name), name)


def rebuilt(folder: ModelFolder, build: Callable[[], Model]) -> Model:
    """Build the model and load its weights, leaving the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        model = build()
    model.load_state_dict(dict(folder.weights()))
    return model


def predicting_on(device: str) -> Device:
    return Device.of(Runtime(device=device, precision="fp32"))
