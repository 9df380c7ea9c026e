import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import unicodedata
import zipfile

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from stoker import InputError
from stoker.inputs import records
from stoker.inputs.numbers import NumberReader, parse_number
from stoker.inputs.tables import cell_text, open_table

HEADER = ["text", "label"]
ROWS = [['"Hello", she said; twice', "NA"], ["déjà vu\nà Noël, très", "007"], ["=1+1", "no"], ["x", "null"]]


def delimited(rows=(HEADER, *ROWS), **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(name, content):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def workbook():
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("Rows")
    for row in (["Tickets"], [], [None, *HEADER], *([None, *row] for row in ROWS)):
        sheet.append(row)
    sheet["B6"].data_type = "s"
    book.save(data := io.BytesIO())
    return data.getvalue()


def parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), data := io.BytesIO())
    return data.getvalue()


CLEAN = delimited()
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
FORMS = {
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16-bare.csv": CLEAN.encode("utf-16-le"),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode(),
    "old-mac.csv": CLEAN.replace("\n", "\r").encode(),
    "decomposed.csv": unicodedata.normalize("NFD", CLEAN).encode(),
    "semicolons.csv": delimited(delimiter=";").encode(),
    "excel-hint.csv": ("sep=;\n" + delimited(delimiter=";")).encode(),
    "tabs.tsv": delimited(delimiter="\t").encode(),
    "quoted.csv": delimited(quoting=csv.QUOTE_ALL).encode(),
    "titled.csv": ('Export of 12" records, 2024\n\n' + CLEAN + "\n,\n\n").encode(),
    "header.csv": delimited([[" Text", "LABEL "], *ROWS]).encode(),
    "index.csv": delimited([["", *HEADER], *([n, *row] for n, row in enumerate(ROWS))]).encode(),
    "a.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS).encode(),
    "a.json": json.dumps(RECORDS, indent=2).encode(),
    "a.parquet": parquet(),
    "a.xlsx": workbook(),
    "a.csv.gz": gzip.compress(CLEAN.encode()),
    "a.csv.bz2": bz2.compress(CLEAN.encode()),
    "quick.csv.bz2": bz2.compress(CLEAN.encode(), 1),
    "a.csv.xz": lzma.compress(CLEAN.encode()),
    "a.zip": zipped({"data/a.csv": CLEAN, "__MACOSX/data/._a.csv": "\0", "README.txt": "hello"}),
    "b.zip": zipped({"a.csv": CLEAN, "Readme (1).txt": "hello", "LICENSE CC BY 4.0.txt": "free"}),
    "c.zip": zipped({"metadata.json": json.dumps(RECORDS)}),
    "a.tar.gz": tarred("../../a.csv", CLEAN.encode()),
}


def read(path, wanted=HEADER, **options):
    with open_table(path, wanted, **options) as table:
        columns = [table.require(name) for name in wanted]
        return [[row.cells[column] for column in columns] for row in table.rows]


@pytest.mark.parametrize("name", FORMS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Моя карта так и не пришла по почте"),
        ("cp1250", "Przesyłka z kartą jeszcze nie dotarła, proszę o pomoc"),
        ("cp932", "カードがまだ届いていません"),
        ("cp949", "카드가 아직 도착하지 않았습니다"),
        ("cp1252", "Ma carte n’est pas arrivée – 5 €"),
    ],
)
def test_windows_code_pages_are_read(tmp_path, encoding, text):
    (tmp_path / "a.csv").write_bytes(delimited([HEADER, *[[text, "a"]] * 5]).encode(encoding))
    assert read(tmp_path / "a.csv")[0] == [text, "a"]


def test_a_header_may_hold_a_line_break(tmp_path):
    (tmp_path / "a.csv").write_text('id,"Customer\nage",label\n1,30,a\n')
    assert read(tmp_path / "a.csv", ["customer age", "label"]) == [["30", "a"]]


def test_one_column_keeps_a_missing_text_and_a_text_that_holds_its_name(tmp_path):
    (tmp_path / "a.csv").write_text('question\nfirst\n""\n\nsecond\n"Question, can I pay"\n')
    assert read(tmp_path / "a.csv", ["question"]) == [["first"], [""], ["second"], ["Question, can I pay"]]
    (tmp_path / "a.csv").write_text("question\nfirst\nQuestion, can I pay\n")
    assert read(tmp_path / "a.csv", ["question"]) == [["first"], ["Question, can I pay"]]


@given(
    texts=st.lists(st.text("ab ,.\n", min_size=1).map("x{}y".format), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t|"),
    index=st.booleans(),
)
def test_a_table_saved_as_txt_is_not_taken_for_lines_of_text(tmp_path_factory, texts, delimiter, index):
    path = tmp_path_factory.mktemp("table") / "a.txt"
    pandas.DataFrame({"text": texts, "label": "a"}).to_csv(path, sep=delimiter, index=index)
    assert read(path, ["text"], lines_as="text") == [[text] for text in texts]


@pytest.mark.parametrize(
    "lines",
    [["Customers can call, text, or write"], ["You can call, text, or write.", "Al, Bo, and Cy answer."]],
)
def test_prose_that_names_a_column_stays_prose(tmp_path, lines):
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert read(tmp_path / "a.txt", ["text"], lines_as="text") == [[line] for line in lines]


def test_a_txt_file_with_tabs_in_every_line_is_a_table_whatever_its_header(tmp_path):
    (tmp_path / "a.txt").write_text("id\tdocument\n1\tone\n2\ttwo\n")
    with pytest.raises(InputError, match='no column "text"'):
        read(tmp_path / "a.txt", ["text"], lines_as="text")


def test_a_pointer_in_place_of_a_parquet_file_is_not_read_as_text(tmp_path):
    (tmp_path / "a.parquet").write_text("version 1\noid sha256:00\nsize 12\n")
    with pytest.raises(InputError, match="git lfs pull"):
        read(tmp_path / "a.parquet")


def test_a_parquet_struct_that_is_null_at_first_is_read(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([{"a": None, "n": 1}, {"a": {"b": 1}}]), tmp_path / "a.parquet"
    )
    assert read(tmp_path / "a.parquet", ["a.b"]) == [[""], ["1"]]


def test_numbered_classes_get_the_names_that_a_data_set_stored(tmp_path):
    datasets = pytest.importorskip("datasets")
    mood = datasets.ClassLabel(names=["sad", "glad"])
    features = {"mood": mood, "tags": datasets.Sequence(mood), "bare": datasets.ClassLabel(num_classes=2)}
    rows = {"mood": [1, -1], "tags": [[0, 1], []], "bare": [1, 0]}
    datasets.Dataset.from_dict(rows, datasets.Features(features)).to_parquet(tmp_path / "a.parquet")
    assert [record for _, record in records.named_rows(records.parquet(tmp_path / "a.parquet", "a"))] == [
        {"mood": "glad", "tags": ["sad", "glad"], "bare": 1},
        {"mood": None, "tags": [], "bare": 0},
    ]
    assert read(tmp_path / "a.parquet", ["mood"]) == [["glad"], [""]]


def test_tab_separated_texts_may_begin_with_a_quote(tmp_path):
    rows = [['"so it begins', "a"], ['and ends"', "b"], ['"quoted" word', "c"]]
    (tmp_path / "a.tsv").write_text("".join("\t".join(row) + "\n" for row in [HEADER, *rows]))
    assert read(tmp_path / "a.tsv") == rows


cells = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n\t",;'), min_size=1)


@given(
    st.lists(st.tuples(cells, st.sampled_from(["a", "NA"])), min_size=1, max_size=6), st.sampled_from(",;|")
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    rows = [[text.replace("\ufeff", "?"), label] for text, label in rows]
    path.write_bytes(delimited([HEADER, *rows], delimiter=delimiter).encode())
    assert read(path) == [[cell_text(text), label] for text, label in rows]


@given(st.sampled_from(sorted(FORMS)), st.floats(0, 1), st.binary(max_size=6), st.booleans())
@example("a.xlsx", 0.3, b"abc", True)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path_factory, name, place, junk, rest):
    at, path = int(place * len(FORMS[name])), tmp_path_factory.getbasetemp() / name
    path.write_bytes(FORMS[name][:at] + junk + FORMS[name][at + len(junk) :] * rest)
    try:
        assert all(len(row) == 2 for row in read(path))
    except InputError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "is empty"),
        ("a.csv", b"text,label\na,b\nc,d,e\n", "line 3: 3 cells, but the header has 2"),
        ("a.csv", b'text,label\na,b\n"c,d\ne,f\n', "line 3: a quote opens here"),
        ("a.csv", b"text,label,text\n", "more than one column is called text"),
        ("a.csv", "text,label\néééééé,b\n".encode() + b"\xff,c\n", "line 3: this is not utf-8"),
        ("a.jsonl", b'{"text": "a", "label": "b"}\n{"text": \n', "line 2: this is not valid JSON"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "nested too deeply"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", "Save it as xlsx"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-9], "cannot be read"),
        ("a.zip", zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "holds 2 tables"),
        ("a.csv.bz2", bz2.compress(bytes(1 << 27)), "expands more than 1,000 times"),
        ("a.csv.gz", gzip.compress(b"text,label\n" + b"a" * (1 << 25), 1), "line 2: longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@given(st.integers(-(10**12), 10**12), st.sampled_from(["", ",", " ", "'", "\u202f"]))
def test_numbers_read_the_same_with_any_grouping_and_mark(cents, group):
    point = f"{cents / 100:,.2f}".replace(",", group)
    assert parse_number(point, "point") == cents / 100
    assert parse_number(point.translate(str.maketrans(",.", ".,")), "comma") == cents / 100


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("(1,200.50)", -1200.5),
        ("−3", -3),
        ("12 %", 0.12),
        ("€ 5", 5),
        ("1e3", 1000),
        ("１２．５", 12.5),
        ("inf", None),
        ("1_0", None),
    ],
)
def test_numbers_as_spreadsheets_write_them(cell, value):
    assert parse_number(cell, "point") == value


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("a;b\n1,234;x\n", None, 1.234),
        ('a,b\n"1,234",x\n"2,000.5",x\n', None, 1234),
        ('a,b\n"1,234",x\n"2,5",x\n', None, 1.234),
        ('a,b\n"1,234",x\n', "point", 1234),
        ('a,b\n"1,234",x\n', None, "could be 1234 or 1.234. Pass --decimal"),
    ],
)
def test_the_decimal_mark_is_settled_by_evidence_or_asked_for(tmp_path, text, decimal, expected):
    (tmp_path / "a.csv").write_text(text)
    with open_table(tmp_path / "a.csv", ["a"]) as table:
        rows = list(table.rows)
    reader = NumberReader(table, [0], rows, decimal)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            reader.read(rows[0], 0)
    else:
        assert reader.read(rows[0], 0) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "text,label\na,1\n\n,\ntext,label\nb,2\n\n,\n"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{}\n \n{"text": "b", "label": 2}\n\n'),
    ],
)
def test_blank_rows_between_rows_can_be_kept_so_that_no_answer_shifts(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read(tmp_path / name, keep_blank=True) == [["a", "1"], *[["", ""]] * 3, ["b", "2"]]
