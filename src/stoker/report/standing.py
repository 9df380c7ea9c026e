"""Where a run stands, and the settings that it has."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from stoker.runs.events import read_events
from stoker.runs.files import digest_of
from stoker.runs.folder import RunFolder

_TAIL_BYTES = 1 << 20


def standing(folder: RunFolder) -> dict[str, Any]:
    """The summary; or of a run that has none yet, what its log tells."""
    found = {"run": str(folder.path), "recipe": folder.require_record()["recipe"]}
    found |= {"stage": None, "step": 0, "saved_steps": folder.saved_steps(), "metrics": {}}
    for event in read_events(folder.log, _TAIL_BYTES):
        if event["event"] in ("stage", "train", "skip"):
            found |= {"stage": event["stage"], "step": event["step"]}
        elif event["event"] == "eval":
            found["metrics"] = event["metrics"]
    if (summary := folder.read_summary()) is not None:
        return found | summary
    if folder.in_use():
        return found | {"status": "running"}
    if folder.summary.exists():
        return found | {"status": "unknown", "reason": "summary.json is damaged; a resume writes it anew"}
    return found | {
        "status": "stopped",
        "reason": "killed without notice; it resumes from its last checkpoint",
    }


def settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run.json, by dotted name. A recipe's own say it best; without any, the plan's do."""
    plan = record["plan"]
    own = record["config"] or {"shapes of the weights": digest_of(plan["model"]), **plan["stages"]}
    whole = {"recipe": record["recipe"], "seed": plan["seed"], "budget": plan["budget"], **own}
    whole["init"] = record["command"].get("settings", {}).get("init")
    return dict(_flat(whole | {"data": record["data"]}))


def machine(record: Mapping[str, Any]) -> dict[str, Any]:
    return {**record["hardware"], **record["versions"]}


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is not None and value != []:
            yield prefix + name, value


def spelt(value: object) -> str:
    return (
        "-" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )
