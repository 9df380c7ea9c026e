import importlib
import json
import sys
from pathlib import Path, PureWindowsPath

import pytest
from support.commands import as_program, command
from support.hub import local_hub
from support.processes import Process
from support.tables import customers

from stoker.shipping.hub import located


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    command("train", "decide", customers(folder / "a.csv", 80), "--steps", 9, "--out", folder / "run")
    (folder / "run" / "model" / "notes.txt").write_text("private")
    return folder / "run"


def _with_a_fresh_client(*arguments):
    for name in [name for name in sys.modules if name.startswith("huggingface_hub")]:
        del sys.modules[name]  # it reads its address once
    assert importlib.import_module("huggingface_hub.constants").ENDPOINT.startswith("http://127.0.0.1:")
    as_program(*arguments)


@pytest.fixture
def hub(tmp_path):
    with local_hub() as server:

        def stoker(*arguments, code=0, token="good"):
            environment = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": token}
            environment |= {
                "HF_HUB_CACHE": str(tmp_path / "hub"),
                "HF_HUB_OFFLINE": "0",
                "no_proxy": "127.0.0.1",
            }
            process = Process(_with_a_fresh_client, *arguments, environment=environment, folder=tmp_path)
            assert process.wait() == code, process.output
            return process.output

        server.stoker = stoker
        yield server


def test_a_pushed_model_is_private_has_its_card_and_predicts_by_name(hub, run, tmp_path):
    hub.stoker("export", run, "--push-to-hub", "me/churn")
    repo = hub.repos["me/churn"]
    assert repo["private"]
    assert sorted(repo["files"]) == [
        ".stoker-files.json",
        "README.md",
        "model/decide.json",
        "model/model.safetensors",
        "model/stoker.json",
        "model/untrained.json",
    ]
    card, accuracy = (
        repo["files"]["README.md"].decode(),
        json.loads((run / "summary.json").read_text())["metrics"]["accuracy"],
    )
    assert f"| model | {accuracy:.2%} |" in card
    assert str(run.parent) not in card
    hub.stoker("predict", "me/churn", run.parent / "a.csv", "--out", "a.jsonl", "--decimal", "point")
    assert (tmp_path / "a.jsonl").read_text() == command("predict", run, run.parent / "a.csv").out
    assert '"accuracy"' in hub.stoker(
        "evaluate", "--device", "cpu", "me/churn", run.parent / "a.csv", "--json"
    )
    assert "stays private" in hub.stoker("export", run, "--push-to-hub", "me/churn", "--public")


def test_nothing_goes_into_a_public_repository_unless_that_is_asked_for(hub, run):
    hub.repos["me/open"] = {"private": False, "files": {}}
    assert "pass --public" in hub.stoker("export", run, "--push-to-hub", "me/open", code=2)
    assert not hub.repos["me/open"]["files"]
    hub.stoker("export", run, "--push-to-hub", "me/new", "--public")
    assert (hub.repos["me/new"]["private"], len(hub.repos["me/new"]["files"])) == (False, 6)


def test_a_refusal_and_an_unknown_name_are_explained(hub, run):
    for output in (
        hub.stoker("export", run, "--push-to-hub", "me/a", token="bad", code=1),
        hub.stoker("predict", "me/nothing", run.parent / "a.csv", code=2),
    ):
        assert ("hf auth login" in output, "Traceback" in output) == (True, False)


def test_a_push_replaces_the_one_before_and_spares_the_owners_files(hub, run):
    files = {".stoker-files.json": b'["model.onnx"]', "model.onnx": b"old", "LICENSE": b"mine"}
    hub.repos["me/a"] = {"private": True, "files": files}
    hub.stoker("export", run, "--push-to-hub", "me/a")
    assert {"model.onnx", "LICENSE"} & hub.repos["me/a"]["files"].keys() == {"LICENSE"}


@pytest.mark.parametrize("name", ["me/churn", "hf://me/churn"])
def test_a_name_that_became_a_windows_path_is_still_looked_for_on_the_hub(name, tmp_path, monkeypatch):
    (tmp_path / "me/churn/model").mkdir(parents=True)
    (tmp_path / "me/churn/model/stoker.json").touch()
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda repo, **_: tmp_path / repo)
    assert located(PureWindowsPath(name)) == tmp_path / "me/churn"


def test_a_format_1_model_that_lists_cells_is_not_pushed(monkeypatch):
    pushed, stored = [], Path(__file__).parents[1] / "stored" / "format-1"
    monkeypatch.setattr("stoker.shipping.hub.push", lambda repo, *_: pushed.append(repo) or True)
    refused = command("export", stored / "table-finished", "--push-to-hub", "me/records", code=2)
    command("export", stored / "decide-finished", "--push-to-hub", "me/texts")
    assert "lists values of the training rows" in refused.err
    assert pushed == ["me/texts"]
