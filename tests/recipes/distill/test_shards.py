"""A corpus of shards."""

import gzip

import pytest
from support.commands import command
from support.shards import upload, write
from support.toy import assert_identical

from stoker import InputError
from stoker.recipes.distill.data.reading import Reader
from stoker.recipes.distill.data.sources import sources_of

SMALL = "--width 8 --embedding-width 8 --heads 1 --layers 1 --relation-heads 2 --max-tokens 16 --batch-size 4"


def test_shards_in_a_bucket_train_and_resume_as_the_same_texts_in_one_file(
    tmp_path, s3, labelled, teacher_of
):
    texts = list(labelled)[:120]
    (tmp_path / "all.txt").write_text("\n".join(texts), encoding="utf-8")
    write(tmp_path / "data" / "a.parquet", [{"text": text} for text in texts[:40]])
    write(tmp_path / "data" / "b.jsonl.zst", [{"text": text} for text in texts[40:80]])
    (tmp_path / "data" / "c.txt.gz").write_bytes(gzip.compress("\n".join(texts[80:]).encode()))
    url, flags = (
        upload(tmp_path / "data", s3.url),
        [*SMALL.split(), "--steps", 3, "--teacher", teacher_of("bert")],
    )
    command("train", "distill", tmp_path / "all.txt", *flags, "--out", tmp_path / "one")
    command("train", "distill", url, *flags, "--stop-after", "1 steps", "--out", tmp_path / "run", code=75)
    s3.requests.clear()
    command("resume", tmp_path / "run")
    assert_identical(tmp_path / "run", tmp_path / "one")
    assert not [request for request in s3.requests if request.key]


def test_a_cap_reads_only_the_first_shards_and_faults_have_their_line(tmp_path):
    write(
        tmp_path / "0.jsonl", [{"turns": [{"text": "a"}, {"text": "b"}]}, {"turns": [{"text": {"x": "c"}}]}]
    )
    (tmp_path / "1.jsonl").write_text("not read")
    (tmp_path / "corpus.toml").write_text('[[source]]\npath = "*.jsonl"\nfield = "turns[].text"\ncap = 2')
    [source] = sources_of(tmp_path / "corpus.toml", ())
    assert list(Reader(source, None).texts()) == ["a", "b"]
    [source] = sources_of(tmp_path / "{0..1}.jsonl", ("turns[].text",))
    with pytest.raises(InputError, match=r"0\.jsonl, line 2: .* holds an object"):
        list(Reader(source, None).texts())
