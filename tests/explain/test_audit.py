import runpy

import pytest
import torch
import torch.nn.functional as F
from support.commands import command
from support.toy import weights

import stoker
from stoker.explain import auditing

WRONG = {3, 17, 40, 41, 66}
SCRIPT = f"""
import sys, torch, stoker
from torch import nn

inputs = torch.randn(80, 4, generator=torch.Generator().manual_seed(0))
inputs[:, 0] += inputs[:, 0].sign()
labels = (inputs[:, 0] > 0).long()
labels[{sorted(WRONG)}] ^= 1
def loss(model, batch):
    return stoker.Mean(nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1]))
rows = torch.utils.data.TensorDataset(inputs, labels)
task = stoker.Task(rows, loss, place=lambda index: f"rows.csv, line {{index + 2}}")
stage = stoker.Stage("main", task, 50, 16, stoker.Optim(lr=0.02))
def build():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))
if __name__ == "__main__":
    print("from the script")
    stoker.fit(build(), stage, sys.argv[1])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    (folder / "train.py").write_text(SCRIPT)
    script = runpy.run_path(folder / "train.py")
    torch.manual_seed(0)
    runtime = stoker.Runtime(keep=2, precision="fp32")  # as the reference is
    stoker.fit(script["build"](), script["stage"], folder / "run", runtime=runtime)
    return folder


def test_a_scripts_wrong_labels_come_first_with_their_file_and_line(folder):
    before = {path: path.read_bytes() for path in (folder / "run").rglob("*") if path.is_file()}
    lines = command("audit", folder / "run", "--script", folder / "train.py", "--", folder / "run").lines
    assert {(own["file"], own["line"] - 2) for own in lines[:5]} == {("rows.csv", row) for row in WRONG}
    assert len(lines) == 80 and [own["score"] for own in lines] == sorted(
        (own["score"] for own in lines), reverse=True
    )
    assert {path: path.read_bytes() for path in (folder / "run").rglob("*") if path.is_file()} == before
    assert "Pass --script" in command("audit", folder / "run", code=2).err


def test_a_score_is_the_rows_own_loss_without_dropout(folder, monkeypatch):
    script = runpy.run_path(folder / "train.py")
    torch.manual_seed(0)
    model, trained = script["build"](), script["build"]().eval()
    trained.load_state_dict(weights(folder / "run"))
    expected = F.cross_entropy(trained(script["inputs"]), script["labels"], reduction="none").tolist()
    monkeypatch.setattr(auditing, "_LOOKS", 1)  # which is then the last step
    lines = stoker.audit(folder / "run", model, script["stage"])
    assert {own["index"]: own["score"] for own in lines} == pytest.approx(dict(enumerate(expected)), abs=1e-5)


def test_a_model_that_is_trained_already_is_scored_at_the_runs_checkpoints(folder):
    script = runpy.run_path(folder / "train.py")
    model = script["build"]()
    model.load_state_dict(weights(folder / "run"))
    assert {own["index"] for own in stoker.audit(folder / "run", model, script["stage"])[:5]} == WRONG
