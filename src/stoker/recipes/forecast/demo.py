"""The demo's data: the S&P 500 and NASDAQ indices from 1999 to 2018, which the arch package ships."""

from pathlib import Path
from typing import Any

import pandas
from arch.data import nasdaq, sp500

from stoker.runs.files import write_text


def write_demo(folder: Path) -> tuple[Path, dict[str, Any], Path]:
    """Write the demo's files, and return its training data, its settings and a file to try."""
    closes = pandas.DataFrame({"SP500": sp500.load()["Adj Close"], "NASDAQ": nasdaq.load()["Adj Close"]})
    path = write_text(folder / "indices.csv", closes.to_csv())
    return path, {"val_from": "2014-01-01", "test_from": "2017-01-01", "steps": 240}, path
