"""Which columns are inputs, and what their cells mean."""

import datetime
import itertools
import random

import pytest
from support.commands import write_csv
from support.tables import prepare

from stoker import InputError
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.schema import stored_examples


def prepared_with(tmp_path, name, cell, **settings):
    """A table sorted by its answer, with a column of noise and `cell(row, answer, chance)`."""
    chance, answers = random.Random(0), ["churned"] * 40 + ["moved"] * 30 + ["stayed"] * 50
    rows = [[round(chance.random(), 3), cell(n, a, chance), a] for n, a in enumerate(answers)]
    return prepare(write_csv(tmp_path / "a.csv", ["noise", name, "label"], rows), Config(**settings))


GIVEAWAYS = {
    "outcome": lambda n, answer, chance: "cms".index(answer[0]),
    "result": lambda n, answer, chance: "" if n % 7 == 0 else "cms".index(answer[0]),
    "team": lambda n, answer, chance: answer[::-1].upper() if n % 2 else answer[::-1],
    "is_churned": lambda n, answer, chance: answer == "churned",
    "label_before": lambda n, answer, chance: "" if n % 7 == 0 else "moved" if n == 1 else answer,
    "pos": lambda n, answer, chance: 5000 - 3 * n,
    "with_holes": lambda n, answer, chance: 3 * n + chance.randrange(3),
    "ticket_no": lambda n, answer, chance: 1000 * n + chance.randrange(900),
    "seen": lambda n, answer, chance: 1.7e9 + 100 * n + 90 * chance.random(),
    "opened": lambda n, answer, chance: datetime.datetime(2024, 1, 1) + datetime.timedelta(hours=7 * n),
    "code": lambda n, answer, chance: f"T-{n:04}",
    "title": lambda n, answer, chance: f"Order {n}",
}


@pytest.mark.parametrize("name", GIVEAWAYS)
def test_a_column_that_gives_the_answer_away_is_left_out_unless_it_is_named(tmp_path, name):
    assert prepared_with(tmp_path, name, GIVEAWAYS[name]).schema.columns == ["noise"]
    assert prepared_with(tmp_path, name, GIVEAWAYS[name], categorical=(name,)).schema.categorical == [name]


HONEST = {
    "score": lambda n, answer, chance: round(n + chance.random(), 2),
    "weight": lambda n, answer, chance: 1000 * "cms".index(answer[0]) + chance.randrange(900),
    "plan": lambda n, answer, chance: answer[0] + chance.choice("ab"),
    "region": lambda n, answer, chance: (
        "north" if n == 60 else {"c": "north", "m": "east", "s": "west"}[answer[0]]
    ),
    "version": lambda n, answer, chance: f"1.{chance.randint(1, 3)}.1{n % 2}",
    "has_fur": lambda n, answer, chance: answer == "moved",
}


@pytest.mark.parametrize("name", HONEST)
def test_a_strong_feature_is_kept(tmp_path, name):
    assert name in prepared_with(tmp_path, name, HONEST[name]).schema.columns


@pytest.mark.parametrize("rows", [100, 1500])
@pytest.mark.parametrize("by_answer", [False, True])
def test_measurements_that_fill_their_range_are_no_identifiers(tmp_path, rows, by_answer):
    chance, ranges = random.Random(0), {"age": range(18, 80), "hour": range(24), "n": range(30)}
    table = [[*map(chance.choice, ranges.values()), chance.choice("ab")] for _ in range(rows)]
    table = sorted(table, key=lambda row: row[-1]) if by_answer else table
    assert prepare(write_csv(tmp_path / "a.csv", [*ranges, "label"], table), Config()).schema.columns == [
        *ranges
    ]


@pytest.mark.parametrize("marked", ["abc", "bc"])
def test_the_answer_in_one_hot_columns_is_left_out(tmp_path, marked):
    rows = [[n * n % 61 / 7, *(int(a == mark) for mark in marked), a] for n, a in enumerate("abc" * 20)]
    table = write_csv(tmp_path / "a.csv", ["size", *marked, "label"], rows)
    assert prepare(table, Config()).schema.columns == ["size"]


@pytest.mark.parametrize(
    "pay", [lambda n, chance: 1000 * n + chance.randrange(900), lambda n, chance: n // 5]
)
def test_rising_whole_numbers_that_may_be_either_are_asked_about(tmp_path, pay):
    with pytest.raises(InputError, match=r'--ignore "pay".*--numeric "pay"'):
        prepared_with(tmp_path, "pay", lambda n, answer, chance: pay(n, chance))


def test_a_column_that_is_the_answer_in_all_but_a_row_or_two_is_asked_about(tmp_path):
    rows = [[n * n % 61 / 7, (n + (n == 5)) % 2, "ab"[n % 2]] for n in range(300)]
    table = write_csv(tmp_path / "a.csv", ["size", "outcome", "label"], rows)
    with pytest.raises(InputError, match=r'all but 1 of 300 rows.*--ignore "outcome"'):
        prepare(table, Config())
    assert prepare(table, Config(categorical=("outcome",))).schema.categorical == ["outcome"]


def test_among_few_states_a_column_that_decides_alone_is_asked_about(tmp_path):
    rows = [[["red", "blue"][n % 2], "SML"[n % 3], "ab"[n % 2]] for n in range(60)]
    with pytest.raises(InputError, match=r'one to one.*--categorical "colour"'):
        prepare(write_csv(tmp_path / "a.csv", ["colour", "size", "label"], rows), Config())


def test_an_identifier_is_known_though_it_was_oversampled_with_its_record(tmp_path):
    chance = random.Random(0)
    rows = [[n, chance.random(), "ab"[n >= 20]] for n in range(100)]
    table = write_csv(tmp_path / "a.csv", ["customer_id", "size", "label"], rows + rows[:20] * 4)
    assert prepare(table, Config()).schema.columns == ["size"]


def test_phrases_that_each_have_their_answer_are_read_if_there_is_nothing_else(tmp_path):
    rows = [[n, ["where is my card", "refund me"][n % 2], "ab"[n % 2]] for n in range(60)]
    assert prepare(write_csv(tmp_path / "a.csv", ["id", "text", "label"], rows), Config()).schema.text == [
        "text"
    ]


def test_short_texts_are_read(tmp_path):
    words = "refund login late parcel lost box locked invoice help now today asap".split()
    texts = list(map(" ".join, itertools.permutations(words, 2)))
    assert prepared_with(tmp_path, "note", lambda n, answer, chance: chance.choice(texts)).schema.text == [
        "note"
    ]


def test_a_few_words_among_numbers_are_gaps(tmp_path):
    def amount(n, answer, chance):
        return ["unknown", "tbd", "Unknown"][n] if n < 3 else round(chance.uniform(0, 99), 2)

    prepared = prepared_with(tmp_path, "amount", amount)
    examples = [e for split in prepared.splits.values() for e in stored_examples(split)]
    assert (prepared.schema.numeric, sum(e.numbers[1] is None for e in examples)) == (["noise", "amount"], 3)


def test_answers_that_differ_in_case_spaces_or_a_point_zero_are_one_under_the_commonest_spelling(tmp_path):
    answers = ["Billing", "billing", "billing ", "1", "1.0", "007", "7", "NA", "#N/A"]
    rows = [[f"this is text {n}", answers[n % 9]] for n in range(90)]
    test = write_csv(tmp_path / "b.csv", ["text", "label"], [["a", "BILLING"], ["b", "7.0"]])
    prepared = prepare(write_csv(tmp_path / "a.csv", ["text", "label"], rows), Config(test=test))
    assert prepared.schema.choices == ["007", "1", "7", "NA", "billing"]
    assert [e.answers for e in stored_examples(prepared.splits["test"])] == [["billing"], ["7"]]


def test_choices_of_one_row_that_differ_only_in_case_stay_two(tmp_path):
    rows = [[f"this is text {n}", *[("US|us", "US"), ("Yes|No", "yes")][n % 2]] for n in range(40)]
    prepared = prepare(write_csv(tmp_path / "a.csv", ["text", "choices", "label"], rows), Config())
    found = {(len(e.offered), e.answers[0] in e.offered) for e in stored_examples(prepared.splits["train"])}
    assert found == {(2, True)}


def test_a_heading_is_no_answer_and_hides_no_column_that_gives_the_answer_away(tmp_path):
    rows = [["ab"[n % 2], n * n % 17 / 7, n % 2] for n in range(17)] * 3
    rows = [["First quarter", "", ""], ["b", "", ""], *rows[:20], ["Second quarter", "", ""], *rows[20:]]
    train = write_csv(tmp_path / "a.csv", ["label", "size", "code"], rows)
    test = write_csv(tmp_path / "b.csv", ["label", "size"], [["Third quarter", ""], ["a", 9], ["c", 8]])
    data = prepare(train, Config(test=test))
    assert (data.schema.choices, data.schema.columns) == (["a", "b"], ["size"])
    assert data.size("train") + data.size("val") == 52
    assert [example.answers for example in data.unknown("test")] == [["c"]]


@pytest.mark.parametrize(("gaps", "needed"), [(0, ["size"]), (2, ["size"]), (6, [])])
def test_a_stray_gap_does_not_teach_the_model_to_do_without_a_column(tmp_path, gaps, needed):
    rows = [["" if n < gaps else n / 7, "xy?"[n % 3], "ab"[n % 2]] for n in range(300)]
    path = write_csv(tmp_path / "a.csv", ["size", "kind", "label"], rows)
    assert prepare(path, Config()).schema.never_blank == needed


def test_only_the_start_of_a_huge_text_is_kept(tmp_path):
    rows = [[f"text {n} " + "word " * 60_000 * (n == 0), n % 2] for n in range(30)]
    splits = prepare(write_csv(tmp_path / "a.csv", ["text", "label"], rows), Config()).splits.values()
    assert max(len(e.text) for split in splits for e in stored_examples(split)) == 100_000


def test_the_named_sheet_is_read_for_training_and_test_rows(tmp_path):
    import openpyxl

    for name, count in (("a", 40), ("b", 7)):
        book = openpyxl.Workbook()
        for title in ("old", "new"):
            sheet = book.create_sheet(title)
            for row in [["size", "label"], *([n / 7 + count, f"{title}{n % 2}"] for n in range(count))]:
                sheet.append(row)
        book.save(tmp_path / f"{name}.xlsx")
    prepared = prepare(tmp_path / "a.xlsx", Config(sheet="new", test=tmp_path / "b.xlsx"))
    assert (prepared.schema.choices, prepared.size("test")) == (["new0", "new1"], 7)
