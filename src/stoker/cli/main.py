"""The `stoker` command: finds the sub-command, and runs it."""

import importlib
import signal
import sys
import warnings
from typing import NoReturn

from stoker.cli import exits
from stoker.cli.progress import say
from stoker.engine.safety.stop import counting_from_now
from stoker.errors import InputError, StokerWarning, Stopped, suggest
from stoker.version import __version__

# Each command's module, its arguments and what it does.
_COMMANDS = {
    "demo": ("train", "[RECIPE]", "train on built-in data, with no download"),
    "train": ("train", "RECIPE DATA --out RUN", "train a recipe on your files; repeat it to resume"),
    "resume": ("train", "RUN", "go on with a run that was stopped"),
    "fork": ("fork", "RUN --step N --out NEW", "go on from a step with another learning rate or length"),
    "predict": ("use", "RUN INPUT", "write one JSON line for each row of INPUT"),
    "evaluate": ("use", "RUN DATA", "score a model on labelled data"),
    "audit": ("audit", "RUN [--out FILE]", "list the training rows whose label is most likely wrong"),
    "backtest": (
        "backtest",
        "RUN DATA --since DATE",
        "refit a forecast model as it walks forward, and test it",
    ),
    "generate": ("use", "RUN --out FILE.mid|FILE.wav", "write a new song with a music model"),
    "serve": ("serve", "RUN [--port 8000]", "answer HTTP requests, or stand in for a hosted Jev API"),
    "status": ("status", "RUN...", "show runs' status and metrics, and how they differ"),
    "report": ("status", "RUN... [--out FILE.html]", "write a run's report, or compare several"),
    "replay": ("explain", "RUN --step N", "take one step again, and list its rows by loss"),
    "check": ("explain", "SCRIPT.py", "try your own fit call for the usual silent faults"),
    "doctor": ("doctor", "[--device D]", "try this machine: training, exact resume, speed and disk"),
    "cache": ("cache", "[--clear]", "show or clear the cache of prepared datasets"),
    "export": (
        "export",
        "RUN --to onnx|hf --out DIR",
        "write a model for other programs, or push it to the hub",
    ),
}


def _help() -> str:
    from stoker.kit.registry import describe_recipes

    commands = [f"  {f'{name} {takes}':<35}{does}" for name, (_, takes, does) in _COMMANDS.items()]
    return "\n".join(
        [
            "usage: stoker COMMAND [--help]\n",
            "Train PyTorch models in runs that resume bit for bit and survive faults.\n",
            *("commands:", *commands, "\nrecipes:", describe_recipes()),
        ]
    )


def main() -> NoReturn:
    # Outside `fit` there is nothing to save, so a signal ends the command at once.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), _stop)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    exits.owns_process = True
    sys.exit(run(sys.argv[1:]))


def _stop(number: int, frame: object) -> NoReturn:
    raise Stopped(128 + number)


def run(arguments: list[str]) -> int:
    """Carry out a command line, and return its exit code."""
    training = bool(arguments) and _COMMANDS.get(arguments[0], ("",))[0] in ("train", "fork", "backtest")
    with warnings.catch_warnings(), counting_from_now():
        warnings.simplefilter("always", StokerWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        return exits.exit_code(lambda: _dispatch(arguments), resumable=training)


def _dispatch(arguments: list[str]) -> None:
    if not arguments:
        raise InputError(f"Name a command.\n\n{_help()}")
    command, *rest = arguments
    if command in ("-h", "--help", "help"):
        print(_help())
    elif command == "--version":
        print(f"stoker {__version__}")
    elif command in _COMMANDS:
        getattr(importlib.import_module(f"stoker.cli.{_COMMANDS[command][0]}"), command)(rest)
    else:
        raise InputError(f'There is no command "{command}". {suggest(command, _COMMANDS)}')
