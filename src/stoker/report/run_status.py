"""A run's status and settings, for `stoker status` and the report."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from stoker.runs.events import read_events
from stoker.runs.files import digest_of
from stoker.runs.folder import RunFolder

_TAIL_BYTES = 1 << 20


def read_status(folder: RunFolder) -> dict[str, Any]:
    """The run's summary or, if it has none yet, the latest step and metrics in its event log."""
    found = {"run": folder.name, "recipe": folder.require_record()["recipe"], **folder.upload_status()}
    found |= {"stage": None, "step": 0, "saved_steps": folder.saved_steps(), "metrics": {}}
    summary = folder.read_summary()  # which has the metrics, so that only the last step is wanted
    for event in read_events(folder.log, _TAIL_BYTES if summary is None else _TAIL_BYTES // 16):
        if event["event"] in ("stage", "train", "skip"):
            found |= {"stage": event["stage"], "step": event["step"]}
        elif event["event"] == "eval":
            found["metrics"] = event["metrics"]
    if summary is not None:
        return found | summary
    if folder.in_use():
        return found | {"status": "running"}
    if folder.summary.exists():
        return found | {"status": "unknown", "reason": "summary.json is damaged; a resume rewrites it"}
    return found | {
        "status": "stopped",
        "reason": "killed without notice; it resumes from its last checkpoint",
    }


def settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run.json's settings by dotted name: the recipe's config or, for a user's own model, the stages'."""
    plan = record["plan"]
    own = record["config"] or {"shapes of the weights": digest_of(plan["model"]), **plan["stages"]}
    whole = {"recipe": record["recipe"], "seed": plan["seed"], "budget": plan["budget"], **own}
    whole["init"] = record["command"].get("settings", {}).get("init")
    return dict(_flatten(whole | {"data": record["data"]}))


def environment(record: Mapping[str, Any]) -> dict[str, Any]:
    return {**record["hardware"], **record["versions"]}


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        elif value is not None and value != []:
            yield prefix + name, value


def format_value(value: object) -> str:
    return (
        "-" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )
