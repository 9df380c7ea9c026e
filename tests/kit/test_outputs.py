import io
import json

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


def test_no_workbook_is_faked(tmp_path):
    with pytest.raises(InputError, match="no workbooks"):
        list(written(LINES, tmp_path / "a.xlsx"))


def test_rows_own_choices_stay_in_one_cell_and_a_huge_id_is_kept(tmp_path):
    lines = [{"id": 2**63 + row, "probabilities": {f"a{row}": 0.5, f"b{row}": 0.5}} for row in range(200)]
    frame = pandas.read_parquet(io.BytesIO(b"".join(written(lines, tmp_path / "a.parquet"))))
    assert [
        {name: json.loads(cell) for name, cell in row.items()} for row in frame.to_dict("records")
    ] == lines
