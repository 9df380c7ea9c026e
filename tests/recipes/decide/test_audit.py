import random

import numpy as np
import pytest
from support.commands import command, write_csv, write_jsonl

from benchmarks.commits.runs import DATA
from stoker.recipes.decide.audit import ranking, votes

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
WORDS = {
    "refund": "money back refund repay",
    "delivery": "parcel late courier post",
    "login": "password locked user code",
}
SWAPPED = {5, 31, 77, 120, 161}


def text(chance, *labels):
    words = [word for label in labels for word in chance.sample(WORDS[label].split(), 3)]
    return " ".join([*words, *chance.choices("please help my the today now again".split(), k=4)])


def audited(tmp_path, data, *flags):
    command("train", "decide", data, *flags, "--steps", 2, "--out", tmp_path / "run")
    return command("audit", tmp_path / "run").lines


def test_swapped_labels_come_first_with_their_lines_and_a_mended_file_is_read_anew(tmp_path):
    chance, true = random.Random(0), [*WORDS] * 60
    rows = [[f"T{row}", text(chance, label), true[row - (row in SWAPPED)]] for row, label in enumerate(true)]
    rows[0][1] += "\nin two lines"
    data = write_csv(tmp_path / "a.csv", ["id", "text", "label"], [*rows, ["T", "no label yet", ""]])
    lines = audited(tmp_path, data, "--encoder", DATA / "encoder", "--ignore", "id")
    assert len(lines) == 180 and list(lines[0])[:5] == ["file", "line", "label", "suggested", "score"]
    assert {(own["file"], own["line"], own["label"], own["suggested"], own["text"]) for own in lines[:5]} == {
        (str(data), row + 3, true[row - 1], true[row], rows[row][1]) for row in SWAPPED
    }
    assert lines[0]["score"] > 0.9 and lines[4]["score"] > 10 * lines[5]["score"]
    rows[5][2] = true[5]
    write_csv(data, ["id", "text", "label"], rows)
    again = command("audit", tmp_path / "run", "--keep", "id").lines
    assert {own["id"] for own in again[:4]} == {f"T{row}" for row in SWAPPED - {5}}
    assert "would overwrite data of the run" in command("audit", tmp_path / "run", "--out", data, code=2).err


def test_in_a_table_neither_a_copy_vouches_for_a_label_nor_is_a_lone_class_a_fault(tmp_path):
    chance = random.Random(0)
    rows = [
        [round(chance.uniform(1, 2) * (row % 2 - 0.5), 4), round(chance.random(), 4), "ab"[row % 2]]
        for row in range(200)
    ]
    rows += [[0.9, 0.5001, "a"]] * 3 + [[9.5, 0.5, "rare"]]
    lines = audited(tmp_path, write_csv(tmp_path / "a.csv", ["x", "y", "label"], rows))
    assert {own["line"] for own in lines if own["score"] > 0.5} == {202, 203, 204}


def test_with_several_answers_a_missing_one_is_suggested(tmp_path):
    chance = random.Random(0)
    true = [sorted(chance.sample([*WORDS], 1 + row % 2)) for row in range(200)]
    rows = [
        {"text": text(chance, *own), "label": own[: 1 if row == 7 else 2]} for row, own in enumerate(true)
    ]
    [first, *_] = audited(
        tmp_path, write_jsonl(tmp_path / "a.jsonl", rows), "--preset", "offline", "--kind", "several"
    )
    assert (first["line"], first["label"], first["suggested"]) == (8, true[7][:1], true[7])


def test_each_recurring_question_is_judged_by_its_own_rows(tmp_path):
    chance = random.Random(0)
    texts = [(text(chance, label), label) for label in [*WORDS] * 40]
    rows = [
        [own, f"Is it about {asked}?", "yes" if asked == label else "no"]
        for own, label in texts
        for asked in WORDS
    ]
    rows[31][2] = "no" if rows[31][2] == "yes" else "yes"
    data = write_csv(tmp_path / "a.csv", ["text", "question", "label"], rows)
    [first, *_] = audited(tmp_path, data, "--preset", "offline")
    assert (first["line"], first["question"], first["label"]) == (33, *rows[31][1:])


def test_rows_with_choices_of_their_own_are_ranked_by_the_model(tmp_path):
    rows = [{"text": f"pick w{n}", "choices": [f"w{n}", f"v{n}"], "label": f"w{n}"} for n in range(40)]
    lines = audited(tmp_path, data := write_jsonl(tmp_path / "a.jsonl", rows), "--preset", "offline")
    predicted = command("predict", tmp_path / "run", data).lines
    assert len(lines) == 40
    for own in lines:
        assert own["score"] == pytest.approx(
            predicted[own["line"] - 1]["probabilities"][own["suggested"]], abs=1e-4
        )


def test_a_model_that_is_far_better_than_the_voters_judges_in_their_place(tmp_path, monkeypatch):
    chance = random.Random(0)
    rows = [[chance.random(), chance.random(), chance.choice("ab")] for _ in range(100)]
    by_voters = audited(tmp_path, write_csv(tmp_path / "a.csv", ["x", "y", "label"], rows))
    monkeypatch.setattr(ranking, "_models_accuracy", lambda *_: 0.95)
    by_model = command("audit", tmp_path / "run")
    assert "the model judges them" in by_model.err and by_model.lines != by_voters


def test_no_file_of_a_task_is_overwritten_and_the_test_file_may_be_gone(tmp_path):
    rows = [[row % 7, row / 9, "ab"[row % 7 > 3]] for row in range(90)]
    for name, part in (("a.csv", rows[:70]), ("b.csv", rows[70:])):
        write_csv(tmp_path / name, ["x", "y", "label"], part)
    (tasks := tmp_path / "tasks.toml").write_text("[tasks.one]\ndata = 'a.csv'\ntest = 'b.csv'")
    assert len(audited(tmp_path, tasks)) == 70
    for name in ("a.csv", "b.csv"):
        assert "would overwrite" in command("audit", tmp_path / "run", "--out", tmp_path / name, code=2).err
    (tmp_path / "b.csv").unlink()
    assert len(command("audit", tmp_path / "run").lines) == 70


def test_classes_that_people_mix_up_need_less_evidence():
    labels, true = np.repeat([0, 1, 2, 1], [100, 100, 100, 30]), np.repeat([0, 1, 2, 0], [100, 100, 100, 30])
    p = np.eye(3)[true] * 0.997 + 0.001
    p, labels = np.vstack([p, [0.8, 0.1, 0.1], [0.8, 0.1, 0.1]]), np.append(labels, [1, 2])
    often, never = votes.true_classes(p, labels)[-2:, 0]
    assert often > 3 * never
