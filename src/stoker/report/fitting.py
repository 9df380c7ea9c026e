"""`stoker.fit`: the engine's `fit`, which knows no page, and then report.html."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from stoker.engine import public as engine
from stoker.errors import warn
from stoker.report.page import write_report
from stoker.runs.folder import RunFolder

Fit = TypeVar("Fit", bound=Callable[..., engine.Result])


def _with_report(engine_fit: Fit) -> Fit:
    @functools.wraps(engine_fit)
    def fit(model: Any, stages: Any, out: str | os.PathLike[str], **options: Any) -> engine.Result:
        folder = RunFolder(out)
        before = folder.read_summary()
        try:
            result = engine_fit(model, stages, out, **options)
        except Exception:  # and not a stop, which may have only seconds to spare
            if (summary := folder.read_summary()) != before and summary and summary["status"] == "failed":
                _leave_report(folder)
            raise
        if folder.read_summary() != before or (folder.log.exists() and not folder.report.exists()):
            _leave_report(folder)
        return result

    return cast(Fit, fit)


def _leave_report(folder: RunFolder) -> None:
    """The page only shows the run, so nothing that goes wrong with it may fail the run."""
    try:
        if not (dist.is_available() and dist.is_initialized() and dist.get_rank() > 0):
            write_report(folder)
    except Exception as error:
        warn(f"There is no new report.html: {error}")


fit = _with_report(engine.fit)
