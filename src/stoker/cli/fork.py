"""The command that goes on from a step of a run, in a new folder and with other settings."""

import argparse
import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

from stoker.cli.train import launch
from stoker.engine.settings import Runtime, require_count
from stoker.errors import InputError
from stoker.kit.config import TrainConfig
from stoker.kit.recorded import recorded_command
from stoker.runs.buckets import shown
from stoker.runs.mirror.reader import glance

_Flat = tyro.conf.arg(name="")
_LENGTH = ("steps", "budget", "epochs")
_MAY_CHANGE = ("lr", "schedule", "warmup", "weight_decay", "clip", *_LENGTH, "eval_every", "patience")


@dataclass(frozen=True)
class _Fork:
    """Go on from a step of a run in a new folder, with its optimiser state and its place in the data.

    The flags of `stoker train` change the learning rate, the schedule or the length. Repeating the command
    resumes the fork.
    """

    run: tyro.conf.Positional[Path]
    """The run folder, or its URL. It is left as it is."""
    step: int
    """How many of its steps to keep, over all stages."""
    out: Path
    """The fork's folder, or a URL."""


def fork(arguments: list[str]) -> None:
    if not arguments or arguments[0].startswith("-"):
        tyro.cli(_Fork, args=arguments, prog="stoker fork")
        raise InputError("Name the run first, as in: stoker fork RUN --step N --out NEW")
    run = Path(arguments[0]).expanduser()
    record = (parent := glance(run)).require_record()
    if "settings" not in record["command"]:
        raise InputError(
            f"{shown(run)} was started by your own script. "
            f'Give its fit a new folder, and fork=("{shown(run)}", STEP).'
        )
    was, data, runtime = recorded_command(parent)
    if getattr(was, "backtest", None):
        raise InputError(f"{shown(run)} is a backtest, which has no one model to go on with.")
    command: Any = dataclasses.make_dataclass(
        "Fork",
        [
            ("settings", Annotated[type(was), _Flat], field(default=_defaults(was, arguments))),
            ("runtime", Annotated[Runtime, _Flat], field(default=runtime)),
        ],
        bases=(_Fork,),
        frozen=True,
    )
    parsed = tyro.cli(command, args=arguments, prog="stoker fork", description=_Fork.__doc__)
    require_count("--step", parsed.step, least=0)
    _refuse_other_changes(was, parsed.settings, run)
    launch(record["recipe"], parsed.settings, data, parsed.out, parsed.runtime, False, (run, parsed.step))


def _defaults(settings: TrainConfig, arguments: list[str]) -> TrainConfig:
    """A new length replaces the parent's, of whichever kind."""
    peek = argparse.ArgumentParser(prog="stoker fork", add_help=False, allow_abbrev=False)
    for name in _LENGTH:
        peek.add_argument(f"--{name}", nargs="*")
    given = any(vars(peek.parse_known_args(arguments)[0]).values())
    return dataclasses.replace(settings, steps=None, budget=None) if given else settings


def _refuse_other_changes(was: TrainConfig, now: TrainConfig, run: Path) -> None:
    def flags(names: list[str]) -> str:
        return ", ".join(f"--{name.replace('_', '-')}" for name in names)

    free = [name for name in (*_MAY_CHANGE, *vars(was)) if name in _MAY_CHANGE or name.endswith("_lr")]
    free = [name for name in dict.fromkeys(free) if hasattr(was, name)]
    if changed := [
        name for name, value in vars(now).items() if name not in free and value != vars(was)[name]
    ]:
        raise InputError(
            f"A fork cannot change {flags(changed)}, only {flags(free)}. "
            f"To keep just the weights, train a new run with --init {shown(run)}."
        )
