"""What a run keeps of the run of --init, unless a flag says otherwise."""

import dataclasses
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from stoker.errors import InputError
from stoker.kit.launch import Launch
from stoker.recipes.distill.config import LAYERS, TEACHER, Config
from stoker.recipes.distill.data.vocabulary import Vocabulary
from stoker.recipes.distill.model.network import Student
from stoker.runs.files import read_json
from stoker.runs.folder import RunFolder
from stoker.runs.model_folder import open_model

_SIZE_FLAGS = {
    "hidden_size": "--width",
    "embedding_size": "--embedding-width",
    "intermediate_size": "--ffn-width",
    "num_attention_heads": "--heads",
    "max_position_embeddings": "--max-tokens",
}


def settled(config: Config, launch: Launch) -> tuple[Config, Launch]:
    """With a value for each default, also in the recorded command, which resumes and later runs read."""
    known = _inherited(config.init, RunFolder(launch.out)) if config.init else {}
    teacher = config.teacher or known.get("teacher", TEACHER)
    values: dict[str, Any] = {"teacher": teacher, "layers": config.layers or known.get("layers", LAYERS)}
    if config.teacher is None and config.teacher_layer is None:
        values["teacher_layer"] = known.get("teacher_layer")
    recorded = launch.command.get("settings", {})
    added = {name: value for name, value in values.items() if recorded.get(name) is None}
    command = {**launch.command, "settings": recorded | added}
    return dataclasses.replace(config, **values), dataclasses.replace(launch, command=command)


def _inherited(init: Path, own: RunFolder) -> dict[str, Any]:
    if own.has_begun():
        return dict(own.require_record()["command"]["settings"])
    model = open_model(init)
    if model.recipe != "distill":
        raise InputError(
            f"--init {init} is not a distilled student. To learn from an encoder, use --teacher."
        )
    run = RunFolder(model.path.resolve().parent)
    record = run.read_record() if run.model == model.path.resolve() else None
    layers = read_json(model.path / "config.json")["num_hidden_layers"]
    return {**(record["command"].get("settings", {}) if record else {}), "layers": layers}


def take_over(student: Student, vocabulary: Vocabulary, init: Path) -> None:
    """The earlier student's weights, and its vectors of the tokens that both have."""
    earlier = open_model(init)
    sizes = read_json(earlier.path / "config.json")
    own = student.albert.config
    if flags := [
        f"{flag} {sizes[key]}" for key, flag in _SIZE_FLAGS.items() if sizes[key] != getattr(own, key)
    ]:
        raise InputError(f"--init {init} is not a student of these sizes. Pass {' '.join(flags)}.")
    theirs = Tokenizer.from_file(str(earlier.path / "tokenizer.json")).get_vocab()
    ours = vocabulary.tokenizer.get_vocab()
    student.take_over(
        earlier.weights(), {ours[token]: theirs[token] for token in ours.keys() & theirs.keys()}
    )
