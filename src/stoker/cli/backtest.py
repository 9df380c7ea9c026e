"""The command that walks a model forward through a history: backtest."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

from stoker.cli.train import launch
from stoker.engine.settings import Runtime
from stoker.errors import InputError
from stoker.kit.registry import find_recipe
from stoker.runs.buckets import is_url
from stoker.runs.model_folder import open_model
from stoker.shipping.hub import located

_USUAL_RECIPE = "forecast"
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
    named = arguments[0] if arguments and not arguments[0].startswith("-") else None
    recipe = (named and open_model(located(named)).recipe) or _USUAL_RECIPE
    if (action := find_recipe(recipe).backtest) is None:
        raise InputError(f"That run holds a {recipe} model, and only a {_USUAL_RECIPE} model has a backtest.")
    fields: list[Any] = [
        ("options", Annotated[action.options, _Flat]),
        ("runtime", Annotated[Runtime, _Flat], field(default=Runtime())),
    ]
    command: Any = dataclasses.make_dataclass(
        "Backtest", fields, bases=(_Backtest,), frozen=True, kw_only=True
    )
    parsed = tyro.cli(command, args=arguments, prog="stoker backtest", description=_Backtest.__doc__)
    if (folder := open_model(located(parsed.run))).recipe != recipe:
        raise InputError(f"{parsed.run} holds no {recipe} model.")
    name = parsed.run.name if is_url(parsed.run) else parsed.run.resolve().name
    out = parsed.out or Path("runs", f"{name}-backtest")
    launch(recipe, action.settings(folder, parsed.options), parsed.data, out, parsed.runtime, extend=False)
