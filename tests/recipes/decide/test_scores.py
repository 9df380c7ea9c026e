import numpy as np
import pytest
import scipy.special
import scipy.stats
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_union
from support.scores import draw, hard, scores, soft

from stoker.recipes.decide.data.lexicon import Lexicon
from stoker.recipes.decide.evaluation import metrics
from stoker.recipes.decide.model.calibration import Calibration, calibrate, fit_calibration, isotonic
from stoker.recipes.decide.model.policy import f1_threshold


@pytest.mark.parametrize("choices", [2, 7])
def test_scores_agree_with_scikit_learn_also_at_a_confidence_of_exactly_one(choices):
    logits, labels = draw(500, choices)
    p = scipy.special.softmax(1.5 * logits, axis=1)
    p[:60] = np.eye(choices)[logits[:60].argmax(axis=1)]
    confidence, right = p.max(axis=1), p.argmax(axis=1) == labels
    assert not right[:60].all()
    observed, stated = calibration_curve(right, confidence, n_bins=15)
    counts = np.histogram(confidence, np.linspace(0, 1, 16))[0]
    assert metrics.score(p, hard(labels, choices)) == pytest.approx(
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
    assert verdict in comparison.text
    plain = scipy.stats.ttest_rel(*pairs.T.astype(float)).confidence_interval()
    assert comparison.interval == pytest.approx(list(plain), abs=5e-4)


def test_calibration_recovers_a_known_temperature_and_blend():
    logits, labels = draw(20_000)
    assert calibrate(scores(3 * logits), hard(labels)).temperature == pytest.approx(3, rel=0.03)
    noise = draw(20_000, seed=1)[0]
    blend = fit_calibration(scores(logits + noise, logits - 3 * noise), hard(labels))
    assert (blend.temperature, blend.lexical_share) == pytest.approx((1, 0.25), abs=0.03)


def test_a_few_rows_without_an_error_do_not_make_the_model_certain():
    assert fit_calibration(scores(np.eye(3)), hard(np.arange(3), 3)).temperature > 0.3


def test_isotonic_calibration_mends_overconfidence():
    logits, labels = draw(8000)
    p = metrics.softmax(3 * logits)
    mended = isotonic(p[:4000], hard(labels[:4000]), p[4000:])
    assert metrics.score(mended, hard(labels[4000:]))["ece"] < metrics.score(p, hard(labels))["ece"] / 4


def test_votes_score_as_their_voters_would_one_by_one():
    chance = np.random.default_rng(0)
    p, votes = chance.dirichlet(np.ones(4), 200), chance.multinomial(10, chance.dirichlet(np.ones(4), 200))
    voters = np.repeat(np.tile(np.arange(4), 200), votes.ravel())
    together, apart = metrics.score(p, soft(votes / 10)), metrics.score(p.repeat(10, axis=0), hard(voters, 4))
    assert together["nll"] == pytest.approx(reference.log_loss(voters, p.repeat(10, axis=0)))
    assert together["ece"] == pytest.approx(apart["ece"])


def test_any_answer_of_a_set_is_right_and_its_loss_is_the_whole_sets():
    p, listed = np.array([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]]), np.array([[True, True, False]] * 2)
    found = metrics.score(p, metrics.Answers(listed / 2, listed, np.ones(2, bool)))
    assert (found["accuracy"], found["nll"]) == pytest.approx((0.5, -np.log([0.8, 0.3]).mean()))


def test_scores_of_several_answers_agree_with_scikit_learn():
    chance = np.random.default_rng(0)
    p = chance.random((300, 4))
    true, picked = chance.random(p.shape) < p, p > [0.3, 0.5, 0.7, 2]
    found = metrics.score_several(p, picked, np.ones(p.shape, bool), soft(true * 1.0))
    assert [found[name] for name in ("macro_f1", "micro_f1", "accuracy", "nll", "brier")] == pytest.approx(
        [
            reference.f1_score(true, picked, average="macro"),
            reference.f1_score(true, picked, average="micro"),
            reference.accuracy_score(true, picked),
            reference.log_loss(true.ravel(), p.ravel()),
            reference.brier_score_loss(true.ravel(), p.ravel()),
        ]
    )


def test_a_tuned_threshold_comes_near_the_best_f1_on_other_rows():
    chance = np.random.default_rng(0)
    p = chance.beta(1, 6, 40_000)
    true = chance.random(len(p)) < p
    best = max(reference.f1_score(true, p >= threshold) for threshold in np.linspace(0.05, 0.5, 10))
    tuned = reference.f1_score(true, p >= f1_threshold(p[:500], true[:500]))
    assert best - 0.01 < tuned > 2 * reference.f1_score(true, p >= 0.5)


def test_calibration_follows_soft_labels_and_several_answers():
    logits = draw(3000)[0]
    votes = soft(scipy.special.softmax(logits, axis=1))
    assert calibrate(scores(2 * logits), votes).temperature == pytest.approx(2, rel=0.01)
    found = calibrate(scores(2 * logits + 2, kind="several"), soft(scipy.special.expit(logits)))
    assert (found.temperature, found.shift) == pytest.approx((2, -1), rel=0.01)


def test_a_temperature_is_mostly_dropped_where_the_scores_are_calibrated_already():
    drawn = [draw(200, seed=seed) for seed in range(20)]
    kept = [calibrate(scores(logits), hard(labels)).temperature != 1 for logits, labels in drawn]
    assert sum(kept) <= 6
    assert all(fit_calibration(scores(logits), hard(labels)).temperature != 1 for logits, labels in drawn)


@pytest.mark.parametrize("kind", ["one", "several"])
def test_no_probability_is_0_or_1_even_in_float32(kind):
    p = Calibration(temperature=0.02).probabilities(scores(np.array([[900.0, -900, -900]]), kind=kind))
    assert 0 < p.astype(np.float32).min() < p.astype(np.float32).max() < 1
    assert kind == "several" or p.sum() == pytest.approx(1, abs=1e-12)


def test_the_probability_of_a_withheld_choice_goes_to_none_of_these():
    logits, offered = np.log([[0.7, 0.15, 0.1, 0.05]]), np.array([[False, True, True, True]])
    p = Calibration().probabilities(scores(logits, none="none", offered=offered))
    assert p[0] == pytest.approx([0, 0.15, 0.1, 0.75], abs=1e-5)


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


def test_verdicts_on_losses_and_on_sets_favour_the_better_model():
    chance = np.random.default_rng(0)
    losses = chance.random(200)
    worse = losses + chance.normal(0.1, 0.1, 200)
    comparison = metrics.compare_losses(losses, worse, "it")
    assert comparison.interval == pytest.approx(
        list(scipy.stats.ttest_rel(worse, losses).confidence_interval()), abs=2e-4
    )
    true = chance.random((200, 3)) < 0.4
    noisy = true ^ (chance.random(true.shape) < 0.2)
    comparison = metrics.compare_sets(noisy, true, true, "it")
    assert comparison.gain == pytest.approx(reference.f1_score(true, noisy, average="macro") - 1)
    assert "loses to" in comparison.text


def test_validation_without_errors_is_no_ground_for_sharper_probabilities():
    logits, labels = draw(2000)
    assert calibrate(scores(logits), hard(logits.argmax(axis=1))).temperature == 1
    assert calibrate(scores(logits / 2), hard(labels)).temperature == pytest.approx(0.5, rel=0.1)


def test_copies_of_rows_widen_the_interval_to_that_of_the_rows_themselves():
    right, records = np.arange(40) < 30, np.repeat(np.arange(40), 7)
    found = metrics.accuracy_interval(right[records], metrics.copies_per_row(records))
    assert found == pytest.approx(metrics.accuracy_interval(right))
