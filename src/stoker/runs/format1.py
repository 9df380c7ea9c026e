"""Reading the checkpoints of format 1, whose state was not divided into parts."""

from collections.abc import Mapping
from typing import Any

_SELECTION = ("metrics", "best", "score_to_beat", "evaluations_without_gain", "stopped_early")


def values_by_part(manifest: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Of a checkpoint's state.json, in any format."""
    if manifest["format"] > 1:
        return dict(manifest["state"])
    history = dict(manifest["state"])
    stage = dict(history.pop("stage"))
    guard = dict(stage.pop("progress"))
    return {
        "history": history,
        "position": {key: guard.pop(key) for key in ("step", "updates", "evaluated_at")},
        "loss_scale": {"scale": guard.pop("loss_scale"), "steps_at_scale": guard.pop("steps_at_scale")},
        "clipping": guard.pop("norms"),
        "guard": guard,
        "rollbacks": {"count": stage.pop("rollbacks"), **stage.pop("recovery")},
        "selection": {key: stage.pop(key) for key in _SELECTION},
        "stage": stage,
    }
