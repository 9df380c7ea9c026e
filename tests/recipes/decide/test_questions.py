"""Kinds of question, rows that bring their own, teachers and abstention, from the file to the answer."""

import dataclasses
import json
import random

import pytest
from support.commands import command, write_csv, write_jsonl
from support.encoders import tiny_bert
from support.tables import TOPICS, WORDS, customers, prepare_task, tickets
from support.toy import summary

import stoker
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.schema import stored_examples
from stoker.recipes.decide.data.tasks import read_tasks
from stoker.recipes.decide.data.teacher import Teacher


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp("bert"), WORDS)


def train(data, *flags, steps=150):
    run = data.with_suffix(".run")
    command("train", "decide", data, "--steps", steps, "--lr", 0.01, *flags, "--out", run)
    return stoker.load(run), summary(run)


def test_votes_on_a_score_give_their_shares_and_its_expected_level(tmp_path):
    votes = {"red": [6, 3, 1], "green": [1, 8, 1], "blue": [0, 2, 8]}
    rows = [[colour, n % 7, *counts] for n in range(50) for colour, counts in votes.items()]
    table = write_csv(tmp_path / "a.csv", ["colour", "size", "n_1", "n_2", "n_5"], rows)
    model, found = train(table, "--votes", "n_*", "--kind", "score", "--score-regression", 0.5)
    [answer] = model.predict([{"colour": "red", "size": 3}])
    assert answer["probabilities"] == pytest.approx({"1": 0.6, "2": 0.3, "5": 0.1}, abs=0.04)
    assert answer["expected_level"] == pytest.approx(
        sum(int(k) * p for k, p in answer["probabilities"].items())
    )
    assert found["metrics"]["mae"] < 0.1
    assert "nats" in found["verdict"]
    with pytest.raises(stoker.InputError, match='the choice "3" was not seen'):
        model.predict([{"colour": "red", "size": 3}], ["1", "3"])


def test_several_answers_are_selected_by_thresholds(tmp_path, bert):
    chance = random.Random(0)
    picks = [chance.sample(list(TOPICS), chance.randint(0, 3)) for _ in range(400)]
    rows = [[" ".join(["help", *(chance.choice(TOPICS[t]) for t in p)]), ",".join(p)] for p in picks]
    table = write_csv(tmp_path / "a.csv", ["text", "label"], rows)
    model, found = train(table, "--kind", "several", "--encoder", bert, "--freeze-encoder", steps=400)
    assert found["metrics"]["macro_f1"] > 0.95
    assert "macro F1" in found["verdict"]
    answers = model.predict(["help card pin", "help"])
    assert [sorted(answer["selected"]) for answer in answers] == [["007", "card_arrival"], []]


def test_each_row_may_ask_its_own_question(tmp_path):
    rows = [
        {"question": question, "size": n, "label": answer}
        for n in range(1, 101)
        for question, answer in (("Is it large?", n > 50), ("Is it small?", n <= 20))
    ]
    model, found = train(write_jsonl(tmp_path / "a.jsonl", rows), "--kind", "yes-no", steps=300)
    assert found["metrics"]["auroc"] > 0.95
    states = [{"size": 5}, {"size": 90}, {"size": 90, "question": "is it small"}]
    assert [a["choice"] for a in model.predict(states, question="Is it large?")] == ["no", "yes", "no"]
    with pytest.raises(stoker.InputError, match='row 1: the question "Is it red'):
        model.predict(states, question="Is it red?")
    with pytest.raises(stoker.InputError, match='every training row had a "question"'):
        model.predict(states)


def test_choices_that_differ_from_row_to_row_are_learnt_by_their_text(tmp_path, bert):
    chance, rows = random.Random(0), []
    for _ in range(500):
        topics = chance.sample(list(TOPICS), chance.randint(2, 3))
        letters = chance.sample("ABC", len(topics))
        choices = {letter: chance.choice(TOPICS[t][2:]) for letter, t in zip(letters, topics, strict=True)}
        text = f"{chance.choice(WORDS[:8])} {chance.choice(TOPICS[topics[0]][:2])} please"
        rows.append({"text": text, "choices": choices, "label": letters[0]})
    model, found = train(
        write_jsonl(tmp_path / "a.jsonl", rows), "--encoder", bert, "--encoder-lr", 3e-3, steps=120
    )
    assert found["metrics"]["accuracy"] > 0.9
    [answer] = model.predict(["my pin please"], {"X": "delivery", "Y": "secret"})
    assert (answer["choice"], answer["unseen_choices"]) == ("Y", ["X", "Y"])
    with pytest.raises(stoker.InputError, match="no choices of its own"):
        model.predict(["my pin please"])


@pytest.fixture(scope="module")
def careful(tmp_path_factory, bert):
    folder = tmp_path_factory.mktemp("careful")
    for name, count in (("a", 500), ("val", 400), ("test", 100)):
        tickets(folder / f"{name}.csv", count, seed=count)
    with (folder / "test.csv").open("a") as file:
        file.write("refund my money,weather\nwhy today,mood\n")
    flags = [
        "--val",
        folder / "val.csv",
        "--test",
        folder / "test.csv",
        "--encoder",
        bert,
        "--freeze-encoder",
    ]
    return folder, *train(folder / "a.csv", *flags, "--none", "other", "--max-error", 0.02, steps=300)


def test_with_only_wrong_choices_on_offer_the_answer_is_none_of_these(careful):
    _, model, found = careful
    right, wrong = (
        model.predict(["refund my money"], offers)[0] for offers in (None, ["007", "card_arrival"])
    )
    assert (right["choice"], right["abstain"]) == ("NA", False)
    assert (wrong["choice"], wrong["abstain"], len(wrong["probabilities"])) == ("other", True, 3)
    ours, plain = found["tables"]["with only wrong choices on offer"].values()
    assert ours["confident_error_rate"] < 0.02
    assert (ours["none_recall"], plain["none_recall"]) == (pytest.approx(1, abs=0.05), 0)


def test_the_bound_is_reported_as_predict_applies_it_and_can_be_changed_later(careful):
    folder, _, found = careful
    answers = command("predict", folder / "a.run", folder / "test.csv").lines
    labels = [line.rpartition(",")[2] for line in (folder / "test.csv").read_text().splitlines()[1:]]
    wrong = [
        answer["choice"] != label
        for answer, label in zip(answers, labels, strict=True)
        if not answer["abstain"]
    ]
    assert found["abstention"]["coverage"] == pytest.approx(len(wrong) / len(labels))
    assert 0 < found["abstention"]["error_rate"] == pytest.approx(sum(wrong) / len(wrong))
    strict = command("predict", folder / "a.run", folder / "test.csv", "--max-error", 0.0001)
    assert all(answer["abstain"] for answer in strict.lines)
    assert "abstains on every row" in strict.err
    scored = json.loads(command("evaluate", folder / "a.run", folder / "test.csv", "--json").out)
    assert scored["abstention"] == found["abstention"]


def test_what_training_never_saw_is_flagged_measured_and_outside_the_bound(careful):
    _, model, found = careful
    [choice] = model.predict(["refund my money"], ["NA", "weather"])
    [question] = model.predict(["refund my money"], question="Is it urgent?")
    assert (choice["unseen_choices"], choice["abstain"]) == (["weather"], True)
    assert (question["unseen_question"], question["abstain"]) == (True, True)
    rows = {name: line["rows"] for name, line in found["tables"]["rows by their choices"].items()}
    assert rows == {
        "all seen in training": 100,
        "seen answer, among all": 100,
        "unseen answer, among all": 2,
        "unseen answer, among the unseen": 2,
    }


def test_a_student_learns_from_its_teacher_over_rows_without_answers(tmp_path):
    teacher, _ = train(customers(tmp_path / "teacher.csv", 500), steps=250)
    lines = customers(tmp_path / "all.csv", 600, seed=1).read_text().splitlines()
    (tmp_path / "more.csv").write_text("\n".join(line.rpartition(",")[0] for line in lines))
    test = customers(tmp_path / "test.csv", 200, seed=2)
    flags = ["--teacher", tmp_path / "teacher.run", "--test", test]
    few, _ = train(
        customers(tmp_path / "few.csv", 12), *flags, "--unlabelled", tmp_path / "more.csv", steps=250
    )
    none, found = train(tmp_path / "more.csv", *flags, "--max-error", 0.2, steps=250)
    assert found["abstention"]["coverage"] == 0  # the teacher's answers are no evidence
    assert found["metrics"]["accuracy"] > 0.95
    rows = [{"income": income, "plan": plan} for income in (None, 2000, 8000) for plan in ("basic", "gold")]
    for student in (few, none):
        for ours, theirs in zip(student.predict(rows), teacher.predict(rows), strict=True):
            assert ours["probabilities"] == pytest.approx(theirs["probabilities"], abs=0.05)


def test_a_student_reads_answers_as_its_teacher_did_and_never_trains_on_a_validation_state(tmp_path):
    (tmp_path / "names.txt").write_text("small\nlarge\n")
    rows = [[n * 37 % 101, int(n * 37 % 101 > 50)] for n in range(100)]
    table = write_csv(tmp_path / "a.csv", ["size", "kind"], rows)
    train(table, "--label", "kind", "--choices", tmp_path / "names.txt", steps=2)
    teacher = Teacher(table.with_suffix(".run"), "main", stoker.Device.of(stoker.Runtime(precision="fp32")))
    [spec] = read_tasks(table, Config(teacher=table.with_suffix(".run"), unlabelled=table)).values()
    prepared = prepare_task(spec, teacher)
    assert (prepared.schema.columns, prepared.schema.choices) == (["size"], ["small", "large"])
    seen, held = ([e.numbers[0] for e in stored_examples(prepared.splits[name])] for name in ("train", "val"))
    assert (len(seen), set(seen) & set(held)) == (2 * (100 - len(held)), set())
    with pytest.raises(stoker.InputError, match='no column "knid"'):
        prepare_task(dataclasses.replace(spec, label="knid"), teacher)
