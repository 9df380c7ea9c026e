import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
from support.commands import as_program, command, replayed
from support.processes import Process
from support.tables import customers
from support.toy import Toy, assert_identical, checkpoints, events, summary

from stoker.recipes.decide import demo


@pytest.fixture
def train(tmp_path):
    return ["train", "decide", customers(tmp_path / "a.csv", 80), "--out", tmp_path / "run"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    command("train", "decide", customers(folder / "a.csv", 80), "--steps", 9, "--out", folder / "run")
    return folder / "run"


@pytest.mark.parametrize(
    "words",
    ["--help", "train decide --help", "predict -h", "status -h", "replay -h", "export -h", "doctor -h"],
)
def test_help_loads_nothing_heavy(words):
    arguments = [sys.executable, "-X", "importtime", "-m", "stoker", *words.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "usage:" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "stoker.cli.main" in imported
    assert not imported & {"torch", "numpy", "sklearn", "transformers"}


def test_the_demo_trains_offline_and_prints_its_result(tmp_path, monkeypatch):
    monkeypatch.setitem(demo.SETTINGS, "steps", 300)  # .ci/wheel runs it whole
    monkeypatch.chdir(tmp_path)
    done = command("demo")
    assert "gradient boosting" in done.out
    tasks = summary(tmp_path / "runs" / "demo-decide")["tasks"]
    assert list(tasks) == ["digit", "move", "wine"]
    assert min(task["metrics"]["accuracy"] for task in tasks.values()) > 0.9
    [answer] = command(*done.err.split("Try it: stoker ")[1].split()).lines
    assert (answer["task"], answer["choice"]) == ("move", "middle right")


def test_a_paused_run_moves_with_its_data_and_resumes(train, tmp_path, tmp_path_factory, model):
    assert "resumes" in command(*train, "--steps", 9, "--stop-after", "4 steps", code=75).err
    [status] = command("status", tmp_path / "run", "--json").lines
    assert (status["status"], status["step"]) == ("stopped", 4)
    moved = shutil.move(tmp_path, tmp_path_factory.mktemp("elsewhere") / "project")
    command("resume", moved / "run")
    assert_identical(moved / "run", model)
    assert "finished" in command("status", moved / "run", model).out


def test_lengthening_needs_its_flag(train, tmp_path):
    command(*train, "--steps", 5)
    assert "--extend" in command(*train, "--steps", 8, code=2).err
    command("resume", tmp_path / "run", "--steps", 8, "--extend")
    assert [event["step"] for event in events(tmp_path / "run", "train")] == list(range(1, 9))


def test_changed_data_is_refused_and_the_same_data_saved_otherwise_is_not(train, tmp_path):
    command(*train, "--steps", 9, "--stop-after", "2 steps", code=75)
    text = (tmp_path / "a.csv").read_text()
    (tmp_path / "a.csv").write_text(text.replace("gold", "plus", 1))
    assert f"--init {tmp_path / 'run'}" in command(*train, "--steps", 9, code=2).err
    (tmp_path / "a.csv").write_text(text.replace(",", ";").replace(".", ","), encoding="utf-16")
    command(*train, "--steps", 9)


def test_flags_win_over_the_settings_file(train, tmp_path):
    (tmp_path / "a.toml").write_text(
        'lr = 0.5\nbudget = "1h"\nbatch-size = 7\nprice_per_hour = 2\ntest = "b.csv"'
    )
    customers(tmp_path / "b.csv", 20, seed=1)
    command(*train, "--config", tmp_path / "a.toml", "--lr", 0.01, "--steps", 2)
    config = json.loads((tmp_path / "run" / "run.json").read_text())["config"]
    assert (config["lr"], config["batch_size"]) == (0.01, 7)
    assert summary(tmp_path / "run")["cost"] > 0
    assert summary(tmp_path / "run")["scored_on"]["split"] == "test"


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        ([], "stpes = 5", 'unknown key "stpes". Did you mean "steps"'),
        ([], 'steps = "five"', '"steps" must be a whole number'),
        ([], "steps =", "not valid TOML"),
        (["--steps", 0], "", "would take no step"),
        (["--steps", 5, "--budget", "1m"], "", "not both"),
        (["--budget", "soon"], "", "is not a duration"),
        (["--preset", "fats"], "", 'Did you mean "fast"'),
        (["--label", "lable"], "", 'Did you mean "label"'),
        (["--val", "nowhere.csv"], "", "no such file"),
        (["--init", "nowhere"], "", "does not exist"),
        (["--device", "tpu"], "", 'no device "tpu"'),
        (["--text", "plan", "--encoder", "./no/such/folder"], "", "cannot be loaded"),
    ],
)
def test_bad_input_exits_2_before_a_run_folder_is_made(train, tmp_path, flags, settings, message):
    (tmp_path / "a.toml").write_text(settings)
    done = command(*train, "--config", tmp_path / "a.toml", *flags, code=2)
    assert message in done.err
    assert done.out == ""
    assert not (tmp_path / "run").exists()


def test_predictions_can_be_a_table(model, tmp_path):
    command("predict", model, model.parent / "a.csv", "--out", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        found = [(row["choice"], float(row["probabilities_yes"])) for row in csv.DictReader(file)]
    lines = command("predict", model, model.parent / "a.csv").lines
    assert found == [(line["choice"], line["probabilities"]["yes"]) for line in lines]


def test_a_replay_from_the_start_begins_with_the_weights_of_init(train, model, tmp_path):
    command(*train, "--init", model, "--steps", 6)
    for path in checkpoints(tmp_path / "run"):
        if "stage1" in path.name:
            shutil.rmtree(path)
    assert replayed(tmp_path / "run", 1)


def test_a_failed_prediction_leaves_the_old_output_alone(model, tmp_path):
    (tmp_path / "rows.csv").write_text("income,plan\n" + "1,gold\n" * 6000 + "much,gold\n")
    (tmp_path / "out.jsonl").write_text("old")
    done = command("predict", model, tmp_path / "rows.csv", "--out", tmp_path / "out.jsonl", code=2)
    assert 'line 6002: "much"' in done.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.jsonl", "rows.csv"]
    assert (tmp_path / "out.jsonl").read_text() == "old"


def test_predict_reads_a_pipe_and_ends_quietly_when_its_reader_does(model):
    line = f"{sys.executable} -m stoker predict {model} - | head -1"
    rows = "income,plan\n" + "1,gold\n" * 5000
    done = subprocess.run(line, shell=True, input=rows, capture_output=True, text=True)
    assert (json.loads(done.stdout)["choice"] in ("yes", "no"), done.stderr) == (True, "")


def signalled_in_another_thread(*arguments):
    """Such a signal interrupts no read of the main thread, like one that comes just before the read."""

    def signal_self():
        with arguments[2].open("w"):
            time.sleep(0.2)
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
            threading.Event().wait()

    threading.Thread(target=signal_self, daemon=True).start()
    as_program(*arguments)


def test_a_signal_that_interrupts_no_read_still_ends_the_command(tmp_path):
    os.mkfifo(tmp_path / "slow.csv")
    command = "train", "decide", tmp_path / "slow.csv", "--out", tmp_path / "run"
    assert Process(signalled_in_another_thread, *command).wait() == 143


def test_a_signal_while_the_data_is_read_ends_the_command_at_once(tmp_path):
    os.mkfifo(tmp_path / "slow.csv")
    process = Process(as_program, "train", "decide", tmp_path / "slow.csv", "--out", tmp_path / "run")
    with (tmp_path / "slow.csv").open("w"):
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait() == 143
    assert "Traceback" not in process.output


def test_status_tells_a_running_run_from_a_killed_one(tmp_path):
    process = Process(Toy(pause=100).fit, tmp_path)
    process.until(lambda: checkpoints(tmp_path))
    assert command("status", tmp_path, "--json").lines[0]["status"] == "running"
    process.kill()
    assert "killed without notice" in command("status", tmp_path).out
    assert "Run that script again" in command("resume", tmp_path, code=2).err
    assert "has no model yet" in command("predict", tmp_path, __file__, code=2).err
