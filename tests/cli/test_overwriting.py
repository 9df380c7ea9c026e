"""A command replaces only what Stoker wrote for the same purpose."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support.commands import command

STORED = Path(__file__).parents[1] / "stored" / "format-1"


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("tag-finished", "forecast-finished", "music-model", "encoder"):
        shutil.copytree(STORED / name, tmp_path / name)
    for name in ("tag.jsonl", "music.mid"):
        shutil.copy(STORED / name, tmp_path)
    (tmp_path / "drafts").mkdir()
    (tmp_path / "drafts" / "a.md").write_text("The card is late.\n")
    (tmp_path / "link.md").symlink_to(tmp_path / "drafts" / "a.md")
    os.link(tmp_path / "drafts" / "a.md", tmp_path / "hard.md")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        "predict tag-finished drafts --out drafts/a.md",
        "predict tag-finished drafts --out link.md",
        "predict tag-finished drafts/a.md --out hard.md",
        "predict tag-finished - --out drafts/a.md",
        "predict tag-finished drafts --out tag-finished/model/model.safetensors",
        "predict tag-finished drafts --out tag-finished/model/encoder/config.json",
        "predict tag-finished drafts --out tag-finished/metrics.jsonl",
        "predict tag-finished drafts --out forecast-finished/summary.json",
        "predict tag-finished drafts --out tag.jsonl",
        "predict tag-finished/model drafts --out tag.jsonl",
        "predict tag-finished drafts --out encoder/config.json",
        "generate music-model --out music-model/music.json",
        "generate music-model --prompt music.mid --out music.mid",
        "generate music-model --prompt music.mid --out new.mid --picture music.mid",
        "generate music-model --out new.png --picture new.png",
        "train tag drafts --encoder encoder --out drafts",
        "train tag tag.jsonl --encoder tag-finished/model/encoder --out tag-finished",
    ],
)
def test_an_output_that_would_replace_an_input_a_model_or_a_part_of_a_run_is_refused(
    project, monkeypatch, words
):
    before = contents(project)
    with (project / "drafts" / "a.md").open() as draft:
        monkeypatch.setattr(sys, "stdin", draft)
        assert "--out" in (error := command(*words.split(), code=2).err) or "--picture" in error
    assert contents(project) == before


def test_predictions_may_lie_in_a_run_folder_and_replace_earlier_ones(project):
    for _ in range(2):
        command("predict", "tag-finished", "drafts", "--out", "tag-finished/predictions.jsonl")
    assert len((project / "tag-finished" / "predictions.jsonl").read_text().splitlines()) == 1
