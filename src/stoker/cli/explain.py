"""The commands that look inside a run: replay and check."""

import dataclasses
import math
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import tyro

from stoker.cli import exits
from stoker.cli.progress import say
from stoker.engine.settings import require_count
from stoker.errors import StokerError
from stoker.report.scores import format_table
from stoker.runs.files import to_json
from stoker.runs.mirror.reader import fetched_run

if TYPE_CHECKING:
    from stoker.engine.run import Call
    from stoker.explain.findings import Finding
    from stoker.explain.replaying import Replay


@dataclass(frozen=True)
class _Replay:
    """Take one step of a run again, and list its rows by loss. The run stays as it is."""

    run: tyro.conf.Positional[Path]
    """The run folder, or its URL."""
    step: int
    """Counted from 1 within its stage, as in the log."""
    stage: str | None = None
    """By default one that skipped the step or raised in it, or else the last that took it."""
    script: Path | None = None
    """For your own model: the script that calls fit. Its own arguments go last, after --."""
    rows: int = 20
    """How many rows to list."""
    device: str = "auto"
    """cpu, mps, cuda or cuda:N."""
    json: bool = False
    """Print all of it as JSON."""


@dataclass(frozen=True)
class _Check:
    """Try a script's first fit for a few steps in a scratch folder. Its own arguments go last, after --."""

    script: tyro.conf.Positional[Path]
    """A Python file that calls stoker.fit."""
    json: bool = False
    """Print one JSON line for each check."""


def ours_and_theirs(arguments: list[str]) -> tuple[list[str], list[str]]:
    at = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:at], arguments[at + 1 :]


def replay(arguments: list[str]) -> None:
    ours, theirs = ours_and_theirs(arguments)
    parsed, output = tyro.cli(_Replay, args=ours, prog="stoker replay"), sys.stdout
    require_count("--rows", parsed.rows)
    from stoker.explain.replaying import Replayer, is_another_run

    replayer = Replayer(fetched_run(parsed.run, "all"), parsed.step, parsed.stage, parsed.device, say)

    def show(found: "Replay") -> None:
        text = to_json(dataclasses.asdict(found), 2) if parsed.json else _format_replay(found, parsed.rows)
        print(text, file=output, flush=True)

    if parsed.script is None:
        show(replayer.of_recipe())
    else:
        inside_script(
            parsed.script,
            theirs,
            lambda call: show(replayer(call)),
            lambda call: is_another_run(replayer.folder, call),
        )


def inside_script(
    script: Path, arguments: list[str], work: Callable[["Call"], None], passes: Callable[["Call"], bool]
) -> None:
    """Do the `work` in place of the script's fit. There, sys.stdout is standard error."""
    from stoker.explain.scripts import users_faults, with_script

    with_script(script, arguments, lambda call: exits.last_of_all(users_faults()(lambda: work(call))), passes)


def _format_replay(found: "Replay", most: int) -> str:
    logged, task = found.logged, f', task "{found.task}"' * bool(found.task)
    was = {
        "train": f"was logged with a loss of {logged.get('loss')}",
        "skip": f"was skipped, as its {logged.get('reason')}",
        "error": f"raised {logged.get('reason')}",
    }[logged["event"]]
    now = f"loss {found.loss:.6g}, gradient norm {found.grad_norm:.6g}"
    lines = [
        f'Step {found.step:,} of stage "{found.stage}"{task}: {"it raises" if found.error else now}.',
        f"It {was}" + (", and the replay agrees." if found.exact else ". The replay DIFFERS from that."),
    ]
    lines += [f"It now raises {found.error}."] if found.error and not found.exact else []
    if not found.exact:
        unknown = "changed code, or state that the model does not hold"
        lines.append(f"The likely cause: {'; '.join(found.doubts) or unknown}.")
    lines += [str(found.fault)] if found.fault else []
    raising = [row for row in found.rows[:most] if row.error]
    lines += [f"{row.place or f'row {row.index}'} alone raises {row.error}" for row in raising]
    if not found.rows:
        return "\n".join(
            [*lines, "The loss cannot be taken of one row alone in eval mode, so no rows are listed."]
        )

    def number(value: float) -> str:
        return f"{value:.4g}" if math.isfinite(value) else "not finite"

    rows = [
        [row.place or f"row {row.index}", number(row.loss), number(row.grad_norm), number(row.weight)]
        for row in found.rows[len(raising) : most]
    ]
    lines += [
        "",
        format_table([["each row alone, without dropout", "loss", "gradient norm", "weight"], *rows]),
    ]
    return "\n".join(lines + [f"and {len(found.rows) - most:,} more rows"] * (len(found.rows) > most))


def format_finding(finding: "Finding", output: TextIO, place: str = "") -> str:
    """Each is printed as soon as it is known, so the columns have fixed widths."""
    verdict = {True: "ok", False: "FAILED", None: "skipped"}[finding.passed]
    row = [
        f"{verdict:<7}",
        f"{finding.check:<11}",
        f"[{place}] " * bool(place) + " ".join(finding.message.split()),
    ]
    return format_table([row], 3, shutil.get_terminal_size().columns if output.isatty() else None)


def check(arguments: list[str]) -> None:
    ours, theirs = ours_and_theirs(arguments)
    parsed, output, started_in = tyro.cli(_Check, args=ours, prog="stoker check"), sys.stdout, Path.cwd()
    from stoker.explain import checking

    def again(folder: Path) -> str | None:
        return checking.resume_in_new_process(folder, parsed.script, theirs, started_in)

    def show(call: "Call") -> None:
        failed = 0
        for place, finding in checking.findings(call, again):
            failed += finding.passed is False
            text = (
                to_json({"place": place, **vars(finding)})
                if parsed.json
                else format_finding(finding, output, place)
            )
            print(text, file=output, flush=True)
        if failed:
            raise StokerError(f"{parsed.script} fails {failed} of the checks.")

    inside_script(parsed.script, theirs, show, lambda call: False)
