import importlib.util
import multiprocessing
import os
from pathlib import Path

import pytest

from stoker.errors import InputError
from stoker.runs.buckets import Bucket, Changed, NoSuchObject, Refused, Unreachable, is_url


def test_a_url_is_known_also_after_path_has_folded_its_slashes():
    assert is_url("s3://b/run") and is_url(Path("s3://b/run")) and is_url("ftp://host/run")
    assert not any(map(is_url, ["runs/a", "C:/runs", "C:\\runs", "/data/s3://x", "run:1", None]))
    assert Bucket(Path("S3://b/runs//mine/")).url == "s3://b/runs/mine"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("ftp://host/run", "begins with s3://"),
        ("s3://", "s3://BUCKET/FOLDER"),
        ("s3://b/../c", "s3://BUCKET/FOLDER"),
        ("s3://key:hunter2@b/run", "password"),
        ("s3://key:hunter2/more@b/run", "password"),
        ("s3://b/run?X-Amz-Signature=hunter2", "signature"),
        ("https://me:hunter2@host/run?sig=hunter2", "begins with s3://"),
    ],
)
def test_a_bad_url_is_refused_without_repeating_its_secret(url, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        Bucket(url)
    assert "hunter2" not in str(refusal.value)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r'pip install "stoker\[buckets\]"'):
        Bucket("s3://b/run")


def test_objects_come_back_whole_or_in_ranges_and_large_ones_go_in_parts(s3, tmp_path):
    bucket, data = Bucket(f"{s3.url}/my runs"), os.urandom(9 << 20)
    (tmp_path / "large").write_bytes(data)
    bucket.upload("a/é #1%.bin", tmp_path / "large")
    assert sum("partNumber" in request.query for request in s3.requests) == 2
    Bucket(f"{s3.url}/my runs2").write("other", b"")
    [listed] = bucket.list()
    assert listed == bucket.stat("a/é #1%.bin") and listed.size == len(data)
    assert bucket.read(listed.key, (5, 9), listed.etag) == data[5:9]
    bucket.download(listed.key, tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == data
    bucket.write(listed.key, b"other")
    with pytest.raises(Changed):
        bucket.read(listed.key, (0, 2), listed.etag)
    bucket.delete(listed.key)
    assert not bucket.list()


def test_a_conditional_write_needs_the_current_version(s3):
    bucket = Bucket(s3.url)
    first = bucket.replace("head", b"1", None)
    second = bucket.replace("head", b"2", first)
    for stale in (None, first):
        with pytest.raises(Changed):
            bucket.replace("head", b"3", stale)
    assert bucket.read_versioned("head") == (b"2", second)


def test_passing_errors_are_told_from_lasting_ones(s3, monkeypatch):
    with pytest.raises(NoSuchObject):
        Bucket(s3.url).read("absent")
    for ask in (Bucket("s3://absent/run").list, lambda: Bucket("s3://absent/run").read("a")):
        with pytest.raises(Refused, match="no such bucket"):
            ask()
    with s3.down(), pytest.raises(Unreachable, match="503"):
        Bucket(s3.url).list()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wrong")
    for ask in (Bucket(s3.url).list, lambda: Bucket(s3.url).write("a", b"")):
        with pytest.raises(Refused, match="credentials"):
            ask()


def _read_in_worker(bucket):
    with pytest.raises(NoSuchObject):
        bucket.read("absent")
    return bucket.read("a")


def test_a_worker_forked_after_a_request_can_make_its_own(s3):
    (bucket := Bucket(s3.url)).write("a", b"text")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(_read_in_worker, [bucket]).get(60) == b"text"
