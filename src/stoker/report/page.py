"""report.html: one file that needs no network and runs no script."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from stoker.decoding import decode
from stoker.errors import InputError
from stoker.report import drawing, run_status
from stoker.report.curves import curves
from stoker.report.pictures import Pictures
from stoker.report.samples import shown_samples
from stoker.report.scores import sections
from stoker.runs.events import read_events
from stoker.runs.files import Damaged, read_json, write_json, write_text, writing
from stoker.runs.folder import RunFolder
from stoker.units import format_seconds

_SIGNATURE = '<meta name="generator" content="Stoker">'


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stoker", "report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals["drawing"] = drawing
    return environment.get_template(name)


def save_pictures(folder: RunFolder, pictures: Pictures) -> None:
    write_json(folder.pictures, dataclasses.asdict(pictures), indent=None)


def _pictures(folder: RunFolder) -> Pictures:
    try:
        return decode(Pictures, read_json(folder.pictures), str(folder.pictures))
    except (Damaged, InputError):  # most runs have none, and the rest of the page does without
        return Pictures()


def _overview(found: Mapping[str, Any]) -> dict[str, str]:
    facts = {"status": found["status"], "recipe": found["recipe"]}
    if "seconds" not in found:
        return facts | {"stage": found["stage"], "step": f"{found['step']:,}"}
    facts |= {"steps": f"{found['steps']:,}", "time": format_seconds(found["seconds"])}
    facts |= {
        "parameters": f"{found['parameters']['total']:,}",
        "cost": found["cost"] and f"{found['cost']:.2f}",
    }
    return facts | {
        "peak memory": found["peak_memory_bytes"] and f"{found['peak_memory_bytes'] / 1e9:.2f} GB"
    }


def render(folder: RunFolder) -> str:
    record, found = folder.require_record(), run_status.read_status(folder)
    stages = curves(read_events(folder.log))
    results = {stage["name"]: stage for stage in found.get("stages", ())}
    kept = {name: result["selected_step"] for name, result in results.items()}
    return template("page.html").render(
        name=folder.path.resolve().name,
        facts={name: value for name, value in _overview(found).items() if value},
        reason=found.get("reason"),
        sections=sections(found),
        pictures=_pictures(folder) if found["status"] == "finished" else Pictures(),
        stages=stages,
        samples={stage.name: shown_samples(folder, stage.watched, kept.get(stage.name)) for stage in stages},
        results=results,
        settings={
            "Settings": run_status.settings(record),
            "Hardware and versions": run_status.environment(record),
        },
        format_value=run_status.format_value,
    )


def write_report(folder: RunFolder, out: Path | None = None) -> Path:
    try:
        page = render(folder)
    except jinja2.UndefinedError as error:
        raise Damaged(f"{folder.summary} lacks a key ({error}). Delete it, and resume the run.") from error
    write_page(out or folder.report, page)
    for partial in folder.report.parent.glob(f".{folder.report.name}.*.partial"):  # left by a kill
        partial.unlink(missing_ok=True)
    return out or folder.path / folder.report.name


def write_page(path: Path, page: str) -> None:
    """Only a page of Stoker's own is overwritten."""
    with writing(path):
        if path.exists():
            with path.open("rb") as file:
                if _SIGNATURE.encode() not in file.read(1000):
                    raise InputError(
                        f"{path} was not written by Stoker, so it is not overwritten. "
                        "Move it to get the report."
                    )
        path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, page.encode(errors="replace").decode())
