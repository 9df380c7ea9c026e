"""The command that ranks a run's training rows by how likely their label is wrong."""

import contextlib
import functools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from stoker.cli.explain import inside_script, ours_and_theirs
from stoker.cli.overwriting import refuse_overwriting
from stoker.cli.progress import say
from stoker.cli.use import write_out
from stoker.engine.settings import Runtime
from stoker.errors import InputError
from stoker.kit.launch import Launch
from stoker.kit.outputs import written
from stoker.kit.recorded import recorded_command
from stoker.kit.registry import find_recipe, load
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.reader import fetched_run

if TYPE_CHECKING:
    from stoker.engine.run import Call


@dataclass(frozen=True)
class _Audit:
    """List the training rows whose label is most likely wrong, the worst first. The run stays as it is."""

    run: tyro.conf.Positional[Path]
    """The run folder, or its URL."""
    out: Path | None = None
    """A file to write, in place of standard output. A .csv, .tsv, .xlsx or .parquet gets a table."""
    keep: tuple[str, ...] = ()
    """Columns of the training table to carry along, such as an id."""
    script: Path | None = None
    """For your own model: the script that calls fit. Its own arguments go last, after --."""
    stage: str | None = None
    """With --script: the stage whose rows to rank. By default the last."""
    device: str = "auto"
    """cpu, mps, cuda or cuda:N."""
    trust_code: bool = False
    """Run the Python code that the model's author gave it, if it has any."""


def audit(arguments: list[str]) -> None:
    ours, theirs = ours_and_theirs(arguments)
    parsed = tyro.cli(_Audit, args=ours, prog="stoker audit")
    refuse_overwriting(
        "--out", parsed.out, parsed.run, {"the script": parsed.script} if parsed.script else {}
    )
    if parsed.script is None:
        _of_recipe(parsed, fetched_run(parsed.run, "model", "records"))
    else:
        _of_script(parsed, parsed.script, theirs, fetched_run(parsed.run, "all"))


def _of_recipe(parsed: _Audit, folder: RunFolder) -> None:
    record = folder.require_record()
    if "settings" not in record["command"]:
        raise InputError(
            f"{folder.name} holds your own model, which only your code can build. Pass --script."
        )
    if (ranked := find_recipe(record["recipe"]).audit) is None:
        raise InputError(f"That run holds a {record['recipe']} model, whose rows have no labels to audit.")
    settings, data, _ = recorded_command(folder)
    launch = Launch(record["recipe"], data, folder.path, Runtime(parsed.device), say=say)
    model = functools.cache(lambda: load(folder.path, parsed.device, trust_code=parsed.trust_code))
    write_out(parsed.out, lambda: written(ranked(settings, launch, parsed.keep, model), parsed.out))


def _of_script(parsed: _Audit, script: Path, arguments: list[str], folder: RunFolder) -> None:
    from stoker.explain.auditing import ranked_rows
    from stoker.explain.replaying import is_another_run

    if parsed.keep:
        raise InputError("--keep needs a recipe's table. Give your Task a place= to name its rows.")
    folder.require_record()
    out, output = parsed.out and parsed.out.absolute(), sys.stdout  # the script may change both

    def rank(call: "Call") -> None:
        lines = ranked_rows(folder, call, parsed.stage, parsed.device, say, is_untrained=True)
        with contextlib.redirect_stdout(output):
            write_out(out, lambda: written(lines, out))
        output.flush()

    inside_script(script, arguments, rank, lambda call: is_another_run(folder, call))
