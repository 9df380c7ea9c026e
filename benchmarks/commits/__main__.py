"""Train short seeded runs with two commits on this machine, and compare their loss curves and weights.

The exit code is 1 if any differ in a single bit.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import stoker
from benchmarks.commits.runs import OWN, RECIPES
from benchmarks.reporting import print_table

ROOT = Path(__file__).parents[2]
SAME = "identical"


def train(commit: str | None, folder: Path, names: list[str]) -> None:
    """With the source of `commit`, or else of the working tree."""
    folder.mkdir()
    if commit is not None:
        archive = subprocess.run(
            ["git", "archive", commit, "src"], cwd=ROOT, stdout=subprocess.PIPE, check=True
        )
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    source = {"PYTHONPATH": str((folder if commit else ROOT) / "src"), "STOKER_CACHE": str(folder / "cache")}
    arguments = [sys.executable, "-m", "benchmarks.commits.runs", str(folder), *names]
    done = subprocess.run(arguments, cwd=ROOT, env=os.environ | source, capture_output=True, text=True)
    if done.returncode or not all((folder / name / "model").exists() for name in names):
        sys.exit(f"{done.stderr}\nA run failed with {commit or 'the working tree'}.")


def losses(old: Path, new: Path) -> str:
    def curve(run: Path) -> list[tuple[str, int, float]]:
        events = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return [(e["stage"], e["step"], e["loss"]) for e in events if e["event"] == "train"]

    for was, now in itertools.zip_longest(curve(old), curve(new)):
        if was != now:
            stage, step, _ = was or now
            return f"from {stage} step {step}: {was and was[2]} against {now and now[2]}"
    return SAME


def weights(old: Path, new: Path) -> str:
    was, now = (stoker.read_weights(run / "model") for run in (old, new))
    if {name: tensor.shape for name, tensor in was.items()} != {name: t.shape for name, t in now.items()}:
        return "other names or shapes"
    gaps = {name: (was[name].double() - now[name].double()).abs().max() for name in was if was[name].numel()}
    if not (differing := [name for name in gaps if not torch.equal(was[name], now[name])]):
        return SAME
    return f"{len(differing)} of {len(was)} differ, by up to {max(gaps[name] for name in differing):.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commits", description=__doc__)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="another; by default the working tree")
    parser.add_argument("--runs", nargs="+", choices=[*OWN, *RECIPES], default=[*OWN, *RECIPES])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        old, new = Path(scratch, "old"), Path(scratch, "new")
        train(given.old, old, given.runs)
        train(given.new, new, given.runs)
        rows = [[name, *(of(old / name, new / name) for of in (losses, weights))] for name in given.runs]
    print_table(["Run", "Losses", "Weights"], rows)
    sys.exit(any(cell != SAME for row in rows for cell in row[1:]))


if __name__ == "__main__":
    main()
