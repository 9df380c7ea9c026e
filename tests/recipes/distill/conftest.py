import functools
import random

import pytest
from support.encoders import tiny_teacher, tiny_tokenizer

TOPICS = {
    "sea": ["wave", "ship", "salt", "tide", "harbour", "바다"],
    "wood": ["oak", "moss", "fern", "trunk", "acorn", "나무"],
}
COMMON = ["the", "near", "and", "under", "some"]
# KLUE's teacher is a RoBERTa model with a BERT tokenizer.
LAYOUTS = {
    "bert": ("bert", "wordpiece"),
    "roberta": ("roberta", "bpe"),
    "xlm-roberta": ("xlm-roberta", "unigram"),
    "distilbert": ("distilbert", "wordpiece"),
    "electra": ("electra", "wordpiece"),
    "klue": ("roberta", "wordpiece"),
}


@pytest.fixture(scope="session")
def labelled():
    """Distinct texts, each with its topic."""
    chance = random.Random(0)
    topics = chance.choices(list(TOPICS), k=400)
    return {" ".join(chance.choices(TOPICS[t] + COMMON, k=chance.randint(4, 12))): t for t in topics}


@pytest.fixture(scope="session")
def tokenizer_of(labelled):
    """Each knows words that the corpus lacks."""
    return lambda kind: tiny_tokenizer(kind, [*labelled, *["zebra quartz 사막 jigsaw"] * 50])


@pytest.fixture(scope="session")
def teacher_of(tmp_path_factory, tokenizer_of):
    @functools.cache
    def folder(name):
        layout, kind = LAYOUTS.get(name, (name, "bpe"))
        return tiny_teacher(tmp_path_factory.mktemp("teachers") / name, layout, tokenizer_of(kind))

    return folder


@pytest.fixture(params=LAYOUTS)
def any_teacher(request, teacher_of):
    return teacher_of(request.param)
