"""From a table's cells to the times of its rows, and the step between rows."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from babel.dates import get_day_names, get_month_names
from numpy.typing import NDArray

from stoker.inputs.dates import CLOCK, DAY_SECONDS, EXCEL_DAYS, DateOrder, Seconds, is_date, read_dates

Times = NDArray[Any]
"""Days or seconds as datetime64; row numbers where the file has no dates."""

YEAR_SECONDS = 365 * DAY_SECONDS
_LANGUAGES = "en de de_AT fr es pt it nl sv da nb fi pl cs sk hu ro hr sl tr el ru uk bg id ms ca".split()
_ENGLISH = "jan feb mar apr may jun jul aug sep oct nov dec".split()
# A weekday in front, and the words of "3 de enero de 2023" and "3 января 2023 г."
_FILLERS = re.compile(r"^[^\W\d][^\d,]*,|\b(?:del?|г|р|r|er)\b|(?<=\d)(?:er|г)\b")
_WORD = re.compile(r"[^\W\d_]{3,}")
_UNITS = {"year": YEAR_SECONDS, "month": 30 * DAY_SECONDS, "week": 7 * DAY_SECONDS, "day": DAY_SECONDS}
_UNITS |= {"hour": 3600, "minute": 60, "second": 1}


def _plain(text: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFD", text.casefold()) if not unicodedata.combining(c))


@functools.cache
def _months() -> dict[str, dict[str, int]]:
    """The month that a word is in each language. Any start of a name serves, if it fits no other."""
    found: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    found["mrz"]["de"].add(3)  # as Excel has it
    for language in _LANGUAGES:
        for context in ("format", "stand-alone"):
            for width in ("wide", "abbreviated"):
                for month, name in get_month_names(width, context, language).items():
                    for word in _WORD.findall(_plain(name)):
                        for end in range(3, len(word) + 1):
                            found[word[:end]][language].add(month)
    return {word: {k: min(v) for k, v in own.items() if len(v) == 1} for word, own in found.items()}


@functools.cache
def _weekdays() -> set[str]:
    return {_plain(name) for one in _LANGUAGES for name in get_day_names("wide", "stand-alone", one).values()}


def _day_of(cell: str) -> str:
    """Without accents, the time of day, and words other than the month."""
    day = _FILLERS.sub(" ", CLOCK.sub("", _plain(cell)))
    return _WORD.sub(lambda word: word[0] * (word[0] not in _weekdays()), day)


def _in_english(cells: Sequence[str]) -> Sequence[str]:
    """With English months, if the languages that have all the cells' words agree on them."""
    days = {cell: _day_of(cell) for cell in set(cells)}
    words = {word for day in days.values() for word in _WORD.findall(day)}
    known = [_months().get(word, {}) for word in words]
    readings = {tuple(own[one] for own in known) for one in _LANGUAGES if all(one in own for own in known)}
    if not words or len(readings) != 1:
        return cells
    english = {word: _ENGLISH[month - 1] for word, month in zip(words, readings.pop(), strict=True)}
    clocks = {cell: clock[0].lstrip("t, ") if (clock := CLOCK.search(cell.lower())) else "" for cell in days}
    return [
        f"{_WORD.sub(lambda word: english[word[0]], days[cell])} {clocks[cell]}".strip() for cell in cells
    ]


@functools.lru_cache(maxsize=4096)
def looks_like_date(cell: str) -> bool:
    if is_date(cell):
        return True
    if len(cell) > 64 or not re.search(r"\d\d", cell):
        return False
    day = _day_of(cell)
    words = _WORD.findall(day)
    return len(words) == 1 and is_date(day.replace(words[0], "jan").strip()) and words[0] in _months()


def joined(parts: dict[str, list[str]]) -> list[str]:
    """One cell for each row, from the columns "date" or "year", "quarter", "month" and "day", and "time"."""
    if "date" in parts:
        days = parts["date"]
    elif "quarter" in parts:
        days = [
            f"{year}Q{quarter.strip('Qq')}"
            for year, quarter in zip(parts["year"], parts["quarter"], strict=True)
        ]
    else:
        days = list(
            map("-".join, zip(*(parts[k] for k in ("year", "month", "day") if k in parts), strict=True))
        )
    if (clocks := parts.get("time")) is None:
        return days
    if all(map(str.isdecimal, clocks)):  # such as 9, 930 or 93000
        digits = -(-max(map(len, clocks)) // 2) * 2
        clocks = [":".join(re.findall("..", clock.zfill(digits).ljust(6, "0"))) for clock in clocks]
    return [f"{day} {clock}".strip() for day, clock in zip(days, clocks, strict=True)]


def read_times(
    cells: Sequence[str], place: Callable[[int], str], order: DateOrder | None
) -> tuple[Times, Seconds]:
    """Seconds by each cell's own clock, and their offsets from UTC; or numbers that only order the rows."""
    if all(re.fullmatch(r"-?\d{1,9}", cell) for cell in cells):
        # R and Stata count days too, each from another year. As a spreadsheet's, theirs end before 1970.
        numbers = np.array(cells, np.int64)
        if min(len(cells[0]), len(cells[-1])) < 5 or numbers.max() < EXCEL_DAYS:
            return numbers, np.zeros(len(cells), np.int64)
    if all(re.fullmatch(r"\d{1,4}(\.\d+)?", cell) for cell in cells):
        if not all(re.fullmatch(r"\d{4}\.(0[1-9]|1[012]?)", cell) for cell in cells):
            ranks = np.unique(np.array(cells, float), return_inverse=True)[1] + 1
            return ranks, np.zeros(len(cells), np.int64)
        cells = [cell.ljust(7, "0") for cell in cells]  # months, where October has lost its 0
    if any(_WORD.search(cell) and not is_date(cell) for cell in dict.fromkeys(cells)):
        cells = _in_english(cells)
    local, offsets = read_dates(cells, place, order)
    return local.astype("datetime64[s]"), offsets


def trading_days(local: Times, offsets: Seconds) -> Times:
    """The day of each daily bar.

    In UTC, a day of Tokyo or Sydney begins on the day before, so their weeks run from Sunday to Thursday.
    """
    days = local.astype("datetime64[D]")
    late = (offsets == 0) & (local - days >= np.timedelta64(13, "h"))
    on_sundays, on_fridays = (np.is_busday(days[late], weekmask=day).any() for day in ("Sun", "Fri"))
    return days + late * (on_sundays and not on_fridays and late.sum() > 5)


def steps_between(times: Times) -> Seconds | None:
    """In seconds; None for rows that are only numbered."""
    if times.dtype.kind == "M":
        return np.diff(times.astype("datetime64[s]")).astype(np.int64)
    return (
        np.diff(times) * YEAR_SECONDS if times[0] > 1600 and times[-1] < 2100 and len(times) < 400 else None
    )


def usual_step(steps: Seconds) -> Seconds:
    """Along the last axis. The lower quartile, as nights, weekends and holidays only make steps longer."""
    return np.sort(steps)[..., (steps.shape[-1] - 1) // 4]


def in_words(seconds: float) -> str:
    unit = next(unit for unit, size in _UNITS.items() if seconds >= 0.9 * size)
    count = round(seconds / _UNITS[unit])
    return f"{count} {unit}{'s' * (count > 1)}"
