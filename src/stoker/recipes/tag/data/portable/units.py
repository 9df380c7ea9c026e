"""What gets a tag: a text's words, or its characters. They are read in one Unicode normal form."""

import unicodedata
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import regex
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Form = Literal["NFC", "NFKC"] | None
Units = Literal["words", "characters"]

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# One character as a reader sees it, such as a joined emoji.
_CHARACTER = r"(?![\s\p{Cc}\p{Cf}])\X"
_LETTERS = rf"[[\p{{L}}\p{{N}}_]--[{UNSPACED}]][[\w\p{{N}}\u00ad]--[{UNSPACED}]]*"
_UNIT = {"words": regex.compile(f"(?V1){_LETTERS}|{_CHARACTER}"), "characters": regex.compile(_CHARACTER)}
_BEYOND_ASCII = regex.compile(r"[\x00-\x7f]?[^\x00-\x7f]+")
_CLUSTER = regex.compile(r"\X")
# NFKC would join these to the word before them: signs such as ™ and ², and lone Korean letters.
_KEPT = regex.compile(r"[\p{S}\p{No}\u3131-\u318e]")


def pairs(values: Any, width: int = 2) -> Ints:
    return np.array(values, np.int64).reshape(-1, width)


@dataclass(frozen=True)
class Normal:
    """A text in a normal form, and the way between its offsets and those of the text as it was given."""

    text: str
    _changes: Ints
    """[change, (start, end, start as given, end as given)], after one that lies before the text."""

    @classmethod
    def of(cls, given: str, form: Form) -> "Normal":
        given = given.encode(errors="replace").decode()  # lone surrogates
        parts, changes = [], [(-1, -1, -1, -1)]
        done = length = 0
        if form is not None and not unicodedata.is_normalized(form, given):
            runs = (
                run for run in _BEYOND_ASCII.finditer(given) if not unicodedata.is_normalized(form, run[0])
            )
            for old in (old for run in runs for old in _CLUSTER.finditer(given, *run.span())):
                if (new := unicodedata.normalize("NFC" if _KEPT.match(old[0]) else form, old[0])) != old[0]:
                    parts += [given[done : old.start()], new]
                    length += old.start() - done + len(new)
                    changes.append((length - len(new), length, *old.span()))
                    done = old.end()
        return cls("".join([*parts, given[done:]]), pairs(changes, 4))

    def to_given(self, ranges: Ints) -> Ints:
        return _moved(ranges, self._changes[:, :2], self._changes[:, 2:])

    def from_given(self, ranges: Ints) -> Ints:
        return _moved(ranges, self._changes[:, 2:], self._changes[:, :2])

    def units(self, kind: Units) -> Ints:
        """[unit, (start, end)]. Of those that were given as one character, such as a ligature, the first."""
        found = pairs([unit.span() for unit in _UNIT[kind].finditer(self.text)])
        given = self.to_given(found)
        return found[given[:, 0] >= np.append(0, given[:, 1])[:-1]]


def _moved(ranges: Ints, source: Ints, target: Ints) -> Ints:
    """A range that begins or ends within a change takes in all of it."""
    if len(source) == 1:
        return ranges
    starts, ends = ranges.T
    first, last = np.searchsorted(source[:, 0], starts, "right") - 1, np.searchsorted(source[:, 0], ends) - 1
    past = starts - source[first, 1]
    starts = np.where(past < 0, target[first, 0], target[first, 1] + past)
    return np.stack([starts, target[last, 1] + np.maximum(0, ends - source[last, 1])], axis=1)
