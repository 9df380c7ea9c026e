import numpy as np
import pytest
import scipy.special
import scipy.stats
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_union

from stoker.recipes.decide import metrics
from stoker.recipes.decide.calibration import fit_calibration, isotonic
from stoker.recipes.decide.lexicon import Lexicon


def draw(rows, choices=5, seed=0):
    """Logits, and labels that really follow them."""
    chance = np.random.default_rng(seed)
    logits = 2 * chance.normal(size=(rows, choices))
    return logits, (logits + chance.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize("choices", [2, 7])
def test_scores_agree_with_scikit_learn_also_at_a_confidence_of_exactly_one(choices):
    logits, labels = draw(500, choices)
    p = scipy.special.softmax(1.5 * logits, axis=1)
    p[:60] = np.eye(choices)[logits[:60].argmax(axis=1)]
    confidence, right = p.max(axis=1), p.argmax(axis=1) == labels
    assert not right[:60].all()
    observed, stated = calibration_curve(right, confidence, n_bins=15)
    counts = np.histogram(confidence, np.linspace(0, 1, 16))[0]
    assert metrics.score(p, labels) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(labels, p.argmax(axis=1)),
            "nll": reference.log_loss(labels, p),
            "brier": reference.brier_score_loss(labels, p, scale_by_half=False),
            "ece": np.average(abs(observed - stated), weights=counts[counts > 0]),
        }
    )


@pytest.mark.parametrize("right", [0, 7, 20])
def test_the_interval_is_wilsons(right):
    expected = scipy.stats.binomtest(right, 20).proportion_ci(method="wilson")
    assert metrics.accuracy_interval(np.arange(20) < right) == pytest.approx(list(expected), abs=1e-12)


@pytest.mark.parametrize(
    ("wins", "losses", "verdict"), [(30, 5, "beats"), (5, 30, "loses to"), (12, 9, "cannot be told apart")]
)
def test_the_verdict_follows_the_paired_interval(wins, losses, verdict):
    pairs = np.array([(True, False)] * wins + [(False, True)] * losses + [(True, True)] * 900)
    comparison = metrics.compare(*pairs.T, "the baseline")
    assert verdict in comparison.verdict
    plain = scipy.stats.ttest_rel(*pairs.T.astype(float)).confidence_interval()
    assert comparison.interval == pytest.approx(list(plain), abs=5e-4)


def test_calibration_recovers_a_known_temperature_and_blend():
    logits, labels = draw(20_000)
    assert fit_calibration(3 * logits, None, labels).temperature == pytest.approx(3, rel=0.03)
    noise = draw(20_000, seed=1)[0]
    blend = fit_calibration(logits + noise, logits - 3 * noise, labels)
    assert (blend.temperature, blend.lexical_share) == pytest.approx((1, 0.25), abs=0.03)


def test_a_few_rows_without_an_error_do_not_make_the_model_certain():
    assert fit_calibration(np.eye(3), None, np.arange(3)).temperature > 0.3


def test_isotonic_calibration_mends_overconfidence():
    logits, labels = draw(8000)
    p = metrics.softmax(3 * logits)
    mended = isotonic(p[:4000], labels[:4000], p[4000:])
    assert metrics.score(mended, labels[4000:])["ece"] < metrics.score(p, labels)["ece"] / 4


def test_tfidf_agrees_with_scikit_learn():
    texts = ["My card has not come", "my CARD, my card!", "has the café refund come", "a refund", "café", ""]
    theirs = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, min_df=2),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True, min_df=2),
    ).fit_transform(texts)
    lexicon = Lexicon.fit(texts, most_terms=10_000)
    ours = np.zeros(theirs.shape)
    for row, text in enumerate(texts):
        np.put(ours[row], *lexicon.weigh(text))
    assert ours @ ours.T == pytest.approx((theirs @ theirs.T).toarray(), abs=1e-6)
