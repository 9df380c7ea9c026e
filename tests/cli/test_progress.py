import sys
import time

from stoker import Progress


def show(monkeypatch, capsys, terminal):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    progress = Progress()
    progress({"event": "stage", "stage": "main", "step": 100, "steps": 200, "steps_an_epoch": 50})
    for step in range(101, 141):
        now[0] += 2
        speeds = {"rows_per_second": 16, "tokens_per_second": None}
        progress({"event": "train", "stage": "main", "step": step, "loss": step % 2 * 2, "lr": 0.1, **speeds})
    return capsys.readouterr().err


def test_a_terminal_gets_one_live_line_with_the_smoothed_loss_and_the_time_left(monkeypatch, capsys):
    shown = show(monkeypatch, capsys, terminal=True)
    assert shown.count("\n") == 1
    assert "140/200  loss 0.9744  2m00s left" in shown.rpartition("\r")[2]


def test_a_log_gets_few_plain_lines(monkeypatch, capsys):
    shown = show(monkeypatch, capsys, terminal=False)
    assert "\r" not in shown and "\x1b" not in shown
    assert len(shown.splitlines()) == 6
