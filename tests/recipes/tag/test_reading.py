import json

import pyarrow
import pyarrow.parquet
import pytest

from stoker import InputError
from stoker.recipes.tag.config import Config
from stoker.recipes.tag.data import read_corpus
from stoker.recipes.tag.reading import Reader


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    documents = [document for document, _ in Reader(True, **options).read(path)]
    return [(d.text, [(d.text[start:end], label) for start, end, label in d.spans]) for d in documents]


SENTENCES = [('# " New York Paris', [("New York", "city"), ("Paris", "city")]), ("#café", [("#café", "tag")])]
CONLL = '#\tO\n"\tO\nNew\tB-city\nYork\tI-city\nParis\tB-city\n\t\n#café\tB-tag'
SPANS = [
    {"text": SENTENCES[0][0], "spans": [{"start": 13.0, "end": "18", "label": "city"}, [3, 13, "city"]]},
    {"Text": "#café", "spans": [{"start": 0, "end": 5, "labels": ["tag"], "score": 0.9, "text": "#café"}]},
]
TOKENS = [
    {"tokens": SENTENCES[0][0].split(), "ner_tags": ["O", "O", "B-city", "E-city", "S-city"]},
    {"tokens": ["#café"], "ner_tags": ["I-tag"]},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", CONLL),
        ("a.txt", CONLL.replace("\n", "\r\n").encode("utf-16")),
        (
            "eng.testa",
            "-DOCSTART- -X- O\n\n# id = 1\n" + CONLL.replace("\t\n", "\n\n").replace("\t", "  NN "),
        ),
        (
            "numbered.conll",
            "\n".join(line.strip() and f"{n}\t{line}" for n, line in enumerate(CONLL.split("\n"))),
        ),
        ("a.jsonl", "\n".join(map(json.dumps, SPANS))),
        ("a.json", json.dumps(TOKENS, indent=1)),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_every_form_of_labelled_text_reads_the_same(tmp_path, name, content):
    assert read(tmp_path / name, content) == SENTENCES


def test_numbered_tags_in_parquet_take_their_names(tmp_path):
    rows = [{"tokens": ["to", "New", "York"], "ner_tags": [0, 1, 2]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    found = read(tmp_path / "a.parquet", label_names=["O", "B-city", "I-city"])
    assert found == [("to New York", [("New York", "city")])]


def test_lists_of_links_are_left_out_and_counted(tmp_path):
    (tmp_path / "a.md").write_text("- [Home](/) | [About](/a)\n\nOne two three four five [six](/6).")
    reader = Reader(True)
    [(document, _)] = reader.read(tmp_path)
    assert (document.text, document.spans) == ("One two three four five six.", [(24, 27, "link")])
    assert "1 paragraphs have under 5 words" in reader.notes(tmp_path)[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "abc def", "spans": [[0, 5, "a"], [4, 7, "a"]]}, "spans 0-5 and 4-7 overlap"),
        ({"text": "abc", "spans": [[0, 4, "a"]]}, "span 0-4 is empty or not within 3"),
        ({"text": "abc", "spans": [[-1, 2, "a"]]}, "span -1-2 is empty or not within"),
        ({"text": "abc", "spans": [[1, 1, "a"]]}, "span 1-1 is empty"),
        ({"text": "😀 ab c", "spans": [{"start": 3, "end": 5, "text": "ab"}]}, "count Unicode characters"),
        ({"text": "abc", "spans": ["abc"]}, "write a span as"),
        ({"text": "abc"}, 'no list of "spans"'),
        ({"body": "abc"}, 'a row needs "text"'),
        ({"input_ids": [1, 2], "labels": [0]}, '"labels" has 1 entries for 2 tokens'),
        ({"tokens": ["a"], "ner_tags": [2]}, "--label-names"),
        ({"input_ids": [1], "labels": [-1]}, "label -1 is neither"),
        ({"input_ids": "1 2", "labels": [0]}, "must be a list of whole numbers"),
    ],
)
def test_a_bad_row_is_an_error_with_its_line(tmp_path, row, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 3: .*{message}"):
        read(tmp_path / "a.jsonl", '{"text": "", "spans": []}\n\n' + json.dumps(row))


def test_a_conll_line_without_a_tag_is_an_error_with_its_line(tmp_path):
    with pytest.raises(InputError, match='line 2: "York" does not end in a tag'):
        read(tmp_path / "a.conll", "New\tB-city\nYork\n")


def test_a_sentence_that_ends_like_a_tag_is_plain_text(tmp_path):
    (tmp_path / "a.txt").write_text("John chose plan B\nand sent an E-mail")
    [(document, _)] = Reader(labelled=False).read(tmp_path / "a.txt")
    assert document.text == "John chose plan B\nand sent an E-mail"


def test_copies_of_a_held_out_text_do_not_train(tmp_path):
    rows = [{"id": n, "text": f"text {n % 40}", "spans": [[0, 4, "a"]]} for n in range(200)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train, val = (
        {d.text for d in split} for split in read_corpus(tmp_path / "a.jsonl", Config()).splits.values()
    )
    assert train and val and not train & val


def test_the_split_keeps_an_article_together(tmp_path):
    rows = [{"id": n % 30, "text": f"part {n}", "spans": [[0, 4, "a"]] * (n % 30 < 3)} for n in range(120)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train, val = (list(split) for split in read_corpus(tmp_path / "a.jsonl", Config()).splits.values())
    assert (len(train), len(val)) == (108, 12)
    assert not {d.id for d in train} & {d.id for d in val}
    assert any(d.spans for d in train) and any(d.spans for d in val)


def test_a_table_without_a_suffix_is_known_by_its_header_and_tells_how_it_was_read(tmp_path):
    (tmp_path / "piped").write_bytes("id,text\n1,café au lait\n\n2,thé\n".encode())
    reader = Reader(False)
    assert [document.text for document, _ in reader.read(tmp_path / "piped")] == ["café au lait", "thé"]
    assert "1 rows are empty" in "".join(reader.notes(tmp_path))
