"""One model for many tasks."""

import json
import shutil
import signal

import pytest
from support.commands import as_program, command, write_jsonl
from support.encoders import tiny_bert
from support.processes import Process
from support.tables import WORDS, customers, tickets
from support.toy import assert_identical, checkpoints, events, summary

import stoker

WORLD = """
import torch

def bars(split, rng):
    while True:
        grid, across = rng.random((3, 3)) / 4, rng.random() < 0.5
        (grid if across else grid.T)[rng.integers(3)] += 1
        yield {"picture": grid, "label": "across" if across else "down"}

def hands(split, rng):
    while True:
        cards = rng.integers(1, 10, rng.integers(1, 5))
        yield {"hand": {"cards": cards}, "label": 9 in cards}

class Hand(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cards = torch.nn.Embedding(10, width)

    def forward(self, hands):
        return torch.stack([self.cards.weight[hand["cards"]].sum(dim=0) for hand in hands])

def broken(split, rng):
    yield {"size": 1 / 0}
"""
TASKS = """
[tasks.topic]
data = "tickets.csv"
question = "What is it about?"
weight = 2

[tasks.train]
data = "customers.csv"
val = "noisy.csv"
kind = "yes-no"
weight = 3

[tasks.bar]
generator = "world.py:bars"
rows = 300

[tasks.nine]
generator = "world.py:hands"
rows = 300
state = "hand"
state-encoder = "world.py:Hand"
"""
WEIGHTS = {"bar": 1, "nine": 1, "topic": 2, "train": 3}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    tickets(folder / "tickets.csv", 300)
    customers(folder / "customers.csv", 400)
    noisy = customers(folder / "noisy.csv", 200, seed=1)
    noisy.write_text(noisy.read_text().replace(",no", ",yes", 8))
    (folder / "world.py").write_text(WORLD)
    (folder / "tasks.toml").write_text(TASKS)
    flags = [
        "--encoder",
        tiny_bert(folder / "bert", WORDS),
        "--encoder-lr",
        2e-3,
        "--lr",
        0.01,
        "--steps",
        233,
    ]
    arguments = ["train", "decide", folder / "tasks.toml", *flags]
    command(*arguments, "--out", folder / "run")
    return folder, arguments


def test_every_task_is_learnt_and_scored_and_the_mean_is_weighted(project):
    found = summary(project[0] / "run")
    assert min(task["metrics"]["accuracy"] for task in found["tasks"].values()) >= 0.9
    mean = sum(weight * found["tasks"][name]["metrics"]["nll"] for name, weight in WEIGHTS.items()) / 7
    assert found["metrics"]["nll"] == pytest.approx(mean)
    last = events(project[0] / "run", "eval")[-1]["metrics"]
    assert last["nll"] == pytest.approx(
        sum(weight * last[f"{name}/nll"] for name, weight in WEIGHTS.items()) / 7
    )
    parts = found["parameters"]["parts"]
    assert all(parts[name] for name in ("encoder", "records", "grids", "own", "core", "choices", "words"))
    assert (parts["own"], sum(parts.values())) == (10 * 32, found["parameters"]["total"])


def test_killed_and_resumed_a_mixture_gives_an_identical_model(project, tmp_path):
    folder, arguments = project
    process = Process(as_program, *arguments, "--out", tmp_path, "--checkpoint-every", 60)
    process.until(lambda: any("stage2-step60" in path.name for path in checkpoints(tmp_path)))
    assert process.kill() == -signal.SIGKILL
    command("resume", tmp_path)
    assert_identical(tmp_path, folder / "run")


def test_changed_code_of_a_state_encoder_bars_the_resume(project, tmp_path):
    folder = shutil.copytree(project[0], tmp_path / "copy")
    (folder / "world.py").write_text(WORLD.replace(".sum(", ".mean("))
    arguments = [str(word).replace(str(project[0]), str(folder)) for word in project[1]]
    assert "state_encoder" in command(*arguments, "--out", folder / "run", code=2).err


def test_a_moved_model_routes_mixed_rows_and_runs_its_authors_code_only_on_trust(project, tmp_path):
    moved = shutil.copytree(project[0] / "run" / "model", tmp_path / "model")
    rows = [
        {"hand": {"cards": [2, 9]}},
        {"text": "refund my money", "question": "what is it about"},
        {"picture": [[0, 0, 0], [1, 1, 1], [0, 0, 0]]},
        {"task": "train", "income": None, "plan": "gold", "text": "card"},
        {"text": "pin locked"},
    ]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    assert "--trust-code" in command("predict", moved, file, code=2).err
    answers = command("predict", moved, file, "--trust-code").lines
    assert [(answer["task"], answer["choice"]) for answer in answers] == [
        ("nine", "true"),
        ("topic", "NA"),
        ("bar", "across"),
        ("train", "yes"),
        ("topic", "007"),
    ]
    model = stoker.load(moved, trust_code=True)
    assert {"row": 3} | model.predict([rows[2]["picture"]], task="bar")[0] == answers[2]
    with pytest.raises(stoker.InputError, match="row 1: which task"):
        model.predict([rows[0] | rows[2]])
    with pytest.raises(stoker.InputError, match='Did you mean "topic"'):
        model.predict(["card"], task="topics")


def test_each_task_is_served_with_its_own_calibration(project):
    run = project[0] / "run"
    tasks = summary(run)["tasks"]
    assert len({tuple(task["calibration"].values()) for task in tasks.values()}) > 2
    scored = json.loads(command("evaluate", run, project[0] / "noisy.csv", "--trust-code", "--json").out)
    assert scored["metrics"] == pytest.approx(tasks["train"]["metrics"], abs=1e-6)
    assert scored["metrics"]["nll"] != pytest.approx(tasks["train"]["variants"]["without trees"]["nll"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[task]]\ndata = 'a.csv'", "lists no task"),
        ("steps = 5\n[tasks.a]\ndata = 'customers.csv'", '"steps" is outside any task'),
        ("[tasks.a]\nlable = 'x'", '[tasks.a]: unknown key "lable". Did you mean "label"'),
        ("[tasks.a]\nweight = 2", "either data or a generator"),
        ("[tasks.a]\ndata = 'customers.csv'\nweight = 0", "weight must be above 0"),
        ("[tasks.'a.b']\ndata = 'customers.csv'", "only letters"),
        ("[tasks.a]\ngenerator = 'world.py:bar'", 'Did you mean "bars"'),
        ("[tasks.a]\ngenerator = 'world.py:broken'", "line 24 raised ZeroDivisionError"),
        ("[tasks.a]\ngenerator = 'nowhere.py:rows'", "no such file"),
    ],
)
def test_a_bad_task_file_is_explained_before_a_run_folder_is_made(project, tmp_path, text, message):
    (file := project[0] / f"{tmp_path.name}.toml").write_text(text)
    assert message in command("train", "decide", file, "--out", tmp_path / "run", code=2).err
    assert not (tmp_path / "run").exists()


def test_a_teachers_scores_stand_beside_each_tasks_unless_it_is_being_extended(tmp_path):
    for seed, name in enumerate("ab"):
        customers(tmp_path / f"{name}.csv", 60, seed=seed)
    (tmp_path / "t.toml").write_text('[tasks.a]\ndata = "a.csv"\n[tasks.b]\ndata = "b.csv"\n')
    train, teacher = (
        ("train", "decide", tmp_path / "t.toml", "--no-trees", "--steps", 4),
        tmp_path / "teacher",
    )
    command(*train, "--out", teacher)
    assert "and its teacher" in command(*train, "--teacher", teacher, "--out", tmp_path / "first").out
    for name, task in summary(tmp_path / "first")["tasks"].items():
        assert task["baselines"]["teacher"] == summary(teacher)["tasks"][name]["metrics"]
    command("resume", teacher, "--extend", "--steps", 12, "--stop-after", "2 steps", code=75)
    command(*train, "--teacher", teacher, "--out", tmp_path / "second")
    assert "teacher" not in summary(tmp_path / "second")["tasks"]["a"]["baselines"]
