"""Each small parser reads back whatever is written in its forms, and refuses the rest without crashing."""

import contextlib
import dataclasses
import datetime
import io
import json
import tarfile
import zipfile

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.decoding import decode
from stoker.engine.settings import Runtime
from stoker.errors import InputError
from stoker.inputs.dates import is_date, read_dates
from stoker.inputs.literals import DEEPEST, structured
from stoker.inputs.markdown import read_markdown
from stoker.inputs.records import json_records
from stoker.inputs.tables import open_table
from stoker.inputs.unpacking import files_in
from stoker.shipping.hub import require_repo_name
from stoker.units import format_seconds, parse_seconds

DAYS = st.lists(st.dates(datetime.date(1950, 1, 1), datetime.date(2049, 12, 31)), min_size=1, max_size=5)
FORMS = {
    "ymd": [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%Y%m%d",
        "%Y%m%d1600",
        "%Y%m%d160000",
        "%Y-%m-%d 16:00:00-05:00",
        "%Y년 %m월 %d일",
    ],
    "dmy": ["%d.%m.%Y", "%d/%m/%y", "%d-%b-%Y", "%a, %d %B %Y"],
    "mdy": ["%m/%d/%Y", "%b %d, %Y", "%m/%d/%y 4:00 PM"],
}
VALUES = st.recursive(
    st.none() | st.integers() | st.booleans() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(DAYS, st.sampled_from([(order, form) for order in FORMS for form in FORMS[order]]))
def test_dates_are_read_back_in_any_spelling(days, spelling):
    order, form = spelling
    local, _ = read_dates([day.strftime(form) for day in days], str, order)
    assert local.astype("datetime64[s]").astype("datetime64[D]").tolist() == days


@given(st.lists(st.text("0123456789-/.: +TZmarpjun", max_size=24), min_size=1, max_size=3))
def test_anything_is_a_date_or_is_refused_with_its_place(cells):
    assert is_date(cells[0]) in (True, False)
    try:
        assert len(read_dates(cells, lambda index: f"line {index}")[0]) == len(cells)
    except InputError as error:
        assert str(error).startswith("line ")


@given(st.lists(VALUES, max_size=3), st.sampled_from([json.dumps, repr]))
def test_a_list_in_a_cell_is_read_back_as_json_or_python_spells_it(value, spell):
    assert structured(spell(value)) == value


@given(
    st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=2), max_size=3), st.sampled_from([None, 2])
)
@settings(max_examples=40)
def test_records_are_read_back_from_lines_and_from_one_array(records, indent):
    for text in (
        "\n".join(json.dumps(record, indent=indent) for record in records),
        json.dumps(records, indent=indent),
    ):
        assert [record for _, record in json_records(iter(io.StringIO(text)), "a")] == records


@pytest.mark.parametrize("depth", [DEEPEST - 1, DEEPEST, 900, 100_000])
def test_nesting_is_read_up_to_the_limit_and_refused_past_it(tmp_path, depth):
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n{"a": ' + "[" * depth + "]" * depth + "}")
    refused = pytest.raises(InputError, match=f"line 2.*limit is {DEEPEST} levels")
    with (
        refused if depth >= DEEPEST else contextlib.nullcontext(),
        open_table(tmp_path / "a.jsonl", ["a"]) as table,
    ):
        assert len(list(table.rows)[1].cells[0]) == 2 * depth


@given(st.integers(0, 3599))
def test_a_duration_is_read_back(seconds):
    assert parse_seconds(format_seconds(seconds), "time") == seconds


@given(st.lists(st.sampled_from(["..", "a", ""]), max_size=4), st.booleans())
@settings(max_examples=25)
def test_an_archive_writes_nothing_outside_its_scratch_folder(tmp_path_factory, parts, zipped):
    folder = tmp_path_factory.mktemp("archive")
    names = ["/".join([*parts, "b.txt"]), str(folder / "c.txt")]
    with (zipfile.ZipFile if zipped else tarfile.TarFile)(folder / "packed", "w") as archive:
        for name in names:
            archive.writestr(name, "") if zipped else archive.addfile(tarfile.TarInfo(name))
    places = [file.path for file in files_in(folder / "packed", {".txt"}, print)]
    assert [(place.parent.name[:7], place.name, place.parent.exists()) for place in places] == [
        ("stoker-", "0", False)
    ] * 2
    assert [path.name for path in folder.iterdir()] == ["packed"]


def test_an_array_on_one_line_may_be_longer_than_a_line_and_has_its_own_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.inputs.sniffing.LONGEST_LINE", 100)
    rows = [{"text": str(number)} for number in range(50)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    with open_table(tmp_path / "a.json", ["text"]) as table:
        assert len(list(table.rows)) == 50
    monkeypatch.setattr("stoker.inputs.records.LARGEST_JSON_DOCUMENT", 500)
    for indent in (None, 1):
        (tmp_path / "a.json").write_text(json.dumps(rows, indent=indent))
        with (
            pytest.raises(InputError, match=r"line 1: .* one object a line"),
            open_table(tmp_path / "a.json", ["text"]),
        ):
            pass


def test_parquet_and_markdown_are_refused_past_their_limits(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.inputs.unpacking._ALWAYS_ALLOWED_BYTES", 0)
    pandas.DataFrame({"text": ["a" * 10**7]}).to_parquet(tmp_path / "a.parquet", compression="zstd")
    with pytest.raises(InputError, match="expands more than"), open_table(tmp_path / "a.parquet", ["text"]):
        pass
    assert read_markdown("> " * (DEEPEST - 2) + "deep").text == "deep"
    for depth in (DEEPEST - 1, DEEPEST, DEEPEST + 1, 5000):
        with pytest.raises(InputError, match=r"line 2: .* limit of 100"):
            read_markdown("\n" + "> " * depth + "deep")


@given(
    st.dictionaries(
        st.sampled_from([field.name for field in dataclasses.fields(Runtime)]), VALUES, max_size=2
    )
)
def test_any_settings_are_decoded_as_they_are_or_refused(values):
    assert decode(Runtime, {"workers": 2}, "a.toml").workers == 2
    try:
        runtime = decode(Runtime, values, "a.toml")
    except InputError as error:
        assert any(name in str(error) for name in values)
    else:
        assert json.loads(json.dumps({name: getattr(runtime, name) for name in values})) == values


@given(st.text("ab/.-@ é", max_size=7))
def test_a_repository_is_an_owner_and_a_name_and_never_a_path(name):
    parts = name.split("/")
    is_valid = len(parts) == 2 and all(part[:1].isalpha() for part in parts) and not {*name} & {*"@ é"}
    with contextlib.nullcontext() if is_valid else pytest.raises(InputError):
        require_repo_name(name)
