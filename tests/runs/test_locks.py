"""A file system without flock, such as Lustre without its `flock` option, shared by two hosts."""

import errno
import fcntl
import os
import signal
import socket

import pytest
from support.commands import command
from support.processes import Process
from support.toy import Toy, assert_identical, checkpoints

from stoker import StokerError
from stoker.runs import folder, locks


def lack_flock(patch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    patch.setattr(fcntl, "flock", flock)
    patch.setattr(locks, "_LEASE_SECONDS", 1.0)
    patch.setattr(locks, "_RENEWAL_SECONDS", 0.05)
    patch.setattr(folder, "_LOCK_WAIT_SECONDS", 0.5)


def hold_on_another_host(run):
    lack_flock(pytest.MonkeyPatch())
    socket.gethostname = lambda: "other-node"
    Toy(pause=100).fit(run)


@pytest.fixture
def holder(tmp_path, monkeypatch):
    lack_flock(monkeypatch)
    process = Process(hold_on_another_host, tmp_path / "run")
    process.until(lambda: checkpoints(tmp_path / "run"))
    yield process
    process.kill()


def status(run):
    return command("status", run, "--json").lines[0]["status"]


def test_a_live_holder_on_another_host_is_refused_and_a_dead_one_does_not_block(tmp_path, holder):
    with pytest.raises(StokerError, match="in use by another process"):
        Toy().fit(tmp_path / "run")
    assert status(tmp_path / "run") == "running"
    holder.kill()
    assert status(tmp_path / "run") == "stopped"
    assert_identical(Toy().fit(tmp_path / "run"), Toy().fit(tmp_path / "straight"))


def test_a_holder_that_was_frozen_while_another_took_over_ends_without_saving(tmp_path, holder):
    os.kill(holder.pid, signal.SIGSTOP)
    with folder.RunFolder(tmp_path / "run").locked():
        before = sorted((tmp_path / "run").rglob("*"))
        os.kill(holder.pid, signal.SIGCONT)
        assert holder.wait() == 1
        assert "another process may be writing there" in holder.output
        assert sorted((tmp_path / "run").rglob("*")) == before
