"""The export command."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import tyro

from stoker.cli.progress import say
from stoker.errors import InputError
from stoker.kit.registry import find_recipe
from stoker.runs.buckets import refuse_url
from stoker.runs.files import read_manifest, write_manifest, writing
from stoker.runs.mirror.reader import fetched
from stoker.shipping import hub

if TYPE_CHECKING:
    from stoker.runs.model_folder import ModelFolder


@dataclass(frozen=True)
class _Export:
    """Write a model for other programs, checked against its own outputs; or push it to the hub."""

    run: tyro.conf.Positional[Path]
    """A run or model folder, or a run's URL. A run also gives the model card its scores."""
    to: Literal["onnx", "hf"] | None = None
    """For onnxruntime, or for plain transformers."""
    out: Path | None = None
    """A new or an empty folder."""
    int8: bool = False
    """With --to onnx: quantise the graph, and compare its size, latency and outputs with those in fp32."""
    test: Path | None = None
    """With --int8: labelled rows, on which to score both."""
    push_to_hub: str | None = None
    """Upload the export, its card and the model itself to this Hugging Face repository."""
    public: bool = False
    """Make a new repository public, and allow one that is."""

    def __post_init__(self) -> None:
        if (self.push_to_hub is None and self.out is None) or (self.out and not self.to):
            raise InputError(
                "Pass --to onnx or --to hf with --out DIR; or --push-to-hub OWNER/MODEL; or all three."
            )
        if (self.int8 and self.to != "onnx") or (self.test and not self.int8):
            raise InputError("--int8 goes with --to onnx, and --test with --int8.")
        for path in (self.out, self.test):
            refuse_url(path or "")
        if self.push_to_hub is not None:
            hub.require_repo_name(self.push_to_hub)
        if self.out is not None and self.out.exists() and (not self.out.is_dir() or any(self.out.iterdir())):
            raise InputError(f"--out {self.out} is not an empty folder. Choose another, or delete it.")


def export(arguments: list[str]) -> None:
    parsed = tyro.cli(_Export, args=arguments, prog="stoker export")
    from stoker.kit.exporting import export as write_export
    from stoker.runs.model_folder import open_model

    model, repo = open_model(hub.located(parsed.run)), parsed.push_to_hub
    fetched(parsed.run, "records")  # for the card
    with contextlib.ExitStack() as stack:
        out = (
            parsed.out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stoker-"))) / "export"
        )
        with _whole_or_not_at_all(out) as partial:
            name = repo or out.resolve().name
            write_export(model, parsed.to, partial, name, repo is not None, say, parsed.int8, parsed.test)
        if parsed.out is not None:
            print(out)
        if repo is not None:
            files = {file.relative_to(out).as_posix(): file for file in out.rglob("*") if file.is_file()}
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stoker-")))
            private = hub.push(repo, files | _files_to_push(model, scratch), parsed.public)
            stays = ". It was there before and stays private; change that in its settings on the hub."
            say(f"Pushed to {repo}" + stays * (private and parsed.public))


def _files_to_push(model: "ModelFolder", scratch: Path) -> dict[str, Path]:
    """Those of the model's own list that may be published, and nothing else that lies there."""
    from stoker.runs.model_folder import MANIFEST

    facts, manifest = read_manifest(model.path / MANIFEST), model.path / MANIFEST
    listed = facts.pop("files")
    if left_out := listed.keys() & (find_recipe(model.recipe).never_pushed if model.recipe else ()):
        say(f"{' and '.join(sorted(left_out))} hold parts of your data, and are not pushed")
        listed = {name: own for name, own in listed.items() if name not in left_out}
        write_manifest(manifest := scratch / MANIFEST, facts, listed)
    return {f"model/{MANIFEST}": manifest, **{f"model/{name}": model.path / name for name in listed}}


@contextlib.contextmanager
def _whole_or_not_at_all(out: Path) -> Iterator[Path]:
    """Made among the temporary files, so that not even a kill leaves a part of it beside `out`."""
    with writing(out), tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        yield Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        names = [file.name for file in Path(scratch).iterdir()]
        try:
            for name in names:
                shutil.move(Path(scratch, name), out / name)
        except BaseException:
            for path in (out / name for name in names):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            raise
