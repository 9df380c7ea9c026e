"""From what a command raises to a message and an exit code."""

import errno
import os
import sys
from collections.abc import Callable

from stoker.cli.progress import say
from stoker.errors import InputError, StokerError, Stopped, one_line

_OF_A_PATH = (errno.ENAMETOOLONG, errno.ELOOP, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES)
_TOO_LARGE = ("out of memory", "can't allocate memory", "size calculation overflowed")

owns_process = False
"""Whether the command is all that this process does."""


def exit_code(command: Callable[[], None], resumable: bool = False) -> int:
    try:
        command()
        sys.stdout.flush()
    except StokerError as error:
        say(f"error: {error}")
        return error.exit_code
    except Stopped as stopped:
        say(f"Stoker was {stopped}." + " The same command resumes the run." * resumable)
        return stopped.code
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        _drop_output()
        return 141
    except (OSError, RuntimeError, MemoryError) as error:
        if (plain := _as_plain_error(error)) is None:
            raise
        say(f"error: {plain}")
        try:
            sys.stdout.flush()
        except OSError:
            _drop_output()
        return plain.exit_code
    return 0


def _drop_output() -> None:
    """Or Python would fail again on what is left of it, as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _as_plain_error(error: Exception) -> StokerError | None:
    """For what the machine or a path can cause anywhere. Anything else is a bug, and keeps its traceback."""
    if isinstance(error, OSError):
        name = str(error.filename or "")
        place = f"{name[:60]}...: " if len(name) > 200 else f"{name}: " * bool(name)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return StokerError(f"{place}{error.strerror}. Free some space, and run the same command again.")
        of_path = error.errno in _OF_A_PATH
        advice = "Check the path." if of_path else "Fix the cause, and run the same command again."
        return (InputError if of_path else StokerError)(f"{place}{error.strerror or error}. {advice}")
    if isinstance(error, RecursionError):
        return InputError("An input is nested too deeply to be read. Flatten it.")
    if str(error).startswith("Symlink loop"):  # as pathlib has it before Python 3.13
        return InputError(f"{error}. Check the path.")
    if isinstance(error, MemoryError) or any(words in str(error) for words in _TOO_LARGE):
        return StokerError(f"Out of memory ({one_line(error)}). Choose a smaller model, batch or input.")
    return None


def last_of_all(command: Callable[[], None]) -> None:
    """From inside a user's script, whose `finally` might otherwise save a trial's weights over a model."""
    if owns_process:
        os._exit(exit_code(command))
    command()
