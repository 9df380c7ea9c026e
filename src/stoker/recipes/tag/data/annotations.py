"""The rows that Prodigy and Label Studio export, as rows with a text and its spans."""

from collections.abc import Mapping
from typing import Any

from stoker.errors import InputError
from stoker.inputs.names import folded
from stoker.recipes.tag.data.documents import LABELLING_KEYS

Record = Mapping[str, Any]


def unwrapped(record: Record) -> Record:
    """A task of Label Studio has its text under "data", by a name that the project chose."""
    if "text" in record or not isinstance(data := record.get("data"), Mapping):
        return record
    texts = [value for value in data.values() if isinstance(value, str)]
    return {**record, "text": texts[0]} if len(texts) == 1 else {**data, **record}


def is_minimal_export(record: Record) -> bool:
    """Whether it is a row of Label Studio's JSON-MIN or CSV, in which a text without spans has no list."""
    is_flat = "text" in record and "spans" not in record
    return is_flat and ("annotation_id" in record or any("labels" in span for span in _ranges(record)))


def accepted(record: Record, place: str, is_minimal: bool) -> Record | None:
    """The row with its accepted spans. None if it was rejected, skipped or never annotated."""
    record = {folded(str(key)): value for key, value in record.items()}
    if not _is_kept(record) or folded(str(record.get("was_cancelled"))) in ("true", "1"):
        return None
    if "data" in record and isinstance(record.get("annotations"), list):
        return _task(record, place)
    if is_minimal and not record.get("annotation_id", True):
        return None
    if is_minimal and (ranges := _ranges(record)):
        return {"spans": ranges, **record}
    # Prodigy, too, writes no "spans" if there are none.
    is_done = is_minimal or folded(str(record.get("answer"))) == "accept"
    if is_done and "text" in record and not any(isinstance(record.get(n), list) for n in LABELLING_KEYS):
        return {**record, "spans": record.get("spans") or []}
    spans = record.get("spans")
    return {**record, "spans": list(filter(_is_kept, spans))} if isinstance(spans, list) else record


def _ranges(record: Record) -> list[Record]:
    items = (item for value in record.values() if isinstance(value, list) for item in value)
    return [item for item in items if isinstance(item, Mapping) and "start" in item]


def _is_kept(item: object) -> bool:
    return not isinstance(item, Mapping) or folded(str(item.get("answer"))) not in ("reject", "ignore")


def _task(record: Record, place: str) -> Record | None:
    """Of several annotations, the one that is marked as ground truth, or else the last."""
    try:
        done = [one for one in record["annotations"] if not one.get("was_cancelled")]
        if not done:
            return None
        results = ([one for one in done if one.get("ground_truth")] or done)[-1]["result"]
        values = [result["value"] for result in results if result.get("type", "labels") == "labels"]
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f'{place}: each of the "annotations" needs a "result", as in the JSON that Label Studio exports.'
        ) from None
    return {**unwrapped(record), "spans": values}
