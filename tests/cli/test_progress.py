import contextlib
import fcntl
import os
import pty
import signal
import struct
import sys
import termios
import time
import warnings

import pyte
import pytest
from support.plain import ROWS, network, squares
from support.processes import Process
from support.toy import Toy

import stoker
from stoker import Mean, Progress, Stage, Task
from stoker.cli import exits, progress
from stoker.cli.explain import format_finding
from stoker.explain.findings import Finding
from stoker.report.scores import format_table

HOSTILE = "[red]:smile:[/x]\x1b[2J"
AS_TEXT = r"[red]:smile:[/x]\x1b[2J"


def forty_steps(stage="main"):
    now = [0.0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now[0])
        show = Progress()
        show({"event": "stage", "stage": stage, "step": 100, "steps": 200, "steps_an_epoch": 50})
        now[0] += 600  # which must not count as the time of a step
        show({"event": "watch", "stage": stage, "step": 100})
        for step in range(101, 141):
            now[0] += 2
            speeds = {"rows_per_second": 16, "tokens_per_second": None}
            show({"event": "train", "stage": stage, "step": step, "loss": step % 2 * 2, "lr": 0.1, **speeds})
            if step % 3 == 0:
                metrics = {"loss": step / 100, stage.replace("/", ""): 1, "task/loss": 3}
                show({"event": "eval", "stage": stage, "step": step, "metrics": metrics, "best": True})


def _on_terminal(name, function, arguments):
    sys.stdout, sys.stderr = (open(name, "w", buffering=1, encoding="utf-8") for _ in "12")  # noqa: PTH123, SIM115
    os.dup2(sys.stdout.fileno(), 1)
    os.dup2(sys.stdout.fileno(), 2)
    os.environ.pop("COLUMNS", None)
    function(*arguments)


def on_terminal(function, *arguments, columns=90, code=0):
    """The lines that a terminal shows at the end, and all that was written to it."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 60, columns, 0, 0))
    os.set_blocking(ours, False)
    process = Process(_on_terminal, os.ttyname(theirs), function, arguments, environment={"TERM": "xterm"})
    written = bytearray()

    def ended():
        alive = process.alive
        with contextlib.suppress(BlockingIOError):
            while True:
                written.extend(os.read(ours, 1 << 16))
        return not alive

    process.until(ended)
    os.close(ours)
    os.close(theirs)
    pyte.ByteStream(screen := pyte.Screen(columns, 60)).feed(bytes(written))
    assert process.wait() == code, written.decode()
    assert not screen.cursor.hidden and screen.cursor.x == 0
    return [line.rstrip() for line in screen.display if line.strip()], written.decode()


def killed_after_forty_steps(stage):
    forty_steps(stage)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_terminal_gets_one_bar_with_the_smoothed_loss_the_time_left_and_the_latest_validation():
    (_, bar, *rest), _ = on_terminal(killed_after_forty_steps, HOSTILE, code=-9)
    assert bar.startswith(f"{AS_TEXT} ━━━") and bar.endswith("140/200  2m00s left")
    assert rest == [
        "loss 0.9744  lr 0.1  16 rows/s",
        f"validation at step 138 (best): loss 1.38  {AS_TEXT.replace('/', '')} 1",
    ]


def test_a_narrow_terminal_does_not_scroll():
    lines, _ = on_terminal(killed_after_forty_steps, "main", columns=28, code=-9)
    assert "".join(lines).count("140/200") == "".join(lines).count("validation") == 1


def test_a_log_gets_few_plain_lines(capsys):
    forty_steps()
    shown = capsys.readouterr().err
    assert "\r" not in shown and "\x1b" not in shown
    assert len(shown.splitlines()) == 6
    assert shown.splitlines()[-1] == (
        "main 140/200  2m00s left  loss 0.9744  lr 0.1  16 rows/s  "
        "validation at step 138 (best): loss 1.38  main 1"
    )


@pytest.mark.parametrize(
    ("tasks", "shown"),
    [
        ("ab", "a: loss 0  lr 0  16 rows/s  kl/z 0  b: loss 1  lr 0.1  16 rows/s"),
        ("abcde", "loss 2.102  lr 0.4  16 rows/s  kl/z 0"),
    ],
)
def test_a_few_tasks_each_show_their_own_numbers(capsys, monkeypatch, tasks, shown):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    show, speeds = Progress(), {"rows_per_second": 16, "tokens_per_second": None}
    for number, task in enumerate(tasks):
        own = {"task": task, "loss": number, "lr": number / 10} | ({} if number else {"terms": {"kl/z": 0}})
        show({"event": "train", "stage": "gan", "step": number + 1, **own, **speeds})
    assert capsys.readouterr().err.splitlines()[-1].partition(" left  ")[2] == shown


def test_a_metric_with_nothing_to_average_does_not_fail_the_run(tmp_path, capsys):
    def loss(model, batch, step):
        step.log("rare/recall", Mean(0, 0))
        return squares(model, batch)

    stoker.fit(network(), Stage("main", Task(ROWS, loss, ROWS), 2), tmp_path, on_event=Progress())
    assert capsys.readouterr().err.endswith("  rare/recall nan\n")


def fit(out, ending):
    def on_event(event):
        show(event)
        if (event["event"], event["step"]) == ("train", 2):
            print(HOSTILE[:-4], flush=True)
        if (event["event"], event["step"]) == ("train", 3):
            warnings.warn_explicit("[b]careful[/b]", UserWarning, "mine.py", 7)
        if (event["event"], event["step"]) == ("train", 5):
            if ending == "error":
                raise KeyError("mine")
            for _ in range(ending.count("^C")):
                signal.raise_signal(signal.SIGINT)

    show, progress._REDRAW_SECONDS = Progress(), 0
    sys.exit(exits.exit_code(lambda: Toy(steps=(8,), eval_every=2).fit(out, on_event=on_event)))


@pytest.mark.parametrize(
    ("ending", "code", "last"),
    [
        ("none", 0, "stage1: done in"),
        ("error", 1, "KeyError: 'mine'"),
        ("^C", 130, "Stoker was stopped by SIGINT."),
        ("^C^C", 130, "Stoker was stopped by SIGINT."),
    ],
)
def test_other_output_stays_whole_and_the_bar_leaves_no_trace(tmp_path, ending, code, last):
    lines, written = on_terminal(fit, tmp_path, ending, columns=200, code=code)
    assert "5/8" in written and "validation at step 4" in written
    assert lines[2:4] == ["[red]:smile:[/x]", "mine.py:7: UserWarning: [b]careful[/b]"]
    assert lines[-1].startswith(last)
    assert not [line for line in lines if "━" in line or "rows/s" in line or "validation at" in line]
    assert ("; validation loss" in lines[-1]) == (ending == "none")


def test_a_table_is_plain_aligned_and_never_wrapped(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    rows = [["label", "rows"], ["  日本", "7"], [HOSTILE, "long " * 50 + "cell"]]
    assert format_table(rows).splitlines() == [
        "label".ljust(23) + "rows".rjust(256),
        "  日本".ljust(21) + "7".rjust(256),
        f"{AS_TEXT}  {rows[2][1]}",
    ]


def show_finding():
    print(format_finding(Finding("gradients", False, f"{HOSTILE} has no gradient. " * 3), sys.stdout))


def test_a_finding_is_wrapped_only_on_a_terminal(capsys):
    show_finding()
    assert capsys.readouterr().out == "FAILED   gradients   " + f" {AS_TEXT} has no gradient." * 3 + "\n"
    lines, _ = on_terminal(show_finding, columns=64)
    assert [line[22:] for line in lines] == [f"{AS_TEXT} has no gradient."] * 3
