"""Parsing dates. A column is read as a whole, as one cell rarely shows which part is the day."""

import contextlib
import datetime
import functools
import re
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

from stoker.errors import InputError

DateOrder = Literal["dmy", "mdy", "ymd"]
Seconds = NDArray[np.int64]

DAY_SECONDS = 86_400
CLOCK = re.compile(
    r"(?:(?<=\d)t|,?\s+|^)(\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s*[ap]\.?m\.?)?)"
    r"\s*(?:[a-z]+/[a-z_]+|z|utc|gmt|[a-z]{1,2}[sd]t|cet)?\s*([-+]\d\d:?(?:\d\d)?)?(?: \(.*\))?"
)
_MONTH_ALONE = re.compile(r"(?P<a>\d{4}) (?:m )?(?P<b>\d\d?|[a-z]{3,9})|(?P<c>\d\d?|[a-z]{3,9}) (?P<d>\d{4})")
_SHORT_MONTH = re.compile(r"([a-z]{3,9})\W*(\d\d)")
_QUARTER = re.compile(r"(\d{4}) q ([1-4])|(?:q ([1-4])|([1-4]) q) (\d{4}|\d\d)")
_EPOCH, EXCEL_DAYS, _LAST_SECOND = datetime.datetime(1970, 1, 1), 25_569, 253_402_300_799


def instant_of(cell: str) -> datetime.datetime | None:
    """The date that a cell spells, with its time, in UTC if it has an offset. None if it spells none.

    Of bare numbers, only those like 20210304 are dates. Where one cell leaves it open, the day comes first.
    """
    if len(cell) > 64 or (re.fullmatch(r"[-+]?\d*[.,]?\d*", cell) and not re.fullmatch(r"\d{8}", cell)):
        return None
    moment = next(filter(None, (_parse(cell, order) for order in get_args(DateOrder))), None)
    return moment and _EPOCH + datetime.timedelta(seconds=min(moment[0] - moment[1], _LAST_SECOND))


def is_date(cell: str) -> bool:
    return instant_of(cell) is not None


def read_dates(
    cells: Sequence[str], place: Callable[[int], str], order: DateOrder | None = None
) -> tuple[Seconds, Seconds]:
    """Seconds since 1970 by each cell's own clock, and how far that clock is ahead of UTC.

    `place` gives the file and line of the cell at an index, for errors.
    """
    numbers: dict[str, int] = {}
    indices = np.array([numbers.setdefault(cell, len(numbers)) for cell in cells], np.int64)
    distinct, readings = list(numbers), dict[str, list[tuple[int, int]]]()

    def fault(at: int, cause: str) -> InputError:
        return InputError(f'{place(cells.index(distinct[at]))}: "{distinct[at][:40]}" {cause}.')

    year_first = all(cell[:4].isdigit() for cell in distinct)
    for one in [order] if order else ["ymd"] if year_first else get_args(DateOrder):
        readings[one] = []
        for cell in distinct:
            if (moment := _parse(cell, one)) is None:
                break
            readings[one].append(moment)
    whole = {one: np.array(moments) for one, moments in readings.items() if len(moments) == len(distinct)}
    if not whole:
        at = max(map(len, readings.values()))
        cause = f" in the order {order}" if order else " in the order of those before it"
        raise fault(at, f"is not a date{cause * is_date(distinct[at])}. Write it as 2021-03-04")
    if not order and _SHORT_MONTH.fullmatch(first := distinct[0].lower()):
        months = [cell[:3] for cell in distinct]
        if 2 * sum(map(str.__eq__, months, months[1:])) >= len(months) - 1:
            raise fault(0, f"could be a day, or 20{first[-2:]}. Add the year, or pass --date-order mdy")
    # The wrong order makes the dates of a sorted file jump to and fro.
    steps = {one: np.diff(moments[indices, 0]) for one, moments in whole.items()}
    turns = {one: min((own > 0).sum(), (own < 0).sum()) for one, own in steps.items()}
    best = min(turns, key=lambda one: turns[one])
    for rival in (one for one in whole if turns[one] <= 4 * turns[best]):
        for at in np.flatnonzero(whole[best][:, 0] != whole[rival][:, 0])[:1]:
            days = (_EPOCH + datetime.timedelta(seconds=int(whole[one][at, 0])) for one in (best, rival))
            both = " or ".join(f"{day.day} {day:%B %Y}" for day in days)
            raise fault(at, f"could be {both}. Pass --date-order {best} or {rival}")
    return whole[best][indices, 0], whole[best][indices, 1]


def _parse(cell: str, order: str) -> tuple[int, int] | None:
    text = cell.lower().lstrip("'")
    with contextlib.suppress(ValueError, OverflowError):
        # As Unix time in thousandths, these would all fall in the 1970s.
        if compact := re.fullmatch(r"((?:19|20)\d{6})[t _]?(\d\d)(\d\d)(\d\d)?", text):
            text = f"{compact[1]} {compact[2]}:{compact[3]}:{compact[4] or '00'}"
        if unix := re.fullmatch(r"(-?\d{9,19})(\.\d+)?", text):  # in seconds, or thousandths of them
            return next(n for n in (int(unix[1]) // 1000**k for k in range(5)) if abs(n) < 5e9), 0
        if (clock := CLOCK.search(text)) is None:
            return _day(text, order), 0
        seconds, offset = _time(*clock.groups(""))
        return _day(f"{text[: clock.start()]} {text[clock.end() :]}", order) + seconds, offset
    return None


# dateutil is slow, but even a long file has few different days and times of day.
@functools.lru_cache(maxsize=1 << 16)
def _day(text: str, order: str) -> int:
    """Raises ValueError for what is no date. A month or a quarter stands for its first day."""
    if re.fullmatch(r"\d{5}(\.\d+)? *", text):  # a spreadsheet's count of days
        return round((float(text) - EXCEL_DAYS) * DAY_SECONDS)
    if re.search(r"[^-/.,'\s\da-z年月日년월일]", text):
        raise ValueError(text)
    text = " ".join(re.findall(r"\d+|[a-z]+", re.sub(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*", "", text)))
    if re.fullmatch(r"\d{4} w \d\d( \d)?", text):
        text = datetime.date.fromisoformat(text.replace(" ", "").upper()).isoformat()
    elif compact := re.fullmatch(r"((?:1[89]|2[01])\d\d)(\d\d)(\d\d)?", text):
        text = f"{compact[1]} {compact[2]} {compact[3] or 1}"
    elif month := _MONTH_ALONE.fullmatch(text):
        text = f"{month['a'] or month['d']} {month['b'] or month['c']} 1"
    elif month := _SHORT_MONTH.fullmatch(text):
        text = f"{month[1]} 1 {month[2]}"
    elif quarter := _QUARTER.fullmatch(text):
        number, year = int(quarter[2] or quarter[3] or quarter[4]), quarter[1] or quarter[5]
        text, order = f"{year} {3 * number - 2} 1", "ymd"
    if len(parts := re.findall(r"\d+", text)) not in (2, 3):
        raise ValueError(text)
    if len(parts[0]) == 4:
        order = "ymd"
    elif len(parts) == 2 and (len(parts[1]) == 4 or not text[0].isdigit()):
        order = "dmy"
    date = parser.parse(text, default=_EPOCH, dayfirst=order == "dmy", yearfirst=order == "ymd")
    if max(map(len, parts)) < 4:  # dateutil's century depends on today's date
        date = date.replace(year=1950 + (date.year - 1950) % 100)
    # dateutil takes the order as a hint, and fills in what is missing. Here every part must be in its place.
    named = any(map(parser.parserinfo().month, text.split()))
    for part, letter in zip(parts, order.replace("m", "" if named else "m"), strict=True):
        if part.zfill(2) != date.strftime("%Y" if (letter, len(part)) == ("y", 4) else f"%{letter}"):
            raise ValueError(text)
    return int((date - _EPOCH).total_seconds())


@functools.lru_cache(maxsize=1 << 17)
def _time(clock: str, offset: str) -> tuple[int, int]:
    time = parser.parse(f"{clock} {offset}", default=_EPOCH)
    ahead = time.utcoffset() or datetime.timedelta()
    return time.hour * 3600 + time.minute * 60 + time.second, int(ahead.total_seconds())
