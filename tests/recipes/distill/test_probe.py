import numpy as np
import pytest
from scipy import sparse, stats
from sklearn.metrics.pairwise import paired_cosine_distances
from support.commands import write_csv

from stoker.errors import InputError
from stoker.recipes.distill.config import Evaluating
from stoker.recipes.distill.evaluation.probe import Probe, read_probe, tf_idf


def read(path, label=None, most=1000):
    notes = []
    return read_probe(path, Evaluating(label=label), most, notes.append), "\n".join(notes)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_pairs_score_as_scipy_scores_their_cosines(form):
    chance = np.random.default_rng(0)
    vectors, answers = chance.normal(size=(60, 4)), chance.integers(5, size=30)
    probe = Probe([""] * 60, answers)
    expected = stats.spearmanr(-paired_cosine_distances(vectors[:30], vectors[30:]), answers).statistic
    assert probe.score(probe.outcomes(form(vectors))) == pytest.approx(expected)


def test_labels_are_scored_on_rows_that_the_linear_model_has_not_seen():
    chance = np.random.default_rng(0)
    labels = np.arange(200) % 2
    probe, noise = Probe([""] * 200, labels), chance.normal(size=(200, 500))
    lucky, telling = probe.outcomes(noise), probe.outcomes(noise + 100 + labels[:, None])
    assert 0.35 < probe.score(lucky) < 0.65 and probe.score(telling) == 1
    intervals, verdict = probe.compare(lucky, {"worse": -telling, "TF-IDF": telling})
    exact = stats.binomtest(int(lucky.sum()), 200).proportion_ci()
    assert intervals["probe_accuracy"] == pytest.approx([exact.low, exact.high], abs=0.015)
    assert "loses to TF-IDF" in verdict.text


def test_what_is_left_out_of_a_probe_is_counted(tmp_path):
    rows = [(f"text {n}", "NA" if n < 50 else "007") for n in range(100)] + [("rare", "x"), ("", "NA")]
    path = write_csv(tmp_path / "probe.csv", ["Sentence", "Topic"], rows)
    probe, notes = read(path, "topic")
    assert dict(zip(probe.texts, probe.answers, strict=True)) == {text: a.lower() for text, a in rows[:100]}
    assert "1 rows lack a text" in notes and "1 rows of labels with under 5 rows" in notes
    probe, notes = read(path, "topic", most=40)
    assert "40 of the 101 rows" in notes and 12 < sum(probe.answers == "007") < 28


def test_pairs_may_have_decimal_commas(tmp_path):
    (tmp_path / "pairs.csv").write_text(
        "text1;text2;score\n" + "".join(f"a{n};b{n};{n},5\n" for n in range(10))
    )
    probe, _ = read(tmp_path / "pairs.csv")
    assert dict(zip(probe.rows, probe.answers, strict=True)) == {
        (f"a{n}", f"b{n}"): n + 0.5 for n in range(10)
    }


def test_copies_of_a_text_do_not_teach_its_label_whatever_the_order_of_the_rows(tmp_path):
    chance = np.random.default_rng(0)
    rows = [("".join(chance.choice(list("abcdefgh"), 12)), n % 2) for n in range(100)]
    rows += [(text.upper(), label) for text, label in rows] * 4
    probe, notes = read(write_csv(tmp_path / "a.csv", ["text", "label"], rows))
    assert probe.score(probe.outcomes(tf_idf(probe.texts).transform(probe.texts))) < 0.65
    assert "100 of the 500 rows" in notes
    assert read(write_csv(tmp_path / "b.csv", ["text", "label"], rows[::-1]))[0].texts == probe.texts


def test_labels_that_differ_in_case_or_a_final_zero_are_one(tmp_path):
    rows = [(f"text {n}", ("Yes", "yes ", "1", "1.0")[n % 4]) for n in range(20)]
    assert len(set(read(write_csv(tmp_path / "a.csv", ["text", "label"], rows))[0].answers)) == 2


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("text,topic\na,b\n", 'no column "label".*--label'),
        ("review,label\na,b\n", "a probe needs text and label"),
        ("text,label\n" + "a,b\n" * 20, "two labels with 5 texts each"),
        ("text1,text2,score\na,b,1\nc,d,high\n", 'line 3: "high" is not a number'),
    ],
)
def test_a_bad_probe_is_explained(tmp_path, table, message):
    (tmp_path / "probe.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "probe.csv")
