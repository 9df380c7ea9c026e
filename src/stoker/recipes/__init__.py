"""Recipes: each goes from a user's files to a scored, usable model."""

import dataclasses
import importlib
import os
from types import ModuleType
from typing import Any

from stoker.errors import InputError, suggest
from stoker.shipping.hub import located

RECIPES = {
    "decide": "calibrated probabilities over choices, from a table of texts or records",
    "tag": "scored spans, from the links of articles or from span-labelled text",
    "forecast": "distributions and joint paths of returns, from price histories",
    "distill": "a tiny ALBERT encoder, from raw text and a large teacher",
    "music": "new multitrack songs, from MIDI files",
}


def recipe_module(recipe: str, part: str) -> ModuleType:
    """Every recipe has the same modules: config, train, predict and demo."""
    if recipe not in RECIPES:
        raise InputError(f'There is no recipe "{recipe}". {suggest(recipe, RECIPES)}')
    try:
        return importlib.import_module(f"stoker.recipes.{recipe}.{part}")
    except ModuleNotFoundError as error:
        raise InputError(
            f'{recipe} needs the module {error.name}. Run: pip install "stoker[{recipe}]"'
        ) from error


def load(path: str | os.PathLike[str], device: str = "auto", *, trust_code: bool = False) -> Any:
    """The trained model of a recipe's run or model folder, or of a name on the hub, ready to `predict`.

    A model that needs its author's own Python code loads only with `trust_code`, which runs that code.
    """
    from stoker.runs.model_folder import open_model

    folder = dataclasses.replace(open_model(located(path)), trusted=trust_code)
    if folder.recipe is None:
        raise InputError(
            f"{path} holds your own model, which only your code can build. "
            f'Build it, then call model.load_state_dict(stoker.read_weights("{path}")).'
        )
    return recipe_module(folder.recipe, "predict").load(folder, device)
