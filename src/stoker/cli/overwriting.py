"""What an output may not take the place of."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from stoker.errors import InputError, StokerError
from stoker.runs.buckets import refuse_url
from stoker.runs.files import read_json
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.reader import fetched


def refuse_overwriting(flag: str, out: Path | None, run: Path, inputs: Mapping[str, Path]) -> None:
    """Spare the command's `inputs` (by what to call them), any run or model, and the data of `run`."""
    refuse_url(out or "")
    if out is None or (out.exists() and not out.is_file()):  # such as a pipe
        return
    for what, path in [*inputs.items(), *_data_of(run, out)]:
        if out.exists() and (_is_standard_input(out) if str(path) == "-" else _lies_in(out, path)):
            raise InputError(f"{flag} {out} would overwrite {what}. Choose another file.")
    for folder in out.resolve().parents:
        if (folder / "run.json").exists() and _is_run(folder) and _is_part_of(RunFolder(folder), out):
            raise InputError(f"{flag} {out} is a part of the run {folder}. Choose another file.")
        if out.resolve().relative_to(folder).as_posix() in _files_of_model(folder):
            raise InputError(f"{flag} {out} is a part of the model {folder}. Choose another file.")


def refuse_training_into_inputs(out: Path, inputs: Mapping[str, Path]) -> None:
    """A run inside its data is passed over when that is read, but one that is its data cannot be."""
    folder = RunFolder(out)
    for flag, path in inputs.items():
        if flag == "--init" or not path.exists():
            continue
        if folder.path.resolve() == path.resolve() and flag not in ("--encoder", "--teacher"):
            raise InputError(f"--out {out} is also {flag}. Give the run a folder of its own.")
        if folder.owns(path):
            raise InputError(f"{path} ({flag}) lies where a run in {out} writes. Choose another --out.")


def _lies_in(file: Path, place: Path) -> bool:
    """Under any name or link."""
    if place.is_dir():
        names = (file.resolve(), file.parent.resolve() / file.name)
        return any(name.is_relative_to(place.resolve()) for name in names)
    return place.exists() and file.samefile(place)


def _is_standard_input(file: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return os.path.samestat(os.fstat(sys.stdin.fileno()), file.stat())
    return False


def _is_run(folder: Path) -> bool:
    with contextlib.suppress(StokerError):
        return RunFolder(folder).read_record() is not None
    return False


def _is_part_of(run: RunFolder, file: Path) -> bool:
    """In model/, the model's own list decides."""
    return run.owns(file) and not file.resolve().is_relative_to(run.model.resolve())


def _files_of_model(folder: Path) -> list[str]:
    with contextlib.suppress(StokerError):
        return ["stoker.json", *read_json(folder / "stoker.json")["files"]]
    return []


def _data_of(run: Path, out: Path) -> Iterator[tuple[str, Path]]:
    """Of the run that the model belongs to, and of any that the output is in."""
    from stoker.kit.recorded import recorded_paths

    run = fetched(run, "records") if out.exists() else run
    for folder in filter(_is_run, [run, run.resolve().parent, *out.resolve().parents]):
        with contextlib.suppress(StokerError):
            yield from ((f"data of the run {folder}", path) for path in recorded_paths(RunFolder(folder)))
