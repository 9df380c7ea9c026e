import json
import os
import shutil
import time

import pytest
from support.commands import as_program, command
from support.processes import Process, on_ranks
from support.torchrun import LOOPBACK, free_port

from stoker.engine.hardware.ranks import Ranks
from stoker.explain.doctor import disk, examination
from stoker.explain.doctor.children import run_children
from stoker.runs import locks

# Python runs this as each process starts.
UNREPEATABLE_KERNEL = """
import os, torch
gelu = torch.nn.functional.gelu
torch.nn.functional.gelu = lambda values: gelu(values) * (1 + int.from_bytes(os.urandom(2)) / 2**21)
"""


def verdicts(found):
    return {check["check"]: check["passed"] for check in found["checks"]}


def patiently(*words):
    examination._MOST_SECONDS = 600
    as_program(*words)


def test_two_ranks_of_a_sound_machine_pass_speak_once_and_leave_nothing(tmp_path):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared["GLOO_SOCKET_IFNAME"] = LOOPBACK
    words = ["doctor", "--device", "cpu", "--json"]
    first, second = (
        Process(patiently, *words, environment=shared | {"RANK": rank}, folder=tmp_path) for rank in "01"
    )
    assert (first.wait(600), second.wait()) == (0, 0), first.output + second.output
    [found] = (json.loads(line) for line in (first.output + second.output).splitlines() if line[:1] == "{")
    assert (found["exact_resume"], found["ranks"], set(verdicts(found).values())) == (True, 2, {True})
    figures = "tokens_per_second tokens_per_second_nondeterministic free_bytes write_bytes_per_second"
    assert all(found[name] > 0 for name in figures.split())
    assert (found["folder"], list(tmp_path.iterdir())) == (str(tmp_path), [])


def test_a_kernel_that_does_not_repeat_fails_the_resume(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(UNREPEATABLE_KERNEL)
    monkeypatch.setattr(examination, "_MOST_SECONDS", 600)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = command("doctor", "--device", "cpu", "--folder", tmp_path, "--json", code=1)
    [found] = done.lines
    assert found["exact_resume"] is False
    assert verdicts(found) == {"disk": True, "folder": True, "training": True, "resume": False, "speed": True}
    assert "fails: resume" in done.err


def test_a_full_disk_fails_and_the_rest_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "LEAST_FREE_BYTES", 2 * shutil.disk_usage(tmp_path).total)
    lines = command("doctor", "--folder", tmp_path, code=1).out.splitlines()
    assert [line.split()[0] for line in lines[1:] if line[0] != " "] == ["FAILED", *["skipped"] * 4]


def test_a_folder_or_a_device_that_is_not_there_is_bad_usage(tmp_path):
    assert "is not a folder" in command("doctor", "--folder", tmp_path / "none", code=2).err
    assert 'no device "abacus"' in command("doctor", "--device", "abacus", "--folder", tmp_path, code=2).err


@pytest.mark.parametrize(
    ("program", "seconds", "told"),
    [
        ("import time; time.sleep(600)", 0, "did not end in time"),
        ("import os; os.kill(os.getpid(), 9)", 100, "ended by SIGKILL"),
        ("raise RuntimeError('CUDA error: no kernel image\\nCompile with')", 100, "no kernel image"),
    ],
)
def test_a_device_that_hangs_or_crashes_is_reported(program, seconds, told):
    assert told in run_children(Ranks(), ["-c", program], time.monotonic() + seconds)


def with_locks_of_one_node(folder):
    import torch

    from stoker.engine.hardware.ranks import join_ranks

    ranks = join_ranks(torch.device("cpu"))
    if not ranks.first:
        locks.is_held = lambda path: False
    assert "Rank 1 does not see a lock" in disk.sharing(ranks, folder).message
    assert "Rank 1 does not see it" in disk.sharing(ranks, folder if ranks.first else folder / "none").message


def test_a_folder_or_a_lock_that_only_one_node_sees_fails(tmp_path):
    codes, output = on_ranks(2, with_locks_of_one_node, tmp_path)
    assert codes == [0, 0], output
