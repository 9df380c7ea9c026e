"""The status command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from stoker.cli.scores import format_metric, format_table
from stoker.errors import InputError
from stoker.runs.events import read_events
from stoker.runs.files import to_json
from stoker.runs.folder import RunFolder
from stoker.units import format_seconds

_TAIL_BYTES = 1 << 20


@dataclass(frozen=True)
class _Status:
    """Show where runs stand."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Run folders."""
    json: bool = False
    """Print one JSON line for each run."""


def status(arguments: list[str]) -> None:
    parsed = tyro.cli(_Status, args=arguments, prog="stoker status")
    if not parsed.runs:
        raise InputError("Name at least one run folder.")
    runs = [_standing(RunFolder(path)) for path in parsed.runs]
    if parsed.json:
        print("\n".join(map(to_json, runs)))
        return
    names = list(dict.fromkeys(name for run in runs for name in run["metrics"]))
    table = [["run", "status", "stage", "step", "time", *names]]
    for run in runs:
        time = format_seconds(run["seconds"]) if "seconds" in run else "-"
        scores = [format_metric(name, run["metrics"].get(name)) for name in names]
        table.append([run["run"], run["status"], run["stage"] or "-", f"{run['step']:,}", time, *scores])
    print(format_table(table, left_aligned=3))
    for run in runs:
        if remark := run.get("reason") or run.get("verdict"):
            print(f"{run['run']}: {remark}")


def _standing(folder: RunFolder) -> dict[str, Any]:
    standing = {"run": str(folder.path), "recipe": folder.require_record()["recipe"]}
    standing |= {"stage": None, "step": 0, "metrics": {}}
    for event in read_events(folder.log, _TAIL_BYTES):
        if event["event"] in ("stage", "train", "skip"):
            standing |= {"stage": event["stage"], "step": event["step"]}
        elif event["event"] == "eval":
            standing["metrics"] = event["metrics"]
    if (summary := folder.read_summary()) is not None:
        return standing | summary
    if folder.in_use():
        return standing | {"status": "running"}
    return standing | {
        "status": "stopped",
        "reason": "killed without notice; it resumes from its last checkpoint",
    }
