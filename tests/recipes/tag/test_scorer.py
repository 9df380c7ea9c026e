"""The second stage, on made-up probabilities."""

import dataclasses

import numpy as np
import pytest
from scipy import optimize
from sklearn.linear_model import LogisticRegression

from stoker.recipes.tag.data.portable.features import Phrases, Tagged, candidates, features
from stoker.recipes.tag.data.portable.scoring import Scorer, apart, find
from stoker.recipes.tag.data.portable.units import Normal
from stoker.recipes.tag.data.reading import Reader
from stoker.recipes.tag.data.windows import Encoded
from stoker.recipes.tag.evaluation.metrics import calibration_error
from stoker.recipes.tag.links import ranking
from stoker.recipes.tag.model.scorer import Examples, count_phrases

NONE = Phrases({})


def tagged(text, probabilities=None, **more):
    words = Normal.of(text, None).units("words")
    log_probs = np.log(np.array(probabilities or [[0.9998, 1e-4, 1e-4]] * len(words), np.float32).clip(1e-9))
    return Tagged(text, words, np.arange(len(words)) == 0, log_probs, **more)


def one_word_texts(right):
    """Each word is a text of its own, and a span where `right`."""
    starts = 2 * np.arange(len(right))
    words, spans = np.stack([starts, starts + 1], 1), np.stack([starts, starts + 1, 0 * starts], 1)
    return Encoded(None, None, words, None, starts >= 0, right * 1, words, spans[right], starts, starts)


def test_a_spans_probability_is_recovered_from_those_of_its_words():
    # "b" alone has 0.2, "b c" 0.3 and "b c d" 0.1.
    text = tagged("a b c d e", [[1, 0, 0], [0.4, 0.6, 0], [0.6, 0, 0.4], [0.9, 0, 0.1], [1, 0, 0]])
    spans = candidates(text, NONE)
    assert spans[:, :2].tolist() == [[1, 2], [1, 3], [1, 4]]
    scorer = Scorer({"chain": 1}, 0.25, NONE)
    assert scorer.scores(features(text, spans, NONE)) == pytest.approx([0.2, 0.3, 0.1], abs=1e-3)
    assert find(text, scorer, 0.05)[0].tolist() == [[1, 3, 0]]
    assert not len(find(dataclasses.replace(text, linked=[(2, 3)]), scorer, 0.05)[0])


def test_code_known_phrases_and_repeats_are_proposed_with_their_features():
    text = tagged("Use a.b or the Book, then the book again", code=[(4, 7)])
    phrases = Phrases({"the book": (3, 5), "again": (1, 90)})
    spans = candidates(text, phrases)
    columns = features(text, spans, phrases)
    assert spans[:, :2].tolist() == [[1, 4], [5, 7], [9, 11]]
    found = [columns[name].tolist() for name in ("is_code", "linked_fraction", "stood_earlier")]
    assert found == [[1, 0, 0], [0, 0.5, 0.5], [0, 0, 1]]
    assert candidates(dataclasses.replace(text, linked=[(11, 19)]), phrases).tolist() == [[1, 4, 0]]


def test_a_phrase_counts_once_an_article():
    phrases = count_phrases(["a", "A", "a", "b"], one_word_texts(np.array([1, 1, 0, 0]) > 0))
    assert (phrases.counts("a"), phrases.counts("b")) == ((2, 3), (0, 0))


def test_an_overconfident_encoder_is_calibrated_as_scikit_learn_would():
    chance = np.random.default_rng(0)
    logits = chance.normal(0, 3, 4000)
    right = chance.random(4000) < 1 / (1 + np.exp(1 - logits / 3))
    spans, columns = (
        np.arange(4000)[:, None] * [1, 1, 0] + [0, 1, 0],
        {"bias": np.ones(4000), "chain": logits},
    )
    weights = Examples(spans, columns, one_word_texts(right)).fit()
    plain = LogisticRegression(C=1e6).fit(logits[:, None], right)
    assert [*weights.values()] == pytest.approx([plain.intercept_[0], plain.coef_[0, 0]], abs=0.01)
    before, after = (Scorer(own, 0.5).scores(columns) for own in ({"chain": 1}, weights))
    assert calibration_error(after, right) < 0.03 < 0.15 < calibration_error(before, right)
    assert calibration_error(np.array([0.11, 0.19, 0.9]), np.array([0, 1, 0]) > 0) == pytest.approx(1.6 / 3)


def test_the_better_of_two_overlapping_spans_stays():
    spans = np.array([[0, 2, 0], [1, 3, 0], [2, 4, 0], [3, 4, 0], [5, 6, 0]])
    assert apart(spans, np.array([0.5, 0.6, 0.4, 0.3, 0.1]), 0.2).tolist() == [1, 3]


def test_the_rankers_gradient_is_that_of_its_loss():
    chance, count = np.random.default_rng(0), len(ranking.DEFAULTS)
    given = chance.normal(size=(6, 3, count)) / 9, np.tri(6, 3, dtype=bool), np.eye(6, 3, dtype=bool)
    weights = chance.normal(size=count + (count + 1) * 12)
    numeric = optimize.approx_fprime(weights, lambda own: ranking.loss_and_gradient(own, *given)[0], 1e-6)
    np.testing.assert_allclose(ranking.loss_and_gradient(weights, *given)[1], numeric, atol=1e-4)


def test_markup_and_addresses_keep_their_places_when_lists_of_links_are_left_out(tmp_path):
    (tmp_path / "a.md").write_text(
        "[x](/x) `no`\n\n- one `two` three four five [six](/6)\n\n  [y](/y)\n\n*a* b c d e"
    )
    [(document, _)] = Reader(True).read(tmp_path)
    assert [document.text[slice(*own)] for own in document.page.code] == ["two"]
    assert document.page.addresses == ["/6"]
