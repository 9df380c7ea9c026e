"""Inferring the role of each column in a table of prices. The manual states these rules."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from stoker.errors import InputError, listing, suggest
from stoker.inputs.numbers import is_missing
from stoker.recipes.forecast.config import Format
from stoker.recipes.forecast.data.extras import BAR_FIELDS
from stoker.recipes.forecast.data.prices.columns import Column
from stoker.recipes.forecast.data.prices.header import DATE_TITLES
from stoker.recipes.forecast.data.prices.times import looks_like_date
from stoker.recipes.forecast.data.prices.titles import (
    CLOSES,
    OTHERS,
    RETURNS,
    VAGUE,
    Cells,
    key_of,
    read_titles,
)

_ASSETS = "ticker symbol asset unique_id item_id permno isin series stock instrument code id name".split()
_ASSETS += "company security fund coin pair secid ts_code cusip ric variable".split()

Names = dict[Column, str]
"""Columns, each with its asset; "" where the row or the file names that."""


@dataclass
class Block:
    """Columns of values that share their times."""

    when: dict[str, int]
    """The column of each part of the time, by the names of `times.joined`. Empty in an undated table."""
    series: dict[int, str]
    """The columns to read, each with its asset; "" where the row or the file names that."""
    bars: dict[int, dict[str, int]] = field(default_factory=dict)
    """For each of `series`, the columns of its open, high, low, close and volume, where it has them."""
    covariates: dict[int, dict[str, int]] = field(default_factory=dict)
    """For each of `series`, the column of each covariate."""

    @property
    def further(self) -> list[int]:
        return sorted({at for own in (*self.bars.values(), *self.covariates.values()) for at in own.values()})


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


def work_out(
    name: str, header: list[Cells], sample: list[Cells], form: Format, covariates: Sequence[str]
) -> Layout:
    """`sample` is the first rows of data, as wide as the header."""
    return _Rules(name, header, sample, form, covariates).apply()


def _titles(columns: Iterable[Column]) -> str:
    return listing(column.title.whole or column.at + 1 for column in columns)


class _Rules:
    def __init__(
        self, name: str, header: list[Cells], sample: list[Cells], form: Format, covariates: Sequence[str]
    ) -> None:
        self._name, self._form, self._covariates = name, form, {key_of(own): own for own in covariates}
        usual = [*(RETURNS if form.returns else ()), *CLOSES, *VAGUE]
        self._fields = usual if form.column in (None, "all") else [key_of(str(form.column))]
        titles = read_titles(header, len(sample[0]), {*usual, *OTHERS, *self._fields, *self._covariates})
        self._layout, self._columns = Layout([title.whole for title in titles]), list[Column]()
        for at, cells in enumerate(zip(*sample, strict=True)):
            if (filled := [cell for cell in cells if not is_missing(cell)]) or titles[at].whole:
                has_gaps = len(filled) < len(cells) - 3  # notes and totals may follow the data
                self._columns.append(Column(at, titles[at], filled, bool(header), has_gaps))
        self._further = [own for own in self._columns if self._covariates.keys() & {own.key, own.title.key}]
        self._columns = [column for column in self._columns if column not in self._further]
        self._by_key = {column.key: column for column in reversed(self._columns)}

    def apply(self) -> Layout:
        layout = self._layout
        if 2 * sum(map(looks_like_date, layout.titles)) > len(layout.titles) > 2:
            raise InputError(f"{self._name} has its dates along the header. Turn it so that each is a row.")
        dates, parts = self._times()
        rest = [column for column in self._columns if column not in (*dates, *parts.values())]
        if asset := self._asset(rest, dates):
            layout.asset, rest = asset.at, [column for column in rest if column is not asset]
        if not dates and not parts and self._form.date_column is None:
            self._doubt_the_order(rest)
        rest = [column for column in rest if not column.is_index()]
        series = self._series([column for column in rest if self._may_hold_prices(column)])
        layout.blocks = self._blocks(dates, {part: column.at for part, column in parts.items()}, series)
        for block in layout.blocks:
            for column in (column for column in series if column.at in block.series):
                block.bars[column.at] = self._bar_of(column, series)
                block.covariates[column.at] = self._covariates_of(series[column])
        left_out = [column for column in rest if column not in series]
        if layout.presumed:
            layout.placeholders = {c.at: c.cells[0] for c in left_out if c.is_text and len({*c.cells}) == 1}
        if left_out and (layout.presumed or self._form.column == "all"):
            layout.notes.append(f"left out the columns {_titles(left_out)}, which hold no prices")
        elif left_out:
            layout.notes.append(f"read {_titles(series)} as the prices")
        return layout

    def _bar_of(self, prices: Column, series: Names) -> dict[str, int]:
        """The columns whose titles are that of the prices, with another field: AAPL_High for AAPL_Close."""
        found, title = {}, prices.title
        for name in BAR_FIELDS if title.key in CLOSES + VAGUE else ():
            keys = (key_of(title.whole.replace(title.field, own)) for own in (name, f"{name} price"))
            same = (c for c in self._columns if (c.title.key, c.title.asset) == (name, title.asset))
            # In a wide table, OPEN and LOW are assets themselves.
            if own := [c for c in (*same, *self._titled(keys)) if c is prices or c not in series]:
                found[name] = own[0].at
        return found if found.keys() - {"close"} else {}

    def _covariates_of(self, asset: str) -> dict[str, int]:
        """The asset's own column, as in "AAPL_sentiment", or else one that all assets share."""
        found = {}
        for key, name in self._covariates.items():
            own = [c for c in self._further if c.title.key == key and key_of(c.title.asset) == key_of(asset)]
            if not (own := own or [column for column in self._further if column.key == key]):
                known, whose = suggest(name, self._layout.titles), f" of {asset}" * bool(asset)
                raise InputError(f'{self._name} has no column for the covariate "{name}"{whose}. {known}')
            found[name] = own[0].at
        return found

    def _named(self, flag: str, title: str) -> Column:
        """By its title, or by its number from 1."""
        exact = [column for column in self._columns if title == column.title.whole]
        numbered = [column for column in self._columns if title == str(column.at + 1)]
        if found := next(filter(None, [*exact, self._by_key.get(key_of(title)), *numbered]), None):
            return found
        known = suggest(title, self._layout.titles)
        raise InputError(f'{flag}: {self._name} has no column "{title}". {known}')

    def _titled(self, keys: Iterable[str]) -> list[Column]:
        return [self._by_key[key] for key in keys if key in self._by_key]

    def _is_count(self, column: Column) -> bool:
        return column.is_steady() and column.title.key not in self._fields

    def _may_hold_prices(self, column: Column) -> bool:
        return not (column.is_text or column.is_part_of_time() or self._is_count(column))

    def _times(self) -> tuple[list[Column], dict[str, Column]]:
        """The columns that could be the dates, and those with other parts of the time."""
        if self._form.date_column == "none":
            return [], {}
        dates, parts = [column for column in self._columns if column.has_dates()], dict[str, Column]()
        if self._form.date_column is not None:
            dates = [self._named("--date-column", self._form.date_column)]
        elif not dates and self._titled(["year"]) and self._titled(["quarter", "month"]):
            parts = {column.key: column for column in self._titled(["year", "quarter", "month", "day"])}
        elif not dates:
            counts = [column for column in self._columns if self._is_count(column) and not column.is_index()]
            dates = [*self._titled([*DATE_TITLES, "year"]), *counts][:1]
        clocks = [column for column in self._columns if column.is_clock() and column not in dates]
        if len(clocks) == 1 and (parts or dates) and all(column.lacks_clock() for column in dates):
            parts["time"] = clocks[0]
        return dates, parts

    def _doubt_the_order(self, columns: list[Column]) -> None:
        """Taken as steps, the rows could be backwards or of several assets, and times could become prices."""
        for column in columns:
            if (column.is_text and not column.has_gaps) or column.runs_one_way():
                label, cell = column.label, column.cells[0][:40]
                use = f"If it is, pass --date-column {label}"
                if column.is_text:
                    use = f"Write dates as 2021-03-04, or pass --asset-column {label} if it names assets"
                self._layout.doubts.append(
                    f'has no dates, but its column {label} looks like a time ("{cell}"). '
                    f"{use}. If the rows are steps, the oldest first, pass --date-column none."
                )

    def _asset(self, columns: list[Column], dates: list[Column]) -> Column | None:
        if self._form.asset_column is not None:
            return self._named("--asset-column", self._form.asset_column)
        times = dates[0].cells if dates else []
        repeats = len(set(times)) < len(times) / 2 + 1 < len(times)
        for column in self._titled(_ASSETS):
            # In a wide table, a column of prices may be called ID or CODE.
            is_code = column.holds(r"\d+(\.0)?") and (
                repeats or 2 * len({*column.cells}) <= len(column.cells)
            )
            if column in columns and (column.is_text or is_code):
                return column
        # Of the other texts, one that tells apart the rows of a date.
        texts = (column for column in columns if repeats and column.is_text and not column.is_clock())
        return next((c for c in texts if len({*zip(times, c.cells, strict=False)}) == len(c.cells)), None)

    def _series(self, numeric: list[Column]) -> Names:
        if not numeric:
            raise InputError(f"{self._name} has no column of numbers. Give it one of prices for each asset.")
        names = {column: column.title.whole or f"column {n}" for n, column in enumerate(numeric, 1)}
        best: dict[str, Column] = {}  # by asset
        for key, column in itertools.product(self._fields, numeric):
            if column.title.key == key:
                best.setdefault(column.title.asset, column)
        if self._form.column not in (None, "all"):
            return self._given(str(self._form.column), names, best)
        if self._form.column is None and ("" in best or (self._layout.asset is not None and len(best) == 1)):
            return self._one_asset(names, best)
        if self._layout.asset is None:
            return names if self._form.column else self._wide(names, best)
        if len(names) > 1:
            raise InputError(f"{self._name} {self._question(names)}.")
        return dict.fromkeys(names, "")

    def _given(self, wanted: str, names: Names, best: dict[str, Column]) -> Names:
        if exact := [column for column, name in names.items() if name == wanted]:
            return dict.fromkeys(exact, "")
        if best:
            return {column: asset for asset, column in best.items()}
        if alike := [column for column, name in names.items() if key_of(name) == key_of(wanted)]:
            return dict.fromkeys(alike, "")
        known = suggest(wanted, names.values())
        raise InputError(f'{self._name} has no column of numbers called "{wanted}". {known}')

    def _one_asset(self, names: Names, best: dict[str, Column]) -> Names:
        """A title such as Close names no asset, so the table is of one asset, unless others rival it."""
        chosen = best.get("") or next(iter(best.values()))
        if any(column.repeats(chosen) for column in names):
            raise InputError(f"{self._name} has several columns {chosen.title.field}. Name their assets.")
        rivals = chosen.title.key in VAGUE and any(c.could_be_price() for c in names if c is not chosen)
        is_bar = any(column.bar_words() - {"low"} for column in names)  # LOW is a ticker too
        if (rivals or len(best) > 1) and not is_bar and self._layout.asset is None:
            self._layout.doubts.append(f"{self._question(names)}, or --column all if each is an asset.")
        return {chosen: ""}

    def _wide(self, names: Names, best: dict[str, Column]) -> Names:
        words = {word for column in names for word in column.bar_words()} - {"volume"}
        if not best and ({"high", "low"} <= words or 4 * len(words) >= max(len(names), 8)):
            self._layout.doubts.append(f"{self._question(names)}, or --column all if each is an asset.")
        # Beside "AAPL Close", "AAPL RSI" is no asset. Beside "Gold Price", "Silver" is one.
        told = {key_of(asset) for asset in best}
        own = [column for column in names if not column.is_about(told)]
        own = [column for column in own if column.title.key != "volume"] or ([] if best else own)
        self._layout.presumed = bool(own)
        found = {c: asset for asset, one in best.items() for c in names if c.title[:2] == one.title[:2]}
        found |= {column: names[column] for column in own}
        return {c: found[c] if len(found) > 1 or c.title.whole else "" for c in names if c in found}

    def _question(self, names: Names) -> str:
        return f"leaves in doubt which of {listing(names.values(), 10)} holds the prices. Pass --column NAME"

    def _blocks(self, dates: list[Column], parts: dict[str, int], series: Names) -> list[Block]:
        """Prices take the dates that stand nearest before them; those with none before them, the first."""
        if not dates:
            return [Block(parts, {column.at: asset for column, asset in series.items()})]
        blocks, previous = list[Block](), -1
        for column, asset in series.items():
            if between := [date for date in dates if previous < date.at < column.at] or dates * (not blocks):
                blocks.append(Block({"date": self._one_of(between).at, **parts}, {}))
            blocks[-1].series[column.at], previous = asset, column.at
        return blocks

    def _one_of(self, dates: list[Column]) -> Column:
        """Of several that tell the same days, the finest. Of others, the one called Date."""
        moving = [column for column in dates if len(set(column.cells)) > 1] or dates
        if len(moving) == 1 or len({column.days() for column in moving}) == 1:
            return max(moving, key=lambda column: len(set(column.cells)))
        if len(titled := [column for column in moving if column.key in DATE_TITLES]) != 1:
            which = listing(column.label for column in moving)
            self._layout.doubts.append(f"has dates in the columns {which}. Pass --date-column NAME.")
        return (titled or moving)[0]
