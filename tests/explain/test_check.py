import sys
from pathlib import Path

import pytest
import torch
from support.commands import as_program, command
from support.processes import Process, succeed

from stoker import Mean, Runtime, Stage, Task
from stoker.explain import checking
from stoker.explain.findings import Trial, splitting
from stoker.explain.leakage import leakage

SCRIPT = """
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

import stoker
from stoker import Mean, Optim, Stage, Task

bug, own, calls = sys.argv[1], random.Random(0), []
x = torch.randn(120, 8, generator=torch.Generator().manual_seed(0))
rows = [{"x": row, "y": int(row[:4].argmax()), "id": number} for number, row in enumerate(x)]
if bug == "unseeded split":
    random.SystemRandom().shuffle(rows)
if bug == "leak":
    rows[110]["x"] = rows[7]["x"]
model = nn.ModuleDict({"body": nn.Linear(8, 32), "dropout": nn.Dropout(0.1), "head": nn.Linear(32, 4)})
model["frozen"] = nn.Linear(2, 2).requires_grad_(False)


def loss(model, batch):
    noise = own.random() if bug == "own generator" and model.training else torch.randn_like(batch["x"])
    states = model.dropout(model.body(batch["x"] + 0.05 * noise))
    logits = model.head(states.detach() if bug == "detach" else states)
    logits = logits.softmax(dim=1) if bug == "softmax" else logits
    total = F.cross_entropy(logits, batch["y"], reduction="mean" if bug.startswith("mean") else "sum")
    if bug == "mean times rows":
        total = F.cross_entropy(logits, batch["y"], torch.tensor([1.0, 2, 5, 25])) * len(logits)
    if bug == "unused input":
        total = ((logits * 1e-9 + model.head.bias)[:, 0] - batch["y"] - 5).square().sum()
    return Mean(total, 1 if bug == "mean of weight 1" else len(logits) / (bug != "raises"))


task = Task(rows[:100], loss, val=rows[100:])
try:
    stoker.fit(model, [Stage("main", task, 10_000, 16, Optim(lr=0.02), select="loss")], "never")
finally:
    open("saved", "w").close()
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    return "train.py"


def test_a_sound_script_passes_and_leaves_nothing_behind(script, tmp_path):
    done = succeed(as_program, "check", script, "--", "none", folder=tmp_path)
    assert [line.split()[:2] for line in done.output.splitlines()] == [
        ["ok", name] for name in ("resuming", "gradients", "splitting", "overfitting", "leakage")
    ]
    assert [path.name for path in tmp_path.iterdir()] == [script]


@pytest.mark.parametrize(
    ("bug", "check", "words"),
    [
        ("own generator", "resuming", "end on other values"),
        ("unseeded split", "resuming", "Seed the data"),
        ("mean", "splitting", "The total is"),
        ("mean of weight 1", "splitting", 'reduction="sum"'),
        ("mean times rows", "splitting", "The total is"),
        ("detach", "gradients", "body.weight, body.bias in"),
        ("softmax", "overfitting", "a softmax before"),
        ("unused input", "overfitting", "inputs that go unused"),
        ("leak", "leakage", "1 of 20 validation rows occur in training: row 10 is training row 7"),
    ],
)
def test_a_planted_bug_fails_its_check_and_no_other(script, monkeypatch, bug, check, words):
    def forked(folder, script, arguments, started_in):
        """A new process all the same, which need not import torch again."""
        with monkeypatch.context() as patch:
            patch.setitem(
                sys.modules, "__main__", main
            )  # which a new process would run, and is now the script
            process = Process(checking.resume, str(folder), str(script), *arguments, folder=started_in)
        return process.output if process.wait() else None

    main = sys.modules["__main__"]
    monkeypatch.setattr(checking, "resume_in_new_process", forked)
    lines = command("check", script, "--json", "--", bug, code=1).lines
    [failed] = [line for line in lines if not line["passed"]]
    assert (failed["check"], words in failed["message"]) == (check, True)


def test_what_the_script_raises_is_told_with_its_line(script, tmp_path):
    assert "train.py, line 33: ZeroDivisionError" in command("check", script, "--", "raises", code=2).err
    (tmp_path / "idle.py").write_text("print(1)")
    assert "without calling stoker.fit" in command("check", "idle.py", code=2).err
    assert "no such file" in command("check", "nowhere.py", code=2).err


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"age": n, "income": 2.0 * n, "city": "New York"},
        lambda n: (n, n // 3, torch.eye(2)[n % 2]),
        lambda n: (Path(f"{n // 10}/{n % 10}.png"), 0),
    ],
)
def test_rows_that_share_only_a_part_are_no_leak(row):
    rows = [row(n) for n in range(40)]
    assert leakage(Task(rows[:30], None, rows[30:])).passed
    assert not leakage(Task(rows[:31], None, rows[30:])).passed


def test_a_collate_that_draws_is_no_fault_of_the_loss():
    def masked(rows):
        values = torch.stack(rows)
        return values[torch.rand(values.shape) < 0.15]

    task = Task(torch.arange(400.0).view(20, 20), lambda model, x: Mean(x.sum(), len(x)), collate=masked)
    trial = Trial(torch.nn.Linear(1, 1), Stage("main", task, 1, 8), {"": task}, Runtime("cpu"))
    assert splitting(trial, task).passed
