"""A run's status and settings, for `stoker status` and the report."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stoker.runs.events import read_events
from stoker.runs.files import digest_of
from stoker.runs.folder import RunFolder

_TAIL_BYTES = 1 << 20
_MOST_LAYERS = 12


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
    if (fork := folder.require_record().get("fork")) and "checkpoint" not in fork:
        return found | {"status": "stopped", "reason": f"a fork that has yet to reach step {fork['step']:,}"}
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
    whole["init"] = record["command"].get("settings", {}).get("init") or record.get("init")
    whole["first weights"] = record.get("first_weights")
    whole["fork of"] = (fork := record.get("fork")) and f"{fork['run']} at step {fork['step']:,}"
    return dict(_flatten(whole | {"data": record["data"]}))


def environment(record: Mapping[str, Any]) -> dict[str, Any]:
    return {**record["hardware"], **record["versions"]}


def differing(records: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each run's value of all that is not the same in every run.json."""
    if len({record["recipe"] for record in records}) > 1:  # all else would differ for that reason
        return [{"recipe": record["recipe"]} for record in records]
    own = [settings(record) | environment(record) for record in records]
    for values, layers in zip(own, _layers(records), strict=True):
        values.pop("shapes of the weights", None)
        values |= layers
    if not all("first_weights" in record for record in records):
        own = [values | {"first weights": None} for values in own]
    return _only_differing(own)


def _layers(records: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The first few modules that differ, and the weights whose shape no such module explains."""
    is_known = all("architecture" in record for record in records)
    modules = _only_differing([record["architecture"] if is_known else {} for record in records])
    shapes = _only_differing([record["plan"]["model"] for record in records])
    weights = [name for name in shapes[0] if name.rpartition(".")[0] not in modules[0]]
    found = [
        {f"module {name or 'at the top'}": value for name, value in described.items()}
        | {f"weight {name}": shaped[name] for name in weights}
        for described, shaped in zip(modules, shapes, strict=True)
    ]
    if (more := len(found[0]) - _MOST_LAYERS) <= 0:
        return found
    listed = [list(own.items()) for own in found]
    return [
        {**dict(own[:_MOST_LAYERS]), f"{more:,} more layers": digest_of(own[_MOST_LAYERS:])} for own in listed
    ]


def sameness(records: Sequence[Mapping[str, Any]]) -> str:
    """For runs in which nothing differs."""
    if all("first_weights" in record for record in records):
        return "Their recorded settings are the same, and so are their architecture and their first weights."
    return "Their recorded settings are the same. Not all have recorded their first weights and architecture."


def _only_differing(own: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    names = dict.fromkeys(name for values in own for name in values)
    found = [name for name in names if any(values.get(name) != own[0].get(name) for values in own)]
    return [{name: values.get(name) for name in found} for values in own]


def scored_split(found: Mapping[str, Any]) -> str:
    """The dataset split that a run's metrics were computed on."""
    scored = found.get("tasks", {"": found}).values()
    splits = {part.get("scored_on", {}).get("split", "val") for part in scored}
    return " and ".join(sorted(split.replace("val", "validation") for split in splits))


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
