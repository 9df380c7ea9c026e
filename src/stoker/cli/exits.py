"""From what a command raises to a message and an exit code."""

import os
import sys
from collections.abc import Callable

from stoker.cli.progress import say
from stoker.errors import StokerError, Stopped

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
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def last_of_all(command: Callable[[], None]) -> None:
    """From inside a user's script, whose `finally` might otherwise save a trial's weights over a model."""
    if owns_process:
        os._exit(exit_code(command))
    command()
