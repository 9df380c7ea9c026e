"""A model folder's config makes transformers run no code, on loading or in an export."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from support.commands import command

from stoker.runs.files import checksum, read_manifest, write_manifest

STORED = Path(__file__).parents[1] / "stored" / "format-1"


@pytest.mark.parametrize("kind", ["as it was", "mine"])
@pytest.mark.parametrize(("recipe", "name"), [("tag", "encoder/config.json"), ("distill", "config.json")])
def test_an_export_runs_no_code_and_asks_for_no_kernel(recipe, name, kind, tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / f"{recipe}-model", tmp_path / "model")
    (folder / name).with_name("mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    classes = dict.fromkeys(["AutoConfig", "AutoModel", "AutoModelForTokenClassification"], "mine.Mine")
    config = json.loads((folder / name).read_text()) | {"auto_map": classes, "attn_implementation": "a/b"}
    (folder / name).write_text(json.dumps(config | ({"model_type": kind} if kind == "mine" else {})))
    manifest = read_manifest(folder / "stoker.json")
    write_manifest(folder / "stoker.json", manifest, manifest["files"] | {name: checksum(folder / name)})
    asked, check = [], transformers.PreTrainedModel._check_and_adjust_attn_implementation

    def checking(model, wanted, *args, **kwargs):
        asked.append(wanted)
        return check(model, None if wanted == "a/b" else wanted, *args, **kwargs)

    monkeypatch.setattr(transformers.PreTrainedModel, "_check_and_adjust_attn_implementation", checking)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    command("export", folder, "--to", "hf", "--out", tmp_path / "out", code=2 * (kind == "mine"))
    assert "a/b" not in asked and not (tmp_path / "ran").exists()
    if kind != "mine":
        assert asked and str(tmp_path) not in (tmp_path / "out" / "config.json").read_text()
