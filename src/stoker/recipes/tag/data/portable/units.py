"""What gets a tag: a text's words, or its characters. They are read in one Unicode normal form."""

import itertools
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
# One character as a reader sees it, such as a joined emoji. In a run of flags, \X alone would count back to
# the start at each one.
_GRAPHEME = r"(?:\p{RI}{2}(?=\p{RI})|\X)"
_CHARACTER = rf"(?![\s\p{{Cc}}\p{{Cf}}]){_GRAPHEME}"
_LETTERS = rf"[[\p{{L}}\p{{N}}_]--[{UNSPACED}]][[\w\p{{N}}\u00ad]--[{UNSPACED}]]*"
_UNIT = {"words": regex.compile(f"(?V1){_LETTERS}|{_CHARACTER}"), "characters": regex.compile(_CHARACTER)}
_BEYOND_ASCII = regex.compile(r"[\x00-\x7f]?[^\x00-\x7f]+")
_CLUSTER = regex.compile(_GRAPHEME)
_MANY_MARKS = regex.compile(r"\p{M}{32,}")
# NFKC would join these to the word before them: signs such as ™ and ², and lone Korean letters.
_KEPT = regex.compile(r"[\p{S}\p{No}\u3131-\u318e]")


def normalize(form: Literal["NFC", "NFKC"], text: str) -> str:
    """`unicodedata.normalize`, which would take quadratic time to sort a long run of combining marks."""

    def in_canonical_order(run: regex.Match[str]) -> str:
        marks = "".join(unicodedata.normalize("NFD", mark) for mark in run[0])
        groups = itertools.groupby(marks, lambda mark: unicodedata.combining(mark) > 0)
        return "".join(mark for _, group in groups for mark in sorted(group, key=unicodedata.combining))

    return unicodedata.normalize(form, _MANY_MARKS.sub(in_canonical_order, text))


def pairs(values: Any, width: int = 2) -> Ints:
    return np.array(values, np.int64).reshape(-1, width)


@dataclass(frozen=True)
class Normal:
    """A Unicode-normalised text, with the mapping between its offsets and the original's."""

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
                if (new := normalize("NFC" if _KEPT.match(old[0]) else form, old[0])) != old[0]:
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
