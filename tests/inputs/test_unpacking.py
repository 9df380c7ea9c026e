import gzip
import shutil

import pytest

from stoker.inputs.unpacking import content_key, files_in


@pytest.fixture
def folder(tmp_path):
    for name in (
        "b.md",
        "sub/a.MD",
        ".git/c.md",
        "sub/._a.md",
        "picture.png",
        "out/run.json",
        "out/metrics.jsonl",
    ):
        (tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "site" / name).write_text(name)
    (tmp_path / "site" / "a.md.gz").write_bytes(gzip.compress(b"packed"))
    return tmp_path / "site"


@pytest.mark.parametrize("kind", [None, "zip", "tar", "gztar", "xztar"])
def test_an_archive_gives_the_files_of_its_folder_in_the_same_order(folder, kind):
    source = folder.parent / shutil.make_archive(folder, kind, folder) if kind else folder
    found = [(file.suffix, file.path.read_text()) for file in files_in(source, {".md"})]
    assert found == [(".md", "packed"), (".md", "b.md"), (".md", "sub/a.MD")]


def test_a_run_folder_among_the_data_is_not_read(folder):
    assert list(files_in(folder, {".jsonl"})) == []


def test_a_folders_key_follows_the_files_that_are_read(folder):
    before = content_key(folder, {".md"})
    (folder / "picture.png").write_text("another")
    assert content_key(folder, {".md"}) == before
    (folder / "sub" / "a.MD").write_text("another")
    assert content_key(folder, {".md"}) != before
