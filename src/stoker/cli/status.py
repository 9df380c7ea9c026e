"""The commands that show runs: status and report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from stoker.errors import InputError, printable
from stoker.report.run_status import environment, format_value, read_status, settings
from stoker.report.scores import format_metric, format_table
from stoker.runs.files import to_json
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.reader import fetched_run, glance
from stoker.units import format_seconds

_LONGEST_VALUE = 48


@dataclass(frozen=True)
class _Status:
    """Show each run's status and metrics, and the settings in which several runs differ."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Run folders or URLs."""
    json: bool = False
    """Print one JSON line for each run."""


@dataclass(frozen=True)
class _Report:
    """Write a run's report.html, also while it is unfinished."""

    run: tyro.conf.Positional[Path]
    """The run folder. For a URL, the page is written on this machine."""


def status(arguments: list[str]) -> None:
    parsed = tyro.cli(_Status, args=arguments, prog="stoker status")
    if not parsed.runs:
        raise InputError("Name at least one run folder.")
    folders = [glance(path) for path in parsed.runs]
    runs: list[dict[str, Any]] = [
        read_status(folder) | {"differs": own}
        for folder, own in zip(folders, _differing(folders), strict=True)
    ]
    if parsed.json:
        print("\n".join(map(to_json, runs)))
        return
    by_split = {split: [run for run in runs if _split_of(run) == split] for split in map(_split_of, runs)}
    print("\n\n".join(_table(split, own) for split, own in by_split.items()))
    for run in runs:
        if remark := run.get("reason") or run.get("verdict"):
            print(printable(f"{run['run']}: {remark}"))
        if run.get("behind_steps"):
            behind = f"{run['behind_steps']:,} more are saved only on {run['writer']}"
            print(printable(f"{run['run']}: the bucket has {run['saved_steps']:,} steps; {behind}"))
        if run.get("model") and run["status"] == "finished":
            print(printable(f"{run['run']}: the model's files are in {run['model']}"))
    if len(runs) > 1:
        rows = [[name, *(_truncated(run["differs"][name]) for run in runs)] for name in runs[0]["differs"]]
        header = ["setting", *(run["run"] for run in runs)]
        print()
        print(format_table([header, *rows], len(header)) if rows else "Their recorded settings are the same.")


def _split_of(run: dict[str, Any]) -> str:
    """The dataset split that its metrics were computed on."""
    scored = run.get("tasks", {"": run}).values()
    splits = {part.get("scored_on", {}).get("split", "val") for part in scored}
    return " and ".join(sorted(split.replace("val", "validation") for split in splits))


def _table(split: str, runs: list[dict[str, Any]]) -> str:
    """Runs share a table only if their scores are of the same split."""
    names = list(dict.fromkeys(name for run in runs for name in run["metrics"]))
    table = [["run", "status", "stage", "step", "time", "scored on", *names]]
    for run in runs:
        time = format_seconds(run["seconds"]) if "seconds" in run else "-"
        scores = [split if run["metrics"] else "-", *(format_metric(n, run["metrics"].get(n)) for n in names)]
        table.append([run["run"], run["status"], run["stage"] or "-", f"{run['step']:,}", time, *scores])
    return format_table(table, left_aligned=3)


def _differing(folders: list[RunFolder]) -> list[dict[str, Any]]:
    """Each run's value of every setting that is not the same in all."""
    records = [folder.require_record() for folder in folders]
    own = [settings(record) | environment(record) for record in records]
    if len({record["recipe"] for record in records}) > 1:  # all else would differ for that reason
        return [{"recipe": record["recipe"]} for record in records]
    names = dict.fromkeys(name for values in own for name in values)
    differing = [name for name in names if any(values.get(name) != own[0].get(name) for values in own)]
    return [{name: values.get(name) for name in differing} for values in own]


def _truncated(value: object) -> str:
    text = format_value(value)
    return text if len(text) <= _LONGEST_VALUE else "..." + text[3 - _LONGEST_VALUE :]


def report(arguments: list[str]) -> None:
    from stoker.report.page import write_report

    print(write_report(fetched_run(tyro.cli(_Report, args=arguments, prog="stoker report").run, "report")))
