"""Classifying a column by its title and first cells: dates, an index, text or prices."""

import functools
import itertools
import re
from dataclasses import dataclass

import numpy as np

from stoker.inputs.dates import CLOCK, instant_of
from stoker.inputs.numbers import is_number, parse_number
from stoker.recipes.forecast.data.prices.header import DATE_TITLES
from stoker.recipes.forecast.data.prices.times import looks_like_date
from stoker.recipes.forecast.data.prices.titles import OTHERS, Cells, Title, key_of

_TIME_WORDS = {*DATE_TITLES, "year", "quarter", "week", "weekday", "hour", "unix"}
_INDEX_TITLES = {"", "unnamed_0", "index", "no", "row"}
_AMOUNT = re.compile(r"\D{0,4}\d[\d.,\s]*[.,]\d+\D{0,4}")  # in whatever currency
_ROWS_THAT_SHOW_A_COUNT, _ROWS_THAT_SHOW_A_TREND = 8, 20


@dataclass(frozen=True, eq=False)
class Column:
    at: int
    title: Title
    cells: Cells
    """The first rows' cells, without the missing ones."""
    has_header: bool
    has_gaps: bool

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.title.whole)

    @property
    def label(self) -> str:
        """Its title or number, as a flag takes it."""
        return f'"{self.title.whole}"' if self.key else str(self.at + 1)

    def holds(self, pattern: str) -> bool:
        return bool(self.cells) and all(re.fullmatch(pattern, cell) for cell in self.cells)

    @functools.cached_property
    def is_text(self) -> bool:
        """Prices with a word among them, or an unknown sign, are no text: reading them names the cell."""
        amounts = [cell for cell in self.cells if is_number(cell) or _AMOUNT.fullmatch(cell)]
        words = {*self.cells} - {*amounts}
        return 2 * len(amounts) < len(self.cells) and (len(words) > 1 or len(set(amounts)) < 2)

    def has_dates(self) -> bool:
        return 2 * sum(map(looks_like_date, self.cells[-9:])) >= len(self.cells[-9:]) > 0

    def lacks_clock(self) -> bool:
        """Whether it has days, also as a spreadsheet counts them, with no time of day."""
        has_days = self.has_dates() or self.holds(r"\d{5}")
        return has_days and not any(CLOCK.search(cell.lower()) for cell in self.cells[:9])

    def is_clock(self) -> bool:
        spelt = bool(self.cells) and all(CLOCK.fullmatch(cell.lower()) for cell in self.cells[:9])
        return spelt or (self.key in ("time", "hour") and self.holds(r"\d{1,6}"))

    def days(self) -> tuple[object, ...]:
        return tuple(instant.date() if (instant := instant_of(cell)) else cell for cell in self.cells)

    def is_part_of_time(self) -> bool:
        """The cells decide too, as DAY and TIME are also tickers."""
        return self.is_clock() or (self.key.rpartition("_")[2] in _TIME_WORDS and self.holds(r"\d+"))

    def is_index(self) -> bool:
        """Row numbers, as pandas and R write them. Sorting or filtering leaves them in any order."""
        is_first = self.at == 0 and self.key in _INDEX_TITLES and self.has_header
        return is_first and self.holds(r"\d{1,7}") and not self.holds(r"(19|20)\d\d(0[1-9]|1[0-2])")

    def _runs(self) -> Cells:
        """A long table repeats its times."""
        return [cell for cell, _ in itertools.groupby(self.cells)]

    def is_steady(self) -> bool:
        """Whole numbers that run one way, mostly by one step, as no price does."""
        if self.has_gaps or not self.holds(r"-?\d{1,19}") or len(self._runs()) < _ROWS_THAT_SHOW_A_COUNT:
            return False
        steps = [int(two) - int(one) for one, two in itertools.pairwise(self._runs())]
        usual = max(set(steps), key=steps.count)
        return all(step * usual > 0 for step in steps) and 2 * steps.count(usual) > len(steps)

    def runs_one_way(self) -> bool:
        """Of an index, only downwards counts: that of reversed rows."""
        values = [parse_number(cell, "point") or parse_number(cell, "comma") or 0 for cell in self._runs()]
        signs = set(np.sign(np.diff(values)))
        is_monotonic = signs == {-1} or (signs == {1} and not self.is_index())
        return is_monotonic and len(values) >= _ROWS_THAT_SHOW_A_TREND

    def could_be_price(self) -> bool:
        return bool(self.cells) and not any(cell[0] in "-−(" or cell[-1] == "%" for cell in self.cells)

    def bar_words(self) -> set[str]:
        """Such as "open", if it is called Open, Open Price or Open (USD), but not Open Text."""
        if "volume" in self.key.split("_"):
            return {"volume"}
        return {self.key.removesuffix("_price"), "" if self.title.asset else self.title.key} & {*OTHERS}

    def repeats(self, other: "Column") -> bool:
        """Whether it has the other's title. pandas renames a second Close to Close.1."""
        renamed = self.title.asset.isdecimal() and self.title.whole.startswith(f"{other.title.whole}.")
        return self is not other and (renamed or self.title[:2] == other.title[:2])

    def is_about(self, assets: set[str]) -> bool:
        """Whether its title begins or ends with one of these keys."""
        words = self.key.split("_")
        parts = ("_".join(part) for cut in range(1, len(words)) for part in (words[:cut], words[cut:]))
        return key_of(self.title.asset) in assets or not assets.isdisjoint(parts)
