"""Runs on shards."""

import functools
import json
import os
import shutil
import threading

import pytest
import torch
from support import standin, toy
from support.processes import on_ranks, succeed
from support.shards import corpus, fit, noting, records, task, upload, write
from torch import nn

import stoker
from stoker import InputError, Mean, Runtime, Shards, Stage, Stopped, Task
from stoker.engine.data.shards import files, reader
from stoker.explain.checking import findings
from stoker.explain.scripts import instead_of_fit


def pause(tasks, out, steps=5, length=12, **arguments):
    with pytest.raises(Stopped):
        fit(tasks, out, length, stop_after=f"{steps} steps", **arguments)


def test_a_run_ends_on_the_same_bits_whatever_the_workers_the_cache_and_the_place(tmp_path, s3, monkeypatch):
    def tasks(pattern):
        return {
            "a": task(pattern, val=pattern.replace("*", "0[13].*")),
            "b": task(pattern.replace("*", "03.*")),
        }

    pattern = corpus(tmp_path / "data", rows=30)
    whole = fit(tasks(pattern), tmp_path / "whole", 20)
    for place, workers, cap in [
        (pattern, 2, "20"),
        (f"{shutil.copytree(tmp_path / 'data', tmp_path / 'copy', copy_function=shutil.copy)}/*", 0, "0"),
        (upload(tmp_path / "data", f"{s3.url}/data"), 2, "20"),
    ]:
        monkeypatch.setenv("STOKER_CACHE", str(tmp_path / f"cache-{len(place)}"))
        monkeypatch.setenv("STOKER_CACHE_GB", cap)
        with pytest.raises(Stopped):
            fit(tasks(place), tmp_path / "run", 20, workers=workers, stop_after="5 steps")
    toy.assert_identical(fit(tasks(pattern), tmp_path / "run", 20), whole)
    assert toy.history(tmp_path / "run") == toy.history(tmp_path / "whole")


def test_an_empty_machine_resumes_from_a_bucket_without_reading_it_through(tmp_path, s3, monkeypatch):
    corpus(tmp_path / "data", ["jsonl"] * 4, rows=20_000)
    pattern, size = upload(tmp_path / "data", s3.url), sum(p.stat().st_size for p in tmp_path.glob("data/*"))
    monkeypatch.setattr("stoker.engine.data.shards.order.BLOCKS_A_WINDOW", 8)

    def tasks():
        return Task(Shards(pattern, lanes=2, window_mb=2), toy.loss, collate=toy.collate)

    pause(tasks(), tmp_path / "run")
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "empty"))
    s3.requests.clear()
    fit(tasks(), tmp_path / "run")
    assert 0 < sum(request.received for request in s3.requests) < size / 20


def test_training_waits_for_a_store_that_is_away_and_gives_up_in_the_end(tmp_path, s3, monkeypatch):
    whole = fit(task(corpus(tmp_path / "data", ["jsonl.gz", "parquet"], 30)), tmp_path / "whole")
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "empty"))
    remote = task(upload(tmp_path / "data", s3.url))
    assert len(remote.rows) == 60
    waiting = threading.Event()
    s3.before = lambda request: request.key and not waiting.is_set() and 503
    monkeypatch.setattr(files, "warn", lambda message: waiting.set())
    toy.assert_identical(fit(remote, tmp_path / "run"), whole)
    assert waiting.is_set()
    monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0)
    with s3.down(), pytest.raises(stoker.StokerError, match=r"does not answer.*once it is back"):
        Shards(f"{s3.url}/*")


def test_an_object_that_is_overwritten_is_named_in_training_and_at_a_resume(tmp_path, s3, monkeypatch):
    write(path := tmp_path / "data" / "a.parquet", rows := records(range(100)))
    pause(task(pattern := upload(path.parent, s3.url)), tmp_path / "run")
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "empty"))
    in_use = Shards(pattern)
    assert len(in_use) == 100
    rows[97]["ids"].reverse()  # which leaves the footer as it was
    write(path, rows)
    upload(path.parent, s3.url)
    with pytest.raises(InputError, match=r"a\.parquet has changed"):
        in_use[0]
    with pytest.raises(InputError, match=r"a\.parquet\.content: was"):
        fit(task(pattern), tmp_path / "run")


def test_a_resume_names_the_shards_that_changed_went_or_came(tmp_path):
    pause(task(pattern := corpus(tmp_path / "data")), tmp_path / "run")
    for name, first in (("00.jsonl", 0), ("03.parquet", 300)):
        (rows := records(range(first, first + 100)))[97]["ids"].reverse()
        write(tmp_path / "data" / name, rows)
    write(tmp_path / "data" / "01.jsonl.gz", records(range(100, 150)))
    (tmp_path / "data" / "04.tar").rename(tmp_path / "data" / "06.tar")
    with pytest.raises(InputError) as refusal:
        fit(task(pattern), tmp_path / "run", mended_rows=True)
    message = str(refusal.value)
    for part in (
        "00.jsonl.content",
        "01.jsonl.gz.rows: was 100, is now 50",
        "03.parquet.content",
        "04.tar: was",
    ):
        assert part in message
    assert "06.tar: was (none)" in message and "02.jsonl" not in message and "05.tar" not in message


def test_after_a_bad_line_is_mended_the_epoch_still_sees_every_row_once(tmp_path):
    pattern, seen = corpus(tmp_path / "data", ["jsonl", "jsonl.gz", "parquet", "tar"], 90), []
    lines = (path := tmp_path / "data" / "00.jsonl").read_text().splitlines()
    path.write_text("\n".join([*lines[:40], "{", *lines[41:]]))
    with pytest.raises(InputError, match=r"00\.jsonl, line 41: .*mended_rows"):
        fit(task(pattern, loss=noting(seen)), tmp_path / "run", 15)
    assert 0 < len(seen) < 360
    for number, path in enumerate(sorted(tmp_path.glob("data/*"))):
        rows = [
            row | {"more": "x" * (row["index"] % 50)} for row in records(range(90 * number, 90 * number + 90))
        ]
        write(path, rows, group_rows=25)
    fit(task(pattern, loss=noting(seen)), tmp_path / "run", 15, mended_rows=True)
    assert sorted(seen) == list(range(360))


def on_a_node_of_its_own(folder):
    """Each rank has its own copy of the shards, and its own cache."""
    rank, seen, loaded = os.environ["RANK"], [], set()
    os.environ["STOKER_CACHE"] = str(folder / f"cache{rank}")
    pattern = f"{shutil.copytree(folder / 'data', folder / rank)}/*"
    unpack = reader.Reader._unpack
    reader.Reader._unpack = lambda *a: loaded.add(a[1]) or unpack(*a)
    with pytest.raises(Stopped):
        fit(task(pattern, pattern), folder / "resumed", 10, 48, dropout=0, stop_after="9 steps")
    before_validation = sorted(loaded)
    fit(task(pattern, pattern, noting(seen)), folder / "two", 10, 48, dropout=0)
    (folder / f"{rank}.json").write_text(json.dumps([seen, before_validation]))
    fit(task(pattern, pattern), folder / "resumed", 10, 48, dropout=0)
    fit(task(pattern, loss=noting(mixed := []), split="ranks"), folder / "coupled", 1, 48)
    assert {index // 120 for index in mixed} == {0, 1, 2, 3}


def test_ranks_see_the_same_rows_and_each_reads_only_its_own_shards(tmp_path):
    pattern, alone = corpus(tmp_path / "data", ["jsonl.gz", "parquet"] * 4, 60), []
    fit(task(pattern, pattern, noting(alone)), tmp_path / "one", 10, 48, dropout=0)
    codes, output = on_ranks(2, on_a_node_of_its_own, tmp_path)
    assert codes == [0, 0], output
    (first, its_shards), (second, others) = (json.loads((tmp_path / f"{n}.json").read_text()) for n in (0, 1))
    for step in range(10):
        parts = [rows[24 * step : 24 * step + 24] for rows in (first, second)]
        assert sorted(parts[0] + parts[1]) == sorted(alone[48 * step : 48 * step + 48])
    assert sorted(alone) == list(range(480)) and len(its_shards) == len(others) == 4
    assert toy.largest_difference(tmp_path / "one", tmp_path / "two") < 1e-5
    one, two = (toy.summary(tmp_path / name)["metrics"]["loss"] for name in ("one", "two"))
    assert one == pytest.approx(two, rel=1e-5)
    toy.assert_identical(tmp_path / "two", tmp_path / "resumed")


def on_stand_in(folder):
    standin.install()
    tasks = task(pattern := corpus(folder / "data", rows=10), pattern)
    fit(tasks, folder / "straight", 4, device=standin.NAME)
    pause(tasks, folder / "paused", 2, length=4, device=standin.NAME)
    fit(tasks, folder / "paused", 4, device=standin.NAME)


def test_a_device_that_prefetches_resumes_on_the_same_bits(tmp_path):
    succeed(on_stand_in, tmp_path)
    toy.assert_identical(tmp_path / "paused", tmp_path / "straight")


def test_batch_norm_sees_all_parts_of_the_data_in_each_micro_batch(tmp_path):
    parts = []

    def loss(model, batch):
        parts.append(len({index // 120 for index in batch[2]}))
        return Mean(model(torch.tensor(batch[2])[:, None] / 480).square().sum(), len(batch[2]))

    stage = Stage("main", task(corpus(tmp_path / "data", ["jsonl"], 480), loss=loss, length=None), 3, 96)
    stoker.fit(nn.BatchNorm1d(1), stage, tmp_path / "run", runtime=Runtime("cpu", micro_batch=24))
    assert parts == [4] * 12


def test_check_and_replay_read_little_and_name_the_lines(tmp_path, monkeypatch):
    write(tmp_path / "val.jsonl", records([5000, 7]))
    pattern, unpacked, unpack = (
        corpus(tmp_path / "data", ["jsonl.gz"] * 40, 400),
        set(),
        reader.Reader._unpack,
    )
    monkeypatch.setattr("stoker.engine.data.shards.order.BLOCKS_A_WINDOW", 32)
    monkeypatch.setattr("stoker.engine.data.shards.order.usual_windows_a_round", lambda index: 8)
    monkeypatch.setattr(reader.Reader, "_unpack", lambda *a: unpacked.add(a[1]) or unpack(*a))
    monkeypatch.setattr("stoker.explain.leakage._MOST_ROWS", 300)
    rows = task(pattern, tmp_path / "val.jsonl")
    start = functools.partial(fit, rows, tmp_path / "run", 3)
    found = dict(
        instead_of_fit(start, "", lambda call: [(f.check, f) for _, f in findings(call, lambda _: "no")])
    )
    assert found["overfitting"].passed and "1 is training row 7" in found["leakage"].message
    model = start()
    stage = Stage("main", rows, 3, 24, stoker.Optim(lr=0.02), eval_every=3)
    again = stoker.replay(tmp_path / "run", 2, model=model, stages=stage, device="cpu")
    assert again.exact and len(again.rows) == 24 and len(unpacked) < 16
    for row in again.rows:
        assert row.place.endswith(f"{row.index // 400:02}.jsonl.gz, line {row.index % 400 + 1}")
