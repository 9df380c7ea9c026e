"""Running a program as far as its first `fit`, and doing something else with that call."""

import contextlib
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from stoker.engine.fit import INTERCEPTOR
from stoker.engine.run import Call
from stoker.errors import InputError, StokerError, Stopped

T = TypeVar("T")
Passes = Callable[[Call], bool]


class Done(BaseException):
    """Leaves a loop or a script, past any `except Exception` of its own."""


def instead_of_fit(
    program: Callable[[], object],
    name: object,
    handle: Callable[[Call], T],
    passes: Passes = lambda call: False,
) -> T:
    """`handle` runs inside the call, while the program's files and temporary folders are still there.

    A call that `passes` is carried out as usual.
    """
    results: list[T] = []
    faults: list[Exception] = []

    def intercept(call: Call) -> None:
        if passes(call):
            return
        INTERCEPTOR.set(None)
        try:
            results.append(handle(call))
        except Exception as fault:
            faults.append(fault)
        raise Done

    before = INTERCEPTOR.set(intercept)
    try:
        with contextlib.suppress(Done):
            program()
    finally:
        INTERCEPTOR.reset(before)
    if faults:
        raise faults[0]
    if not results:
        raise InputError(f"{name} ended without calling stoker.fit. Its own arguments go after --.")
    return results[0]


def with_script(
    script: Path, arguments: Sequence[str], handle: Callable[[Call], T], passes: Passes = lambda call: False
) -> T:
    """What the script prints goes to standard error."""
    if not script.is_file():
        raise InputError(f"{script}: there is no such file.")

    def program() -> None:
        try:
            runpy.run_path(str(script.absolute()), run_name="__main__")
        except Stopped:
            raise
        except SystemExit as leaving:
            if isinstance(leaving.code, str):
                print(leaving.code, file=sys.stderr)

    argv, path = sys.argv, list(sys.path)
    sys.argv, sys.path[:0] = [str(script), *arguments], [str(script.resolve().parent)]
    try:
        with contextlib.redirect_stdout(sys.stderr), users_faults():
            return instead_of_fit(program, script, handle, passes)
    finally:
        sys.argv, sys.path[:] = argv, path


@contextlib.contextmanager
def users_faults() -> Iterator[None]:
    """Turn what the user's code raises into a message that names the last line of theirs."""
    try:
        yield
    except StokerError:
        raise
    except Exception as error:
        ours = str(Path(__file__).parents[1])
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [f for f in frames if not f.filename.startswith((ours, sys.prefix, sys.base_prefix, "<"))]
        where = "".join(f"{frame.filename}, line {frame.lineno}: " for frame in theirs[-1:])
        raise InputError(where + "".join(traceback.format_exception_only(error)).strip()) from error
