import http.server
import json
import shutil
import threading

import pytest
import torch
from support.plain import ROWS, fit, network, squares
from support.processes import Process
from support.toy import Toy, assert_identical, checkpoints, events, summary

import stoker
from stoker.runs import trackers


def test_tensorboard_has_each_step_once_though_some_were_taken_twice(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    toy = Toy(steps=(8, 3)).but(track="tensorboard", checkpoint_every=4, keep=9)
    with pytest.raises(stoker.Stopped):
        toy.but(stop_after="7 steps").fit(tmp_path)
    shutil.rmtree(checkpoints(tmp_path)[-1])  # as after a kill
    toy.fit(tmp_path)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    found = [*board.Scalars("stage1/loss"), *board.Scalars("stage2/loss")]
    assert [point.step for point in found] == list(range(1, 12))
    assert [point.value for point in found] == pytest.approx([e["loss"] for e in events(tmp_path, "train")])
    assert [point.step for point in board.Scalars("stage1/val/accuracy")] == [4, 8]


def logged_by_wandb(file):
    """Its log is blocks of 32 KiB, in which each record has 7 bytes before it."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = file.read_bytes(), 7, b""
    while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) + 7 < len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            record, whole = Record.FromString(whole), b""
            yield {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}


def test_wandb_gets_samples(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    samples = {"answer": "<b>", "picture": torch.eye(3)}
    stage = stoker.Stage("main", stoker.Task(ROWS, squares), 1, watch=lambda model, step: samples)
    try:
        fit(network(), stage, tmp_path / "run", track="wandb")
    finally:
        wandb.teardown()
    [page], [_] = (
        list((tmp_path / "run" / "wandb").glob(f"offline-*/files/media/**/*.{kind}"))
        for kind in ("html", "png")
    )
    assert "&lt;b&gt;" in page.read_text()


def test_a_resumed_run_is_the_same_run_in_wandb_and_ends_on_the_same_weights(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    try:
        model, starts = Toy().but(track="wandb", stop_after="7 steps").fit_through_stops(tmp_path / "run")
    finally:
        wandb.teardown()
    files = sorted((tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb"))
    assert (len(files), len({file.name for file in files})) == (starts, 1)
    found = [
        (row["step"], row["stage1/loss"]) for f in files for row in logged_by_wandb(f) if "stage1/loss" in row
    ]
    assert found == [(event["step"], event["loss"]) for event in events(tmp_path / "run", "train")]
    assert_identical(model, Toy().fit(tmp_path / "plain"))


class TakesNoUpload(http.server.BaseHTTPRequestHandler):
    """A W&B server that opens a run, and then asks for each upload to be tried again."""

    def do_POST(self):
        asked = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        run = {"id": "1", "name": "run", "project": {"name": "stoker", "entity": {"name": "me"}}}
        data = {"upsertBucket": {"bucket": run}} if b"upsertBucket" in asked else {}
        self.send_response(200 if self.path == "/graphql" and b"createRunFiles" not in asked else 503)
        self.end_headers()
        self.wfile.write(json.dumps({"data": {"viewer": {"id": "1", "entity": "me"}, **data}}).encode())

    def log_message(self, *_):
        pass


def fit_and_leave_wandb(run):
    import wandb

    trackers._FINISH_SECONDS = 0.5
    Toy().but(track="wandb").fit(run)
    wandb.teardown()  # as at a program's exit


def test_a_wandb_server_that_takes_no_upload_does_not_hold_up_the_end(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), TakesNoUpload) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"BASE_URL": f"http://127.0.0.1:{server.server_port}", "API_KEY": "0" * 40}
        settings |= {"MODE": "online", "ERROR_REPORTING": "false"}
        settings |= {f"{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
        environment = {f"WANDB_{name}": value for name, value in settings.items()}
        process = Process(fit_and_leave_wandb, tmp_path / "run", environment=environment)
        assert process.wait() == 0, process.output
        server.shutdown()
    assert "without wandb, which failed: Timed out finishing" in process.output
    assert summary(tmp_path / "run")["status"] == "finished"


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_failing_tracker_warns_once_and_the_run_finishes(tmp_path, monkeypatch, method):
    def fail(*arguments):
        raise ConnectionError("the server is gone")

    monkeypatch.setattr(trackers._TensorBoard, method, fail)
    with pytest.warns(stoker.StokerWarning, match="without tensorboard, which failed: the server") as warned:
        Toy().but(track="tensorboard").fit(tmp_path)
    assert (len(warned), len(events(tmp_path, "train"))) == (1, 12)
