import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import command, write_csv
from support.pages import Page
from support.toy import Toy, summary

import stoker
from stoker import Guard, Optim
from stoker.report import drawing
from stoker.report.curves import curves
from stoker.report.pictures import Chart, Series

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")


def test_your_own_fit_ends_with_a_page_that_marks_what_happened(tmp_path):
    toy = Toy(steps=(20, 4), nan_loss=(8, 9), guard=Guard(bad_steps=2, anchor_every=4), eval_every=2)
    toy.but(stop_after="22 steps").fit_through_stops(tmp_path)
    page = Page(tmp_path)
    wanted = ["Loss", "Learning rate", "Gradient norm, before clipping", "Throughput", "Validation loss"]
    assert page.texts["figcaption"] == [*wanted, "Validation accuracy"] * 2
    assert all(page.paths(kind) for kind in ("skip", "rollback", "resume"))
    assert {"stage1.optim.lr", "0.02", "precision", "fp32"} <= set(page.texts["td"])
    fetching = [own for tag in page.attributes.values() for own in tag if own.keys() & {"src", "href"}]
    assert (fetching, page.attributes["script"]) == ([], [])


def test_a_paused_run_has_its_page_on_request_and_a_failed_one_at_once(tmp_path):
    with pytest.raises(stoker.Stopped):
        Toy().but(stop_after="3 steps").fit(tmp_path / "a")
    assert command("report", tmp_path / "a").out == f"{tmp_path / 'a' / 'report.html'}\n"
    assert "stopped" in Page(tmp_path / "a").texts["dd"]
    with pytest.raises(stoker.StokerError):
        Toy(raising=3).fit(tmp_path / "b")
    assert "no such picture" in Page(tmp_path / "b").texts["p"][0]


def test_a_page_of_the_users_own_stays_and_does_not_fail_the_run(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.warns(stoker.StokerWarning, match="not written by Stoker"):
        Toy().fit(tmp_path)
    assert (summary(tmp_path)["status"], (tmp_path / "report.html").read_text()) == ("finished", "mine")


def test_labels_stay_text_in_a_recipes_pictures(tmp_path):
    labels = ["<script>alert(1)</script>", '"><img src=x>', "</svg>&amp;{{ 7 * 7 }}"]
    data = write_csv(
        tmp_path / "a.csv", ["size", "label"], [[n % 3 + n / 1000, labels[n % 3]] for n in range(90)]
    )
    command("train", "decide", data, "--steps", 20, "--out", tmp_path / "run")
    (tmp_path / "run" / "report.html").unlink()
    command("report", tmp_path / "run")
    page = Page(tmp_path / "run")
    assert set(labels) <= set(page.texts["th"])
    assert not page.attributes.keys() & {"script", "img"}
    assert page.texts["figcaption"][:2] == ["Reliability", "Risk against coverage"]
    assert summary(tmp_path / "run")["verdict"] in page.texts["p"]
    [counts] = json.loads((tmp_path / "run" / ".pictures.json").read_text())["counts"]
    right = sum(counts["rows"][name][place] for place, name in enumerate(counts["columns"]))
    assert right / sum(map(sum, counts["rows"].values())) == summary(tmp_path / "run")["metrics"]["accuracy"]


def test_a_long_log_is_thinned_without_losing_a_spike():
    steps = (
        {"event": "train", "stage": "a", "step": n, "loss": 90 if n == 777 else 1} for n in range(1, 20_001)
    )
    [stage] = curves([{"event": "stage", "stage": "a", "step": 0, "steps": 20_000}, *steps])
    spread, means = stage.charts()[0].series
    assert (len(means.x), max(spread.to), max(means.y)) == (200, 90, 1.89)


def test_each_task_has_its_own_learning_rate():
    turns = [("critic", 0.4), ("generator", 0.1)] * 400
    steps = (
        {"event": "train", "stage": "a", "step": n, "task": t, "lr": lr} for n, (t, lr) in enumerate(turns, 1)
    )
    [stage] = curves([{"event": "stage", "stage": "a", "step": 0, "steps": 800}, *steps])
    assert {one.name: {*one.y} for one in stage.charts()[0].series} == {"critic": {0.4}, "generator": {0.1}}


@given(st.lists(st.none() | st.floats(), min_size=1, max_size=6), st.booleans())
def test_any_numbers_are_drawn_inside_the_frame(values, log):
    drawn = drawing.draw(Chart("", "", "", [Series.of("a", range(len(values)), values)], log_y=log))
    places = [*map(drawn.y.at, drawn.chart.series[0].y), *(at for at, _ in drawn.y.ticks())]
    assert all(drawn.y.end <= at <= drawn.y.start for at in places if at is not None)
    assert all(
        drawn.y.at(value) is None for value in values if value is not None and not math.isfinite(value)
    )


def test_status_shows_the_settings_in_which_runs_differ(tmp_path):
    Toy(steps=(2,)).fit(tmp_path / "a")
    Toy(steps=(2,), optim=Optim(lr=0.5)).fit(tmp_path / "b", seed=3)
    first, second = (
        line["differs"] for line in command("status", tmp_path / "a", tmp_path / "b", "--json").lines
    )
    assert (first, second) == ({"seed": 0, "stage1.optim.lr": 0.02}, {"seed": 3, "stage1.optim.lr": 0.5})
    assert command("status", tmp_path / "a", tmp_path / "b").out.split()[-3:] == [
        "stage1.optim.lr",
        "0.02",
        "0.5",
    ]
    assert "settings are the same" in command("status", tmp_path / "a", tmp_path / "a").out
