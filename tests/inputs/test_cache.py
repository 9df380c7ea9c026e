import errno
import fcntl
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from support.commands import command
from support.processes import Process, succeed
from support.toy import flip_a_bit

from stoker import InputError
from stoker.inputs.cache import Entry, cache_folder, cached, streamed
from stoker.inputs.eviction import generated_folder


def test_an_entry_is_built_once_mapped_and_built_again_if_damaged():
    builds = []

    def values(key):
        build = lambda: builds.append(key) or Entry({"values": np.arange(1000)}, {})  # noqa: E731
        return cached("kind", key, build).arrays["values"]

    assert isinstance(values("a").base, np.memmap)
    values("a")
    flip_a_bit(next(cache_folder().glob("*/values.npy")))
    assert np.array_equal(values("a"), np.arange(1000))
    values("b")
    assert builds == ["a", "a", "b"]


def megabyte(kind):
    return cached(kind, "key", lambda: Entry({"values": np.ones(10**6, np.uint8)}, {})).arrays["values"]


def kinds_left():
    return sorted(path.parent.name.partition("-")[0] for path in cache_folder().glob("*/values.npy"))


def test_the_least_recently_used_entries_go_above_the_cap(monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_GB", "0.0035")
    for age, kind in enumerate("cba", 1):
        megabyte(kind)
        os.utime(next(cache_folder().glob(f"{kind}-*/")), (0, time.time() - 100 * age))
    megabyte("a")
    assert kinds_left() == ["a", "b", "c"]
    megabyte("d")
    assert kinds_left() == ["a", "c", "d"]
    assert len(list(cache_folder().iterdir())) == 6  # with their lock files


def test_an_entry_stays_for_as_long_as_a_view_of_it_lives(monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_GB", "0")
    view = megabyte("a")[:5]
    megabyte("b")
    assert kinds_left() == ["a", "b"]
    del view
    megabyte("c")
    assert kinds_left() == ["c"]


def use_one_and_build_another(ready):
    def write(writer):
        writer.add("values", used)
        ready.touch()
        time.sleep(100)

    used = megabyte("songs")
    (generated_folder(cache_folder()) / f"moves-{'0' * 16}.jsonl").write_text("{}\n")
    streamed("latents", "key", write)


def test_clearing_spares_what_another_process_uses_or_builds_until_it_is_killed(tmp_path):
    megabyte("tokens")
    other = Process(use_one_and_build_another, tmp_path / "ready")
    try:
        other.until((tmp_path / "ready").exists)
        done = command("cache", "--clear")
    finally:
        other.kill()
    assert kinds_left() == ["latents", "songs"]
    assert done.out.startswith("Freed 1.0 MB.")
    assert {line.split()[0] for line in done.out.splitlines()[-3:]} == {"generated", "latents", "songs"}
    assert "holds 0 bytes" in command("cache", "--clear").out
    assert {path.name for path in cache_folder().rglob("*")} == {"generated", ".stoker.lock"}


def test_clearing_removes_only_what_stoker_wrote(tmp_path):
    megabyte("songs")
    [entry], digits = cache_folder().glob("*/"), "0123456789abcdef"
    names = [
        "a.npy",
        "a.lock",
        f"songs-{digits}/a.npy",
        f"photos-{digits}.lock",
        f"photos-{digits}/entry.json",
    ]
    names += [f"{entry.name}/notes.txt", "generated/mine.jsonl", "demo-decide/tasks.toml"]
    mine = [cache_folder() / name for name in names]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    elsewhere = Path(shutil.copytree(entry, tmp_path / "copy"))
    (cache_folder() / f"tokens-{digits}").symlink_to(elsewhere)
    command("cache", "--clear")
    assert all(path.exists() for path in [*mine, elsewhere / "values.npy"])
    assert [path.name for path in entry.iterdir()] == ["notes.txt"]


def test_the_command_shows_each_kind_and_writes_nothing(monkeypatch, tmp_path):
    megabyte("songs")
    first, _, row = command("cache").out.splitlines()
    assert first == f"{cache_folder()} holds 1.0 MB, and its cap is 20 GB."
    assert row.split()[:4] == ["songs", "1", "1.0", "MB"]
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "none"))
    assert "holds 0 bytes" in command("cache", "--clear").out
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("cap", ["10GB", "-1", "nan"])
def test_a_cap_that_is_no_size_is_refused_before_any_work(monkeypatch, cap):
    monkeypatch.setenv("STOKER_CACHE_GB", cap)
    with pytest.raises(InputError, match=f'STOKER_CACHE_GB: "{cap}" is not a number of gigabytes'):
        megabyte("a")
    assert kinds_left() == []


def without_flock():
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    fcntl.flock = refuse
    assert [megabyte(kind).sum() for kind in "ab"] == [10**6] * 2


def test_nothing_is_evicted_where_use_cannot_be_seen():
    succeed(without_flock, environment={"STOKER_CACHE_GB": "0"})
    assert kinds_left() == ["a", "b"]
