"""The demo's data: the S&P 500 and NASDAQ indices from 1999 to 2018, which the arch package ships."""

import os
from pathlib import Path
from typing import Any

import pandas
from arch.data import nasdaq, sp500

ABOUT = "ten-day return distributions of the S&P 500 and NASDAQ indices, from the data in the arch package"


def write_demo(folder: Path) -> tuple[Path, dict[str, Any], Path]:
    """Write the demo's files, and return its training data, its settings and a file to try."""
    closes = pandas.DataFrame({"SP500": sp500.load()["Adj Close"], "NASDAQ": nasdaq.load()["Adj Close"]})
    partial = folder / f".{os.getpid()}"  # another demo may be reading the file
    closes.to_csv(partial)
    path = partial.replace(folder / "indices.csv")
    return path, {"val_from": "2014-01-01", "test_from": "2017-01-01", "steps": 240}, path
