import json
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
from arch.univariate import SkewStudent
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import mean_pinball_loss
from support.commands import as_program, command, replayed
from support.pages import Page
from support.processes import Process
from support.toy import assert_identical, checkpoints, events, summary

import stoker
from stoker.recipes.forecast.config import Config, Format, Setup
from stoker.recipes.forecast.data.jumps import settle
from stoker.recipes.forecast.data.prepare import History, split_origins, split_rows
from stoker.recipes.forecast.data.reading import Reader
from stoker.recipes.forecast.data.seen import Seen

ASSETS = ["A", "B", "C", "D", "=1+1", "NA"]
LOADINGS = np.array([[0.8, 0], [0.8, 0], [0.6, 0.6], [0.3, 0.8], [-0.6, 0], [0, 0]])
CORRELATION = LOADINGS @ LOADINGS.T + np.diag(1 - (LOADINGS**2).sum(1))


def simulate(rows=900):
    """Returns with a known correlation, each with a volatility that its own past drives."""
    shocks = stats.multivariate_t(shape=CORRELATION, df=8, seed=0).rvs(rows)
    variance, returns = np.ones(len(ASSETS)), np.empty_like(shocks)
    for row, shock in enumerate(shocks):
        returns[row] = variance**0.5 * shock
        variance = 0.05 + 0.82 * variance + 0.1 * returns[row] ** 2
    return pd.DataFrame(
        100 * np.exp(returns.cumsum(0) / 100), pd.bdate_range("2019-01-01", periods=rows), ASSETS
    )


PRICES = simulate()
VAL_FROM, TEST_FROM, LAST = (str(PRICES.index[row].date()) for row in (700, 820, -1))


def arguments(data):
    splits = ["--val-from", VAL_FROM, "--test-from", TEST_FROM]
    return ["train", "forecast", data, "--horizon", 3, *splits, "--steps", 60, "--width", 16]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    PRICES.to_csv(path := tmp_path_factory.mktemp("prices") / "prices.csv")
    return path


@pytest.fixture(scope="module")
def run(data):
    command(*arguments(data), "--out", data.parent / "run")
    return data.parent / "run"


def pinball_of(lines, returns):
    quantiles = pd.DataFrame([*lines.quantiles])
    return np.mean([mean_pinball_loss(returns, quantiles[level], alpha=float(level)) for level in quantiles])


def nll_of(lines, returns):
    """By arch, as the manual says."""
    variances = lines.scale**2 * lines.nu / (lines.nu - 2)
    rows = zip(lines.nu, lines["skew"], returns - lines.mu, variances, strict=True)
    return -np.mean([SkewStudent().loglikelihood(row[:2], *np.array(row[2:])[:, None]) for row in rows])


def test_the_saved_model_scores_as_the_summary_says_and_its_lines_give_those_scores(data, run, tmp_path):
    found = summary(run)
    steps = 100 * np.log(PRICES).diff().to_numpy()
    unconditional = stats.t(*stats.t.fit(steps[1:700].ravel()))
    assert found["metrics"]["nll"] < -unconditional.logpdf(steps[820:]).mean()
    assert found["scored_on"]["rows"] == sum(found["calibration"]["pit_counts"]) == 78 * 6 * 3
    shutil.copytree(run / "model", tmp_path / "moved")
    scored = json.loads(command("evaluate", tmp_path / "moved", data, "--json").out)
    assert (scored["metrics"], scored["baselines"]) == (found["metrics"], found["baselines"])
    lines = pd.DataFrame(command("predict", run, data, "--since", PRICES.index[819], "--samples", 200).lines)
    lines = lines[: 78 * 6 * 3]
    rows = PRICES.index.get_indexer(pd.to_datetime(lines.origin)) + lines.step
    returns = steps[rows, PRICES.columns.get_indexer(lines.asset)]
    assert nll_of(lines, returns) == pytest.approx(found["metrics"]["nll"], abs=1e-5)
    assert -stats.t(lines.nu, lines.mu, lines.scale).logpdf(returns).mean() < found["metrics"]["nll"] + 0.01
    assert pinball_of(lines, returns) == pytest.approx(found["metrics"]["pinball"], rel=1e-5)


def test_the_logged_nll_and_pinball_are_those_of_the_forecasts(run):
    model, steps = stoker.load(run), 100 * np.log(PRICES).diff().to_numpy()
    found = model.predict(PRICES[:817], since=PRICES.index[699], head="quantile", samples=200)
    lines, logged = pd.DataFrame(found), summary(run)["stages"][0]["metrics"]
    rows = PRICES.index.get_indexer(pd.to_datetime(lines.origin)) + lines.step
    returns = steps[rows, PRICES.columns.get_indexer(lines.asset)]
    expected = nll_of(lines, returns), pinball_of(lines, returns)
    assert (logged["nll"], logged["pinball"]) == pytest.approx(expected, rel=1e-4)
    first, *_, last = events(run, "train")
    assert [*first["terms"]] == ["nll", "pinball", "volatility_loss"]
    assert last["loss"] == pytest.approx(
        (last["terms"]["path_nll"] + last["terms"]["first_step_nll"]) / 2, abs=1e-6
    )


def test_paused_in_one_stage_and_killed_in_the_other_the_recipe_gives_an_identical_model(data, run, tmp_path):
    command(*arguments(data), "--out", tmp_path, "--stop-after", "40 steps", code=75)
    process = Process(as_program, "resume", tmp_path, "--checkpoint-every", 1)
    process.until(lambda: any(path.name.endswith("stage2-step3") for path in checkpoints(tmp_path)))
    assert process.kill() == -signal.SIGKILL
    assert not (tmp_path / "model").exists()
    command("resume", tmp_path, "--checkpoint-every", 100)
    assert_identical(tmp_path, run)
    assert summary(tmp_path)["metrics"] == summary(run)["metrics"]


def test_no_target_crosses_a_split(data):
    panel, _ = Reader(Format(), print).read([data])
    config = Config(horizon=3, val_from=VAL_FROM, test_from=TEST_FROM)
    found = split_origins(
        History(panel, Setup(3, 16, 1, "student-t", True, None, Format())),
        split_rows(panel, config, {}, Seen()),
    )
    targets = {name: (rows[0] + 1, rows[-1] + 3) for name, rows in found.items()}
    assert targets == {"train": (21, 699), "val": (700, 819), "test": (820, 899)}


def numbers(lines):
    return pd.json_normalize(lines).select_dtypes("number").to_numpy()


@settings(max_examples=5)
@given(origin=st.integers(30, 330), seed=st.integers(0, 99), head=st.sampled_from(["student-t", "quantile"]))
def test_changing_anything_after_an_origin_leaves_its_forecast_unchanged(run, origin, seed, head):
    model, chance, past = stoker.load(run), np.random.default_rng(seed), PRICES[: origin + 1]
    future = PRICES[origin + 1 : origin + 6].assign(NEW=1.0) * chance.lognormal(0, 0.05, (5, 7))
    changed = pd.concat([past, future.mask(chance.random(future.shape) < 0.3)])
    expected = model.predict(past, head=head, samples=200)
    found = model.predict(changed, head=head, samples=200, since=past.index[-1])[: len(expected)]
    np.testing.assert_allclose(numbers(found), numbers(expected), rtol=1e-4, atol=1e-5)


def test_the_test_period_does_not_touch_the_weights(run, tmp_path):
    prices = PRICES[:830].copy()
    prices.iloc[820:] *= np.random.default_rng(0).lognormal(0, 0.05, (10, 6))
    prices.to_csv(tmp_path / "a.csv")
    command(*arguments(tmp_path / "a.csv"), "--out", tmp_path / "run")
    assert_identical(tmp_path / "run", run)


def test_seeded_paths_recover_the_known_correlation_and_give_the_portfolios_risk(run):
    model = stoker.load(run)
    paths = np.array([line["return"] for line in model.predict(PRICES, paths=4000)]).reshape(4000, 6, 3)
    assert np.abs(np.corrcoef(paths[..., 0].T) - CORRELATION).max() < 0.15
    assert abs(np.corrcoef(paths[:, 0, 0], paths[:, 0, 1])[0, 1]) < 0.1
    assert (
        model.predict(PRICES, paths=2)
        == model.predict(PRICES, paths=2)
        != model.predict(PRICES, paths=2, seed=1)
    )
    weights = {"A": 0.7, "=1+1": 0.3}  # uncalibrated, as a portfolio has factors of its own
    risk = model.predict(PRICES, weights=weights, samples=20_000, uncalibrated=True)[-1]["cumulative"]
    plain = np.array([line["return"] for line in model.predict(PRICES, paths=4000, uncalibrated=True)])
    held = (plain.reshape(paths.shape).sum(-1)[:, [0, 4]] * [0.7, 0.3]).sum(-1)
    assert np.mean(held < -risk["var"]["0.05"]) == pytest.approx(0.05, abs=0.012)
    assert risk["es"]["0.05"] == pytest.approx(-held[held < -risk["var"]["0.05"]].mean(), rel=0.1)
    last = model.predict(PRICES)[2]["cumulative"]["quantiles"]
    assert np.mean(paths[:, 0].sum(-1) < last["0.9"]) == pytest.approx(0.9, abs=0.02)


def test_an_unseen_lone_asset_gets_a_forecast_of_its_own_size(run):
    model, alone = stoker.load(run), PRICES[["A"]].set_axis(["NEW"], axis=1)
    usual, calm = (model.predict(prices)[0] for prices in (alone, alone**0.01))
    assert (usual["origin"], usual["asset"], usual["step"]) == (LAST, "NEW", 1)
    assert calm["scale"] == pytest.approx(usual["scale"] / 100, rel=1e-3)
    assert usual["scale"] == pytest.approx(model.predict(PRICES)[0]["scale"], rel=0.25)


def test_every_format_holds_the_same_numbers_and_names_stay_text(data, run, tmp_path):
    lines = command("predict", run, data, "--samples", 200).lines
    for suffix in ("csv", "parquet", "png"):
        command("predict", run, data, "--samples", 200, "--out", tmp_path / f"a.{suffix}")
    table, stored = (
        pd.read_csv(tmp_path / "a.csv", keep_default_na=False),
        pd.read_parquet(tmp_path / "a.parquet"),
    )
    for found in (table, stored):
        np.testing.assert_allclose(found.select_dtypes("number"), numbers(lines))
    assert (list(table.asset[12::3]), list(stored.asset[12::3])) == (["'=1+1", "NA"], ["=1+1", "NA"])
    assert all(path.read_bytes()[1:4] == b"PNG" for path in (tmp_path / "a.png",))


def test_a_stale_and_ragged_history_trains_to_finite_scores(tmp_path):
    prices = PRICES.iloc[:300, :3].copy()
    prices.iloc[60:130, 0] = prices.iloc[60, 0]
    prices.iloc[:200, 1] = prices.iloc[270:, 2] = np.nan
    prices.to_csv(tmp_path / "a.csv", index=False)
    flags = [
        "--horizon",
        2,
        "--steps",
        20,
        "--copula",
        "gaussian",
        "--val-from",
        260,
        "--out",
        tmp_path / "run",
    ]
    assert "masked 60 prices" in command("train", "forecast", tmp_path / "a.csv", *flags).err
    assert np.isfinite(list(summary(tmp_path / "run")["metrics"].values())).all()
    assert events(tmp_path / "run", "skip") == []
    done = command("predict", tmp_path / "run", tmp_path / "a.csv")
    assert [(line["origin"], line["asset"]) for line in done.lines[::2]] == [(300, "A"), (300, "B")]
    assert "C: left out" in done.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--val-from", "soon"], "takes a date"),
        (["--test-from", "2040-01-01"], "0 test origins"),
        (["--val-from", "2019-02-01"], "0 training origins"),
        (["--val-from", TEST_FROM, "--test-from", VAL_FROM], "before the test"),
        (["--horizon", 0], "horizon must be"),
        (["--column", "Close"], 'called "Close"'),
    ],
)
def test_bad_input_exits_2_before_a_run_folder_is_made(data, tmp_path, flags, message):
    assert message in command("train", "forecast", data, *flags, "--out", tmp_path / "run", code=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--since", "2040-01-01"], "before --since"),
        (["--weights", "Z=1"], 'no asset "Z"'),
        (["--weights", "A"], "WEIGHT"),
        (["--weights", "A=1e308", "B=1e308"], "largest size"),
        (["--weights", "A=0"], "largest size"),
        (["--weights", "A=1", "a=2"], "given twice"),
        (["--holdings", "equal"], "ASSET=AMOUNT"),
        (["--holdings", "A=1", "--weights", "A=1"], "not both"),
        (["--holdings", "A=1", "--paths", 1], "--holdings or --paths"),
        (["--until", "1990-01-01"], "after --until"),
    ],
)
def test_a_bad_request_exits_2(data, run, flags, message):
    assert message in command("predict", run, data, *flags, code=2).err


def test_a_portfolio_of_one_asset_is_that_assets_own_line(run):
    model = stoker.load(run)
    own = [{key: line[key] for key in ("var", "es", "cumulative")} for line in model.predict(PRICES)[3:6]]
    held = [{key: line[key] for key in own[0]} for line in model.predict(PRICES, weights={"b": 1, "C": 0})]
    np.testing.assert_allclose(numbers(held), numbers(own), rtol=0.01)
    np.testing.assert_allclose(numbers(held)[:, :6], numbers(own)[:, :6], rtol=1e-6)


def test_holdings_lose_in_money_what_their_asset_loses_and_never_more_than_they_are_worth(run):
    model, prices = stoker.load(run), PRICES[["A"]] ** 8
    own, held = (
        model.predict(prices, uncalibrated=True, jumps="real", **asked)
        for asked in ({}, {"holdings": pd.Series({"A": 60_000})})
    )
    assert (own[0]["unit"], held[0]["unit"]) == ("percent log return", "money")
    for logs, money in ((own[0], held[0]), (own[2]["cumulative"], held[2]["cumulative"])):
        expected = {level: -60_000 * np.expm1(-loss / 100) for level, loss in logs["var"].items()}
        assert money["var"] == pytest.approx(expected, rel=0.01)
    wild = pd.DataFrame({"A": [0.01, -0.01] * 30 + [-0.02 * 1.7**row for row in range(8)]})
    line = model.predict(wild, returns="log", holdings={"A": 100}, jumps="real", samples=200)[2]
    assert line["cumulative"]["es"]["0.01"] == 100
    with pytest.raises(stoker.InputError, match="by name"):
        model.predict(PRICES, holdings=[60_000, 40_000])


def test_risk_grows_in_step_with_extreme_weights(run):
    def risk(size):
        lines = stoker.load(run).predict(
            PRICES[:100], weights={"A": size, "B": -size, "C": 1e-300}, samples=200
        )
        return numbers([lines[-1]["cumulative"]]) / size

    np.testing.assert_allclose([risk(1e-14), risk(1e14)], [risk(1)] * 2, rtol=1e-4, atol=1e-6)


def test_equal_weights_hold_every_asset_or_name_the_way_out(run):
    model, ragged = stoker.load(run), PRICES.copy()
    ragged.iloc[-1, 1:] = np.nan
    with pytest.raises(stoker.InputError, match=f"B, C, D.* --until {PRICES.index[-2].date()}"):
        model.predict(ragged, weights="equal")
    whole = model.predict(ragged, weights="equal", until=PRICES.index[-2], samples=200)
    assert whole == model.predict(PRICES[:-1], weights="equal", samples=200) and whole[0]["assets"] == 6
    with pytest.warns(stoker.StokerWarning, match="B, C, D.*: left out"):
        assert model.predict(ragged, weights="available")[0]["assets"] == 1


@pytest.mark.parametrize(("step", "words"), [("7D", "1 week"), ("MS", "1 month"), ("h", "1 hour")])
def test_a_daily_model_refuses_prices_of_another_frequency(run, step, words):
    prices = PRICES[:60].set_axis(pd.date_range("2019-01-01", periods=60, freq=step))
    with pytest.raises(stoker.InputError, match=f"every {words}, and the model .* every 1 day"):
        stoker.load(run).predict(prices)


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_a_split_is_asked_about_a_spike_is_mended_and_a_crash_raises_the_risk(run):
    def risk(rows, factor, **options):
        prices = PRICES.copy()
        prices.iloc[rows, 0] *= factor
        return model.predict(prices, samples=200, **options)[0]["var"]["0.01"]

    model, lately = stoker.load(run), slice(-4, None)
    usual = risk(lately, 1)
    for factor in (1 / 2, 2 / 3, 10, 100):
        with pytest.raises(stoker.InputError, match=r"a split.* A .*--jumps splits"):
            risk(lately, factor)
        assert risk(lately, factor, jumps="splits") == pytest.approx(usual)
    assert risk(-4, 100) == pytest.approx(usual)
    assert min(risk(lately, 0.75), risk(lately, 0.41), risk(lately, 0.5, jumps="real")) > 1.5 * usual


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize(("factor", "options"), [(0.41, {}), (0.5, {"jumps": "splits", "weights": "equal"})])
def test_the_row_that_reveals_a_spike_changes_no_earlier_forecast(run, factor, options):
    def figures(rows, **since):
        return numbers(model.predict(prices[:rows], samples=200, **options, **since))

    model, prices = stoker.load(run), PRICES.iloc[:200, :2].copy()
    prices.iloc[197, 0] *= factor
    day_by_day = np.concatenate([figures(rows) for rows in (197, 198, 199, 200)])
    np.testing.assert_allclose(figures(200, since=prices.index[196]), day_by_day, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("size", [34, 45, 100 * np.log(100)])
def test_both_halves_of_a_spike_go_whatever_comes_later(size):
    returns, places = np.tile([[1.0], [-1.0]], (80, 2)), ([4, 5, 40, 41], [0, 0, 1, 1])
    returns[places] += [size, -size] * 2
    returns[60:] *= 20
    for rows in (60, 160):
        found = settle(returns[:rows], np.zeros((rows, 2), bool), None, rows - 1).returns
        np.testing.assert_allclose(found[places], [1, -1] * 2 if size > 45 else np.nan)


def test_a_price_that_was_carried_forward_does_not_pass_for_calm(run):
    model, halted = stoker.load(run), PRICES.assign(A=PRICES.A[:-150]).ffill()
    with pytest.warns(stoker.StokerWarning, match="masked 141 prices"):
        risk = model.predict(halted, samples=200)[0]["var"]["0.01"]
    assert risk == pytest.approx(model.predict(PRICES[:-141].assign(A=halted.A))[0]["var"]["0.01"], rel=0.3)


def test_training_and_evaluate_ask_about_a_split_in_rows_that_are_scored(run, tmp_path):
    prices = PRICES.copy()
    prices.iloc[850:, 1] /= 4
    prices.to_csv(path := tmp_path / "a.csv")
    assert "--jumps" in command(*arguments(path), "--out", tmp_path / "run", code=2).err
    assert "--jumps" in command("evaluate", run, path, code=2).err
    scores = json.loads(command("evaluate", run, path, "--jumps", "splits", "--json").out)["metrics"]
    assert scores == pytest.approx(summary(run)["metrics"], rel=1e-4)


@pytest.fixture(scope="module")
def undated(tmp_path_factory):
    """A run on rows 1 to 200 of these returns, whose validation begins at row 171, and all of their file."""
    path = tmp_path_factory.mktemp("undated") / "a.csv"
    PRICES.iloc[:211, :2].pct_change()[1:].to_csv(path, index=False)
    flags = ["--returns", "simple", "--horizon", 2, "--steps", 4, "--width", 16]
    command(
        "train", "forecast", path, *flags, "--val-from", 171, "--test-from", 201, "--out", path.parent / "run"
    )
    return path.parent / "run", path, flags


def first_origin(*arguments):
    return json.loads(command("evaluate", *arguments, "--json").out)["remarks"][0].split()[4]


def test_evaluate_scores_no_row_that_the_model_was_trained_or_chosen_on(run, undated, tmp_path):
    PRICES.iloc[700:825, :2].to_csv(tmp_path / "a.csv")
    assert first_origin(run, tmp_path / "a.csv", "--since", "2019-06-01") == str(PRICES.index[819].date())
    (PRICES.iloc[500:825, [3, 1]] * 7).set_axis(["X", "Y"], axis=1).to_csv(tmp_path / "a.csv", index=False)
    assert first_origin(run, tmp_path / "a.csv") == "320"
    moved = shutil.copytree(undated[0] / "model", tmp_path / "moved")
    assert first_origin(moved, undated[1]) == "200"
    assert first_origin(moved, undated[1], "--all-rows", "--since", 191) == "190"
    PRICES[300:400].to_csv(tmp_path / "b.csv")
    PRICES[300:400].to_csv(tmp_path / "c.csv", index=False)
    for name in ("b.csv", "c.csv"):
        assert "--all-rows" in command("evaluate", run, tmp_path / name, code=2).err


def test_a_run_from_init_is_not_scored_on_what_its_ancestors_saw(undated, tmp_path):
    parent, path, flags = undated
    moved = shutil.copytree(parent / "model", tmp_path / "moved")
    train = ["train", "forecast", path, *flags, "--val-from", 100]
    start = [*train, "--test-from", 190, "--init", moved, "--out", tmp_path / "child"]
    spans = "val (170 to 187), 9 test (200 to 208)"
    assert spans in command(*start, "--stop-after", "1 steps", code=75).err
    shutil.rmtree(moved)
    assert spans in command("resume", tmp_path / "child", "--stop-after", "1 steps", code=75).err
    grandchild = [*train, "--test-from", 150, "--init", tmp_path / "child", "--out", tmp_path / "other"]
    assert "has seen" in command(*grandchild, code=2).err
    assert "has seen" in command(*grandchild, "--new-data", code=2).err  # their content gives them away


def test_with_init_dates_count_as_seen_unless_the_assets_are_new(run, tmp_path):
    PRICES[:300].set_axis(PRICES.index[:300][::-1]).to_csv(path := tmp_path / "a.csv")
    train = [
        "train",
        "forecast",
        path,
        "--horizon",
        3,
        "--width",
        16,
        "--init",
        run,
        "--out",
        tmp_path / "run",
    ]
    assert "--new-data" in command(*train, code=2).err
    command(*train, "--new-data", "--stop-after", "1 steps", code=75)


def test_a_file_is_read_once_with_the_flags_of_training(data, undated):
    assert "with --returns simple; --new-format" in command("predict", undated[0], data, code=2).err
    assert command("predict", undated[0], data, "--new-format").lines[0]["origin"] == LAST


def test_a_model_folder_holds_no_price_and_no_return(run):
    stored = b"".join(path.read_bytes() for path in (run / "model").iterdir())
    for value in (*PRICES.A[1:], *100 * np.log(PRICES.A).diff()[1:]):
        assert f"{value:.7f}"[:-1].encode() not in stored and np.float64(value).tobytes() not in stored


def test_the_demo_trains_on_archs_indices(tmp_path):
    done = command("demo", "forecast", "--out", tmp_path, "--stop-after", "2 steps", code=75)
    assert "Assets: SP500, NASDAQ" in done.err and "test (2016-12-30 to 2018-12-14)" in done.err


def test_the_report_has_fans_and_a_replay_names_assets_and_dates(run, data):
    titles = Page(run).texts["figcaption"]
    assert titles[0].startswith("Probability transforms") and titles[2].startswith(
        f"{PRICES.columns[0]}, from"
    )
    for stage in ("marginals", "copula"):
        first = min(event["step"] for event in events(run, "train") if event["stage"] == stage)
        places = replayed(run, first, "--stage", stage)
        assert all(place.startswith(str(data)) and place[-10:] < str(VAL_FROM) for place in places)
