"""What the machine, a path or a damaged file can cause ends in a message, never in a traceback."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
from support.commands import command

from stoker.cli import main
from stoker.kit.outputs import written

STORED = Path(__file__).parents[1] / "stored" / "format-1"


@pytest.fixture
def run(tmp_path):
    for name in ("forecast.jsonl", "tag.jsonl"):
        shutil.copy(STORED / name, tmp_path)
    return shutil.copytree(STORED / "forecast-finished", tmp_path / "forecast-finished")


def test_a_torn_line_in_the_log_is_passed_over(run):
    whole = command("status", run, "--json").lines
    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run / "metrics.jsonl").write_bytes(b"".join([*lines[:4], lines[4][:30], b"\0\xff\n[]\n", *lines[5:]]))
    assert command("status", run, "--json").lines == whole
    command("report", run)


@pytest.mark.parametrize("name", ["run.json", "summary.json"])
def test_a_missing_key_is_named_or_does_no_harm(run, name, capsys):
    whole, errors = json.loads((run / name).read_text()), ""
    for key in whole:
        (run / name).write_text(json.dumps({k: v for k, v in whole.items() if k != key}))
        for words in (["status", run, run], ["report", run]):
            code, error = main.run([str(word) for word in words]), capsys.readouterr().err
            assert code == 0 or name in error
            errors += error
    assert name == "summary.json" or 'lacks the key "recipe"' in errors


@pytest.mark.parametrize("bad", ["x" * 5000, "loop"], ids=["too long", "a loop of links"])
@pytest.mark.parametrize(
    "words",
    [
        "status BAD",
        "predict BAD DATA",
        "predict RUN BAD",
        "predict RUN DATA --out BAD",
        "export RUN --to onnx --out BAD/x",
        "train forecast BAD --out NEW",
        "train forecast DATA --out BAD",
        "train forecast DATA --config BAD --out NEW",
    ],
)
def test_a_path_that_cannot_be_followed(run, tmp_path, words, bad, capsys):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    places = {"BAD": tmp_path / bad, "DATA": tmp_path / "forecast.jsonl", "RUN": run, "NEW": tmp_path / "new"}
    for name, path in places.items():
        words = words.replace(name, str(path))
    assert main.run(words.split()) in (1, 2)
    assert "error: " in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--seed", "--width", "--steps"])
def test_a_huge_number_is_refused(run, flag):
    data = run.parent / "forecast.jsonl"
    assert "at most" in command("train", "forecast", data, flag, 10**30, "--out", run / "new", code=2).err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_disk_under_standard_output(run):
    with Path("/dev/full").open("w") as full:
        arguments = [sys.executable, "-m", "stoker", "status", run]
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "Free some space" in done.stderr


def test_half_an_emoji_and_a_number_that_is_not_finite_are_written(tmp_path):
    lines = [{"file": "caf\udce9.md", "text \ud83d": ["\ud83d"], "risk": float("nan")}]
    assert json.loads(next(written(lines, None)), parse_constant=pytest.fail)["risk"] is None
    assert "caf\\udce9.md" in "\n".join(written(lines, Path("x.csv"))).encode().decode()
    (tmp_path / "x.parquet").write_bytes(b"".join(written(lines, Path("x.parquet"))))
    assert pyarrow.parquet.read_table(tmp_path / "x.parquet")["file"].to_pylist() == ["caf\\udce9.md"]


def test_escape_codes_in_a_users_text_do_not_reach_the_terminal(run):
    summary = json.loads((run / "summary.json").read_text())
    (run / "summary.json").write_text(json.dumps(summary | {"verdict": "\x1b[2J", "metrics": {"\x9b2J": 1}}))
    shown = command("status", run).out + command("status", run / "\x1b]0;x\x07", code=2).err
    assert not {"\x1b", "\x9b", "\x07"} & set(shown)
    assert "\\x1b[2J" in shown


def test_status_keeps_validation_and_test_scores_apart():
    tables = command("status", STORED / "decide-finished", STORED / "table-finished").out.split("\n\n")[:2]
    assert [" validation " in tables[0], "table-finished" in tables[0], " test " in tables[1]] == [1, 0, 1]
