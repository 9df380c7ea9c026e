"""How answers, choices, questions and grids are read."""

import pytest
from support.commands import write_csv, write_jsonl
from support.tables import prepare

from stoker import InputError
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.schema import stored_examples


def read(tmp_path, cells, columns=("label",), **settings):
    """The schema and the examples of a table with these cells, which is its own validation."""
    rows = [[f"some words number {n}", *(c if isinstance(c, tuple) else [c])] for n, c in enumerate(cells)]
    path = write_csv(tmp_path / "a.csv", ["text", *columns], rows)
    prepared = prepare(path, Config(val=path, repeats="real", **settings))
    return prepared.schema, list(stored_examples(prepared.splits["train"]))


def test_a_label_may_be_a_name_a_set_or_shares(tmp_path):
    _, examples = read(tmp_path, ["a|b, c", "[x]", '["x", "y"]', '["x"]', '{"x": 3, "y": 1, "z": 0}'])
    assert [(e.answer, e.acceptable) for e in examples] == [
        ({"a|b, c": 1}, None),
        ({"[x]": 1}, None),
        (None, ["x", "y"]),
        ({"x": 1}, None),
        ({"x": 0.75, "y": 0.25}, None),
    ]


@pytest.mark.parametrize("cell", ["b|a", "b; a", "a,b", '["b", "a"]', "['a', 'b']"])
def test_several_answers_are_read_however_they_are_listed(tmp_path, cell):
    _, examples = read(tmp_path, [cell, "", "a"], kind="several")
    assert [e.answer for e in examples] == [{"a": 1, "b": 1}, {}, {"a": 1}]


def test_votes_come_from_columns_in_their_order(tmp_path):
    columns = ("votes_poor", "votes_fair", "votes_good")
    schema, examples = read(
        tmp_path, [(1, 3, ""), (0, 0, 0), (0, 0, 2)], columns, votes=("Votes_*",), kind="score"
    )
    assert (schema.choices, schema.levels) == (["poor", "fair", "good"], [0, 1, 2])
    assert [e.answer for e in examples] == [{"poor": 0.25, "fair": 0.75}, {"good": 1}]
    schema, _ = read(tmp_path, [(1, 3, 0), (0, 0, 2)], columns, votes=columns, levels=("-1", "0", "4"))
    assert (schema.kind, schema.levels) == ("score", [-1, 0, 4])


def test_numeric_levels_are_ordered_by_value(tmp_path):
    assert read(tmp_path, ["10", "9", "n/a", "-1.5"], kind="score")[0].levels == [-1.5, 9, 10]


def test_yes_and_no_have_many_spellings_and_may_be_a_probability(tmp_path):
    _, examples = read(tmp_path, ["Yes", "TRUE", "1", "n", "0.0", "0,25", "80%"], kind="yes-no")
    assert [e.answer.get("yes", 0) for e in examples] == [1, 1, 1, 0, 0, 0.25, 0.8]


def test_acceptable_answers_go_beside_a_label_or_alone(tmp_path):
    _, examples = read(tmp_path, [("a", "b|c"), ("", "a|b"), ("c", "")], ("label", "also"), acceptable="also")
    assert [(e.answer, e.acceptable) for e in examples] == [
        ({"a": 1}, ["b", "c"]),
        (None, ["a", "b"]),
        ({"c": 1}, None),
    ]


def test_a_file_of_choices_names_numbered_answers_and_describes_them(tmp_path):
    listed = write_csv(tmp_path / "c.csv", ["choice", "description"], [["joy", "being glad"], ["fear", ""]])
    schema, examples = read(tmp_path, ["1", "joy"], choices=listed)
    assert (schema.choices, schema.descriptions) == (["joy", "fear"], {"joy": "being glad"})
    assert [e.answers for e in examples] == [["fear"], ["joy"]]
    with pytest.raises(InputError, match=r"line 3: \"2\" is not among .* count from 0"):
        read(tmp_path, ["1", "2"], choices=listed)


def test_letters_whose_descriptions_vary_get_no_vector_and_common_choices_do(tmp_path):
    rows = [
        {
            "question": f"what is {n} and one",
            "choices": {"A": str(n + 1), "B": str(n), "pass": ""},
            "label": "A",
        }
        for n in range(40)
    ]
    prepared = prepare(write_jsonl(tmp_path / "a.jsonl", rows), Config())
    assert (prepared.schema.choices, prepared.schema.text) == (["pass"], ["question"])
    example = next(e for e in stored_examples(prepared.splits["train"]) if " 7 " in e.text)
    assert example.texts(prepared.schema) == ["what is 7 and one", "8", "7"]


def test_a_group_stays_on_one_side_of_the_split(tmp_path):
    rows = [[f"text of author {n % 20} number {n}", n % 20, "ab"[n % 3 > 0]] for n in range(400)]
    splits = prepare(write_csv(tmp_path / "a.csv", ["text", "by", "label"], rows), Config(group="by")).splits
    train, val = ({e.text.split()[3] for e in stored_examples(splits[name])} for name in ("train", "val"))
    assert (len(train | val), train & val) == (20, set())
    assert 1 <= len(val) <= 4


@pytest.mark.parametrize("grid", ["xo/.x", "xo\n.x", '["xo", ".x"]', '[["x", "o"], [".", "x"]]'])
def test_a_grid_is_read_however_it_is_written(tmp_path, grid):
    schema, examples = read(tmp_path, [(grid, "a"), ("oo/oo", "b")], ("board", "label"), grid="board")
    assert (schema.grid.symbols, examples[0].grid) == ([".", "o", "x"], ["x", "o", ".", "x"])


@pytest.mark.parametrize(
    ("cells", "columns", "settings", "message"),
    [
        (["good", "bad"], ["label"], {"kind": "score"}, "List them with --levels"),
        (["good", "god"], ["label"], {"levels": ("bad", "good")}, 'line 3: "god" is not among.*"good"'),
        (["yes", "maybe"], ["label"], {"kind": "yes-no"}, 'line 3: "maybe" is neither'),
        (['{"a": -1, "b": 2}'], ["label"], {}, 'line 2: "a" has -1'),
        (['{"a": "many"}'], ["label"], {}, "line 2: \"a\" has 'many'"),
        ([(1, 3)], ["v_a", "v_b"], {"votes": ("v_*",), "kind": "several"}, "a probability from 0 to 1"),
        ([(1, 3)], ["v_a", "v_b"], {"votes": ("w_*",)}, "Fix --votes"),
        (["a", "b"], ["label"], {"kind": "several", "none": "x"}, "Drop --none"),
        (["a", "b"], ["label"], {"score_regression": 1.0}, "needs --kind score"),
        ([("xo/ox", "a"), ("xo", "b")], ["g", "label"], {"grid": "g"}, "line 3: this grid is 1 by 2"),
        ([("xo/o", "a")], ["g", "label"], {"grid": "g"}, 'line 2: column "g" holds no grid'),
        ([(1, "a"), (2, "b")], ["g", "label"], {"grid": "2x2"}, "needs 4 columns"),
        ([("[1, 2", "a")], ["choices", "label"], {}, "line 2: a row offers"),
    ],
)
def test_bad_answers_and_grids_are_explained(tmp_path, cells, columns, settings, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, cells * 2, columns, **settings)


def test_lists_mappings_and_grids_are_read_as_pandas_prints_them(tmp_path):
    grid = "[['x' 'o']\n ['o' 'x']]"
    cells = [(grid, "[\"kid's\", 'toy']"), ("[['x', 'x'], ['o', 'o']]", "{'toy': 3, 'kid': 1}")]
    _, examples = read(tmp_path, cells, ("board", "label"))
    assert [(e.grid, e.answers) for e in examples] == [
        ([*"xoox"], ["kid's", "toy"]),
        ([*"xxoo"], ["toy", "kid"]),
    ]


def test_levels_match_vote_columns_by_name_before_they_rename_them(tmp_path):
    columns, cells = ("V_Good", "V_Fair", "V_Poor"), [(9, 0, 0), (0, 0, 9)]
    _, examples = read(tmp_path, cells, columns, votes=("v_*",), levels=("poor", "fair", "good"))
    assert [e.answers for e in examples] == [["good"], ["poor"]]
    with pytest.raises(InputError, match='"Fair", which is no choice'):
        read(tmp_path, cells, columns, votes=("v_*",), levels=("poor", "okay", "good"))
    assert read(tmp_path, [(1, 0), (0, 1)], ("p_0.25", "p_0.5"), votes=("p_*",), kind="score")[0].levels == [
        0.25,
        0.5,
    ]


def test_a_copy_of_the_most_voted_answer_is_left_out(tmp_path):
    cells = [(3 * (n % 2), 2, "ba"[n % 2]) for n in range(30)]
    assert read(tmp_path, cells, ("v_a", "v_b", "label_text"), votes=("v_*",))[0].columns == ["text"]


def test_other_spellings_of_a_level_or_of_none_are_one_choice(tmp_path):
    assert read(tmp_path, ["1", "1.0", "2"], kind="score")[0].choices == ["1", "2"]
    assert list(read(tmp_path, ["a", "b", "Other"], none="other")[0].label_ids) == ["a", "b", "other"]


def test_columns_called_choices_and_question_may_be_something_else(tmp_path):
    schema, examples = read(
        tmp_path,
        [("red", "Why?", "a"), ("blue", "Why?", "b")],
        ("choices", "question", "label"),
        ignore=("choices",),
    )
    assert (examples[0].offered, schema.question, schema.question_column) == (None, "Why?", "optional")


def test_a_passage_is_held_out_with_all_its_questions(tmp_path):
    rows = [
        {
            "text": f"this is a longer passage with the number {n // 4}",
            "question": f"is it {n % 4}",
            "label": n % 3,
        }
        for n in range(400)
    ]
    splits = prepare(write_jsonl(tmp_path / "a.jsonl", rows), Config()).splits
    train, val = ({e.text.split()[-1] for e in stored_examples(splits[name])} for name in ("train", "val"))
    assert 5 <= len(val) <= 20
    assert not train & val
