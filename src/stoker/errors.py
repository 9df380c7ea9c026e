"""What Stoker raises and warns with."""

import difflib
import re
import signal
import warnings
from collections.abc import Callable, Iterable

PAUSED = 75  # EX_TEMPFAIL, which batch schedulers read as "try again later"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

Say = Callable[[str], None]
"""Takes a note for the user, such as how a file was read."""


class StokerError(Exception):
    """A fault. The message names the place, the cause and the way out."""

    exit_code = 1


class InputError(StokerError):
    """Files or settings that cannot be used as they are."""

    exit_code = 2


class StokerWarning(UserWarning):
    """Something the run went on from, and that its owner should know."""


class Stopped(SystemExit):
    """The run paused before its end, and resumes when started again.

    It is a `SystemExit` so that no script goes on as if it held a trained model. `code` is 75 after
    `stop_after`, and 128 + n after signal n.
    """

    code: int

    def __str__(self) -> str:
        if self.code == PAUSED:
            return "paused by stop_after"
        return f"stopped by {signal.Signals(self.code - 128).name}"


def warn(message: str) -> None:
    warnings.warn(message, StokerWarning, stacklevel=2)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists the first of them."""
    words = list(known)
    if close := difflib.get_close_matches(word, words, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"Known: {listing(words, 20)}."


def listing(items: Iterable[object], most: int = 5) -> str:
    words = [str(item) for item in items]
    more = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def printable(text: str) -> str:
    """With control characters spelt out, so that a user's text cannot steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}".removesuffix(": ")
