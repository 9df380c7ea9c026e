"""A finished `tag` run as the teacher of `stoker train distill`."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from stoker.errors import InputError
from stoker.kit.launch import Launch
from stoker.kit.lineage import lineage_of
from stoker.kit.spec import SplitTexts
from stoker.kit.stored import read_setup
from stoker.recipes.tag.config import Config
from stoker.recipes.tag.data.documents import Document
from stoker.recipes.tag.data.prepare import read_corpus
from stoker.recipes.tag.predict import Setup
from stoker.runs.model_folder import ModelFolder

_OF_THE_TASK = "val test encoding sheet max_tokens class_weights label_smoothing pages".split()


def student(teachers: Config, data: Path, model: ModelFolder) -> Config:
    """The teacher's task, with the default training."""
    names = teachers.label_names or tuple(read_setup(model, Setup).label_names)
    return Config(**{name: getattr(teachers, name) for name in _OF_THE_TASK}, label_names=names)


def texts(config: Config, launch: Launch) -> SplitTexts:
    teachers = lineage_of(config.teacher) if config.teacher else None
    corpus = read_corpus(
        launch.data, config, launch.ancestors(config), launch.say, (), launch.began_in_format, teachers
    )
    val, test = (list(_texts_of(corpus.splits.get(name, ()))) for name in ("val", "test"))
    fingerprints = {name: split.fingerprint for name, split in corpus.splits.items()}
    return SplitTexts(_texts_of(itertools.chain(*corpus.training)), val, test, fingerprints)


def _texts_of(documents: Iterable[Document]) -> Iterator[str]:
    for document in documents:
        if document.ids is not None:
            raise InputError(
                f"{document.place}: a row of token ids fits only the teacher's vocabulary, and not a "
                "student's. Train the teacher on texts."
            )
        yield document.text
