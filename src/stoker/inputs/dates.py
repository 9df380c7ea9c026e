"""Dates as people write them. A column is read as a whole, as one cell rarely shows which part is the day."""

import contextlib
import datetime
import re
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InputError

DateOrder = Literal["dmy", "mdy", "ymd"]

_MONTHS = "january february march april may june july august september october november december".split()
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+")
_CLOCK = re.compile(
    r"(?:t|,?\s+)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?\s*(?P<half>[ap]\.?m\.?)?"
    r"\s*(?:z|utc|gmt|[ecmp][sd]t|ces?t)?(?P<offset>[-+]\d\d:?(?:\d\d)?)?$"
)
_PARTS = re.compile(
    r"(\d+|[a-z]{3,9})(?:st|nd|rd|th)?(?:[-/.,\s年月日년월일]+|$|(?<=\d)(?=[a-z])|(?<=[a-z])(?=\d))"
)
_EPOCH, _EXCEL_EPOCH = datetime.datetime(1970, 1, 1), datetime.datetime(1899, 12, 30)
_DAY_SECONDS = 86_400

_Moment = tuple[int, int]
"""Seconds since 1970 by the local clock, and how far that clock is ahead of UTC."""


def is_date(cell: str) -> bool:
    """Whether the cell is a date by its looks. Of bare numbers, only those like 20210304 are."""
    if len(cell) > 48 or (re.fullmatch(r"[-+]?\d*[.,]?\d*", cell) and not re.fullmatch(r"\d{8}", cell)):
        return False
    return any(_parse(cell, order) for order in get_args(DateOrder))


def read_dates(
    cells: Sequence[str], place: Callable[[int], str], order: DateOrder | None = None, exact: bool = False
) -> NDArray[np.datetime64]:
    """Days, if no day has two times and not `exact`; else seconds, in UTC where the cells give their offset.

    `place` names where the cell with a given index stands, for errors.
    """
    distinct = list(dict.fromkeys(cells))
    numbers = {cell: number for number, cell in enumerate(distinct)}
    indices = np.array([numbers[cell] for cell in cells], np.int64)
    local, offsets = np.array(_settle(distinct, indices, lambda c: place(cells.index(c)), order)).T
    if not exact and len(np.unique(local // _DAY_SECONDS)) == len(np.unique(local)):
        return (local // _DAY_SECONDS).astype("datetime64[D]")[indices]
    return (local - offsets).astype("datetime64[s]")[indices]


def _settle(
    distinct: list[str], indices: NDArray[np.int64], place: Callable[[str], str], given: DateOrder | None
) -> list[_Moment]:
    readings: dict[str, list[_Moment]] = {}
    for order in [given] if given else get_args(DateOrder):
        readings[order] = []
        for cell in distinct:
            if (moment := _parse(cell, order)) is None:
                break
            readings[order].append(moment)
    whole = {order: moments for order, moments in readings.items() if len(moments) == len(distinct)}
    if not whole:
        cell = distinct[max(map(len, readings.values()))]
        cause = f" in the order {given}" if given else " in the order of those before it"
        raise InputError(
            f'{place(cell)}: "{cell[:40]}" is not a date{cause * is_date(cell)}. Write it as 2021-03-04.'
        )
    # The wrong order makes the dates of a sorted file jump to and fro.
    turns = {order: _turns(np.array(moments)[indices, 0]) for order, moments in whole.items()}
    best = min(turns, key=lambda order: turns[order])
    for rival in (order for order in whole if turns[order] <= 4 * turns[best]):
        for cell, one, other in zip(distinct, whole[best], whole[rival], strict=True):
            if one != other:
                raise InputError(
                    f'{place(cell)}: "{cell}" could be {_in_words(one)} or {_in_words(other)}. '
                    f"Pass --date-order {best} or {rival}."
                )
    return whole[best]


def _turns(seconds: NDArray[np.int64]) -> int:
    steps = np.diff(seconds)
    return int(min((steps > 0).sum(), (steps < 0).sum()))


def _in_words(moment: _Moment) -> str:
    date = _EPOCH + datetime.timedelta(seconds=moment[0])
    return f"{date.day} {_MONTHS[date.month - 1].title()} {date.year}"


def _parse(cell: str, order: str) -> _Moment | None:
    text = _WEEKDAY.sub("", cell.lower().lstrip("'"))
    with contextlib.suppress(ValueError, OverflowError):
        if re.fullmatch(r"\d{5}(\.\d+)?", text):  # a spreadsheet's count of days
            return round((_EXCEL_EPOCH - _EPOCH).total_seconds() + float(text) * _DAY_SECONDS), 0
        # As Unix time in thousandths, these would all fall in the 1970s.
        if compact := re.fullmatch(r"((?:19|20)\d{6})[t _]?(\d\d)(\d\d)(\d\d)?", text):
            text = f"{compact[1]} {compact[2]}:{compact[3]}:{compact[4] or '00'}"
        if re.fullmatch(r"-?\d{9,19}", text):  # Unix time, in seconds or thousandths of them
            return next(n for n in (int(text) // 1000**k for k in range(5)) if abs(n) < 5e9), 0
        clock = _CLOCK.search(text)
        date = _date(text[: clock.start()] if clock else text, order)
        seconds, offset = _time(clock) if clock else (0, 0)
        return int((date - _EPOCH).total_seconds()) + seconds, offset
    return None


def _date(text: str, order: str) -> datetime.datetime:
    """Raises ValueError for what is no date."""
    if compact := re.fullmatch(r"((?:1[89]|2[01])\d\d)(\d\d)(\d\d)?", text):
        return datetime.datetime(int(compact[1]), int(compact[2]), int(compact[3] or 1))
    parts = _PARTS.findall(text)
    if _PARTS.sub("", text) or len(parts) not in (2, 3):
        raise ValueError(text)
    if len(parts) == 2:  # a month, which stands for its first day
        year, month = sorted(parts, key=lambda part: not (len(part) == 4 and part.isdigit()))
        parts, order = [year if len(year) == 4 else "", month, "1"], "ymd"
    elif parts[0].isalpha():
        order = "mdy"
    elif len(parts[0]) == 4:
        order = "ymd"
    elif parts[1].isalpha() and (order == "mdy" or len(parts[2]) == 4):
        order = "dmy"
    year, month, day = (parts[order.index(letter)] for letter in "ymd")
    if month.isalpha():
        [month] = [str(number) for number, name in enumerate(_MONTHS, 1) if name.startswith(month)]
    if len(year) not in (2, 4) or len(day) > 2:
        raise ValueError(text)
    century = 0 if len(year) == 4 else 2000 if int(year) < 50 else 1900
    return datetime.datetime(century + int(year), int(month), int(day))


def _time(clock: re.Match[str]) -> tuple[int, int]:
    hour, minute, second = (int(clock[part] or 0) for part in ("hour", "minute", "second"))
    datetime.time(hour, minute, second)  # raises if there is no such time
    if clock["half"]:
        hour = hour % 12 + 12 * clock["half"].startswith("p")
    offset = (clock["offset"] or "+00").replace(":", "")
    ahead = int(offset[:3]) * 3600 + int(offset[0] + (offset[3:] or "0")) * 60
    return hour * 3600 + minute * 60 + second, ahead
