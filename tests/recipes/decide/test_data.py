import datetime

import pytest
from support.commands import write_csv
from support.tables import customers, prepare, tickets

from stoker import InputError
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.prepare import _write
from stoker.recipes.decide.data.schema import stored_examples
from stoker.recipes.decide.evaluation import baselines

COLUMNS = {
    "note": lambda n: f"the parcel number {n} came late",
    "price": lambda n: ["n/a", "#DIV/0!"][n % 2] if n % 9 == 0 else f"${n * 37 % 1000:,.2f}",
    "colour": lambda n: ["red", "Red", "blue", ""][n % 4],
    "zip": lambda n: ["02139", "10001", "94110"][n % 3],
    "order_id": lambda n: 5000 + n * 7,
    "row": lambda n: n,
    "currency": lambda n: "EUR",
    "label": lambda n: "ab"[n % 2],
}


@pytest.fixture
def mixed(tmp_path):
    return write_csv(
        tmp_path / "a.csv", COLUMNS, ([cell(n) for cell in COLUMNS.values()] for n in range(100))
    )


def test_column_kinds_are_inferred_and_shown(mixed):
    prepared = prepare(mixed, Config())
    schema = prepared.schema
    assert (schema.text, schema.numeric, schema.categorical) == (["note"], ["price"], ["colour", "zip"])
    assert (
        "Columns left out: order_id (an identifier), row (an identifier), currency (constant)"
        in prepared.notes
    )


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%B %d, %Y", "%d-%b-%y", "%Y-%m-%dT%H:%MZ"]
)
def test_dates_are_left_out_however_they_are_spelt(tmp_path, form):
    rows = [[datetime.date(2024, 1, 1 + n % 9).strftime(form), n % 7, "ab"[n % 2]] for n in range(40)]
    prepared = prepare(write_csv(tmp_path / "a.csv", ["day", "size", "label"], rows), Config())
    assert "Columns left out: day (dates)" in prepared.notes


def test_column_kinds_can_be_overridden(mixed):
    schema = prepare(mixed, Config(numeric=("ZIP", "row"), ignore=("note",), text=("colour",))).schema
    assert (schema.text, schema.numeric, schema.categorical) == (["colour"], ["price", "zip", "row"], [])


def test_held_out_rows_share_no_text_with_training_and_leave_it_every_answer(tmp_path):
    rows = [[f"text number {n % 40}", f"answer{n % 40 % 4}"] for n in range(200)]
    rows += [[f"rare text {n}", f"rare{n}"] for n in range(30)]
    splits = prepare(write_csv(tmp_path / "a.csv", ["text", "label"], rows), Config()).splits
    train, val = (list(stored_examples(splits[name])) for name in ("train", "val"))
    assert 12 <= len(val) <= 46
    assert not {e.text for e in train} & {e.text for e in val}
    assert {e.answers[0] for e in train} == {label for _, label in rows}


def test_another_file_may_respell_an_answer_but_no_guess_goes_against_the_decimal_mark(tmp_path):
    train = write_csv(
        tmp_path / "a.csv", ["size", "label"], [[f"{n * 7 % 31},5", n % 2 == 0] for n in range(40)]
    )
    (tmp_path / "b.jsonl").write_text('{"size": 2.125, "label": true}')
    [example] = stored_examples(prepare(train, Config(test=tmp_path / "b.jsonl")).splits["test"])
    assert (example.numbers, example.answers) == ([2.125], ["True"])
    with pytest.raises(InputError, match=r"could be 2\.9 or 2900"):
        prepare(train, Config(test=write_csv(tmp_path / "b.csv", ["size", "label"], [["2.900", True]])))


def test_dropped_rows_are_counted(tmp_path):
    train = tickets(tmp_path / "train.csv", 40)
    train.write_text(train.read_text() + "no answer here,\n")
    test = write_csv(tmp_path / "test.csv", ["text", "label"], [["a", "NA"], ["b", "new"]])
    notes = "\n".join(prepare(train, Config(test=test)).notes)
    assert "1 rows have no answer" in notes
    assert "1 rows have an answer never seen in training (new)" in notes


def test_a_second_launch_prepares_nothing_and_a_changed_file_is_prepared_anew(tmp_path, monkeypatch):
    builds, build = [], _write
    monkeypatch.setattr(
        "stoker.recipes.decide.data.prepare._write", lambda *arguments: builds.append(1) or build(*arguments)
    )
    first, again = (prepare(customers(tmp_path / "a.csv", 50), Config()) for _ in range(2))
    assert (len(builds), first.fingerprints) == (1, again.fingerprints)
    assert prepare(customers(tmp_path / "a.csv", 50, seed=1), Config()).fingerprints != first.fingerprints


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,labels\na,b\n", 'no column "label". Did you mean "labels"'),
        ("text,label\n", "no row with an answer"),
        ("text,label\na b c,x\nd e f,x\n", "A decision needs two"),
        ("text,label\na b c,x\nd e f,y\n", "too few distinct rows"),
        ("label\nx\ny\n", "no column to decide from"),
        ("text,choices,label\na,x|y,x\nb,x|y,z\n", 'line 3: the answer "z" is not among'),
        (
            "n,label\n" + "".join(f"{n * 7},{n % 2}\n" for n in range(99)) + "1O,1\n",
            'line 101: "1O" is not a',
        ),
    ],
)
def test_a_table_that_cannot_be_learnt_from_is_explained(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        prepare(tmp_path / "a.csv", Config())


@pytest.mark.parametrize("state", [lambda c, n: f"item{c} and thing{n}", lambda c, n: f"shelf{c}"])
def test_with_very_many_choices_the_baseline_is_the_nearest_mean(tmp_path, monkeypatch, state):
    monkeypatch.setattr(baselines, "_MOST_CHOICES", {"tfidf": 5, "boosting": 5})
    rows = [[state(n % 9, n), n * 0.37 % 1, f"answer{n % 9}"] for n in range(180)]
    named = {"text" if " " in rows[0][0] else "categorical": ("state",)}
    prepared = prepare(write_csv(tmp_path / "a.csv", ["state", "noise", "label"], rows), Config(**named))
    [(name, logits)] = baselines.baseline_logits(prepared).items()
    assert name == "centroids"
    assert (logits["val"].argmax(axis=1) == prepared.splits["val"]["answers"]).mean() > 0.8
