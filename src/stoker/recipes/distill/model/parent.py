"""What a run keeps of the run of --init, of its teacher's run, and of its own start in an earlier version."""

import dataclasses
from typing import Any

from tokenizers import Tokenizer

from stoker.errors import InputError
from stoker.kit.launch import Launch
from stoker.kit.parent import Parent
from stoker.kit.teaching import TeacherRun
from stoker.recipes.distill.config import LAYERS, MAX_TOKENS, TEACHER, Config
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
# How the runs trained that began before there were these settings.
_BEFORE_THEIR_TIME: dict[str, Any] = {"relation_weight": 1.0, "crops": 0.0}


def with_defaults(config: Config, launch: Launch, teachers: TeacherRun | None) -> tuple[Config, Launch]:
    """Fill in the settings not given, also in the recorded command, which resumes and later runs read."""
    own = RunFolder(launch.out)
    known = (
        dict(own.require_record()["command"]["settings"]) if own.has_begun() else _inherited(config, launch)
    )
    values: dict[str, Any] = {
        "teacher": config.teacher or (config.init and known.get("teacher")) or TEACHER,
        "layers": config.layers or known.get("layers") or LAYERS,
        "max_tokens": config.max_tokens or (teachers.max_tokens if teachers else MAX_TOKENS),
    }
    if config.init and config.teacher is None and config.teacher_layer is None:
        values["teacher_layer"] = known.get("teacher_layer")
    recorded = launch.command.get("settings", {})
    added = {name: value for name, value in values.items() if recorded.get(name) is None}
    command = {**launch.command, "settings": recorded | added}
    return dataclasses.replace(config, **values), dataclasses.replace(launch, command=command)


def as_begun(config: Config, launch: Launch) -> tuple[Config, Config]:
    """The settings to train with, and those to record, which for an earlier run leave out the newer ones."""
    own = RunFolder(launch.out)
    if not own.has_begun() or "relation_weight" in own.require_record()["config"]:
        return config, config
    unchanged = {
        name: getattr(Config, name)
        for name, value in _BEFORE_THEIR_TIME.items()
        if getattr(config, name) in (value, getattr(Config, name))
    }
    return dataclasses.replace(config, **_BEFORE_THEIR_TIME), dataclasses.replace(config, **unchanged)


def _inherited(config: Config, launch: Launch) -> dict[str, Any]:
    if config.init is None:
        return {}
    model = (parent := Parent(config.init, launch.recipe)).require_model(
        "To learn from an encoder, use --teacher."
    )
    layers = read_json(model.path / "config.json")["num_hidden_layers"]
    return {**parent.record().get("command", {}).get("settings", {}), "layers": layers}


def take_over(student: Student, vocabulary: Vocabulary, parent: Parent) -> None:
    """Load the parent's weights, and its embeddings of the tokens that both vocabularies have."""
    earlier = parent.require_model()
    sizes = read_json(earlier.path / "config.json")
    own = student.albert.config
    flags = [f"{flag} {sizes[key]}" for key, flag in _SIZE_FLAGS.items() if sizes[key] != getattr(own, key)]
    if (groups := sizes["num_hidden_groups"]) != own.num_hidden_groups:
        flags.append("--share-layers" if groups == 1 else f"--no-share-layers --layers {groups}")
    if flags:
        raise InputError(f"--init {parent.path} is not a student of these sizes. Pass {' '.join(flags)}.")
    theirs = Tokenizer.from_file(str(earlier.path / "tokenizer.json")).get_vocab()
    ours = vocabulary.tokenizer.get_vocab()
    student.load_matching(
        earlier.weights(), {ours[token]: theirs[token] for token in ours.keys() & theirs.keys()}
    )
