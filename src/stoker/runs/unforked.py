"""Calling obstore from a forked process.

Its threads do not survive a fork: once the parent has made a request, any request of the child hangs, even
on a new store. So each thread of such a child hands its calls to a fresh interpreter, which ends with it.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from stoker.errors import StokerError

T = TypeVar("T")

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from stoker.runs.unforked import serve; serve()"
_forked_after_import = False
_local = threading.local()


def _after_fork() -> None:
    global _forked_after_import, _local
    _forked_after_import, _local = "obstore" in sys.modules, threading.local()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def call(function: Callable[..., T], *arguments: object) -> T:
    if not _forked_after_import:
        return function(*arguments)
    # A session of its own spares it the signals that ask a run to stop, which then still has to upload.
    helper = vars(_local).pop("helper", None) or subprocess.Popen(
        [sys.executable, "-c", _SERVE, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert helper.stdin and helper.stdout
    try:
        pickle.dump((dict(os.environ), function, arguments), helper.stdin)
        helper.stdin.flush()
        error, result = pickle.load(helper.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        raise StokerError("The process that talks to the bucket has died. Is memory short?") from None
    _local.helper = helper  # only now, as one that was interrupted still owes an answer
    if error:
        raise error
    return result


def serve() -> None:
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        environment, function, arguments = pickle.load(sys.stdin.buffer)
        os.environ.update(environment)
        answer: tuple[Exception | None, Any]
        try:
            answer = None, function(*arguments)
        except Exception as error:
            answer = error, None
        try:
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            os._exit(0)
