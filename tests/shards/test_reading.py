"""From patterns and files to rows."""

import gzip
import os
import tarfile

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import torch
from support import shards, toy
from support.commands import command
from support.shards import KINDS, WINDOW_MB, corpus, records, tar_of, write
from torch.utils.data import IterableDataset, Subset

from stoker import InputError, Shards, Task
from stoker.engine.data.hugging_face import rows_at_once
from stoker.inputs.cache import cache_folder
from stoker.runs.buckets import Bucket


def read(pattern):
    return list(Shards(pattern, window_mb=WINDOW_MB))


def test_every_kind_gives_its_rows_in_order_and_says_where_they_are(tmp_path):
    rows = Shards(corpus(tmp_path), window_mb=WINDOW_MB)
    assert [shards.record(row) for row in rows] == records(range(600))
    assert rows[-1] == {"__key__": "599", "json": records([599])[0]}
    places = [rows.place(index).removeprefix(f"{tmp_path}/") for index in (77, 199, 345, 450)]
    assert places == [
        "00.jsonl, line 78",
        "01.jsonl.gz, line 100",
        "03.parquet, row 46",
        "04.tar, sample 450",
    ]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_however_saved(tmp_path, end):
    texts = [f" é{n}\u2028\x0c\0{'x' * n}" for n in range(90)]
    data = ("\ufeff" + end + f"{end} {end}".join(texts)).encode()
    (tmp_path / "a.txt").write_bytes(data)
    (tmp_path / "b.TXT.gz").write_bytes(gzip.compress(data[:99]) + gzip.compress(data[99:] + b"\n" * 600))
    rows = Shards(tmp_path / "*", window_mb=WINDOW_MB)
    assert list(rows) == [{"text": text} for text in texts] * 2
    assert rows.place(179).endswith("b.TXT.gz, line 180")


def test_a_tar_sample_is_the_files_that_share_a_key(tmp_path):
    key = "v1.2/" + "long" * 40
    names = {"README": b"x", "._0.jpg": b"x", f"./{key}.JPG": b"\xff" * 700, f"./{key}.cls": b"7\n"}
    (tmp_path / "a.tgz").write_bytes(gzip.compress(tar_of([*names.items(), ("1.en.txt", "é".encode())])))
    assert read(tmp_path / "a.tgz") == [
        {"__key__": key, "jpg": b"\xff" * 700, "cls": 7},
        {"__key__": "1", "en.txt": "é"},
    ]


@pytest.mark.parametrize("group_rows", [3, 500])
def test_parquet_gives_what_pyarrow_does_whatever_the_row_groups(tmp_path, group_rows):
    rows = [{"a": n if n % 3 else None, "b": {"c": [b"x"] * (n % 4)}, "d": f"{n % 5}"} for n in range(500)]
    more = [{"f": n / 3, "g": "é" * (n % 3), "h": [n] * (n % 3), "i": [None, n], "j": ""} for n in range(500)]
    table = pyarrow.Table.from_pylist([row | other for row, other in zip(rows, more, strict=True)])
    table = table.append_column("e", table["d"].dictionary_encode())
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", group_rows)
    pyarrow.parquet.write_table(table[:0], tmp_path / "empty.parquet")
    assert read(tmp_path / "*.parquet") == table.to_pylist()


def test_patterns_match_the_same_files_on_a_disk_and_in_a_bucket(tmp_path, s3):
    names = ["a-08.txt", "a-09.txt", "a-10.txt", "b.txt", ".b.txt", "x/c.txt", "x/y/d.txt", "z/c.txt"]
    for name in names:
        (path := tmp_path / "[all]" / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_text(name)
        Bucket(s3.url).write(f"all/{name}", name.encode())
    expected = {
        "*.txt": names[:4],
        "a-{08..10}.txt": names[:3],
        "?-0[9].txt": ["a-09.txt"],
        "**/[cd].txt": names[5:],
        "x/**": ["c.txt", "y/d.txt"],
        "{x,z}/c.txt": ["x/c.txt", "z/c.txt"],
    }
    for folder in (tmp_path / "[all]", f"{s3.url}/all"):
        assert {rest: [*Shards(f"{folder}/{rest}").files] for rest in expected} == expected
        assert read([f"{folder}/b.txt", f"{folder}/x/*.txt"]) == [{"text": "b.txt"}, {"text": "x/c.txt"}]
        assert read(f"{folder}/b.txt") == [{"text": "b.txt"}]
        for rest, missing in (("a-{09..11}.txt", "a-11.txt"), ("x", "x")):
            with pytest.raises(InputError, match=f"No shard matches .*/{missing}"):
                Shards(f"{folder}/{rest}")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kept", [0, 0.62])
def test_a_truncated_shard_is_named(tmp_path, kind, kept):
    write(path := tmp_path / f"cut.{kind}", records(range(100)))
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(InputError, match=f"cut.{kind}.* truncated"):
        len(Shards(path))


def link():
    (info := tarfile.TarInfo("1.jpg")).type, info.linkname = tarfile.LNKTYPE, "0.jpg"
    return tar_of([("0.jpg", b"x")])[:1024] + info.tobuf() + bytes(1024)


BAD = {
    "a.csv": (b"a,b", "a.csv is no shard"),
    "a.json": (b'[\n{"a": 1}\n]', "a.json, line 1: a row is one JSON object on one line"),
    "a.jsonl": (b"{}\n" * 200 + b"\n{oops}\n{}\n", "a.jsonl, line 202: .*Expecting property name"),
    "b.jsonl": (b"{}\n[1]\n{}", "b.jsonl, line 2: .*not an object"),
    "a.txt": (b"ok\r\n" * 200 + "é".encode("cp1252"), "a.txt, line 201: this is not UTF-8"),
    "b.txt": ("text".encode("utf-16-le"), "b.txt, line 1: this is not UTF-8"),
    "c.txt": (b"\n \n", "holds no row"),
    "a.txt.gz": (b"plain", "a.txt.gz is truncated or damaged"),
    "a.parquet": (b"version https://git-lfs", "git lfs pull"),
    "a.tar": (tar_of([("0.a", b""), ("1.a", b""), ("0.b", b"")]), 'sample "0" are apart'),
    "b.tar": (tar_of([("0.a", b"x"), ("1.a", b"x")])[:1024], "b.tar is truncated"),
    "c.tar": (tar_of([("0.a", b"x")]) * 2, "c.tar is truncated or damaged"),
    "d.tar": (tar_of([("0.cls", b"cat")]), "d.tar: 0.cls cannot be read"),
    "e.tar": (link(), "1.jpg is a link"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name):
    (tmp_path / name).write_bytes(BAD[name][0])
    with pytest.raises(InputError, match=BAD[name][1]):
        read(tmp_path / name)


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet", "tar"])
@pytest.mark.parametrize("harm", ["has changed", "is missing", "was cut"])
def test_a_shard_that_is_harmed_while_in_use_is_named(tmp_path, kind, harm):
    write(path := tmp_path / f"a.{kind}", rows := records(range(100)))
    source = Shards(path, window_mb=WINDOW_MB)
    assert len(source) == 100
    rows[97]["ids"] = rows[97]["ids"][::-1]
    {"has changed": lambda: write(path, rows), "is missing": path.unlink}.get(
        harm, lambda: os.truncate(path, path.stat().st_size // 2)
    )()
    with pytest.raises(InputError, match=f"a.{kind} {harm}"):
        list(source)


def test_touching_a_shard_does_no_harm(tmp_path):
    source = Shards(corpus(tmp_path), window_mb=WINDOW_MB)
    assert len(source) == 600
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    assert [shards.record(row) for row in source] == records(range(600))


def test_the_cache_stays_under_its_cap_mends_itself_and_can_be_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_GB", "2e-5")
    pattern, sizes = corpus(tmp_path, ["jsonl.gz"] * 12), []
    rows = Shards(pattern, window_mb=WINDOW_MB)
    for index in range(0, 1200, 50):  # by index, so that no thread fetches ahead meanwhile
        assert rows[index]["index"] == index
        sizes.append(sum(entry.stat().st_size for entry in os.scandir(cache_folder() / "shards")))
    assert 10_000 < max(sizes) <= 20_000 and len([*cache_folder().glob("shard-index/*")]) == 12
    monkeypatch.delenv("STOKER_CACHE_GB")
    for number, path in enumerate(cache_folder().glob("*/*")):
        toy.flip_a_bit(path) if number % 2 else os.truncate(path, 10)
    assert read(pattern) == records(range(1200))
    assert "shard-index" in command("cache").out
    command("cache", "--clear")
    assert not [*cache_folder().glob("*/*")]


def test_what_cannot_be_resumed_or_would_crawl_gets_the_way_out(tmp_path):
    class Sized(IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            yield 1

    for rows in (Sized(), datasets.Dataset.from_list(records([1])).to_iterable_dataset()):
        with pytest.raises(InputError, match=r"IterableDataset.*stoker\.Shards"):
            Task(rows, toy.loss)
    with pytest.raises(InputError, match="Choose files"):
        Task(Subset(Shards(corpus(tmp_path, ["jsonl"])), [1, 2]), toy.loss)


def test_a_hugging_face_dataset_is_fetched_by_batch_and_trains_as_its_rows_do(tmp_path, monkeypatch):
    table = datasets.Dataset.from_list(rows := records(range(50)))
    expected = shards.fit(
        Task(rows, toy.loss, collate=toy.collate, augment=shards.augment), tmp_path / "a", 3
    )
    asked, original = [], datasets.Dataset.__getitems__
    monkeypatch.setattr(datasets.Dataset, "__getitems__", lambda *a: asked.append(len(a[1])) or original(*a))
    model = shards.fit(Task(table, toy.loss, collate=toy.collate, augment=shards.augment), tmp_path / "b", 3)
    toy.assert_identical(model, expected)
    assert asked == [24, 24, 2]
    tensors = table.with_format("torch")
    torch.testing.assert_close(rows_at_once(tensors, [9, 2, 3]), [tensors[9], tensors[2], tensors[3]])
    gaps = datasets.Dataset.from_dict({"ids": [[1, 2], [3, None]]}).with_format("torch")
    assert rows_at_once(gaps, [0, 1]) is rows_at_once(table.with_transform(dict), [0, 1]) is None
