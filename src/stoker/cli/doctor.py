"""The command that tries a machine: doctor."""

import dataclasses
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from stoker.cli.explain import format_finding
from stoker.cli.progress import say
from stoker.errors import InputError, StokerError, listing
from stoker.runs.buckets import refuse_url
from stoker.runs.files import to_json

if TYPE_CHECKING:
    from stoker.explain.doctor.examination import Examination


@dataclass(frozen=True)
class _Doctor:
    """Train, kill and resume a small transformer, to see whether this machine is fit for a long run."""

    device: str = "auto"
    """cpu, mps, cuda or cuda:N."""
    folder: Path = Path()
    """Where you will keep your runs. Nothing is left in it."""
    json: bool = False
    """Print all of it as one line of JSON."""


def doctor(arguments: list[str]) -> None:
    parsed = tyro.cli(_Doctor, args=arguments, prog="stoker doctor")
    refuse_url(parsed.folder)
    folder = parsed.folder.expanduser().absolute()
    if not folder.is_dir():
        raise InputError(f"--folder: {parsed.folder} is not a folder. Make it, or name the one above it.")
    import torch

    from stoker.engine.hardware.ranks import join_ranks
    from stoker.explain.doctor.examination import examine

    ranks = join_ranks(torch.device("cpu"))
    if ranks.first:
        say("Trying this machine, for two minutes at most.")
    found = examine(ranks, parsed.device, folder)
    if ranks.first:
        print(to_json(dataclasses.asdict(found)) if parsed.json else _format(found), flush=True)
    ranks.gather(None)  # torchrun ends all ranks as soon as one fails
    if failed := [finding.check for finding in found.checks if finding.passed is False]:
        raise StokerError(f"This machine fails: {listing(failed)}.") if ranks.first else SystemExit(1)


def _format(found: "Examination") -> str:
    ranks = f", {found.ranks} ranks" * (found.ranks > 1)
    heading = f"{found.device} in {found.precision}, torch {found.torch}{ranks}"
    return "\n".join([heading, *(format_finding(check, sys.stdout) for check in found.checks)])
