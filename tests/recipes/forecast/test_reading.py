import numpy as np
import pandas as pd
import pytest

from stoker.errors import InputError
from stoker.recipes.forecast import reading
from stoker.recipes.forecast.config import Format
from stoker.recipes.forecast.panel import doubts

DATES = pd.bdate_range("2021-01-04", periods=40, name="Date")
STEPS = np.random.default_rng(0).normal(0, 0.02, (40, 2))
PRICES = pd.DataFrame(100 * np.exp(STEPS.cumsum(0)), DATES, ["AAPL", "LOW"]).round(4)
RETURNS = 100 * np.log(PRICES).diff()
FIELDS = {"Open": PRICES + 1, "High": PRICES + 2, "Low": PRICES - 2, "Close": PRICES + 3, "Adj Close": PRICES}
YFINANCE = pd.concat(FIELDS, axis=1, names=["Price", "Ticker"])
LONG = YFINANCE.stack().reset_index()


def read(*paths, **flags):
    return reading.Reader(Format(**flags), lambda note: None).read(paths)[0]


def as_folder(path):
    path.mkdir()
    (path / "README.txt").write_text("Prices.")
    for asset in PRICES:
        YFINANCE.xs(asset, axis=1, level=1).to_csv(path / f"{asset}.csv")


WAYS = {
    "wide": PRICES.to_csv,
    "unnamed index": PRICES.rename_axis(None).to_csv,
    "row numbers": PRICES.reset_index().to_csv,
    "newest first": PRICES[::-1].to_csv,
    "month first": lambda path: PRICES.to_csv(path, date_format="%m/%d/%Y"),
    "German": lambda path: PRICES.to_csv(
        path, sep=";", decimal=",", date_format="%d.%m.%y", encoding="utf-16"
    ),
    "title and notes": lambda path: path.write_text(f"Prices,2021-03-01\n\n{PRICES.to_csv()}\nSource: us\n"),
    "yfinance": YFINANCE.to_csv,
    "yfinance by ticker": YFINANCE.swaplevel(axis=1).to_csv,
    "yfinance Parquet": YFINANCE.to_parquet,
    "yfinance workbook": lambda path: (
        YFINANCE.to_excel(path.with_suffix(".xlsx")) or path.with_suffix(".xlsx").rename(path)
    ),
    "joined names": YFINANCE.set_axis([f"{a}_{f}" for f, a in YFINANCE], axis=1).to_csv,
    "unnamed Parquet index": PRICES.rename_axis(None).to_parquet,
    "long": lambda path: LONG.to_csv(path, index=False),
    "long JSON": lambda path: LONG.to_json(path, orient="records", lines=True, date_format="iso"),
    "folder": as_folder,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_layout_gives_the_same_returns(tmp_path, way):
    WAYS[way](tmp_path / "prices")
    panel = read(tmp_path / "prices")
    assert (panel.assets, panel.label(0), panel.label(-1)) == (["AAPL", "LOW"], "2021-01-04", "2021-02-26")
    np.testing.assert_allclose(panel.returns, RETURNS, atol=1e-9)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("columns", [["AAPL"], ["AAPL", "LOW"]])
def test_without_dates_rows_are_steps(tmp_path, header, columns):
    PRICES[columns].to_csv(tmp_path / "a.txt", index=False, header=header)
    panel = read(tmp_path / "a.txt")
    assert panel.label(-1) == 40
    np.testing.assert_allclose(panel.returns, RETURNS[columns], atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "values"),
    [("simple", PRICES.pct_change()), ("log", RETURNS / 100), ("simple-percent", 100 * PRICES.pct_change())],
)
def test_returns_are_read_by_a_flag(tmp_path, kind, values):
    values.to_csv(tmp_path / "a.csv")
    np.testing.assert_allclose(read(tmp_path / "a.csv", returns=kind).returns, RETURNS[1:], atol=1e-9)
    with pytest.raises(InputError, match="pass --returns"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("gap", [".", "null", ""])
def test_gaps_are_masked_and_a_holiday_is_no_row(tmp_path, gap):
    prices = PRICES.copy()
    prices.iloc[:5, 0] = prices.iloc[10, 0] = prices.iloc[20] = prices.iloc[35:, 1] = np.nan
    prices.to_csv(tmp_path / "a.csv", na_rep=gap)
    expected = 100 * np.log(prices.dropna(how="all")).diff()
    np.testing.assert_allclose(read(tmp_path / "a.csv").returns, expected, atol=1e-9)


@pytest.mark.parametrize("overlap", [0, 5])
def test_a_later_file_goes_on_from_the_one_before(tmp_path, overlap):
    PRICES[:30].to_csv(tmp_path / "a.csv")
    (PRICES[30 - overlap :] * (2 if overlap else 1)).to_csv(tmp_path / "b.csv")
    np.testing.assert_allclose(read(tmp_path / "a.csv", tmp_path / "b.csv").returns, RETURNS, atol=1e-9)
    with pytest.raises(InputError, match="must come later"):
        read(tmp_path / "b.csv", tmp_path / "a.csv")


@pytest.mark.parametrize("line", [2, 3, 4, 9, 41])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2020-01-01,0,1", "not above 0"),
        ("2020-01-01,1,oops", "not a number"),
        ("2021-02-30,1,1", "not a date"),
        ("2021-02-10,1,1", "duplicate"),
        ("2020-01-01,1,1,1", "4 cells"),
    ],
)
def test_a_bad_row_is_an_error_with_its_line(tmp_path, line, text, cause):
    lines = PRICES.to_csv().splitlines()
    lines[line - 1] = text
    (tmp_path / "a.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match=rf"a\.csv, line {line}\b") as caught:
        read(tmp_path / "a.csv")
    assert cause in str(caught.value)


def test_input_past_the_limit_is_refused_where_it_passes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MOST_CELLS", 20)
    PRICES.to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match="line 12: this is past the limit"):
        read(tmp_path / "a.csv")


def test_stale_runs_and_splits_are_named_by_asset_and_date(tmp_path):
    prices = PRICES.copy()
    prices.to_csv(tmp_path / "clean.csv")
    prices.iloc[5:20, 0] = prices.iloc[5, 0]
    prices.iloc[30:, 1] /= 2
    prices.to_csv(tmp_path / "a.csv")
    stale, jump = doubts(read(tmp_path / "a.csv"))
    assert "AAPL does not move for 14 rows, 2021-01-12 to 2021-01-29" in stale
    assert "LOW is divided by" in jump and "2021-02-15" in jump
    assert doubts(read(tmp_path / "clean.csv")) == []


def test_a_row_of_units_under_the_header_names_no_asset(tmp_path):
    rows = "".join(f"2021-03-0{day},{day},{2 * day}\n" for day in range(1, 6))
    (tmp_path / "a.csv").write_text(f"Date,gold,oil\n-,USD/oz,USD/bbl\n{rows}")
    panel = read(tmp_path / "a.csv")
    assert (panel.assets, len(panel.times)) == (["gold", "oil"], 5)


def test_the_fingerprint_follows_the_values_and_not_the_processors_logarithm(tmp_path, monkeypatch):
    def fingerprint(frame):
        frame.to_csv(tmp_path / "prices.csv")
        return read(tmp_path / "prices.csv").fingerprint

    clean, log = fingerprint(PRICES), np.log
    monkeypatch.setattr(np, "log", lambda values: np.nextafter(log(values), np.inf))
    assert fingerprint(PRICES) == fingerprint(PRICES[::-1]) == clean
    assert fingerprint(PRICES.replace(PRICES.iloc[7, 1], 99.0)) != clean
    assert fingerprint(PRICES.shift(7, freq="D")) != clean
