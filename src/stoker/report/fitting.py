"""`stoker.fit`: the engine's `fit`, which does not import the report, and then report.html."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import torch.distributed as dist

from stoker.engine import public as engine
from stoker.engine.fit import INTERCEPTOR
from stoker.engine.resume.bucket import working_folder
from stoker.engine.safety.stop import StopRequests
from stoker.errors import warn
from stoker.report.page import write_report
from stoker.runs.buckets import is_url
from stoker.runs.folder import RunFolder

Fit = TypeVar("Fit", bound=Callable[..., engine.Result])


def _with_report(engine_fit: Fit) -> Fit:
    @functools.wraps(engine_fit)
    def fit(model: Any, stages: Any, out: str | os.PathLike[str], **options: Any) -> engine.Result:
        if is_url(out) and INTERCEPTOR.get() is not None:  # which must not take the run's lease
            return engine_fit(model, stages, out, **options)
        with working_folder(out, options.get("runtime") or engine.Runtime()) as path:
            return fit_and_report(model, stages, path, **options)

    def fit_and_report(model: Any, stages: Any, out: Path, **options: Any) -> engine.Result:
        folder = RunFolder(out)
        before = folder.read_summary()
        try:
            result = engine_fit(model, stages, out, **options)
        except Exception:  # not Stopped: a preempted job may have only seconds left
            if (summary := folder.read_summary()) != before and summary and summary["status"] == "failed":
                _try_to_write_report(folder)
            raise
        if folder.read_summary() != before or _report_is_stale(folder):
            _try_to_write_report(folder)
        return result

    return cast(Fit, fit)


def _report_is_stale(folder: RunFolder) -> bool:
    """As after a kill between the summary and the report."""
    try:
        return folder.report.stat().st_mtime < folder.summary.stat().st_mtime
    except OSError:
        return folder.log.exists()


def _try_to_write_report(folder: RunFolder) -> None:
    """The report only shows the run, so neither an error in it nor a signal may change how the run ends."""
    if dist.is_available() and dist.is_initialized() and dist.get_rank() > 0:
        return
    try:
        # When a run fails, torchrun sends SIGTERM as soon as another rank has exited.
        with StopRequests(engine.Runtime()).listening():
            write_report(folder)
    except Exception as error:
        warn(f"There is no new report.html: {error}")


fit = _with_report(engine.fit)
