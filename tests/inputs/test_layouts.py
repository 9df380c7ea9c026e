"""Tables as other programs lay them out: read rightly, or refused with the way out."""

import json
import re

import openpyxl
import pandas
import pytest

from stoker.errors import InputError
from stoker.inputs.grids import MOST_COLUMNS
from stoker.inputs.records import records_of
from stoker.inputs.sniffing import sniff
from stoker.inputs.tables import open_table, read_rows
from stoker.inputs.unpacking import unpacked

HEADER = ["label", "text", "amount", "age"]
ROWS = [[["billing", "account"][n // 5], f"ticket {n} is late", f"{n}.5", str(20 + n)] for n in range(10)]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def read(path, wanted=("label",), **options):
    with open_table(path, wanted, **options) as table:
        return [table.columns, *(row.cells for row in table.rows)]


def as_csv(folder, rows):
    (folder / "a.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    return folder / "a.csv"


def as_book(folder, hidden=(), merged=(), **sheets):
    (book := openpyxl.Workbook()).remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
    for cells in merged:
        sheet.merge_cells(cells)
    book.save(folder / "a.xlsx")
    return folder / "a.xlsx"


LAYOUTS = {
    "titles": [["Tickets"], ["Grouped by", "label"], [], HEADER, *ROWS],
    "totals": [HEADER, *ROWS, ["Total", "", "50", ""]],
    "totals above": [HEADER, ["TOTAL:", "", "50", "245"], *ROWS],
    "subtotals": [HEADER, *ROWS[:5], ["billing Total", "", "12.5"], *ROWS[5:], [], ["Grand Total", "", "50"]],
    "totals under the text": [HEADER, *ROWS, ["", "Sum", "50", "245"]],
    "totals in every column": [HEADER, *ROWS, ["Total", "10", "50", "245"]],
    "totals in words": [HEADER, *ROWS, ["Total (10 tickets)", "", "EUR 50", ""]],
    "two rows of totals": [HEADER, *ROWS, ["Total", "10", "50", "245"], ["Average", "1", "5", "24"]],
    "joined files": [HEADER, *ROWS[:5], [name.title() for name in HEADER], *ROWS[5:]],
    "pages": [HEADER, *ROWS[:5], [], HEADER, *ROWS[5:]],
    "units": [HEADER, ["", "", "EUR", "years"], *ROWS],
    "questions": [HEADER, ["Which team?", "What is wrong?", "How much?", "How old are you?"], *ROWS],
    "qualtrics": [HEADER, ["Team", "Why", "Sum due", "Age"], ['{"ImportId":"QID1"}'] * 4, *ROWS],
    "surveymonkey": [HEADER, ["Response", "Open-Ended Response", "", ""], *ROWS],
    "sqlcmd": [HEADER, ["-----", "----", "------", "---"], *ROWS],
    "index": [["", *HEADER], *([str(n), *row] for n, row in enumerate(ROWS))],
    "margin": [[], *(["", *row, ""] for row in [HEADER, *ROWS])],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_rows_of_data_are_read(tmp_path, layout):
    rows = LAYOUTS[layout]
    for path in (as_csv(tmp_path, rows), as_book(tmp_path, Data=rows)):
        assert read(path, ["label", "text"]) == [HEADER, *ROWS]


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER[:2], *[["total", "12.50"], ["tax", "1.20"]] * 3, ["total", "9.90"]],
        [["label", "amount"], *[["Good", "9"], ["Average", "5"]] * 3, ["Average", ""], ["Good", "8"]],
        [HEADER, *ROWS, ["total", "all of it is late", "1", "2"]],
        [HEADER, ["billing", "nothing is known", "unknown", "n/a"], *ROWS],
        [HEADER, ["rare", "nothing is known", "", ""], *ROWS],
        [HEADER, *ROWS, ["label", "text", "1", "2"]],
        [["label"], ["a"], ["---"], ["label"], ["Total"]],
    ],
)
def test_data_that_resembles_a_total_or_a_header_is_kept(tmp_path, rows):
    assert read(as_csv(tmp_path, rows)) == rows


def test_prediction_gets_the_rows_that_pandas_reads(tmp_path):
    path = as_csv(tmp_path, [HEADER, *ROWS, [], ["new", "text", "unknown", "n/a"], ["Total", "", "50", ""]])
    frame = pandas.read_csv(path, dtype=str, keep_default_na=False, skip_blank_lines=False)
    assert read(path, ["text"], keep_blank=True)[1:] == frame.to_numpy().tolist()


def test_a_row_of_types_is_told_by_one_column_of_numbers_and_one_of_categories(tmp_path):
    rows = [row[:3] for row in ROWS * 3]
    assert read(as_csv(tmp_path, [HEADER[:3], ["string", "string", "float"], *rows])) == [HEADER[:3], *rows]


@pytest.mark.parametrize("footer", [[["(30 rows)"]], [[], ["Tickets report"], ["Confidential"]]])
def test_a_footnote_is_no_category_but_a_lone_text_is_a_row(tmp_path, footer):
    rows = [HEADER, *ROWS * 3, *footer]
    assert read(as_csv(tmp_path, rows)) == read(as_book(tmp_path, Data=rows)) == [HEADER, *ROWS * 3]
    for count in (*range(9), 30):
        rows = [["text", "label"], *([f"text {n}", "a"] for n in range(count)), *footer]
        assert read(as_csv(tmp_path, rows))[-1] == [*footer[-1], ""]


def test_r_writes_no_name_over_its_row_numbers(tmp_path):
    rows = [HEADER, *([str(n), *row] for n, row in enumerate(ROWS, 1))]
    assert read(as_csv(tmp_path, rows)) == [HEADER, *ROWS]


def test_a_column_without_a_name_is_read_under_the_name_that_pandas_gives_it(tmp_path):
    path = as_csv(tmp_path, [["label", "", "amount", "age"], *ROWS])
    assert read(path) == [list(pandas.read_csv(path).columns), *ROWS]
    path = as_book(tmp_path, Data=[HEADER[:3], [*ROWS[0], None, "check this"], *ROWS[1:]])
    assert read(path) == [list(pandas.read_excel(path).columns[:4]), *ROWS]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([HEADER, *ROWS, [], ["label", "count"], ["billing", "5"]], "line 13: another table begins"),
        ([HEADER, *ROWS * 3, [], ["team", "", "mean", "oldest"]], "line 33: another table begins"),
        ([["label", "n"], ["billing", "5"], [], ["text", "label"], ["a", "b"]], "line 4: another table"),
        ([HEADER, *ROWS, HEADER[::-1], ROWS[0][::-1]], "line 12: another table begins"),
        ([*ROWS[3:], HEADER, *ROWS[:3]], 'no column "label"'),
        ([["label", *map(str, range(MOST_COLUMNS))], ["a"]], "the limit is 20,000"),
    ],
)
def test_rows_that_would_be_misread_or_lost_are_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=message), open_table(as_csv(tmp_path, rows), ["label"]) as table:
        table.require("label")
        list(table.rows)


def test_the_sheet_with_the_wanted_columns_is_read_and_named(tmp_path):
    sheets = {"About": [["Tickets of 2024"], ["by", "Al"]], "Old": [HEADER, ROWS[0]], "Data": [HEADER, *ROWS]}
    with open_table(as_book(tmp_path, hidden=["Old"], Empty=[], **sheets), ["label"]) as table:
        assert [row.cells for row in table.rows] == ROWS
        assert "read the sheet Data, and not About, Old" in table.notes()[0]


def test_of_two_sheets_that_fit_the_user_names_one(tmp_path):
    path = as_book(tmp_path, Legend=[["label", "meaning"], ["billing", "money"]], Data=[HEADER, *ROWS])
    for sheet in (None, "Dta"):
        with pytest.raises(InputError, match="--sheet with one of: Legend, Data"):
            read(path, sheet=sheet)
    assert read(path, sheet="data") == read(path, ["text"]) == [HEADER, *ROWS]


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    rows = [["Tickets"], ["label", "text", "Numbers"], [None, None, "amount", "age"], *ROWS]
    path = as_book(tmp_path, merged=["A1:D1", "A2:A3", "B2:B3", "C2:D2", "A4:A8", "A9:A13"], Data=rows)
    assert read(path) == [HEADER, *ROWS]


def test_among_numbers_a_merged_title_is_not_repeated_beside_the_units(tmp_path):
    rows = [["Ticker", "Price"], [None, "USD"], ["AAA", 1], [None, 2]]
    with unpacked(as_book(tmp_path, merged=["A1:A2", "A3:A4"], Data=rows)) as file:
        table = read_rows(sniff(file, None), lambda rows: ((1, True), 0))
        assert [row.cells[0] for row in table.rows] == ["Ticker", "", "AAA", "AAA"]


def test_a_workbook_gives_gaps_for_errors_and_refuses_a_formula_without_a_value(tmp_path):
    path = as_book(tmp_path, Data=[["label", "text"], ["#N/A", "one_x000D_\ntwo"]])
    assert read(path)[1] == ["", "one\ntwo"]
    with pytest.raises(InputError, match="cell A2: this formula was never computed"):
        read(as_book(tmp_path, Data=[["label", "text"], ['=IF(B2="a",1,0)', "a"]]))


@pytest.mark.parametrize(
    "document",
    [
        {"tickets": RECORDS, "next_page": None, "count": 10},
        json.loads(pandas.DataFrame(RECORDS).to_json()),
        json.loads(pandas.DataFrame(RECORDS).to_json(orient="table", index=False)),
        pandas.DataFrame(RECORDS).to_dict("list"),
    ],
)
def test_a_json_object_may_hold_the_rows_or_the_columns(tmp_path, document):
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert read(tmp_path / "a.json") == [HEADER, *ROWS]


@pytest.mark.parametrize(
    ("text", "wanted", "expected"),
    [
        ('{"a": {"b": {"text": "x", "n": 1}}}', [], [["a.b.text", "a.b.n"], ["x", "1"]]),
        ('{"a": {"b": {"n": 1}, "c": 2}}', ["a.b"], [["a.b", "a.c"], ['{"n": 1}', "2"]]),
        ('{"text": "x", "choices": [{"a": 1}]}', ["text"], [["text", "choices"], ["x", '[{"a": 1}]']]),
        ('{"board": [[0], [1]]}', ["board"], [["board"], ["[[0], [1]]"]]),
        ('{"Age": 1}\n{"age": 2}', [], [["Age"], ["1"], ["2"]]),
        ('{"x": 1, "X": 2}', [], [["x", "X"], ["1", "2"]]),
        ('["one",\n"two"]', [], [["text"], ["one"], ["two"]]),
    ],
)
def test_every_field_of_a_json_row_becomes_a_column(tmp_path, text, wanted, expected):
    (tmp_path / "a.json").write_text(text)
    assert read(tmp_path / "a.json", wanted) == expected


def test_json_and_frames_that_are_no_table_are_refused(tmp_path):
    wide = json.dumps({"a": dict.fromkeys(range(MOST_COLUMNS + 1), 1)})
    for text, message in {'[\n["a", "b"]]': "line 2: a row must be", wide: "the limit is 20,000"}.items():
        (tmp_path / "a.jsonl").write_text(text)
        with pytest.raises(InputError, match=re.escape(message)):
            read(tmp_path / "a.jsonl")
    with pytest.raises(InputError, match="more than one column is called a"):
        records_of(pandas.DataFrame([[1, 2]], columns=["a", "a"]))
