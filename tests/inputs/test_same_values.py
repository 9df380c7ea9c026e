"""The same data gives the same values from every kind of file and from every data frame."""

import datetime
import decimal
import json
import zoneinfo

import numpy as np
import openpyxl
import pandas
import pyarrow
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from stoker.inputs.names import folded
from stoker.inputs.numbers import parse_number
from stoker.inputs.records import records_of
from stoker.inputs.tables import cell_text, from_records, open_table

NEW_YORK = zoneinfo.ZoneInfo("America/New_York")
DAYS = st.dates(datetime.date(1975, 1, 1), datetime.date(2030, 12, 31))
TIMES = st.builds(
    datetime.datetime.combine, DAYS, st.sampled_from([datetime.time(), datetime.time(9, 30, 5)])
)
CENTS = st.integers(-99_999, 99_999)


def number(cell):
    return parse_number(cell, "point")


def moment(cell):
    return datetime.datetime.fromisoformat(cell)


# For each column: its values, its type in a frame, and what a recipe makes of a cell.
COLUMNS = {
    "code": (st.integers(-(10**12), 10**12), "Int64", folded),
    "amount": (CENTS.map(lambda n: n / 100), "Float64", number),
    "single": (CENTS.map(lambda n: n / 100), "float32", number),
    "price": (CENTS.map(lambda n: decimal.Decimal(n).scaleb(-2)), object, number),
    "kind": (st.sampled_from(["Café", "a, b", 'say "x"', "two\nlines", "Total"]), "category", folded),
    "flag": (st.booleans(), "boolean", folded),
    "day": (DAYS, object, lambda cell: moment(cell).date()),
    "time": (TIMES, "datetime64[ns]", moment),
    "zoned": (TIMES.map(lambda t: t.replace(tzinfo=NEW_YORK)), pandas.DatetimeTZDtype(tz=NEW_YORK), moment),
}
ROWS = st.lists(
    st.fixed_dictionaries({n: st.none() | c[0] for n, c in COLUMNS.items()}), min_size=1, max_size=5
)


def values_of(table):
    places = {name: table.require(name) for name in COLUMNS}
    rows = [{name: row.cells[at] for name, at in places.items()} for row in table.rows]
    return [{name: COLUMNS[name][2](cell) if cell else None for name, cell in row.items()} for row in rows]


def in_memory(rows):
    return from_records("rows", lambda: enumerate(records_of(rows), 1), "row")


@given(ROWS)
@example([dict.fromkeys(COLUMNS), dict.fromkeys(COLUMNS) | {"code": 1, "single": 0.1, "flag": True}])
@settings(max_examples=25, phases=[Phase.explicit, Phase.generate])  # shrinking would take minutes
def test_files_and_frames_of_the_same_data_give_the_same_values(tmp_path_factory, rows):
    folder, rows = (
        tmp_path_factory.mktemp("forms"),
        [{"id": f"r{n}", **dict(sorted(row.items()))} for n, row in enumerate(rows)],
    )
    expected = [{name: None if row[name] is None else row[name] for name in COLUMNS} for row in rows]
    for row in expected:
        row |= {name: str(row[name]).lower() for name in ("code", "kind", "flag") if row[name] is not None}
        row["price"] = None if row["price"] is None else float(row["price"])
    frame = pandas.DataFrame(rows, dtype=object).astype({name: c[1] for name, c in COLUMNS.items()})
    frame.to_csv(folder / "a.csv", index=False)
    pandas.read_csv(folder / "a.csv").to_csv(folder / "through-pandas.csv")
    frame.to_parquet(folder / "a.parquet")
    (folder / "a.json").write_text(json.dumps({"count": len(rows), "rows": rows}, default=str))
    (folder / "a.jsonl").write_text("\n".join(json.dumps(row, default=str) for row in rows))
    (sheet := (book := openpyxl.Workbook()).active).append(list(rows[0]))
    for row in rows:  # a spreadsheet has no time zones
        sheet.append(list((row | {"zoned": row["zoned"] and row["zoned"].isoformat()}).values()))
    book.save(folder / "a.xlsx")
    for path in folder.iterdir():
        with open_table(path, COLUMNS) as table:
            assert values_of(table) == expected, path.name
    forms = {
        "dicts": rows,
        "frame": frame,
        "indexed": frame.set_index("time"),
        "read_csv": pandas.read_csv(folder / "a.csv"),
        "nullable": pandas.read_csv(folder / "a.csv", dtype_backend="numpy_nullable"),
        "arrow types": pandas.read_parquet(folder / "a.parquet", dtype_backend="pyarrow"),
        "arrow": pyarrow.Table.from_pandas(frame),
    }
    for name, form in forms.items():
        assert values_of(in_memory(form)) == expected, name


def test_a_polars_frame_gives_the_cells_of_its_file():
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"a": polars.Series([0.1, None], dtype=polars.Float32), "b": ["x", "007"]})
    frame = frame.with_columns(polars.col("b").cast(polars.Categorical))
    assert [row.cells for row in in_memory(frame).rows] == [["0.1", "x"], ["", "007"]]


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        (np.float32(0.1), "0.1"),
        (np.datetime64("2021-03-04T09:30", "ns"), "2021-03-04 09:30:00"),
        *(
            (gap, "")
            for gap in (np.datetime64("NaT", "ns"), decimal.Decimal("NaN"), "#DIV/0!", " #N/A", "\\N")
        ),
        *((text, text) for text in ("NA", "nan", "None", "007", "#1", "#N/A is in my sheet")),
    ],
)
def test_errors_are_gaps_and_text_stays_text(value, cell):
    assert cell_text(value) == cell


def test_names_are_one_whatever_their_case_and_final_zero_but_not_their_first():
    assert len(set(map(folded, ["7", "7.0", " 7.00"]))) == len(set(map(folded, ["Straße", "STRASSE"]))) == 1
    assert len(set(map(folded, ["7", "007", "70", "7.1", "7.10"]))) == 5
