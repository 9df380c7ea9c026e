"""What each column of a table of prices is for. docs/forecast.md states these rules."""

import itertools
import re
from dataclasses import dataclass, field

import numpy as np

from stoker.errors import InputError, listing, suggest
from stoker.inputs.dates import CLOCK, instant_of
from stoker.inputs.numbers import is_gap, is_number, parse_number
from stoker.recipes.forecast.config import Format
from stoker.recipes.forecast.prices.header import DATE_TITLES
from stoker.recipes.forecast.prices.times import looks_like_date
from stoker.recipes.forecast.prices.titles import CLOSES, OTHERS, RETURNS, VAGUE, Cells, key_of, read_titles

_ASSETS = "ticker symbol asset unique_id item_id permno isin series stock instrument code id name".split()
_ASSETS += "company security fund coin pair secid ts_code cusip ric variable".split()
_TIME_WORDS = {*DATE_TITLES, "year", "quarter", "week", "weekday", "hour", "unix"}
_COUNTERS = {"", "unnamed_0", "index", "no", "row"}
_AMOUNT = re.compile(r"\D{0,4}\d[\d.,\s]*[.,]\d+\D{0,4}")  # in whatever currency
_ROWS_THAT_SHOW_A_COUNT, _ROWS_THAT_SHOW_A_TREND = 8, 20


@dataclass
class Block:
    """Columns of values that share their times."""

    when: dict[str, int]
    """The column of each part of the time, by the names of `times.joined`. Empty in an undated table."""
    series: dict[int, str]
    """The columns to read, each with its asset; "" where the row or the file names that."""


@dataclass
class Layout:
    titles: Cells
    blocks: list[Block] = field(default_factory=list)
    asset: int | None = None
    """The column that names the asset of each row, in a long table."""
    presumed: bool = False
    """Whether the columns count as prices only because no title says otherwise."""
    placeholders: dict[int, str] = field(default_factory=dict)
    """Columns of a wide table that are left out as they begin with one word, such as "unlisted"."""
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Questions to the user, each with the flag that answers it."""


def work_out(name: str, header: list[Cells], sample: list[Cells], form: Format) -> Layout:
    """`sample` is the first rows of data, as wide as the header."""
    return _Columns(name, header, sample, form).layout()


class _Columns:
    def __init__(self, name: str, header: list[Cells], sample: list[Cells], form: Format) -> None:
        self._name, self._form = name, form
        self._fields = [*(RETURNS if form.returns else ()), *CLOSES, *VAGUE]
        known = {*self._fields, *OTHERS}
        if form.column not in (None, "all"):
            self._fields = [key_of(str(form.column))]
        self._titles = read_titles(header, len(sample[0]), {*known, *self._fields})
        self._keys = [key_of(title.whole) for title in self._titles]
        self._cells = [[cell for cell in column if not is_gap(cell)] for column in zip(*sample, strict=True)]
        self._layout = Layout([title.whole for title in self._titles])

    def layout(self) -> Layout:
        layout, keys, cells = self._layout, self._keys, self._cells
        if 2 * sum(map(looks_like_date, layout.titles)) > len(keys) > 2:
            raise InputError(f"{self._name} has its dates along the header. Turn it so that each is a row.")
        used = [at for at in range(len(keys)) if keys[at] or cells[at]]
        texts = [at for at in used if self._is_text(at)]
        dates, parts = self._dates(used)
        rest = [at for at in used if at not in (*dates, *parts.values())]
        rest = [at for at in rest if not self._is_count(at) and not self._is_part_of_time(at)]
        layout.asset = self._asset(rest, texts, dates)
        rest = [at for at in rest if at != layout.asset]
        if not dates and "year" not in parts and self._form.date_column is None:
            self._doubt_if_like_time(rest, texts)
        series = self._series([at for at in rest if at not in texts])
        if layout.presumed:
            layout.placeholders = {at: cells[at][0] for at in rest if at in texts and len({*cells[at]}) == 1}
        layout.blocks = self._blocks(dates, parts, series)
        if len(series) < len(rest) and not layout.presumed and self._form.column != "all":
            layout.notes.append(f"read {listing(layout.titles[at] or at + 1 for at in series)} as the prices")
        elif left_out := [layout.titles[at] or at + 1 for at in rest if at not in series]:
            layout.notes.append(f"left out the columns {listing(left_out)}, which hold no prices")
        return layout

    def _named(self, flag: str, title: str) -> int:
        """By its title, or by its place from 1."""
        for spellings, wanted in ((self._layout.titles, title), (self._keys, key_of(title))):
            if wanted in spellings:
                return spellings.index(wanted)
        if title.isdecimal() and 0 < int(title) <= len(self._keys):
            return int(title) - 1
        raise InputError(
            f'{flag}: {self._name} has no column "{title}". {suggest(title, self._layout.titles)}'
        )

    def _label(self, at: int) -> str:
        return f'"{self._layout.titles[at]}"' if self._keys[at] else str(at + 1)

    def _dates(self, used: list[int]) -> tuple[list[int], dict[str, int]]:
        """The columns that could be the dates, and those with other parts of the time."""
        keys, cells, given = self._keys, self._cells, self._form.date_column
        if given == "none":
            return [], {}
        dates = [
            at for at in used if 2 * sum(map(looks_like_date, cells[at][-9:])) >= len(cells[at][-9:]) > 0
        ]
        clocks = [at for at in used if cells[at] and all(CLOCK.fullmatch(c.lower()) for c in cells[at][:9])]
        clocks += [at for at in used if keys[at] in ("time", "hour") and self._are(at, r"\d{1,6}")]
        parts: dict[str, int] = {
            key: keys.index(key) for key in ("year", "quarter", "month", "day") if key in keys
        }
        if given is not None:
            dates, parts = [self._named("--date-column", given)], {}
        elif dates or "year" not in parts or not {"quarter", "month"} & parts.keys():
            titled = [keys.index(key) for key in (*DATE_TITLES, "year") if key in keys]
            counts = [at for at in used if self._is_steady(at) and not self._is_index(at)]
            dates, parts = dates or [*titled, *counts][:1], {}
        has_clock = any(CLOCK.search(cell.lower()) for at in dates for cell in cells[at][:9])
        is_day = bool(parts) or any(looks_like_date(cell) for at in dates for cell in cells[at][:9])
        if is_day and not has_clock and len({*clocks} - {*dates}) == 1:
            parts["time"] = ({*clocks} - {*dates}).pop()
        return dates, parts

    def _is_text(self, at: int) -> bool:
        """Prices with a word among them, or an unknown sign, are no text: reading them names the cell."""
        amounts = [cell for cell in self._cells[at] if is_number(cell) or _AMOUNT.fullmatch(cell)]
        words = {*self._cells[at]} - {*amounts}
        return 2 * len(amounts) < len(self._cells[at]) and (len(words) > 1 or len(set(amounts)) < 2)

    def _are(self, at: int, pattern: str) -> bool:
        return bool(self._cells[at]) and all(re.fullmatch(pattern, cell) for cell in self._cells[at])

    def _is_steady(self, at: int) -> bool:
        """Whole numbers that run one way, mostly by one step, as no price does."""
        runs = [cell for cell, _ in itertools.groupby(self._cells[at])]  # a long table repeats its times
        if len(runs) < _ROWS_THAT_SHOW_A_COUNT or not self._are(at, r"-?\d{1,19}"):
            return False
        steps = [int(two) - int(one) for one, two in itertools.pairwise(runs)]
        usual = max(set(steps), key=steps.count)
        return all(step * usual > 0 for step in steps) and 2 * steps.count(usual) > len(steps)

    def _is_index(self, at: int) -> bool:
        """Row numbers, as pandas and R write them. Sorting or filtering leaves them in any order."""
        is_first = at == 0 and self._keys[at] in _COUNTERS and any(self._keys)
        return is_first and self._are(at, r"\d{1,7}") and not self._are(at, r"(19|20)\d\d(0[1-9]|1[0-2])")

    def _is_count(self, at: int) -> bool:
        return self._is_steady(at) or self._is_index(at)

    def _is_part_of_time(self, at: int) -> bool:
        """The cells decide too, as DAY and TIME are also tickers."""
        return self._keys[at].rpartition("_")[2] in _TIME_WORDS and self._are(at, r"\d+")

    def _doubt_if_like_time(self, rest: list[int], texts: list[int]) -> None:
        """Taken as steps, such rows could be backwards, or a column of times could become an asset."""
        for at in [0, *rest] if self._is_index(0) else rest:
            cells = [cell for cell, _ in itertools.groupby(self._cells[at])]
            steps = np.diff(
                [parse_number(cell, "point") or parse_number(cell, "comma") or 0 for cell in cells]
            )
            if at in texts:
                like_time = 2 * len(set(cells)) > len(cells) > 2 or (
                    len(set(cells)) > 1 and self._are(at, r".*\d.*")
                )
            else:
                rises = bool((steps > 0).all()) and not self._is_index(at)
                like_time = len(cells) >= _ROWS_THAT_SHOW_A_TREND and (rises or bool((steps < 0).all()))
            if like_time:
                use = (
                    "Write it as 2021-03-04"
                    if at in texts
                    else f"If it is, pass --date-column {self._label(at)}"
                )
                self._layout.doubts.append(
                    f'has no dates, but its column {self._label(at)} looks like a time ("{cells[0][:40]}"). '
                    f"{use}. If the rows are steps, the oldest first, pass --date-column none."
                )

    def _asset(self, rest: list[int], texts: list[int], dates: list[int]) -> int | None:
        if self._form.asset_column is not None:
            return self._named("--asset-column", self._form.asset_column)
        times = self._cells[dates[0]] if dates else []
        repeats = len(set(times)) < len(times) / 2 + 1 < len(times)
        for at in (self._keys.index(key) for key in _ASSETS if key in self._keys):
            # In a wide table, a column of prices may be called ID or CODE.
            is_code = self._are(at, r"\d+") and (
                repeats or 2 * len(set(self._cells[at])) <= len(self._cells[at])
            )
            if at in rest and (at in texts or is_code):
                return at
        # Of the other texts, one that tells apart the rows of a date.
        whole = [at for at in rest if at in texts and len(self._cells[at]) == len(times) and repeats]
        return next(
            (at for at in whole if len({*zip(times, self._cells[at], strict=True)}) == len(times)), None
        )

    def _series(self, numeric: list[int]) -> dict[int, str]:
        titles, layout, column = self._titles, self._layout, self._form.column
        if not numeric:
            raise InputError(
                f"{self._name} has no column of numbers. Give it a column of prices for each asset."
            )
        names = {at: titles[at].whole or f"column {number}" for number, at in enumerate(numeric, 1)}
        if column == "all":
            return names if layout.asset is None else self._only(names)
        best: dict[str, int] = {}  # by asset
        for key, at in itertools.product(self._fields, numeric):
            if titles[at].key == key:
                best.setdefault(titles[at].asset, at)
        if column is not None:
            exact = [at for at in numeric if column in (titles[at].whole, names[at])]
            if not best and not (
                exact := exact or [at for at in numeric if key_of(names[at]) == key_of(column)]
            ):
                known = suggest(column, names.values())
                raise InputError(f'{self._name} has no column of numbers called "{column}". {known}')
            return dict.fromkeys(exact, "") if exact else {at: asset for asset, at in best.items()}
        others = {word for at in numeric for word in self._bar_words(at)}
        if "" in best or (layout.asset is not None and len(best) == 1):
            chosen = best.get("", min(best.values()))
            if sum(titles[at][:2] == titles[chosen][:2] or self._is_copy(at, chosen) for at in numeric) > 1:
                raise InputError(
                    f"{self._name} has several columns {titles[chosen].field}. Name their assets."
                )
            rivals = [at for at in numeric if at != chosen and self._could_be_price(at)]
            in_doubt = len(best) > 1 or (titles[chosen].key in VAGUE and rivals)
            if in_doubt and layout.asset is None and not others - {"low"}:
                layout.doubts.append(self._question(names))
            return {chosen: ""}
        if layout.asset is not None:
            return self._only(names)
        if not best and ({"high", "low"} <= others or 4 * len(others - {"volume"}) >= max(len(numeric), 8)):
            layout.doubts.append(self._question(names))
        # Beside "AAPL Close", "AAPL RSI" is no asset. Beside "Gold Price", "Silver" is one.
        told = {key_of(asset) for asset in best}
        own = [at for at in numeric if not self._is_about(at, told)]
        own = [at for at in own if titles[at].key != "volume"] or own * (not best)
        layout.presumed = bool(own)
        found = {at: asset for asset, at in best.items()} | {at: names[at] for at in own}
        if len(found) == 1 and not self._keys[min(found)]:
            return dict.fromkeys(found, "")
        return dict(sorted(found.items()))

    def _bar_words(self, at: int) -> set[str]:
        """Such as "open", of a column called Open, Open Price or Open (USD), but not Open Text."""
        words = {*self._keys[at].split("_")}
        if "volume" in words:
            return {"volume"}
        plain = {self._titles[at].key} if not self._titles[at].asset else set()
        return (plain | {self._keys[at].removesuffix("_price")}) & {*OTHERS}

    def _is_copy(self, at: int, of: int) -> bool:
        """As pandas renames a second Close to Close.1."""
        return self._titles[at].asset.isdecimal() and self._titles[at].whole.startswith(
            f"{self._titles[of].whole}."
        )

    def _is_about(self, at: int, assets: set[str]) -> bool:
        words = self._keys[at].split("_")
        parts = ("_".join(part) for cut in range(1, len(words)) for part in (words[:cut], words[cut:]))
        return key_of(self._titles[at].asset) in assets or not assets.isdisjoint(parts)

    def _could_be_price(self, at: int) -> bool:
        return bool(self._cells[at]) and not any(
            cell[0] in "-−(" or cell[-1] == "%" for cell in self._cells[at]
        )

    def _only(self, names: dict[int, str]) -> dict[int, str]:
        if len(names) > 1:
            raise InputError(f"{self._name} {self._question(names, can_be_wide=False)}")
        return dict.fromkeys(names, "")

    def _question(self, names: dict[int, str], can_be_wide: bool = True) -> str:
        wide = ", or --column all if each is an asset" * can_be_wide
        which = listing(names.values(), 10)
        return f"leaves in doubt which of {which} holds the prices. Pass --column NAME{wide}."

    def _blocks(self, dates: list[int], parts: dict[str, int], series: dict[int, str]) -> list[Block]:
        """Prices take the dates that stand nearest before them; those with none before them, the first."""
        if not dates:
            return [Block(parts, series)]
        blocks, previous = list[Block](), -1
        for at, asset in series.items():
            if between := [date for date in dates if previous < date < at] or dates * (not blocks):
                blocks.append(Block({"date": self._one_of(between), **parts}, {}))
            blocks[-1].series[at], previous = asset, at
        return blocks

    def _one_of(self, dates: list[int]) -> int:
        moving = [at for at in dates if len(set(self._cells[at])) > 1] or dates
        titled = [at for at in moving if self._keys[at] in DATE_TITLES] or moving
        if len({tuple(map(_day_of, self._cells[at])) for at in titled}) > 1 and "date" not in (
            self._keys[at] for at in titled
        ):
            which = listing(map(self._label, titled))
            self._layout.doubts.append(f"has dates in the columns {which}. Pass --date-column NAME.")
        return min(titled, key=lambda at: self._keys[at] != "date")


def _day_of(cell: str) -> object:
    return instant.date() if (instant := instant_of(cell)) else cell
