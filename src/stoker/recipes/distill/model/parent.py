"""What a run keeps of the run of --init, unless a flag says otherwise."""

import dataclasses
from typing import Any

from tokenizers import Tokenizer

from stoker.errors import InputError
from stoker.kit.launch import Launch
from stoker.kit.parent import Parent
from stoker.recipes.distill.config import LAYERS, TEACHER, Config
from stoker.recipes.distill.data.vocabulary import Vocabulary
from stoker.recipes.distill.model.network import Student
from stoker.runs.files import read_json
from stoker.runs.folder import RunFolder

_SIZE_FLAGS = {
    "hidden_size": "--width",
    "embedding_size": "--embedding-width",
    "intermediate_size": "--ffn-width",
    "num_attention_heads": "--heads",
    "max_position_embeddings": "--max-tokens",
}


def with_defaults(config: Config, launch: Launch) -> tuple[Config, Launch]:
    """Fill in the settings not given, also in the recorded command, which resumes and later runs read."""
    known = _inherited(Parent(config.init, launch.recipe), RunFolder(launch.out)) if config.init else {}
    teacher = config.teacher or known.get("teacher", TEACHER)
    values: dict[str, Any] = {"teacher": teacher, "layers": config.layers or known.get("layers", LAYERS)}
    if config.teacher is None and config.teacher_layer is None:
        values["teacher_layer"] = known.get("teacher_layer")
    recorded = launch.command.get("settings", {})
    added = {name: value for name, value in values.items() if recorded.get(name) is None}
    command = {**launch.command, "settings": recorded | added}
    return dataclasses.replace(config, **values), dataclasses.replace(launch, command=command)


def _inherited(parent: Parent, own: RunFolder) -> dict[str, Any]:
    if own.has_begun():
        return dict(own.require_record()["command"]["settings"])
    model = parent.require_model("To learn from an encoder, use --teacher.")
    layers = read_json(model.path / "config.json")["num_hidden_layers"]
    return {**parent.record().get("command", {}).get("settings", {}), "layers": layers}


def take_over(student: Student, vocabulary: Vocabulary, parent: Parent) -> None:
    """Load the parent's weights, and its embeddings of the tokens that both vocabularies have."""
    earlier = parent.require_model()
    sizes = read_json(earlier.path / "config.json")
    own = student.albert.config
    if flags := [
        f"{flag} {sizes[key]}" for key, flag in _SIZE_FLAGS.items() if sizes[key] != getattr(own, key)
    ]:
        raise InputError(f"--init {parent.path} is not a student of these sizes. Pass {' '.join(flags)}.")
    theirs = Tokenizer.from_file(str(earlier.path / "tokenizer.json")).get_vocab()
    ours = vocabulary.tokenizer.get_vocab()
    student.load_matching(
        earlier.weights(), {ours[token]: theirs[token] for token in ours.keys() & theirs.keys()}
    )
