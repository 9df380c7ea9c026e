import json

import numpy as np
import pandas as pd
import pytest
import torch

from stoker.errors import InputError
from stoker.recipes.forecast.config import Format, Setup
from stoker.recipes.forecast.data import portable, reading
from stoker.recipes.forecast.data.panel import without_jumps, without_stale
from stoker.recipes.forecast.data.prepare import History
from stoker.recipes.forecast.data.prices import series

DATES = pd.bdate_range("2021-01-04", periods=40, name="Date")
STEPS = np.random.default_rng(0).normal(0, 0.02, (40, 2))
PRICES = pd.DataFrame(100 * np.exp(STEPS.cumsum(0)), DATES, ["AAPL", "LOW"]).round(4)
RETURNS = 100 * np.log(PRICES).diff()
FIELDS = {"Open": PRICES + 1, "High": PRICES + 2, "Low": PRICES - 2, "Close": PRICES + 3, "Adj Close": PRICES}
YFINANCE = pd.concat(FIELDS, axis=1, names=["Price", "Ticker"])
LONG = YFINANCE.stack().reset_index()


def read(*paths, sheet=None, **flags):
    return reading.Reader(Format(**flags), lambda note: None, sheet=sheet).read(paths)[0]


def dated(cells, title="Date", frame=PRICES):
    """A writer of the prices, the newest first, under other cells for their dates."""
    return frame.set_axis(pd.Index(cells, name=title))[::-1].to_csv


def months(names):
    return [f"{day.day} {names[day.month - 1]} {day.year}" for day in DATES]


def pairs(path):
    blocks = [PRICES[asset].rename("PX_LAST").reset_index() for asset in PRICES]
    blocks[1] = blocks[1][::-1].reset_index(drop=True)
    path.write_text("AAPL,,LOW,\n" + pd.concat(blocks, axis=1).to_csv(index=False))


def in_zones(zones, hours, utc=False):
    own = [PRICES[a].shift(h, "h").tz_localize(z) for a, z, h in zip(PRICES, zones, hours, strict=True)]
    long = pd.concat([one.tz_convert("UTC") if utc else one for one in own], keys=[*PRICES], names=["symbol"])
    return long.rename("close").to_csv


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
    "JSON by column": lambda path: PRICES.to_json(path, date_format="iso"),
    "JSON by date": lambda path: PRICES.to_json(path, orient="index", date_format="iso"),
    "JSON split": lambda path: PRICES.to_json(path, orient="split", date_format="iso"),
    "JSON with a schema": lambda path: PRICES.to_json(path, orient="table"),
    "shuffled": PRICES.sample(frac=1, random_state=0).to_csv,
    "R's write.zoo": lambda path: PRICES.to_csv(path, sep=" ", quoting=2),
    "R's quantmod": YFINANCE.set_axis([f"{a}.{f}".replace(" ", ".") for f, a in YFINANCE], axis=1).to_csv,
    "Unix time, untitled": dated(DATES.as_unit("ms").astype(int), "t"),
    "a spreadsheet's days": dated((DATES - pd.Timestamp("1899-12-30")).days, "Tag"),
    "French months": dated(months(["janv.", "févr."]), "Jour"),
    "Spanish months": dated(months(["de enero de", "de febrero de"]), "Día"),
    "Russian months": dated(months(["января", "февраля"]), "Дата"),
    "year, month and day": PRICES.set_axis(
        pd.MultiIndex.from_arrays([DATES.year, DATES.month, DATES.day], names=["Year", "Month", "Day"])
    )[::-1].to_csv,
    "counts and parts of the date": PRICES.assign(id=range(40), Year=2021, unix=DATES.astype(int)).to_csv,
    "a date column for each asset": pairs,
    "two exchanges": in_zones(["America/New_York", "Europe/Berlin"], [10, 9]),
    "Tokyo's days in UTC": in_zones(["America/New_York", "Asia/Tokyo"], [0, 0], utc=True),
    "currencies": PRICES.assign(
        AAPL=PRICES.AAPL.map("CA${}".format), LOW=PRICES.LOW.map("{} zł".format)
    ).to_csv,
    "one title says price": PRICES.rename(columns={"AAPL": "AAPL Price"}).to_csv,
    "tickers in two cases": LONG.assign(
        Ticker=LONG.Ticker.where(LONG.index < 9, LONG.Ticker.str.lower())
    ).to_csv,
    "the previous close": LONG.assign(**{"Prev Close": 1, "Close": LONG["Adj Close"]})
    .drop(columns="Adj Close")
    .to_csv,
    "Bloomberg's three header rows": lambda path: path.write_text(
        ",AAPL,LOW\n,Last Price,Last Price\n" + PRICES.to_csv(header=["PX_LAST"] * 2, index_label="Dates")
    ),
    **{name: LONG.rename(columns={"Adj Close": name}).to_csv for name in ("closeadj", "Adjusted Price")},
    "a dividend's row": lambda path: path.write_text(
        LONG.to_csv(index=False) + "2021-01-05,AAPL,0.24 Dividend\n"
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_layout_gives_the_same_returns(tmp_path, way):
    WAYS[way](tmp_path / "prices")
    panel = read(tmp_path / "prices")
    assert (panel.assets, panel.label(0), panel.label(-1)) == (["AAPL", "LOW"], "2021-01-04", "2021-02-26")
    np.testing.assert_allclose(panel.returns, RETURNS, atol=1e-9)


@pytest.mark.parametrize(
    "frame",
    [
        PRICES,
        PRICES.reset_index(),
        PRICES.to_period("D"),
        PRICES.tz_localize("Asia/Seoul"),
        YFINANCE,
        LONG,
        YFINANCE.stack(),
        LONG.astype(str),
    ],
)
def test_a_data_frame_gives_what_its_file_does(tmp_path, frame):
    PRICES.to_csv(tmp_path / "a.csv")
    found = reading.Reader(Format(), lambda note: None).read_frame(frame)
    assert found.fingerprint == read(tmp_path / "a.csv").fingerprint


HOURS = pd.date_range("2021-01-04 09:00", periods=40, freq="h")
QUARTERS = pd.period_range("2010Q1", periods=40, freq="Q")


@pytest.mark.parametrize(
    ("times", "last"),
    [
        ({"Date": HOURS.date, "Time": HOURS.strftime("%H:%M")}, "2021-01-06T00:00:00"),
        ({"<DATE>": HOURS.strftime("%Y%m%d"), "<TIME>": HOURS.hour * 10000}, "2021-01-06T00:00:00"),
        ({"Date": 44200 + (HOURS.day - 4), "Time": HOURS.time}, "2021-01-06T00:00:00"),
        ({"Date": HOURS.date, "Timestamp": HOURS}, "2021-01-06T00:00:00"),
        ({"Quarter": QUARTERS}, "2019-10-01"),
        ({"Year": QUARTERS.year, "Quarter": QUARTERS.quarter}, "2019-10-01"),
        ({"Month": pd.date_range("1998-01-01", periods=40, freq="MS").strftime("%b-%y")}, "2001-04-01"),
        ({"Jahr": range(1981, 2021)}, 2020),
        ({"date": (DATES - pd.Timestamp("1970-01-01")).days}, 18684),
    ],
)
def test_times_other_than_days_put_the_rows_in_order(tmp_path, times, last):
    pd.DataFrame({**times, "Close": PRICES.AAPL.to_numpy()})[::-1].to_csv(tmp_path / "a.csv", index=False)
    panel = read(tmp_path / "a.csv")
    assert (panel.assets, panel.label(-1)) == (["a"], last)
    np.testing.assert_allclose(panel.returns, RETURNS[["AAPL"]], atol=1e-9)


VOLUMES = (1e6 * np.random.default_rng(1).lognormal(0, 0.4, 40)).round()
BARS = YFINANCE.xs("AAPL", axis=1, level=1)[["Open", "High", "Low", "Adj Close"]]
CLOSE = PRICES.AAPL


@pytest.mark.parametrize(
    ("frame", "doubt", "flags"),
    [
        (BARS.set_axis(["시가", "고가", "저가", "종가"], axis=1), "high, low and close", {"column": "종가"}),
        (BARS.rename(columns={"Adj Close": "Settle"}), "which of", {"column": "settle"}),
        (pd.DataFrame({"Kurs": CLOSE, "Umsatz": VOLUMES}), "like a volume", {"column": "Kurs"}),
        (pd.DataFrame({"Bid Price": CLOSE, "Ask Price": CLOSE + 1}), "which of", {"column": "Bid Price"}),
        (PRICES.set_axis(["Value", "Growth"], axis=1), "--column all", {"column": "all"}),
        (PRICES.set_axis(["Close", "Index Close"], axis=1), "--column all", {"column": "all"}),
        (PRICES.set_axis([f"FY{year}" for year in range(40)]), "like a time", {"date_column": "none"}),
        (PRICES.set_axis(2000 + np.arange(40) / 12)[::-1], "--date-column 1", {"date_column": "1"}),
        (
            PRICES.set_axis(pd.MultiIndex.from_arrays([DATES[::-1], DATES], names=["Due", "Traded"])),
            "--date-column NAME",
            {"date_column": "traded"},
        ),
        (
            PRICES.melt(var_name="Aktie", value_name="Kurs", ignore_index=False).replace(
                {"AAPL": 1, "LOW": 2}
            ),
            "Aktie",
            {"asset_column": "Aktie"},
        ),
    ],
)
def test_a_doubt_is_asked_about_and_its_flag_settles_it(tmp_path, frame, doubt, flags):
    frame.to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match=doubt):
        read(tmp_path / "a.csv")
    np.testing.assert_allclose(read(tmp_path / "a.csv", **flags).returns[:, 0], RETURNS.AAPL, atol=1e-9)


def test_assets_that_begin_alike_and_move_together_are_not_taken_for_bars():
    chance = np.random.default_rng(0)
    steps = chance.normal(0, 0.01, (120, 1)) + chance.normal(0, 0.004, (120, 60))
    prices = pd.DataFrame(100 * np.exp(steps.cumsum(0)))
    assert len(reading.Reader(Format(), lambda note: None).read_frame(prices).assets) == 60


def test_of_several_sheets_with_numbers_the_user_names_one(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        PRICES[:30].to_excel(book, sheet_name="Prices")
        PRICES.assign(AAPL=VOLUMES).to_excel(book, sheet_name="Volumes")
    with pytest.raises(InputError, match="--sheet"):
        read(path)
    with pytest.raises(InputError, match="like a volume"):
        read(path, sheet="Volumes")
    np.testing.assert_allclose(read(path, sheet="Prices").returns, RETURNS[:30], atol=1e-9)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (PRICES.T, "dates along the header"),
        (BARS.melt(ignore_index=False), "Adj Close .* are no assets"),
        (PRICES.set_axis(["AAPL Close"] * 2, axis=1), "more than one column holds aapl"),
        (PRICES.set_axis(DATES[:20].append(DATES[20] + pd.to_timedelta(range(0, 140, 7), "D"))), "1 week"),
        (
            pd.concat(
                [CLOSE.set_axis(HOURS), PRICES.LOW.set_axis(HOURS.shift(30, "min"))], axis=1, sort=True
            ),
            "other times",
        ),
        (PRICES.assign(LOW=["ND"] * 30 + [*PRICES.LOW[30:]]), '"ND" in column "LOW"'),
        (PRICES.assign(LOW=PRICES.LOW.map("R {}".format)), 'in column "LOW" is not a number'),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(tmp_path, frame, cause):
    frame.to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.csv")


def test_a_code_with_and_without_a_point_zero_is_one_asset(tmp_path):
    codes = LONG.Ticker.replace({"AAPL": "7203", "LOW": "6758"})
    LONG.assign(Ticker=codes.where(LONG.index > 8, codes + ".0")).to_csv(tmp_path / "a.csv")
    panel = read(tmp_path / "a.csv")
    assert panel.assets == ["7203", "6758"]
    np.testing.assert_allclose(panel.returns, RETURNS, atol=1e-9)


def test_a_return_across_weeks_of_missing_rows_is_masked(tmp_path):
    PRICES.drop(DATES[10:25]).to_csv(tmp_path / "a.csv")
    assert np.isnan(read(tmp_path / "a.csv").returns).all(axis=1).nonzero()[0].tolist() == [0, 10]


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
    monkeypatch.setattr(series, "MOST_CELLS", 20)
    PRICES.to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match="line 12: this is past the limit"):
        read(tmp_path / "a.csv")


def test_a_price_that_stands_still_is_masked_from_its_tenth_row(tmp_path):
    prices, notes = PRICES.copy(), []
    prices.iloc[5:20, 0] = prices.iloc[25:35, 0] = prices.iloc[5, 0]
    prices.to_csv(tmp_path / "a.csv")
    expected = 100 * np.log(prices).diff()
    expected.iloc[15:20, 0] = np.nan
    np.testing.assert_allclose(without_stale(read(tmp_path / "a.csv"), notes.append).returns, expected)
    assert notes[0].endswith("masked 5 prices unchanged for 10 rows or more: AAPL (last at 2021-01-29)")


def test_a_possible_split_is_masked_only_once_it_no_longer_weighs_and_a_markets_crash_stays():
    prices = pd.DataFrame(50 * np.exp(np.random.default_rng(0).normal(0, 0.02, (3000, 3)).cumsum(0)))
    prices.iloc[100:, 0] /= 2
    prices.iloc[2990:] /= 2
    panel = reading.Reader(Format(), lambda note: None).read_frame(prices)
    with pytest.raises(InputError, match=r"column 1 divided by .* at 101\. Pass --jumps"):
        without_jumps(panel, None, 1000, print)
    expected = panel.returns.copy()
    expected[100, 0] = np.nan
    np.testing.assert_array_equal(without_jumps(panel, None, 2999, print).returns, expected)


def test_the_halving_of_a_share_too_cheap_to_split_is_a_crash_unless_prices_were_rebased():
    def settled(prices):
        return without_jumps(reading.Reader(Format(), print).read_frame(prices), None, 39, print).returns

    crashed = CLOSE.where(np.arange(40) < 36, CLOSE / 2)
    np.testing.assert_allclose(settled(crashed / 200)[:, 0], 100 * np.log(crashed).diff())
    with pytest.raises(InputError, match="a split"):
        settled(crashed / crashed.iloc[0])


@pytest.mark.parametrize(
    ("prices", "cause"),
    [
        (PRICES.to_numpy()[:20], "20 moves"),
        (np.vstack([PRICES, [100, np.nan]]), "last price"),
        (np.vstack([[100, 0], PRICES]), "above 0"),
        (np.vstack([PRICES, PRICES[-1:] * [1, 0.5]]), "split"),
        (PRICES[::-1], "oldest row first"),
    ],
)
def test_an_exports_inputs_refuse_what_predict_would_not_answer_alike(tmp_path, prices, cause):
    (tmp_path / "model.json").write_text(json.dumps({"horizon": 2, "market": False, "skewed": True}))
    with pytest.raises(ValueError, match=cause):
        portable.build(prices, tmp_path)


@pytest.mark.parametrize(
    ("horizon", "market", "skewed"), [(2, False, True), (45, True, True), (3, True, False)]
)
def test_an_exports_inputs_are_those_of_training(tmp_path, horizon, market, skewed):
    prices = 50 * np.exp(np.random.default_rng(0).standard_t(3, (300, 6)).cumsum(0) / 100)
    prices[250, 0] = np.nan
    setup = Setup(horizon, 16, 1, "gaussian", market, None, Format(), skewed=skewed)
    (tmp_path / "model.json").write_text(json.dumps(vars(setup), default=str))
    history = History(reading.Reader(Format(), print).read_frame(prices), setup)
    inputs, unit, _ = history.windows(torch.full([6], 299), torch.arange(6))
    for found, expected in zip(portable.build(prices, tmp_path).values(), (*inputs, unit[:, 0]), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def folder_of_bars(bars, path):
    path.mkdir()
    for asset in PRICES:
        bars.xs(asset, axis=1, level="Ticker").to_csv(path / f"{asset}.csv")


@pytest.mark.parametrize(
    "write",
    [
        pd.DataFrame.to_csv,
        lambda bars, path: bars.stack().reset_index()[::-1].sort_values("Ticker").to_csv(path, index=False),
        lambda bars, path: bars.set_axis([f"{asset}_{field}" for field, asset in bars], axis=1).to_csv(path),
        folder_of_bars,
    ],
)
def test_bars_and_covariates_reach_their_assets_in_any_layout_and_a_bad_bar_is_left_out(tmp_path, write):
    fields = {
        "Open": PRICES - 1,
        "High": PRICES + 2,
        "Low": PRICES - 2,
        "Close": PRICES,
        "Adj Close": PRICES / 2,
    }
    bars = pd.concat(
        fields | {"Volume": (1000 * PRICES).round(), "Mood": RETURNS}, axis=1, names=["Price", "Ticker"]
    )
    bars = bars.astype(object)
    bars.loc[DATES[7], ("High", "AAPL")], bars.loc[DATES[9], ("Low", "LOW")] = "halted", 1e6
    write(bars, tmp_path / "a.csv")
    panel, _ = reading.Reader(Format(), print, covariates=["mood"]).read([tmp_path / "a.csv"])
    width, body = np.log((PRICES + 2) / (PRICES - 2)), np.log(PRICES / (PRICES - 1))
    garman_klass = 100 * np.sqrt(width**2 / 2 - (2 * np.log(2) - 1) * body**2)
    garman_klass.iloc[7, 0] = garman_klass.iloc[9, 1] = np.nan
    assert panel.assets == ["AAPL", "LOW"]
    np.testing.assert_allclose(
        panel.extras, np.dstack([garman_klass, np.log((1000 * PRICES).round()), RETURNS])
    )


def test_a_shared_covariate_is_no_asset_and_has_to_hold_numbers(tmp_path):
    def read_with(frame, name):
        frame.to_csv(tmp_path / "a.csv")
        return reading.Reader(Format(), print, covariates=[name]).read([tmp_path / "a.csv"])[0]

    rates = np.arange(40.0) - 5
    panel = read_with(PRICES.assign(Rate=rates), "rate")
    assert panel.assets == ["AAPL", "LOW"] and np.isnan(panel.extras[..., :2]).all()
    assert (panel.extras[..., 2] == rates[:, None]).all()
    with pytest.raises(InputError, match=r'no column for the covariate "rat".*Rate'):
        read_with(PRICES.assign(Rate=rates), "rat")
    with pytest.raises(InputError, match=r"line 41.*soon"):
        read_with(PRICES.assign(Rate=[*rates[1:], "soon"]), "rate")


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
