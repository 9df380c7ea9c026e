"""Parsing column titles: which columns hold prices, and of which asset."""

import itertools
import re
from collections.abc import Collection
from typing import NamedTuple

from stoker.inputs.grids import column_key

Cells = list[str]

_ADJUSTED = itertools.product(("adj", "adjusted", "adjustment"), ("close", "closing_price", "price"))
# The best first.
CLOSES = [gap.join(words) for pair in _ADJUSTED for words in (pair, pair[::-1]) for gap in ("_", "")]
CLOSES += "adjusted close close_last closing_price close_price price_close px_last".split()
VAGUE = "last last_price price prc nav net_asset_value value".split()
"""Titles of prices that could also be an asset's name."""
RETURNS = "return returns ret log_return log_returns value".split()
OTHERS = "open high low volume vol bid ask vwap change dividends stock_splits capital_gains".split()
"""The titles of an asset's other columns."""
_QUALIFIERS = {*OTHERS, *"adj adjusted unadjusted prev previous average avg mid total".split()}


class Title(NamedTuple):
    """Such as ("Close", "AAPL"). A title of one part is a field with no asset."""

    field: str
    asset: str = ""
    whole: str = ""

    @property
    def key(self) -> str:
        return key_of(self.field)


def key_of(title: str) -> str:
    """Adj Close, Adj.Close and adj_close* are one."""
    return re.sub(r"[\W_]+", "_", column_key(title)).strip("_")


def read_titles(header: list[Cells], width: int, fields: Collection[str]) -> list[Title]:
    """`fields` are the keys of what an asset's columns may be called."""
    if len(header) < 2:
        titles = [" ".join(title.split()) for title in header[0]] if header else [""] * width
        return [Title(*_split(title, fields), title) for title in titles]
    upper, lower = list(header[0]), header[1]
    for index in range(1, width):  # a workbook merges the cells of the upper level
        upper[index] = upper[index] or upper[index - 1] * bool(lower[index])
    # LOW and OPEN are tickers too, so only the titles of prices tell which level is which.
    above, below = (len({*map(key_of, level)} & ({*fields} - {*OTHERS})) for level in (upper[1:], lower[1:]))
    is_upper = above > below or (above == below and (above > 0 or len(set(lower)) > len(set(upper))))
    pairs = zip(upper, lower, strict=True) if is_upper else zip(lower, upper, strict=True)
    return [Title("Date", "", "Date"), *[Title(f, a, f"{f} {a}".strip()) for f, a in pairs][1:]]


def _split(title: str, fields: Collection[str]) -> tuple[str, str]:
    title = re.sub(r"^\d[ab]?\. |\*+$|^<|>$", "", title)  # as in "4. close", "Close*" and "<CLOSE>"
    if key_of(title) in fields:
        return title, ""
    if pair := re.fullmatch(r"\('(.*)', '(.*)'\)", title):  # two levels, as Parquet names them
        one, other = pair.groups()
        swap = key_of(other) in fields and (key_of(one) not in fields or one.isupper())
        return (other, one) if swap else (one, other)
    cuts = [(title[: cut.start()], title[cut.end() :]) for cut in re.finditer(r"[._ ]", title)]
    parts = [(one, other) for pair in cuts for one, other in (pair, pair[::-1]) if key_of(one) in fields]
    # "Small Value" is an asset, and "Close (USD)" names none.
    parts = [(one, other) for one, other in parts if key_of(one) not in ("value", "last", "nav")]
    one, other = max(parts, key=lambda pair: len(pair[0]), default=(title, ""))
    if key_of(other) in _QUALIFIERS and not other.isupper():  # "Prev Close" is neither a close nor an asset
        return title, ""
    return one, other * (not other.startswith(("(", "[")))
