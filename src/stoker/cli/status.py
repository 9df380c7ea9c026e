"""The commands that show runs: status and report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from stoker.cli.chain import paused_encoder
from stoker.cli.progress import say
from stoker.errors import InputError, printable
from stoker.report.run_status import differing, format_value, read_status, sameness, scored_split
from stoker.report.scores import format_metric, format_table
from stoker.runs.buckets import refuse_url
from stoker.runs.files import to_json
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
    """Write a run's report, also while it is unfinished, or one page that compares several runs."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Run folders or URLs. Each is compared with the first."""
    out: Path | None = None
    """The page. By default the run's report.html, on this machine, or comparison.html for several."""


def status(arguments: list[str]) -> None:
    parsed = tyro.cli(_Status, args=arguments, prog="stoker status")
    if not parsed.runs:
        raise InputError("Name at least one run folder.")
    folders = [paused_encoder(path) or glance(path) for path in parsed.runs]
    records = [folder.require_record() for folder in folders]
    runs: list[dict[str, Any]] = [
        read_status(folder) | {"differs": own}
        for folder, own in zip(folders, differing(records), strict=True)
    ]
    if parsed.json:
        print("\n".join(map(to_json, runs)))
        return
    by_split = {
        split: [run for run in runs if scored_split(run) == split] for split in map(scored_split, runs)
    }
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
        print(format_table([header, *rows], len(header)) if rows else sameness(records))


def _table(split: str, runs: list[dict[str, Any]]) -> str:
    """Runs share a table only if their scores are of the same split."""
    names = list(dict.fromkeys(name for run in runs for name in run["metrics"]))
    table = [["run", "status", "stage", "step", "time", "scored on", *names]]
    for run in runs:
        time = format_seconds(run["seconds"]) if "seconds" in run else "-"
        scores = [split if run["metrics"] else "-", *(format_metric(n, run["metrics"].get(n)) for n in names)]
        table.append([run["run"], run["status"], run["stage"] or "-", f"{run['step']:,}", time, *scores])
    return format_table(table, left_aligned=3)


def _truncated(value: object) -> str:
    text = format_value(value)
    return text if len(text) <= _LONGEST_VALUE else "..." + text[3 - _LONGEST_VALUE :]


def report(arguments: list[str]) -> None:
    from stoker.report.page import write_page, write_report

    parsed = tyro.cli(_Report, args=arguments, prog="stoker report")
    if not parsed.runs:
        raise InputError("Name at least one run folder.")
    folders = [paused_encoder(place) or fetched_run(place, "report") for place in parsed.runs]
    if len(folders) == 1:
        refuse_url(parsed.out or "")
        print(write_report(folders[0], parsed.out))
        return
    from stoker.explain.comparing import compared

    refuse_url(out := parsed.out or Path("comparison.html"))
    page, sentences = compared(folders)
    write_page(out, page)
    for sentence in sentences:
        say(sentence)
    print(out)
