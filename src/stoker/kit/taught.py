"""A student's scores beside those of its teacher."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker.kit.lineage import run_of
from stoker.kit.summary import Summary
from stoker.runs.files import Damaged
from stoker.runs.folder import RunFolder
from stoker.runs.scored import read_scored


def beside_teacher(summary: Summary, student: RunFolder, parameters: int, teacher: Path) -> Summary:
    """With both sizes, and the teacher as a baseline, if its run was scored on the very same rows."""
    theirs = (run := run_of(teacher)).read_summary()
    # While a run is extended, its summary is not that of its model.
    if theirs is None or theirs["status"] != "finished" or not _share_scored_rows(student, run):
        return summary
    sizes = f"The model has {parameters:,} parameters, and its teacher {theirs['parameters']['total']:,}."
    return dataclasses.replace(_with_baseline(summary, theirs), remarks=[*summary.remarks, sizes])


def _share_scored_rows(*runs: RunFolder) -> bool:
    try:
        ours, theirs = (Counter(row.key for row in read_scored(run.scored)) for run in runs)
    except Damaged:
        return False
    return bool(ours) and ours == theirs


def _with_baseline(summary: Summary, theirs: Mapping[str, Any]) -> Summary:
    if summary.tasks:
        tasks = {name: _with_baseline(own, theirs["tasks"][name]) for name, own in summary.tasks.items()}
        return dataclasses.replace(summary, tasks=tasks)
    return dataclasses.replace(summary, baselines={"teacher": theirs["metrics"], **summary.baselines})
