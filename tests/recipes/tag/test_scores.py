import itertools
import random

import numpy as np
import pytest
import scipy.special
from seqeval.metrics import classification_report
from seqeval.scheme import IOB2
from sklearn.metrics import precision_recall_fscore_support

from stoker.nn.fresh_encoder import fresh_encoder
from stoker.recipes.tag.data.documents import from_tokens
from stoker.recipes.tag.data.portable.decoding import decode
from stoker.recipes.tag.data.windows import Windower
from stoker.recipes.tag.evaluation import metrics
from stoker.recipes.tag.evaluation.baselines import Dictionary

LABELS = ["a", "b"]


@pytest.fixture(scope="module")
def encode():
    windower = Windower(fresh_encoder(["x"], 32).tokenizer, 32, 100, LABELS)
    return lambda sentences, tags, article=None: windower.encode(
        [
            from_tokens(n, "", s, t, article or str(n))
            for n, (s, t) in enumerate(zip(sentences, tags, strict=True))
        ]
    )[0]


def valid(tags):
    return [
        f"B{t[1:]}" if t[0] == "I" and before[1:] != t[1:] else t
        for before, t in itertools.pairwise(["O", *tags])
    ]


@pytest.fixture(scope="module")
def tagged():
    chance, every = random.Random(0), ["O", "O", "O", "B-a", "I-a", "I-a", "B-b", "I-b"]
    true = [valid(chance.choices(every, k=chance.randint(1, 12))) for _ in range(300)]
    found = [valid([chance.choice(every) if chance.random() < 0.3 else t for t in tags]) for tags in true]
    return [["x"] * len(tags) for tags in true], true, found


def test_span_scores_agree_with_seqeval_and_token_scores_with_scikit_learn(encode, tagged):
    sentences, true, found = tagged
    report = metrics.report(encode(sentences, found).spans, encode(sentences, true), LABELS, "test").as_json()
    strict = classification_report(true, found, mode="strict", scheme=IOB2, output_dict=True)
    flat = [[tag[2:] for tags in side for tag in tags] for side in (true, found)]
    for name, ours in {"micro avg": report["metrics"], **report["by_label"]}.items():
        chosen = [name] if name in LABELS else LABELS
        tokens = precision_recall_fscore_support(*flat, labels=chosen, average="micro")[:3]
        spans = [strict[name][key] for key in ("precision", "recall", "f1-score")]
        assert list(ours.values())[:6] == pytest.approx([*tokens, *spans])


def test_intervals_resample_articles_and_not_sentences(encode, tagged):
    sentences, true, found = tagged

    def width(copies):
        documents = [[row for row in part for _ in range(copies)] for part in tagged]
        data = encode(documents[0], documents[1])
        data.articles[:] = np.arange(len(sentences)).repeat(copies)
        low, high = metrics.report(encode(documents[0], documents[2]).spans, data, LABELS, "").intervals[
            "span_f1"
        ]
        return high - low

    assert 0.04 < width(1) == pytest.approx(width(4))
    data = encode(sentences, true)
    assert "beats" in metrics.compare(data.spans, encode(sentences, found).spans, data).text
    assert "cannot be told apart" in metrics.compare(data.spans, data.spans, data).text


@pytest.mark.parametrize("threshold", [0.2, 0.5, 0.8])
@pytest.mark.parametrize("seed", range(8))
def test_decoding_finds_the_best_valid_tags_that_trying_all_of_them_does(seed, threshold):
    chance = np.random.default_rng(seed)
    scores = scipy.special.log_softmax(1.5 * chance.normal(size=(6, 5)), axis=1).astype(np.float32)
    firsts = np.arange(6) % (3 + seed) == 0

    def worth(tags):
        for at, tag in enumerate(tags):
            if tag and tag % 2 == 0 and (firsts[at] or tags[at - 1] not in (tag - 1, tag)):
                return -np.inf
        return scores[range(6), tags].sum() + tags.count(0) * scipy.special.logit(threshold)

    found = [0] * 6
    for first, after, label in decode(scores, firsts, threshold):
        found[first:after] = [1 + 2 * label] + [2 + 2 * label] * (after - first - 1)
    assert found == max(map(list, itertools.product(range(5), repeat=6)), key=worth)


def test_decoding_nothing_gives_no_span():
    assert decode(np.empty((0, 3), np.float32), np.empty(0, bool), 0.5).shape == (0, 3)


def test_the_dictionary_takes_the_longest_phrase_that_was_marked_often_enough(encode):
    sentences = [["New", "York"], ["new", "york", "times"], ["new", "here", "here", "here"]]
    dictionary = Dictionary(
        encode(sentences, [["B-a", "I-a"], ["B-b", "I-b", "I-b"], ["O", "B-a", "O", "O"]])
    )
    data = encode([["NEW", "York", "Times", "here", "new"], ["york"]], [["O"] * 5, ["O"]])
    assert dictionary.find(data, 0.5).tolist() == [[0, 14, 1]]
    assert dictionary.find(data, 0.3).tolist() == [[0, 14, 1], [15, 19, 0]]
