"""Loading an encoder runs no code but that of the installed libraries, and fetches none."""

import json

import pytest
import transformers
from support.encoders import tiny_bert

from stoker import InputError
from stoker.nn.encoders import load_encoder, rebuild_encoder

LOADS = pytest.mark.parametrize(
    "load", [lambda f: load_encoder(str(f), 16), lambda f: rebuild_encoder(f, 16)]
)


@pytest.fixture
def folder(tmp_path):
    load_encoder(str(tiny_bert(tmp_path)), 16).tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


@LOADS
def test_a_config_that_names_its_own_code_is_refused_without_a_question(folder, load, monkeypatch):
    (folder / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    edit_config(folder, model_type="mine", auto_map={"AutoConfig": "mine.Config", "AutoModel": "mine.Model"})
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(folder / "modules"))
    with pytest.raises(InputError, match="cannot be loaded"):
        load(folder)
    assert not (folder / "ran").exists()


@LOADS
@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation_internal", "unrelated"])
def test_no_kernel_is_asked_for_by_default_or_by_a_config(folder, load, key, monkeypatch):
    edit_config(folder, **{key: "someone/kernel"})
    asked, check = [], transformers.PreTrainedModel._check_and_adjust_attn_implementation

    def checking(model, name, *args, **kwargs):
        asked.append(name)
        return check(model, None, *args, **kwargs)

    monkeypatch.setattr(transformers.PreTrainedModel, "_check_and_adjust_attn_implementation", checking)
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda *_, **__: asked.append("kernelize"))
    load(folder)
    assert asked == [None]
