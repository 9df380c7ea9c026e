"""The command that walks a model forward through a history: backtest."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

from stoker.cli.train import launch
from stoker.engine.settings import Runtime
from stoker.errors import InputError, listing
from stoker.kit.registry import BUILT_IN, find_recipe
from stoker.runs.buckets import is_url, shown
from stoker.runs.model_folder import open_model
from stoker.shipping.hub import located

_Flat = tyro.conf.arg(name="")


@dataclass(frozen=True, kw_only=True)
class _Backtest:
    """Refit a model as it walks forward, and test its risk figures. Repeating the command resumes it."""

    run: tyro.conf.Positional[Path]
    """A run or model folder, a run's URL, or a model's name on the hub. It is left as it is."""
    data: tyro.conf.Positional[Path]
    """The whole history, with the rows before --since."""
    out: Path | None = None
    """The backtest's own run folder, or its URL. By default runs/NAME-backtest."""


def backtest(arguments: list[str]) -> None:
    # The flags are those of the model's recipe. Unless RUN comes first, they are a built-in recipe's.
    first = next(iter(arguments), "-")
    folder = None if first.startswith("-") else open_model(located(first))
    able = [name for name in BUILT_IN if find_recipe(name).backtest]
    recipe = (folder and folder.recipe) or able[0]
    if (action := find_recipe(recipe).backtest) is None:
        raise InputError(f"That run holds a {recipe} model, and only a {listing(able)} model has a backtest.")
    fields: list[Any] = [
        ("options", Annotated[action.options, _Flat]),
        ("runtime", Annotated[Runtime, _Flat], field(default=Runtime())),
    ]
    command: Any = dataclasses.make_dataclass(
        "Backtest", fields, bases=(_Backtest,), frozen=True, kw_only=True
    )
    parsed = tyro.cli(command, args=arguments, prog="stoker backtest", description=_Backtest.__doc__)
    if (folder := folder or open_model(located(parsed.run))).recipe != recipe:
        raise InputError(f"{shown(parsed.run)} holds no {recipe} model.")
    place = parsed.run if is_url(parsed.run) else parsed.run.resolve()
    out = parsed.out or Path("runs", f"{place.parent.name if place.name == 'model' else place.name}-backtest")
    launch(recipe, action.settings(folder, parsed.options), parsed.data, out, parsed.runtime, extend=False)
