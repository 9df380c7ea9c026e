import gzip
import os
import shutil
from pathlib import Path

import pytest

from stoker.errors import InputError
from stoker.inputs.unpacking import content_key, files_in, unpacked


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
    notes = []
    found = [(file.suffix, file.path.read_text()) for file in files_in(source, {".md"}, notes.append)]
    assert found == [(".md", "packed"), (".md", "b.md"), (".md", "sub/a.MD")]
    assert "other files are not read" in notes[0] and "picture.png" in notes[0]


def test_linked_folders_are_read_once_and_a_readme_only_if_asked_for(folder, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    for name in ("far.md", "README.md", "Licence to fly.md"):
        (tmp_path / "elsewhere" / name).write_text(name)
    for link, target in {"linked": "../elsewhere", "again": "sub", "sub/up": "..", "top": ".."}.items():
        (folder / link).symlink_to(target)
    (folder / "twice").symlink_to("../elsewhere")
    (tmp_path / "elsewhere" / "loop").symlink_to(".")

    def read(**options):
        return [file.path.read_text() for file in files_in(folder, {".md"}, print, **options)]

    assert read() == ["packed", "b.md", "Licence to fly.md", "far.md", "sub/a.MD"]
    assert len(read(readmes=True)) == 6


@pytest.mark.parametrize("zipped", [False, True])
def test_one_broken_file_of_many_ends_the_reading_or_is_skipped_by_name(folder, zipped):
    (folder / "a.md.gz").write_bytes(gzip.compress(b"packed")[:-9])
    source, notes = folder.parent / shutil.make_archive(folder, "zip", folder) if zipped else folder, []
    with pytest.raises(InputError, match="cannot be read"):
        list(files_in(source, {".md"}, print))
    assert len(list(files_in(source, {".md"}, notes.append, skip_broken=True))) == 2
    assert "a.md.gz cannot be read" in notes[-1]


def test_a_run_folder_among_the_data_is_not_read(folder):
    assert list(files_in(folder, {".jsonl"}, print)) == []


def test_a_folders_key_follows_the_files_that_are_read(folder):
    before = content_key(folder, {".md"})
    (folder / "picture.png").write_text("another")
    assert content_key(folder, {".md"}) == before
    (folder / "sub" / "a.MD").write_text("another")
    assert content_key(folder, {".md"}) != before


def test_a_name_that_is_not_utf8_is_read_and_can_be_written(folder):
    (folder / os.fsdecode(b"caf\xe9.md")).write_text("text")
    names = [file.name for file in files_in(folder, {".md"}, str.encode)]
    assert f"{folder}/caf\\xe9.md" in "".join(names).encode().decode()


@pytest.mark.parametrize(
    "name", ["loop.md", "loop.md/a.md", "x" * 300, "x/" * 3000, "."], ids=lambda n: n[:12]
)
def test_a_loop_of_links_and_an_overlong_path_are_plain_errors(folder, name):
    (folder / "loop.md").symlink_to("loop.md")
    assert content_key(folder / name, {".md"})
    with pytest.raises(InputError, match="cannot be read"):
        list(files_in(folder / name, {".md"}, print))
    with pytest.raises(InputError, match=r"cannot be read|is a folder"), unpacked(folder / name):
        pass


def test_a_sub_folder_that_cannot_be_listed_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(20):
        Path("x" * 250).mkdir()
        os.chdir("x" * 250)
    Path("a.md").write_text("out of reach")
    with pytest.raises(InputError, match="cannot be read"):
        list(files_in(tmp_path, {".md"}, print))
