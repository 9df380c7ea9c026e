import io
import json
from pathlib import Path

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from stoker import InputError
from stoker.recipes.tag.data import format1
from stoker.recipes.tag.data.documents import joined, spans_inside_words
from stoker.recipes.tag.data.reading import Reader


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
    with pytest.raises(InputError, match='line 2: "York" has no tag'):
        read(tmp_path / "a.conll", "New\tB-city\nYork\n")


def test_a_sentence_that_ends_like_a_tag_is_plain_text(tmp_path):
    (tmp_path / "a.txt").write_text("John chose plan B\nand sent an E-mail")
    [(document, _)] = Reader(labelled=False).read(tmp_path / "a.txt")
    assert document.text == "John chose plan B\nand sent an E-mail"


def rows_for_predictions(path, **options):
    return [(d.row[1], d.text) for d, _ in Reader(False, **options).read(path)]


TEXTS = ["cafe\u0301\xa0au lait ", "", "the\u0301\nvert"]


@pytest.mark.parametrize("name", ["a.csv", "piped", "a.jsonl", "a.parquet", "a.xlsx"])
def test_each_row_is_numbered_and_its_text_stays_as_it_is_even_if_blank(tmp_path, name):
    frame, path = pandas.DataFrame({"id": [7, None, 9], "text": [TEXTS[0], None, TEXTS[2]]}), tmp_path / name
    if name == "a.xlsx":
        with pandas.ExcelWriter(path) as book:
            frame[::-1].to_excel(book, sheet_name="old", index=False)
            frame.to_excel(book, sheet_name="new", index=False)
    elif name == "a.jsonl":
        path.write_text("\n".join(text and json.dumps({"text": text}) for text in TEXTS))
    else:
        (frame.to_parquet if name == "a.parquet" else frame.to_csv)(path, index=False)
    assert rows_for_predictions(path, sheet="new" if name == "a.xlsx" else None) == list(enumerate(TEXTS, 1))


GAME = [("FC Rom spielt heute", [("FC Rom", "ORG")]), ("text von Anna", [("Anna", "PER")])]
COLUMNS = {
    "word": ["FC", "Rom", "spielt", "heute", None, "text", "von", "Anna"],
    "no": ["1", "2", "3", "4", None, "1", "2", "3"],
    "tag": ["B-ORG", "I-ORG", "O", "O", None, "O", "O", "B-PER"],
    "io": ["ORG", "ORG", "O", "O", None, "O", "O", "PER"],
    "lower": ["b-ORG", "i-ORG", "o", "o", None, "o", "o", "b-PER"],
    "nested": ["O", "B-LOC", "O", "O", None, "O", "O", "O"],
    "none": ["O", "O", "O", "O", None, "O", "O", "O"],
    "pos": ["NE", "NE", "VV", "ADV", None, "NN", "APPR", "NE"],
    "chunk": ["B-NP", "I-NP", "O", "O", None, "B-NP", "O", "B-NP"],
    "dash": ["-", "-", "-", "-", None, "-", "B-OTH", "-"],
    "by": ["kim"] * 4 + [None] + ["kim"] * 3,
}


def conll(columns, separator="\t", header=None, comment=None):
    rows = zip(*(COLUMNS[name] for name in columns.split()), strict=True)
    sentences = "\n".join("" if row[0] is None else separator.join(row) for row in rows).split("\n\n")
    top = separator.join(header.split()) + "\n" if header else ""
    return top + "\n\n".join(f"{comment}\n{lines}" if comment else lines for lines in sentences) + "\n"


LAYOUTS = {
    "header.tsv": conll("word tag", header="token label"),
    "header.conll": conll("word pos tag", " ", header="WORD POS NER"),
    "tag-first.txt": conll("word tag pos", header="Word Tag POS"),
    "tags-before.tsv": conll("tag word", header="tag token"),
    "other-names.tsv": conll("no word tag", header="nr wort tag"),
    "io.conll": conll("word io", " ", comment="# sent_id = 1"),
    "io.txt": conll("word pos io", header="word pos tag"),
    "lower.conll": conll("word lower"),
    "germeval.tsv": conll("no word tag nested", comment="#\thttp://example.org\t[2009-10-17]"),
    "nothing-nested.tsv": conll("no word tag none", comment="# source"),
    "outer-last.conll": conll("word nested tag"),
    "universal.iob2": conll("no word tag dash by", comment="# newdoc id = a\n# text = FC Rom O"),
    "chunks.conll": conll("word pos chunk tag", " "),
    "blank-rows.csv": conll("word tag", ",", header="token tag"),
    "kaggle.csv": "Sentence #,Word,Tag\nSentence: 1,FC,B-ORG\n,Rom,I-ORG\n,spielt,O\n,heute,O\n"
    "Sentence: 2,text,O\n,von,O\n,Anna,B-PER\n",
    "ids.tsv": "sentence_id\twords\tlabels\n0\tFC\tB-ORG\n0\tRom\tI-ORG\n0\tspielt\tO\n0\theute\tO\n"
    "1\ttext\tO\n1\tvon\tO\n1\tAnna\tB-PER\n",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_token_and_its_outer_tag_are_found_in_any_layout(tmp_path, name):
    assert read(tmp_path / name, LAYOUTS[name]) == GAME


@pytest.mark.parametrize("name", ["a.tsv", "a.csv", "a.xlsx"])
def test_a_data_frame_of_tokens_is_read_back(tmp_path, name):
    frame = pandas.DataFrame(
        {"sentence": [1, None, 2], "word": ['"', "NA", "Total"], "tag": ["O", "B-a", "O"]}
    )
    if name == "a.xlsx":
        frame.to_excel(tmp_path / name)
    else:
        frame.to_csv(tmp_path / name, sep="\t" if name == "a.tsv" else ",")
    assert read(tmp_path / name) == [('" NA', [("NA", "a")]), ("Total", [])]


def test_a_first_token_that_is_called_like_a_column_is_no_header(tmp_path):
    assert read(tmp_path / "a.conll", "Word\tB-app\nruns\tO\n") == [("Word runs", [("Word", "app")])]
    assert read(tmp_path / "a.conll", "Word\tapp\nruns\tO\n") == [("Word runs", [("Word", "app")])]


def test_a_table_of_texts_is_not_taken_for_tokens(tmp_path):
    (tmp_path / "a.tsv").write_text("text\tlabel\nblood of type O\tO\nanother text\tA\n")
    assert rows_for_predictions(tmp_path / "a.tsv") == [(1, "blood of type O"), (2, "another text")]


ANNA = {"start": 0, "end": 4, "text": "Anna", "labels": ["PER"]}
DESK = {"start": 0, "end": 4, "text": "Desk", "labels": ["PER"]}


def task(text, *annotations):
    done = [
        {"result": [{"type": "labels", "value": v} for v in values], **more} for values, more in annotations
    ]
    return {"data": {"sentence": text}, "annotations": done, "predictions": [{"result": [{"value": DESK}]}]}


EXPORTS = {
    "prodigy": [
        {"text": "Desk a", "spans": [DESK], "answer": "reject"},
        {"text": "Anna b", "spans": [ANNA], "answer": "accept"},
        {"text": "Bert c", "spans": [], "answer": "ignore"},
        {"text": "Desk d", "answer": "accept", "tokens": [{"text": "Desk"}]},
    ],
    "label-studio": [
        task("Bert a", ([], {"was_cancelled": True})),
        task("Anna b", ([ANNA], {"ground_truth": True}), ([], {})),
        task("Bert c"),
        task("Desk d", ([DESK], {}), ([], {}), ([DESK], {"was_cancelled": True})),
    ],
    "label-studio-min": [
        {"text": "Bert a", "id": 1, "annotation_id": None},
        {"text": "Anna b", "id": 2, "annotation_id": 1, "ner": [ANNA]},
        {"text": "Bert c", "id": 3, "annotation_id": 2, "was_cancelled": True},
        {"text": "Desk d", "id": 4, "annotation_id": 3},
    ],
    "label-studio-bare": [
        {"Text": "Desk a", "label": [DESK], "Answer": "Reject"},
        {"text": "Anna b", "label": [ANNA, ANNA]},
        {"text": "Bert c", "was_cancelled": "True"},
        {"text": "Desk d"},
    ],
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_only_what_an_annotator_accepted_is_learnt_and_every_row_is_predicted(tmp_path, tool):
    found = read(tmp_path / "a.json", json.dumps(EXPORTS[tool]))
    assert found == [("Anna b", [("Anna", "PER")]), ("Desk d", [])]
    assert [text[-1] for _, text in rows_for_predictions(tmp_path / "a.json")] == list("abcd")


def test_a_run_of_format_1_keeps_its_rejected_rows_and_its_last_column(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, EXPORTS["prodigy"][:3])))
    (tmp_path / "b.conll").write_text(LAYOUTS["germeval.tsv"])
    found = [[span.label for span in d.spans] for d, _ in format1.Reader(True).read(tmp_path)]
    assert found == [["PER"], ["PER"], [], ["LOC"], []]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.xlsx"])
def test_a_table_with_lists_is_read_as_its_json_is(tmp_path, name):
    def saved(**columns):
        frame, path = pandas.DataFrame(columns), tmp_path / name
        frame.to_excel(path) if name == "a.xlsx" else frame.to_csv(path, sep="\t" if "tsv" in name else ",")
        return read(path)

    texts = ["  e\u0301 Anna", 'x, "y"\n\n Anna' if name == "a.xlsx" else 'x, "y"\r\n Anna', "[1]"]
    spans = [[[5, 9, "PER"]], [{"start": 9, "end": 13, "label": "PER"}], None]
    anna = [("Anna", "PER")]
    assert saved(Text=texts, spans=spans) == list(zip(texts, [anna, anna, []], strict=True))
    tokens, tags = [["to", "Anna"], ["x"]], [["O", "B-PER"], ["O"]]
    assert saved(tokens=tokens, ner_tags=tags) == [("to Anna", anna), ("x", [])]


@pytest.mark.parametrize(
    "row",
    [
        {"text": "to  New York", "tokens": ["to", "New", "York"], "ner_tags": ["o", "b-city", "e-city"]},
        {"text": "to New York", "labels": [[0, 2, "O"], [3, 11, "city"]]},
    ],
)
def test_tags_beside_a_text_count_and_a_span_called_o_is_none(tmp_path, row):
    assert read(tmp_path / "a.jsonl", json.dumps(row)) == [("to New York", [("New York", "city")])]


def test_numbered_tags_may_be_spelt_as_a_data_frame_does(tmp_path):
    row = {"tokens": ["to", "New", "York"], "tags": ["0", 1.0, "2.0"]}
    found = read(tmp_path / "a.jsonl", json.dumps(row), label_names=["O", "B-city", "I-City "])
    assert found == [("to New York", [("New York", "City")])]


def test_a_token_for_each_character_is_running_text(tmp_path):
    (tmp_path / "a.tsv").write_text("## id\t<서울:LC>에 가\n서\tB-LC\n울\tI-LC\n에\tO\n \tO\n가\tO\n")
    [(document, _)] = Reader(True).read(tmp_path / "a.tsv")
    assert (joined(document).text, joined(document).spans) == ("서울에 가", [(0, 2, "LC")])
    assert spans_inside_words(document) == 1


@pytest.mark.parametrize("texts", [["Anna lives in Oslo.", 'A "quoted" word'], ["Only one"]])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_piped_json_list_gives_one_text_for_each_string(monkeypatch, texts, indent):
    piped = io.BytesIO(json.dumps(texts, indent=indent).encode())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(piped))
    assert [document.text for document, _ in Reader(False).read(Path("-"))] == texts
