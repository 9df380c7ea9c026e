"""Backtests, and what else a model with bars and a covariate can do."""

import io
import json
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import standin
from support.bucket_runs import key_of
from support.commands import as_program, command
from support.pages import Page
from support.processes import Process, on_ranks
from support.toy import assert_identical, checkpoints, summary

import stoker
from stoker.runs.buckets import Bucket

pytestmark = pytest.mark.filterwarnings("ignore:.*read close as the prices")
STORED = Path(__file__).parents[2] / "stored"
DATES = pd.bdate_range("2019-01-01", periods=470, name="date")
SINCE, LAST_REFIT = 200, 399


def simulate():
    """Three assets, whose volatility a shared column `fear` foretells and their ranges show."""
    chance = np.random.default_rng(0)
    fear = chance.normal(size=(470, 1))
    size = np.exp(0.5 * np.roll(fear, 1, axis=0)) / 100
    close = np.exp((size * (chance.normal(size=(470, 3)) + chance.normal(size=(470, 1)))).cumsum(axis=0))
    fields = {
        "close": close,
        "high": close * (1 + size),
        "low": close * (1 - size),
        "fear": fear.repeat(3, 1),
    }
    frames = {name: pd.DataFrame(values, DATES, ["A", "B", "=C"]) for name, values in fields.items()}
    return pd.concat(frames, axis=1, names=[None, "ticker"]).stack().reset_index()


BARS = simulate()
TRAINING = [
    "--horizon",
    2,
    "--width",
    16,
    "--covariates",
    "fear",
    "--val-from",
    DATES[150],
    "--batch-size",
    128,
]
WALK = ["--since", DATES[SINCE], "--refit-every", 100, "--refit-epochs", 3, "--holdings", "A=200", "B=-100"]


def written(frame, path):
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return written(BARS, tmp_path_factory.mktemp("bars") / "bars.csv")


@pytest.fixture(scope="module")
def run(data):
    early = written(BARS[: 3 * SINCE], data.with_name("early.csv"))
    flags = ["--steps", 24, "--lr", 0.01, "--quantiles", 0.005, 0.1, 0.9]
    command("train", "forecast", early, *TRAINING, *flags, "--out", data.with_name("run"))
    return data.with_name("run")


@pytest.fixture(scope="module")
def backtest(data, run):
    command("backtest", run, data, *WALK, "--portfolios", 1, "--out", data.with_name("backtest"))
    return data.with_name("backtest")


def forecasts(backtest):
    return pd.read_csv(backtest / "forecasts.csv")


def test_a_killed_backtest_resumes_without_its_model_to_the_same_result(data, run, backtest, tmp_path):
    moved, out = shutil.copytree(run / "model", tmp_path / "moved"), tmp_path / "out"
    command(
        "backtest", moved, data, *WALK, "--portfolios", 1, "--out", out, "--stop-after", "8 steps", code=75
    )
    shutil.rmtree(moved)
    process = Process(as_program, "resume", out, "--checkpoint-every", 1)
    process.until(lambda: any(re.search("stage[56]-", path.name) for path in checkpoints(out)))
    assert process.kill() == -signal.SIGKILL and not (out / "model").exists()
    command("resume", out)
    assert_identical(out, backtest)
    assert (
        forecasts(out).equals(forecasts(backtest)) and summary(out)["tables"] == summary(backtest)["tables"]
    )


def short_backtest(run, data, out, *flags, code=0):
    walk = ["--since", DATES[SINCE], "--refit-every", 10, "--refit-epochs", 1, "--precision", "fp32"]
    command("backtest", run, data, *walk, "--out", out, *flags, code=code)


def sharded_on_stand_in(run, data, out):
    standin.install()
    short_backtest(run, data, out, "--device", standin.NAME, "--shard")


def test_a_backtest_runs_on_two_ranks_of_another_device_and_in_a_bucket(run, tmp_path, s3, move_to):
    data = written(BARS[: 3 * (SINCE + 20)], tmp_path / "short.csv")
    codes, output = on_ranks(2, sharded_on_stand_in, run, data, tmp_path / "ranks")
    assert codes == [0, 0], output
    move_to("first")
    short_backtest(run, data, url := f"{s3.url}/walk", "--stop-after", "5 steps", code=75)
    move_to("second")
    command("resume", url)
    stored = pd.read_csv(io.BytesIO(Bucket(url).read(key_of(url, "forecasts.csv"))))
    ratios = forecasts(tmp_path / "ranks").select_dtypes("number") / stored.select_dtypes("number")
    assert np.median(np.abs(ratios - 1)) < 0.01  # ranks have their own dropout


def test_later_rows_change_no_earlier_figure_of_a_backtest(run, backtest, tmp_path):
    changed = BARS[: 3 * 330].copy()
    changed.loc[3 * 300 :, ["close", "high", "fear"]] *= np.random.default_rng(0).uniform(1, 1.2, (90, 3))
    changed.loc[3 * 301, "close"] = 1000 * changed.close[3 * 300]
    changed.loc[3 * 302, "close"] = changed.close[3 * 300]
    command(
        "backtest",
        run,
        written(changed, tmp_path / "a.csv"),
        *WALK,
        "--portfolios",
        1,
        "--out",
        tmp_path / "a",
    )
    found, usual = (forecasts(own).filter(regex="^(var|es)_") for own in (tmp_path / "a", backtest))
    rows = 5 * (300 - SINCE + 1)  # up to the second refit's own origin, which is the last unchanged row
    np.testing.assert_allclose(found[:rows], usual[:rows], rtol=1e-4)
    assert not np.allclose(found[rows : rows + 5], usual[rows : rows + 5], rtol=1e-3)
    # Only row 302 shows that row 301 has a wrong price.
    assert forecasts(tmp_path / "a").origin[rows + 5] == str(DATES[302].date())


def test_a_backtests_figures_are_those_that_its_last_fit_predicts_and_give_its_tables(backtest):
    table, model, asked = (
        forecasts(backtest),
        stoker.load(backtest),
        {"quantiles": [0.01], "until": DATES[420]},
    )
    own = table[table.origin == str(DATES[420].date())]
    lines = (
        model.predict(BARS, samples=200, **asked)[::2]
        + model.predict(BARS, holdings={"A": 200, "B": -100}, **asked)[:1]
    )
    assert own.asset.tolist() == ["A", "B", "'=C", "portfolio", "random 1"]
    for key in ("var", "es"):
        expected = [line[key]["0.01"] for line in lines]
        np.testing.assert_allclose(own[f"{key}_0.01"][:3], expected[:3], rtol=1e-4)
        assert own[f"{key}_0.01"].iloc[3] == pytest.approx(expected[3], rel=0.08)
    held, tables = table[table.asset == "portfolio"], summary(backtest)["tables"]
    returns = BARS.pivot(index="date", columns="ticker", values="close").pct_change()[SINCE:]
    np.testing.assert_allclose(held["return"], 200 * returns.A - 100 * returns.B, atol=1e-5)
    assert (own.unit == "money").tolist() == [False, False, False, True, False]
    breaches = held["return"] < -held["var_0.01"]
    assert tables["portfolio"]["model"]["breach_1%_rate"] == breaches.mean()
    assert tables["Basel's traffic light"]["model"]["last_breaches"] == breaches[-250:].sum()
    assert [*tables["portfolio"]] == ["model", "uncalibrated", "DCC-t", "FHS"]
    assert [title.split()[0] for title in Page(backtest).texts["figcaption"][:3]] == [
        "Returns",
        "1%",
        "Basel's",
    ]


def test_a_backtest_overwrites_no_file_and_takes_no_other_models_result(data, run, backtest, tmp_path):
    shutil.copy(data, tmp_path / "forecasts.csv")
    assert "would overwrite" in command("backtest", run, data, *WALK, "--out", tmp_path, code=2).err
    refusal = command("backtest", backtest, data, *WALK, "--portfolios", 1, "--out", backtest, code=2).err
    assert "config.backtest.model: was" in refusal


def test_a_backtests_model_counts_its_refits_rows_as_seen(data, backtest):
    assert (
        f"--since {DATES[LAST_REFIT + 1].date()} or" in command("backtest", backtest, data, *WALK, code=2).err
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--since", DATES[SINCE - 1]], "would know its future"),
        (["--since", "2040-01-01"], "before --since"),
        (["--since", DATES[SINCE], "--refit-every", 0], "refit_every"),
        (["--since", DATES[SINCE], "--weights", "Z=1"], 'no asset "Z"'),
    ],
)
def test_a_bad_backtest_exits_2_before_a_folder_is_made(data, run, tmp_path, flags, message):
    assert message in command("backtest", run, data, *flags, "--out", tmp_path / "a", code=2).err
    assert not (tmp_path / "a").exists()


def test_a_stored_model_is_backtested_as_it_is_on_one_asset_and_may_start_a_skewed_one(tmp_path):
    prices = BARS[BARS.ticker == "A"].assign(date=DATES + pd.Timedelta(days=1400))[:190]
    short = ["--weights", "A=-2", "--refit-epochs", 0.1]
    stored, path = STORED / "format-2" / "forecast-finished", written(prices, tmp_path / "a.csv")
    command("backtest", stored, path, "--since", prices.date.iloc[150].date(), "--out", tmp_path / "a")
    assert [*summary(tmp_path / "a")["tables"]["asset"]] == [
        "model",
        "EWMA-t",
        "GJR-GARCH-t",
        "GJR-GARCH-skew-t",
        "FHS",
    ]
    command(
        "backtest", "--since", prices.date.iloc[150].date(), stored, path, "--out", tmp_path / "c", *short
    )
    long, held = forecasts(tmp_path / "a"), forecasts(tmp_path / "c").query("asset == 'portfolio'")
    np.testing.assert_allclose(held["return"], -2 * long["return"], rtol=1e-5)
    command("train", "forecast", path, *TRAINING[:6], "--steps", 2, "--init", stored, "--out", tmp_path / "b")
    assert ["skew" in stoker.load(tmp_path / name).predict(prices, samples=200)[0] for name in "ab"] == [
        False,
        True,
    ]


def test_frozen_marginals_stay_as_they_are_under_a_new_copula(data, run, tmp_path):
    flags = ["--steps", 3, "--copula", "gaussian", "--freeze-marginals", "--out", tmp_path]
    early = ["train", "forecast", data.with_name("early.csv")]
    assert "needs --init" in command(*early, *TRAINING, *flags, code=2).err
    assert "--covariates of" in command(*early, *TRAINING[:4], "--init", run, *flags, code=2).err
    command(*early, *TRAINING, "--init", run, *flags)
    before, after = stoker.read_weights(run), stoker.read_weights(tmp_path)
    assert all(torch.equal(before[name], after[name]) for name in before if name.startswith("marginals"))
    assert before.keys() - after.keys() == {"copula.asymmetry.weight", "copula.asymmetry.bias"}
    assert [stage["name"] for stage in summary(tmp_path)["stages"]] == ["copula"]


def test_the_model_learns_from_its_covariate_and_reads_no_later_one(run):
    def scales(bars, **options):
        return np.array([line["scale"] for line in model.predict(bars, samples=200, **options)[:6:2]])

    model, afraid = stoker.load(run), BARS[:900].copy()
    afraid.loc[897:, "fear"] += 3
    assert (scales(afraid) > 1.2 * scales(BARS[:900])).all()
    afraid.loc[897:, "high"] *= 1.1
    np.testing.assert_allclose(scales(afraid, since=DATES[298]), scales(BARS[:897]), rtol=1e-5)
    with pytest.raises(stoker.InputError, match='covariate "fear"'):
        model.predict(BARS.drop(columns="fear"))


def test_levels_come_from_training_or_the_request_and_paths_follow_the_calibrated_quantiles(run):
    model = stoker.load(run)
    line, other = (model.predict(BARS, samples=200, **own)[0] for own in ({}, {"quantiles": [0.1, 0.02]}))
    assert ([*line["quantiles"]], [*line["cumulative"]["es"]]) == (["0.005", "0.1", "0.9"], ["0.005", "0.1"])
    assert [*other["var"]] == ["0.02", "0.1"] and other["var"]["0.1"] == line["var"]["0.1"]
    assert model.predict(BARS, samples=200, quantiles=0.9)[0]["var"] == {}
    calibrated, raw = (
        model.predict(BARS, samples=200, quantiles=0.05, uncalibrated=flag)[0]["quantiles"]["0.05"]
        for flag in (False, True)
    )
    draws, drawn_raw = (
        np.array([own["return"] for own in model.predict(BARS, paths=500, uncalibrated=flag)[::6]])
        for flag in (False, True)
    )
    assert raw != pytest.approx(calibrated, rel=0.01)
    assert np.mean(draws < calibrated) == np.mean(drawn_raw < raw)
    with pytest.raises(stoker.InputError, match=r"from 0\.001 to 0\.999, not 5"):
        model.predict(BARS, quantiles=[5])


def test_a_portfolios_risk_depends_on_no_other_column_and_no_later_row(run):
    def risk(bars, **options):
        lines = stoker.load(run).predict(bars, weights={"A": 1, "B": 1}, samples=200, **options)
        return pd.json_normalize(lines[:2]).select_dtypes("number")

    alone = risk(BARS[:1200][BARS.ticker[:1200] != "=C"][::-1])
    np.testing.assert_allclose(risk(BARS[:1215], since=DATES[399]), alone, rtol=1e-4)
    assert not np.allclose(risk(BARS[:1200], uncalibrated=True), alone, rtol=0.01)


def test_an_export_gives_the_quantiles_of_predict_from_bars_and_covariates(run, tmp_path, monkeypatch):
    command("export", run, "--to", "onnx", "--out", tmp_path / "onnx")
    monkeypatch.chdir(tmp_path / "onnx")
    monkeypatch.syspath_prepend(tmp_path / "onnx")
    exec(re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[0], card := {})
    for name in [name for name in sys.modules if name.partition(".")[0] == "inputs"]:
        del sys.modules[name]
    columns = {name: BARS[name].to_numpy().reshape(-1, 3) for name in ("close", "high", "low", "fear")}
    found = card["inputs"].quantiles(card["session"], columns["close"], columns=columns)
    expected = [[*line["quantiles"].values()] for line in stoker.load(run).predict(BARS, samples=200)]
    np.testing.assert_allclose(found.reshape(6, 3), expected, rtol=1e-3)
    assert json.loads(Path("model.json").read_text())["levels"] == [0.005, 0.1, 0.9]
