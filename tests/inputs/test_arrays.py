import io
import json
import zipfile

import numpy as np
import pytest

from stoker import InputError
from stoker.inputs.tables import open_table


def read(path):
    with open_table(path, ["label"]) as table:
        return table.columns, [row.cells for row in table.rows]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_are_read_as_the_same_table_in_json_is(tmp_path, save):
    arrays = {
        "label": np.array([b"007", b"NA"]),
        "x": np.asfortranarray([[0.1, 2], [np.nan, -3]], np.float32),
        "picture": (np.arange(8, dtype=np.float32) / 10).reshape(2, 2, 2, 1),
        "one": np.array([[True], [False]]),
        "people": np.array([("é", "2021-03-04"), ("b", "NaT")], [("name", "U1"), ("day", "M8[ns]")]),
    }
    with (tmp_path / "a.data").open("wb") as file:
        save(file, **arrays)
    rows = [
        {"label": "007", "x_0": 0.1, "x_1": 2, "picture": [[0.0, 0.1], [0.2, 0.3]], "one": True},
        {"label": "NA", "x_0": None, "x_1": -3, "picture": [[0.4, 0.5], [0.6, 0.7]], "one": False},
    ]
    rows = [rows[0] | {"name": "é", "day": "2021-03-04"}, rows[1] | {"name": "b", "day": None}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert read(tmp_path / "a.data") == read(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x_train": np.ones((3, 2)), "x_test": np.ones((2, 2))}, r"x_train \[3, 2\], x_test \[2, 2\]"),
        ({"label": np.array(3)}, "one length"),
        ({"label": np.array([{}, None])}, "unpickles nothing"),
        ({"photos": np.ones((2, 4, 4, 3))}, r'"photos" has the shape \[2, 4, 4, 3\]'),
        ({"x": np.ones((2, 2)), "x_1": np.ones(2)}, "more than one column is called x_1"),
        ({"label": np.ones(0)}, "is empty"),
    ],
)
def test_arrays_that_are_no_table_are_refused_with_the_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.npz")


def test_a_lone_array_and_one_that_was_cut_short_are_explained(tmp_path):
    np.save(whole := io.BytesIO(), np.ones(100))
    (tmp_path / "a.npy").write_bytes(whole.getvalue())
    with pytest.raises(InputError, match=r"np\.savez"):
        read(tmp_path / "a.npy")
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("label.npy", whole.getvalue()[:-8])
    with pytest.raises(InputError, match="cannot be read as arrays"):
        read(tmp_path / "a.npz")


@pytest.mark.parametrize("kind", [">f4", np.longdouble])
def test_floats_of_any_byte_order_and_width_keep_their_digits(tmp_path, kind):
    np.savez(tmp_path / "a.npz", label=np.array(["0.1"]).astype(kind), grid=np.ones((1, 2, 2), kind))
    np.savez(tmp_path / "b.npz", label=np.array([0.1]), grid=np.ones((1, 2, 2)))
    assert read(tmp_path / "a.npz") == read(tmp_path / "b.npz")


def test_a_file_that_only_has_the_name_of_arrays_is_not_read_as_text(tmp_path):
    (tmp_path / "a.npz").write_text("label,x\na,1\n")
    with pytest.raises(InputError, match="holds no arrays"):
        read(tmp_path / "a.npz")
