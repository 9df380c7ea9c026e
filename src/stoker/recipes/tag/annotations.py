"""The rows that Prodigy and Label Studio export, as rows with a text and its spans."""

from collections.abc import Mapping
from typing import Any

from stoker.errors import InputError

Record = Mapping[str, Any]


def unwrapped(record: Record) -> Record:
    """A task of Label Studio has its text under "data", by a name that the project chose."""
    if "text" in record or not isinstance(data := record.get("data"), Mapping):
        return record
    texts = [value for value in data.values() if isinstance(value, str)]
    return {**record, "text": texts[0]} if len(texts) == 1 else {**data, **record}


def accepted(record: Record, place: str) -> Record | None:
    """With the spans that its annotator stood by. None if the row was rejected, skipped or never reached."""
    if record.get("answer") in ("reject", "ignore") or record.get("was_cancelled"):
        return None
    if "data" in record and isinstance(record.get("annotations"), list):
        return _task(record, place)
    if record.get("answer") == "accept" and "text" in record:  # Prodigy writes no "spans" if there are none
        spans = record.get("spans") or []
        return {**record, "spans": list(filter(_stands, spans)) if isinstance(spans, list) else spans}
    if "annotation_id" in record and "spans" not in record:  # Label Studio's JSON-MIN, which does likewise
        if not record["annotation_id"]:
            return None
        found = (item for value in record.values() if isinstance(value, list) for item in value)
        return {**record, "spans": [item for item in found if isinstance(item, Mapping) and "start" in item]}
    return record


def _stands(span: object) -> bool:
    return not isinstance(span, Mapping) or span.get("answer") not in ("reject", "ignore")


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
