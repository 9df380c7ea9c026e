"""No row is scored that the model, or one before it, has trained on."""

import json
import random
import shutil

import pytest
from support.commands import command, write_csv, write_jsonl
from support.tables import prepare
from support.toy import summary

import stoker
from stoker import InputError
from stoker.kit.launch import Launch
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.prepare import prepare_all
from stoker.recipes.decide.data.schema import stored_examples
from stoker.recipes.decide.data.splits.origin import origins
from stoker.recipes.decide.data.tasks import read_tasks
from stoker.recipes.decide.data.teacher import Teacher
from stoker.report.scores import format_scores

HEADER = ["a", "b", "secret", "label"]


def noise(count, seed=0):
    chance = random.Random(seed)
    return [[*(round(chance.gauss(0, 1), 3) for _ in "abc"), chance.choice("xy")] for _ in range(count)]


def states(prepared, split):
    return [(e.text, *e.numbers, *e.categories) for e in stored_examples(prepared.splits[split])]


def prepared_after(data, **settings):
    """By task, as a run with these settings would have them."""
    config = Config(**settings)
    specs, device = read_tasks(data, config), stoker.Device.of(stoker.Runtime(precision="fp32"))
    teachers = {name: spec.teacher and Teacher(spec.teacher, name, device) for name, spec in specs.items()}
    return prepare_all(
        specs, teachers, origins(Launch("decide", data, data.with_suffix(".run")), config, specs)
    )


def train(data, run, *flags):
    command("train", "decide", data, "--steps", 2, *flags, "--out", run)
    return run


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A run that ignores a column, and the values of `a` in its training rows."""
    folder = tmp_path_factory.mktemp("parent")
    data = write_csv(folder / "a.csv", HEADER, noise(300))
    trained = {state[1:3] for state in states(prepare(data, Config(ignore=("secret",))), "train")}
    return train(data, folder / "run", "--ignore", "secret"), trained


def test_the_split_follows_neither_the_order_of_rows_and_columns_nor_the_format(tmp_path):
    rows = noise(200)
    first = prepare(write_csv(tmp_path / "a.csv", HEADER, rows), Config())
    records = [dict(reversed(list(zip(HEADER, row, strict=True)))) for row in reversed(rows + noise(5, 1))]
    second = prepare(write_jsonl(tmp_path / "a.jsonl", records), Config())
    assert {frozenset(s) for s in states(first, "val")} <= {frozenset(s) for s in states(second, "val")}


@pytest.mark.parametrize("settings", [{}, {"numeric": ("secret",)}, {"ignore": ("b",)}, {"group": "b"}])
@pytest.mark.parametrize("bare", [False, True])
def test_after_init_no_row_is_held_out_that_the_parent_trained_on(parent, tmp_path, settings, bare):
    run, trained = parent
    init = shutil.copytree(run / "model", tmp_path / "model") if bare else run
    data = write_csv(tmp_path / "a.csv", HEADER, rows := noise(25, 1) + noise(300))
    [child] = prepared_after(data, init=init, **settings).values()
    assert ("secret" in child.schema.columns) == ("numeric" in settings)
    held = {state[1] for state in states(child, "val")}
    assert len(held) >= 15
    assert held <= {row[0] for row in rows if tuple(row[:2]) not in trained}


def test_a_grandchild_remembers_the_ignored_column_and_resumes_without_its_parent(parent, tmp_path):
    data = write_csv(tmp_path / "a.csv", HEADER, noise(300) + noise(25, 1))
    init = shutil.copytree(parent[0], tmp_path / "parent")
    flags = ["--steps", 3, "--init", init, "--out", tmp_path / "child"]
    command("train", "decide", data, *flags, "--stop-after", "1steps", code=75)
    shutil.rmtree(init)
    assert prepared_after(data, init=tmp_path / "child")["main"].schema.columns == ["a", "b"]
    command("resume", tmp_path / "child")
    assert stoker.load(tmp_path / "child").predict([{"a": 0, "b": 1}])


def test_rows_that_the_parent_trained_on_are_left_out_of_given_files_or_refused(parent, tmp_path):
    run, trained = parent
    old = [row for row in noise(300) if tuple(row[:2]) in trained]
    data, test = (write_csv(tmp_path / n, HEADER, r) for n, r in [("a.csv", noise(99, 2)), ("b.csv", old)])
    for origin in ("init", "teacher"):
        with pytest.raises(InputError, match="trained on all these rows"):
            prepared_after(data, test=test, **{origin: run})
    mixed = write_csv(tmp_path / "c.csv", HEADER, old[:50] + noise(30, 3))
    assert prepared_after(data, init=run, test=mixed)["main"].size("test") == 30
    with pytest.raises(InputError, match="Pass --val"):
        prepared_after(test, init=run)
    other = write_csv(tmp_path / "d.csv", ["c", "d", "e", "label"], noise(99, 4))
    with pytest.raises(InputError, match="--new-data"):
        prepared_after(other, init=run)
    assert prepared_after(other, init=run, new_data=True)["main"].size("val")


def test_evaluate_leaves_out_trained_rows_and_counts_unknown_answers_as_wrong(parent, tmp_path):
    run, trained = parent

    def scores(rows, *flags, code=0):
        done = command(
            "evaluate", run, write_csv(tmp_path / "a.csv", HEADER, rows), "--json", *flags, code=code
        )
        return json.loads(done.out) if done.out else done.err

    assert scores(noise(300))["metrics"] == pytest.approx(summary(run)["metrics"])
    old = [[*row[:3], "x"] for row in noise(300) if tuple(row[:2]) in trained]
    assert "--all-rows" in scores(old, code=2)
    assert scores(old, "--all-rows")["scored_on"]["rows"] == len(old)
    known, more = scores(noise(40, 5)), scores(noise(40, 5) + [[*row[:3], "z"] for row in noise(60, 6)])
    assert more["metrics"]["accuracy"] == pytest.approx(0.4 * known["metrics"]["accuracy"])
    assert more["intervals"]["accuracy"][1] < 0.5


def test_test_rows_with_an_unknown_answer_are_wrong_for_the_model_and_its_baseline(tmp_path):
    def rows(seed):
        return [[*row[:3], "xy"[row[0] > 0]] for row in noise(150, seed)]

    test = write_csv(tmp_path / "b.csv", HEADER, rows(1)[:40] + [[*row[:3], "z"] for row in rows(2)[:60]])
    found = summary(train(write_csv(tmp_path / "a.csv", HEADER, rows(0)), tmp_path / "run", "--test", test))
    assert (found["scored_on"]["rows"], found["scored_on"]["unknown_answers"]) == (100, 60)
    assert "60 of these rows have an answer that the model cannot give" in format_scores(found)
    assert 0.35 < found["baselines"]["gradient boosting"]["accuracy"] <= 0.4
    assert max(part["accuracy"] for part in [found["metrics"], *found["variants"].values()]) <= 0.4
    assert found["gain"] == pytest.approx(
        found["metrics"]["accuracy"] - found["baselines"]["gradient boosting"]["accuracy"]
    )


def test_a_student_is_validated_on_rows_that_its_teacher_did_not_train_on(parent, tmp_path):
    [student] = prepared_after(write_csv(tmp_path / "a.csv", HEADER, noise(300)), teacher=parent[0]).values()
    assert not {state[1:3] for state in states(student, "val")} & parent[1]


def test_no_task_trains_on_rows_that_another_scores(tmp_path):
    write_csv(tmp_path / "a.csv", HEADER, noise(200))
    (tmp_path / "t.toml").write_text("[tasks.one]\ndata='a.csv'\n[tasks.two]\ndata='a.csv'\nignore='secret'")
    tasks = prepared_after(tmp_path / "t.toml").values()
    train, val = ({s[1:3] for task in tasks for s in states(task, split)} for split in ("train", "val"))
    assert (len(train | val), train & val) == (200, set())


@pytest.mark.parametrize("copied", [30, 150])
def test_copies_of_val_and_test_rows_are_never_both_trained_on_and_scored(tmp_path, copied):
    rows = [[f"text number {n} of many", "xy"[n % 2]] for n in range(260)]
    respelt = [[text.upper() + " ", "x"] for text, _ in rows]
    parts = {"a": rows[:200], "val": respelt[:copied] + respelt[255:], "test": respelt[150:]}
    data, val, test = (write_csv(tmp_path / f"{n}.csv", ["text", "label"], part) for n, part in parts.items())
    prepared = prepare(data, Config(val=val, test=test))
    found = [{text.lower() for [text] in states(prepared, split)} for split in ("train", "val", "test")]
    assert sum(map(len, found)) == len(set().union(*found))
    assert (len(found[0]) >= 120, len(found[2])) == (True, 110)
    with pytest.raises(InputError, match="every row is also in"):
        prepare(data, Config(test=data))


RECORDS = {
    "numbers": lambda chance: [round(chance.gauss(0, 1), 2) for _ in range(3)],
    "one number": lambda chance: [round(chance.gauss(0, 1), 4)],
    "categories": lambda chance: chance.choices("abcde", k=6),
    "texts": lambda chance: [" ".join(chance.choices(["my", "card", "pin", "is", "late", "why"], k=9))],
}


@pytest.mark.parametrize("record", RECORDS)
@pytest.mark.parametrize(
    ("rare", "other", "numbered"), [(10, 1, False), (40, 1, True), (7, 7, True), ("drawn", 1, False)]
)
def test_oversampled_records_stay_on_one_side(tmp_path, record, rare, other, numbered):
    chance = random.Random(0)
    rows = [[*RECORDS[record](chance), "rare" if n < 30 else "usual"] for n in range(150)]
    rows = (chance.choices(rows[:30], k=300) if rare == "drawn" else rows[:30] * rare) + rows[30:] * other
    chance.shuffle(rows)
    rows = [[n] * numbered + row for n, row in enumerate(rows)]
    chance.shuffle(rows)
    header = [f"c{column}" for column in range(len(rows[0]) - 1)]
    prepared = prepare(write_csv(tmp_path / "a.csv", [*header, "label"], rows), Config())
    assert len(prepared.schema.columns) == len(header) - numbered
    assert not set(states(prepared, "train")) & set(states(prepared, "val"))


def test_copies_in_a_table_of_few_states_stay_together_too(tmp_path):
    chance = random.Random(0)
    rows = [[*chance.choices("abcd", k=3), chance.choice("xy")] for _ in range(200)] * 10
    prepared = prepare(write_csv(tmp_path / "a.csv", ["a", "b", "c", "label"], rows), Config())
    held = [(*e.categories, *e.answers) for e in stored_examples(prepared.splits["val"])]
    assert {held.count(record) % 10 for record in held} == {0}


STATES = {
    "categories": lambda chance, n: [chance.choice("abc"), chance.choice("xy")],
    "in turn": lambda chance, n: ["abc"[n % 3], "wxyz"[n % 4]],
    "cities and their countries": lambda chance, n: [
        f"in{(c := chance.randrange(12))}",
        "abcd"[c % 4],
        n % 2,
    ],
    "phrases and their topics": lambda chance, n: [
        f"see to {(c := chance.randrange(30))} things",
        "abc"[c % 3],
    ],
    "small numbers": lambda chance, n: [chance.randrange(5), chance.randrange(6)],
    "one number": lambda chance, n: [chance.randrange(30)],
    "phrases": lambda chance, n: [f"please see to {'very ' * chance.randrange(25)}urgent matters"],
}


@pytest.mark.parametrize("state", STATES)
def test_states_that_really_recur_are_trained_on_and_scored(tmp_path, state):
    def table(name, count):
        chance = random.Random(count)
        rows = [STATES[state](chance, n) for n in range(count)]
        header = [f"c{column}" for column in range(len(rows[0]))]
        return write_csv(
            tmp_path / name, [*header, "label"], [[*r, random.Random(str(r)).random() < 0.5] for r in rows]
        )

    alone = prepare(table("a.csv", 600), Config())
    assert set(states(alone, "val")) <= set(states(alone, "train"))
    assert 40 <= alone.size("val") <= 80
    given = prepare(tmp_path / "a.csv", Config(val=table("b.csv", 100), test=table("c.csv", 200)))
    assert [given.size(split) for split in ("train", "val", "test")] == [600, 100, 200]


def test_a_common_short_text_recurs_among_others_that_do_not(tmp_path):
    rows = [["yes", "agree"]] * 200 + [
        [f"that is how I see point {n}", ["agree", "no"][n % 2]] for n in range(99)
    ]
    test = write_csv(tmp_path / "b.csv", ["text", "label"], rows[195:205])
    prepared = prepare(write_csv(tmp_path / "a.csv", ["text", "label"], rows), Config(test=test))
    assert set(states(prepared, "train")) & set(states(prepared, "test")) == {("yes",)}
    told = prepare(tmp_path / "a.csv", Config(repeats="copies"))
    assert not set(states(told, "train")) & set(states(told, "val"))
