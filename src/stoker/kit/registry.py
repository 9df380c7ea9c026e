"""Finding recipes by name, and loading their models."""

import dataclasses
import functools
import os
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from stoker.errors import InputError, one_line, suggest
from stoker.kit.spec import RecipeSpec
from stoker.runs.buckets import shown
from stoker.runs.mirror.reader import fetched
from stoker.shipping.hub import located

_GROUP = "stoker.recipes"
# In the order to show them. A checkout that is not installed, as `make gpu` runs it, has no entry points.
BUILT_IN = ("decide", "tag", "forecast", "distill", "music")


@functools.cache
def recipes() -> dict[str, EntryPoint]:
    built_in = {name: EntryPoint(name, f"{_GROUP}.{name}:SPEC", _GROUP) for name in BUILT_IN}
    return built_in | {
        entry.name: entry for entry in entry_points(group=_GROUP) if entry.name not in BUILT_IN
    }


def find_recipe(name: str) -> RecipeSpec[Any, Any]:
    if name not in recipes():
        raise InputError(f'There is no recipe "{name}". {suggest(name, recipes())} Or install its package.')
    try:
        spec = recipes()[name].load()
    except Exception as error:
        raise InputError(f'The recipe "{name}" cannot be loaded: {one_line(error)}') from error
    if not isinstance(spec, RecipeSpec):
        raise InputError(f'The entry point of the recipe "{name}" has to name a RecipeSpec.')
    return spec


def describe_recipes() -> str:
    """For --help. Another package's summary stands for its recipe, which may take seconds to import."""
    summaries = {name: entry.dist and entry.dist.metadata["Summary"] for name, entry in recipes().items()}
    summaries |= {name: find_recipe(name).about for name in BUILT_IN}
    return "\n".join(f"  {name:<9} {about or ''}" for name, about in summaries.items())


def load(path: str | os.PathLike[str], device: str = "auto", *, trust_code: bool = False) -> Any:
    """The trained model of a recipe's run, model folder, URL or name on the hub, ready to `predict`.

    A model that needs its author's own Python code loads only with `trust_code`, which runs that code.
    """
    from stoker.runs.model_folder import open_model

    folder = dataclasses.replace(open_model(located(path)), trusted=trust_code)
    fetched(path, "records")  # which rows it trained on, for `evaluate`
    if folder.recipe is None:
        raise InputError(
            f"{shown(path)} holds your own model, which only your code can build. "
            f'Build it, then call model.load_state_dict(stoker.read_weights("{shown(path)}")).'
        )
    return find_recipe(folder.recipe).load(folder, device)
