import io
import json
import re
from pathlib import Path

import openpyxl
import pandas
import pytest

from stoker.errors import InputError
from stoker.kit.outputs import written

LINES = [
    {"choice": "=1+1", "probabilities": {"=1+1": 0.75, "-1": 0.25}, "abstain": False, "id": 1},
    {"choice": "-1", "probabilities": {"-1": 1}, "abstain": True, "id": "a,\tb\nc", "selected": ["é"]},
]


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.TSV", "\t")])
def test_a_spreadsheet_gets_every_column_and_no_formula(tmp_path, name, delimiter):
    text = "\n".join(written(LINES, tmp_path / name))
    assert pandas.read_csv(io.StringIO(text), sep=delimiter, dtype=str).fillna("").to_dict("list") == {
        "choice": ["'=1+1", "-1"],
        "probabilities_=1+1": ["0.75", ""],
        "probabilities_-1": ["0.25", "1"],
        "abstain": ["false", "true"],
        "id": ["1", "a,\tb\nc"],
        "selected": ["", '["é"]'],
    }


def test_parquet_keeps_texts_and_types(tmp_path):
    frame = pandas.read_parquet(io.BytesIO(b"".join(written(LINES, tmp_path / "a.parquet"))))
    assert frame.choice.tolist() == ["=1+1", "-1"]
    assert (frame["probabilities_-1"].tolist(), frame.abstain.dtype, frame.id[0]) == ([0.25, 1], bool, "1")


def test_no_other_kind_of_workbook_is_faked(tmp_path):
    with pytest.raises(InputError, match="for a workbook"):
        list(written(LINES, tmp_path / "a.xls"))


def test_rows_own_choices_stay_in_one_cell_and_a_huge_id_is_kept(tmp_path):
    lines = [{"id": 2**63 + row, "probabilities": {f"a{row}": 0.5, f"b{row}": 0.5}} for row in range(200)]
    frame = pandas.read_parquet(io.BytesIO(b"".join(written(lines, tmp_path / "a.parquet"))))
    assert [
        {name: json.loads(cell) for name, cell in row.items()} for row in frame.to_dict("records")
    ] == lines


def test_a_workbook_holds_text_as_text_and_refuses_what_a_cell_cannot_hold(tmp_path):
    texts = ["=1+1", "#N/A", "007", "2024-01-02", "é\x0b_x0041_\r\n ", "-3"]
    lines = [{"=text": text, "id": 10**17 + 1, "score": 0.25, "ok": True, "none": None} for text in texts]
    (path := tmp_path / "a.xlsx").write_bytes(b"".join(written(lines, path)))
    header, *rows = openpyxl.load_workbook(path).active.rows
    assert {cell.data_type for cell in (*header, *(row[0] for row in rows))} == {"s"}
    decoded = [re.sub("_x(....)_", lambda found: chr(int(found[1], 16)), row[0].value) for row in rows]
    assert decoded == texts
    assert [cell.value for cell in rows[0][1:]] == [str(10**17 + 1), 0.25, True, None]
    with pytest.raises(InputError, match='Row 2 has 40,000 characters in "text"'):
        list(written([{"text": ""}, {"text": "a" * 40_000}], path))


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_table_has_a_byte_order_mark_for_excel_unless_it_is_ascii(name):
    assert list(written([{"a": "x"}, {"a": "é"}], Path(name))) == ["\ufeffa", "x", "é"]
    assert list(written([{"a": "x"}], Path(name))) == ["a", "x"]
