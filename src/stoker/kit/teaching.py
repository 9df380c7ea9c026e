"""A finished run as the teacher of a run of its own recipe, which has a smaller encoder."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.errors import InputError
from stoker.inputs.cache import cache_folder, key_of
from stoker.inputs.eviction import generated_folder
from stoker.kit.config import TrainConfig
from stoker.kit.launch import Launch
from stoker.kit.lineage import run_of
from stoker.kit.recorded import recorded_command
from stoker.kit.registry import BUILT_IN, find_recipe
from stoker.kit.spec import Teaching
from stoker.nn.encoders import PretrainedEncoder, rebuild_pretrained
from stoker.runs.files import checksum, read_json, writing
from stoker.runs.folder import RunFolder
from stoker.runs.model_folder import ModelFolder, open_model

_ENCODER = "encoder"
"""Its folder in the model's, and its name among the model's modules."""


@dataclass(frozen=True)
class TeacherRun:
    recipe: str
    run: RunFolder
    model: ModelFolder
    settings: TrainConfig
    data: Path

    @classmethod
    def at(cls, path: Path) -> "TeacherRun":
        model, run = open_model(path), run_of(path)
        if model.recipe is None or find_recipe(model.recipe).teaching is None:
            able = " or ".join(name for name in BUILT_IN if find_recipe(name).teaching)
            kind = f"a {model.recipe} model" if model.recipe else "your own model"
            raise InputError(f"--teacher {path} is {kind}. Name a run of {able}, or a Hugging Face encoder.")
        if not (model.path / _ENCODER / "config.json").exists():
            raise InputError(f"--teacher {path} has no Hugging Face encoder, so there is none to distil.")
        if run.read_record() is None:
            raise InputError(
                f"--teacher {path} is a model without its run, which knows its data and the rows that are "
                "held out. Name the run folder."
            )
        if run.began_in_format() == 1:
            raise InputError(
                f"--teacher {path} began in format 1, whose held-out rows a new run cannot repeat. "
                "Train it again."
            )
        try:
            settings, data, _ = recorded_command(run)
        except InputError as error:
            raise InputError(f"The student needs the data of its teacher {path}: {error}") from error
        return cls(model.recipe, run, model, settings, data)

    @property
    def _teaching(self) -> Teaching[Any]:
        teaching = find_recipe(self.recipe).teaching
        assert teaching is not None
        return teaching

    @property
    def max_tokens(self) -> int:
        """What its encoder reads at once."""
        return int(read_json(self.model.path / _ENCODER / "tokenizer.json")["truncation"]["max_length"])

    def encoder(self) -> PretrainedEncoder:
        """As it was fine-tuned."""
        encoder, stored = rebuild_pretrained(self.model.path / _ENCODER), self.model.weights()
        encoder.load_state_dict({name: stored[f"{_ENCODER}.{name}"] for name in encoder.state_dict()})
        return encoder

    def student(self, texts: Path, **changes: Any) -> TrainConfig:
        """The settings with which the recipe learns from this run, on its data and on these texts."""
        unlabelled = None if texts.resolve() == self.data.resolve() else texts
        settings = self._teaching.student(self.settings, self.data, self.model)
        return dataclasses.replace(settings, teacher=self.run.path, unlabelled=unlabelled, **changes)

    def write_texts(self, texts: Path, launch: Launch) -> dict[str, Path]:
        """Files of the texts that the student will train on, and validate on.

        The recipe reads and splits them itself, so that its own rules keep the scored rows out of training.
        """
        own = dataclasses.replace(launch, recipe=self.recipe, data=self.data, say=lambda note: None)
        teachers = self._teaching.texts(self.settings, dataclasses.replace(own, out=self.run.path))
        recorded = self.run.require_record()["data"]
        if any(recorded.get(name) != own for name, own in teachers.fingerprints.items()):
            raise InputError(
                f"The data of the teacher {self.run.path} has changed since it trained, so the rows that it "
                "held out are unknown. Restore the data, or train the teacher again."
            )
        with tempfile.TemporaryDirectory(prefix="stoker-") as new_run:
            fresh = dataclasses.replace(own, out=Path(new_run), say=launch.say)
            students = self._teaching.texts(self.student(texts), fresh)
        scored = {_key(text) for split in (students.val, students.test) for text in split}
        if lost := {_key(text) for split in (teachers.val, teachers.test) for text in split} - scored:
            raise InputError(
                f"The student would not hold out {len(lost):,} of its teacher's validation and test texts. "
                f"Take their copies out of {texts}, or train the teacher again with --val."
            )
        training = (text for text in students.train if _key(text) not in scored)
        return {"train": _written("texts", training), "val": _written("val-texts", students.val)}


def _key(text: str) -> int:
    return key_of(" ".join(text.casefold().split()))


def _written(name: str, texts: Iterable[str]) -> Path:
    """A file in the cache, named by its content, with each text once."""
    partial, seen = generated_folder(cache_folder()) / f".{name}-{os.getpid()}", set[int]()
    with writing(partial):
        try:
            with partial.open("w", encoding="ascii") as file:
                for text in texts:
                    if text and (key := key_of(text)) not in seen:
                        seen.add(key)
                        file.write(json.dumps({"text": text}) + "\n")
            return partial.replace(partial.with_name(f"{name}-{str(checksum(partial))[-16:]}.jsonl"))
        finally:
            partial.unlink(missing_ok=True)
