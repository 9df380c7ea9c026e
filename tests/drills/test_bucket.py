"""A run in a bucket, through lost machines, outages, damage and rivals. `.ci/real-s3` uses MinIO."""

import contextlib
import os
import re
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from support import bucket_runs as remote
from support.bucket_runs import at_step, head, local, objects, until
from support.commands import command
from support.processes import Process, on_ranks
from support.s3 import MINIO
from support.tables import customers
from support.toy import Toy, assert_identical, checkpoints, events, history, summary

import stoker
from stoker import Guard, Select, StokerError, StokerWarning, Stopped
from stoker.runs.buckets import Bucket

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")

TOY = Toy(steps=(8, 4), select=Select(), eval_every=8, val_rows=3).but(checkpoint_every=2, keep=2)
SHORT_LEASE = {"STOKER_BUCKET_LEASE": "0.5"}
# Against moto, some drills are cut down to keep the suite quick.
OUTAGE_SECONDS, RANKS = (60, 3) if MINIO else (1, 2)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The same run in a folder, uninterrupted."""
    TOY.fit(folder := tmp_path_factory.mktemp("plain"))
    return folder


@pytest.fixture
def url(s3, move_to):
    move_to("first")
    return f"{s3.url}/runs/mine"


def pause(url, steps, **arguments):
    with pytest.raises(Stopped):
        TOY.but(stop_after=f"{steps} steps").fit(url, **arguments)


def finishes_as(plain, url):
    assert_identical(TOY.fit(url), plain)
    assert history(local(url)) == history(plain)


def resumed_at(url):
    return [(event["stage"], event["step"]) for event in events(local(url), "resume")]


def test_each_start_on_an_empty_machine_goes_on_bit_for_bit(url, plain, move_to):
    for machine in ("second", "third"):
        pause(url, 5)
        assert not head(url)["held"]
        move_to(machine)
    finishes_as(plain, url)
    assert resumed_at(url) == [("stage1", 5), ("stage2", 2)]
    contents = head(url)["contents"]
    listed = {entry["key"] for entry in [*contents["files"].values(), *contents["log"]]}
    left = {key for key in objects(url) if not key.endswith(".spare")} - listed
    assert left == {"head.json", f"{contents['upload']}/head.json"}
    assert checkpoints(local(url))[-1].name == remote.newest(url)
    move_to("fourth")
    finishes_as(plain, url)
    assert head(url)["contents"] == contents and (local(url) / "report.html").exists()


def _train_when_uploaded(url):
    TOY.fit(url, on_event=at_step(5, lambda: until(lambda: remote.saved_steps(url) >= 4)))


def _held_at(s3, wanted):
    """Hold the first request that is `wanted` before the store sees it. Returns (reached, release)."""
    reached, release = threading.Event(), threading.Event()

    def before(request):
        if not reached.is_set() and wanted(request):
            reached.set()
            release.wait(120)

    s3.before = before
    return reached, release


def _after_step_4(request):
    """The last file of a later checkpoint, with its weights up."""
    later = request.key.endswith("state.json") and not re.search("stage1-step[0-4]/", request.key)
    return request.method == "PUT" and later


def test_a_kill_during_an_upload_and_the_loss_of_the_disk_lose_only_that_checkpoint(url, plain, s3):
    reached, release = _held_at(s3, _after_step_4)
    process = Process(_train_when_uploaded, url, environment=remote.environment(s3) | SHORT_LEASE)
    process.until(reached.is_set)
    process.kill()
    release.set()
    shutil.rmtree(os.environ["STOKER_CACHE"])
    steps, dead = remote.saved_steps(url), f"-{head(url)['term']:04}-"
    halves = {key for key in objects(url) if key not in str(head(url)) and key.endswith(".safetensors")}
    assert steps >= 4 and halves and all(dead in key for key in halves)
    with pytest.warns(StokerWarning, match="Waiting .* for that lease to expire"):
        finishes_as(plain, url)
    assert resumed_at(url) == [("stage1", steps)]
    assert not halves & objects(url).keys()


def test_after_a_kill_the_same_machine_goes_on_at_once_from_its_newer_copy(url, plain, s3, monkeypatch):
    monkeypatch.setenv("STOKER_BUCKET_LEASE", "1h")
    reached, release = _held_at(s3, lambda request: "checkpoints" in request.key)
    process = Process(TOY.fit, url, environment=remote.environment(s3))
    process.until(lambda: reached.is_set() and (local(url) / "report.html").exists())
    assert "It is in use" in command("cache", "--clear").out
    process.kill()
    release.set()
    assert head(url)["held"] and remote.saved_steps(url) == -1
    assert "NOT uploaded" in command("cache", "--clear").out
    finishes_as(plain, url)
    assert resumed_at(url) == [] and remote.saved_steps(url) == 12
    assert "Removed the copy" in command("cache", "--clear").out and not local(url).exists()
    assert_identical(TOY.fit(url), plain)


def test_training_goes_on_through_an_outage_longer_than_the_lease(url, plain, s3, monkeypatch):
    monkeypatch.setenv("STOKER_BUCKET_LEASE", str(OUTAGE_SECONDS / 6))
    outage, seen, held = contextlib.ExitStack(), [], []

    def on_event(event):
        seen.append(event)
        if (event["event"], event["stage"]) == ("train", "stage1") and event["step"] == 3:
            until(lambda: remote.saved_steps(url) == 2)
            outage.enter_context(s3.down())
        elif (event["event"], event["stage"], event["step"]) == ("train", "stage2", 1):
            time.sleep(OUTAGE_SECONDS)
            held.append(len(list(local(url).with_name(".outbox").iterdir())))
            [status] = command("status", url, "--json").lines
            assert (status["status"], status["saved_steps"], status["behind_steps"]) == ("running", 2, 6)
        elif (event["event"], event["stage"], event["step"]) == ("train", "stage2", 2):
            outage.close()
            until(lambda: remote.saved_steps(url) == 8 and not any(local(url).with_name(".outbox").iterdir()))
            revision = head(url)["revision"]
            until(lambda: head(url)["revision"] > revision + 1)

    with outage, pytest.warns(StokerWarning, match="Training goes on"):
        assert_identical(TOY.fit(url, on_event=on_event), plain)
    told = [event for event in seen if event["event"] == "upload"]
    assert any(event["behind_steps"] == 6 for event in told) and any(e.get("caught_up") for e in told)
    assert held[0] <= 2 and head(url)["term"] == 1 and remote.saved_steps(url) == 12


def test_a_stop_that_cannot_upload_fails_and_the_same_command_completes_it(
    url, plain, s3, move_to, monkeypatch
):
    monkeypatch.setenv("STOKER_BUCKET_PATIENCE", "0.01")
    with contextlib.ExitStack() as outage:
        with pytest.raises(StokerError, match=r"NOT complete.* of the 7 that are saved"):
            pause(url, 7, on_event=at_step(1, lambda: outage.enter_context(s3.down())))
        with pytest.raises(StokerError, match="does not answer"):
            TOY.fit(url)
    pause(url, 2)
    move_to("second")
    finishes_as(plain, url)
    assert resumed_at(url) == [("stage1", 7), ("stage2", 1)]


def test_damaged_objects_cost_only_the_steps_since_an_older_checkpoint(url, plain, move_to, monkeypatch):
    monkeypatch.setenv("STOKER_BUCKET_LEASE", "1")  # the copy of a lost head is one that was held
    pause(url, 6)
    pause(url, 1)
    name, contents = remote.newest(url), head(url)["contents"]
    for path in (f"checkpoints/{name}/optimizer.safetensors", "run.json"):
        remote.flip_a_bit(url, contents["files"][path]["key"])
    remote.flip_a_bit(url, "head.json")
    move_to("second")
    with pytest.warns(StokerWarning, match="does not match its checksum. Falling back to .*step6"):
        pause(url, 1)
    assert name not in head(url)["contents"]["checkpoints"]
    move_to("third")
    finishes_as(plain, url)

    contents = head(url)["contents"]
    remote.flip_a_bit(url, contents["log"][0]["key"])
    for key in (contents["files"]["model/model.safetensors"]["key"], "head.json"):
        Bucket(url).delete(key)
    for machine in ("fourth", "fifth"):
        move_to(machine)
        assert_identical(TOY.fit(url), plain)
        assert_identical(local(url), plain)
    assert remote.key_of(url, "model/model.safetensors").startswith(head(url)["contents"]["model"])


def test_a_second_writer_is_refused_while_the_first_lives(url, plain, s3, monkeypatch):
    monkeypatch.setenv("STOKER_BUCKET_LEASE", "6")

    def second_writer():
        elsewhere = remote.environment(s3) | {"STOKER_CACHE": os.environ["STOKER_CACHE"] + "-other"}
        second = Process(TOY.fit, url, environment=elsewhere)
        assert second.wait() == 1 and "is in use by a process on" in second.output

    assert_identical(TOY.fit(url, on_event=at_step(3, second_writer)), plain)
    assert head(url)["term"] == 1


@pytest.mark.parametrize("frozen_before", ["head", "delete", "upload"][: 3 if MINIO else 2])
def test_a_writer_frozen_with_a_request_under_way_spoils_nothing(url, plain, s3, move_to, frozen_before):
    def wanted(request):
        own = {
            "upload": _after_step_4(request),
            "head": request.method == "PUT" and request.key == "runs/mine/head.json",
            "delete": request.method == "DELETE" or request.query.startswith("delete"),
        }
        return own[frozen_before] and any("step4" in earlier.key for earlier in s3.requests)

    reached, release = _held_at(s3, wanted)
    first = Process(_train_when_uploaded, url, environment=remote.environment(s3) | SHORT_LEASE)
    first.until(reached.is_set)
    os.kill(first.pid, signal.SIGSTOP)
    try:
        move_to("second")
        finishes_as(plain, url)
        before = objects(url)
    finally:
        release.set()
        os.kill(first.pid, signal.SIGCONT)
    assert first.wait() == 1 and "was taken over by a process on" in first.output
    assert objects(url).items() >= before.items()
    torch.testing.assert_close(stoker.read_weights(url), stoker.read_weights(plain), rtol=0, atol=0)


def test_conditional_writes_whose_answers_are_lost_count_once(url, plain, s3, move_to):
    def lose_some(request):
        written = sum(r.method == "PUT" and r.key == request.key for r in s3.requests)
        return (
            503 if (request.method, request.key) == ("PUT", "runs/mine/head.json") and written % 4 == 1 else 0
        )

    s3.after = lose_some
    pause(url, 5)
    assert not head(url)["held"] and head(url)["revision"] > 2
    move_to("second")
    finishes_as(plain, url)


def test_a_copy_that_is_older_diverged_or_of_a_deleted_run_gives_way(url, plain, s3, move_to, monkeypatch):
    pause(url, 2)
    shutil.copytree(os.environ["STOKER_CACHE"], os.environ["STOKER_CACHE"] + "-snapshot")
    pause(url, 1)
    move_to("first-snapshot")
    s3.requests.clear()
    with monkeypatch.context() as impatient, pytest.raises(StokerError, match="NOT complete"):
        impatient.setenv("STOKER_BUCKET_PATIENCE", "0.01")
        impatient.setenv("STOKER_BUCKET_LEASE", "1")  # which the next machine has to wait out
        pause(url, 4, on_event=at_step(4, lambda: setattr(s3, "before", lambda request: 403)))
    assert resumed_at(url) == [("stage1", 2), ("stage1", 3)]
    assert not any("step0" in request.key for request in s3.requests if request.method == "GET")

    s3.before = None
    move_to("second")
    pause(url, 1)
    move_to("first-snapshot")
    with pytest.warns(StokerWarning, match="continued elsewhere"):
        finishes_as(plain, url)
    command("cache", "--clear")
    [aside] = Path(os.environ["STOKER_CACHE"]).glob("runs/*/mine")
    assert summary(aside)["steps"] == 7

    for key in objects(url):
        Bucket(url).delete(key)
    move_to("second")
    with pytest.warns(StokerWarning, match="deleted or replaced"):
        Toy(steps=(2,), width=4).fit(url)
    assert summary(local(url))["steps"] == remote.saved_steps(url) == 2


SPIKY = Toy(steps=(11, 2), select=Select(), dropout=0, nan_loss=(8, 9, 10), guard=Guard(bad_steps=3))


def _on_nodes(url, folder):
    """Each start is on empty machines. All ranks but the first share one."""
    rank, plain = int(os.environ["RANK"]), Path(folder) / "plain"
    for shard in (False, True) if MINIO else (True,):
        toy = SPIKY.but(shard=shard)
        whole = toy.fit(plain / str(shard))
        for start, stop_after in enumerate(("6 steps", None, None)[: 3 if MINIO else 2]):
            os.environ["STOKER_CACHE"] = f"{folder}/{shard}-{start}-{min(rank, 1)}"
            with contextlib.suppress(Stopped):
                model = toy.but(stop_after=stop_after).fit(f"{url}-{shard}")
                assert_identical(model, whole)
            assert remote.saved_steps(f"{url}-{shard}") == (13 if start else 6)
    with pytest.raises(Stopped):
        toy.but(stop_after="6 steps").fit(f"{url}-fewer")
    train = ["train", "decide", Path(folder) / "a.csv", "--steps", 4, "--out"]
    command(*train, f"{url}-recipe", "--stop-after", "2 steps", code=75)
    os.environ["STOKER_CACHE"] += "-later"
    command("resume", f"{url}-recipe")


def test_ranks_need_no_shared_file_system_and_may_be_fewer_on_a_resume(url, s3, tmp_path):
    customers(tmp_path / "a.csv", 80)
    codes, output = on_ranks(RANKS, _on_nodes, url, tmp_path, environment=remote.environment(s3))
    assert codes == [0] * RANKS, output
    assert events(tmp_path / "plain" / "True", "rollback") and remote.saved_steps(f"{url}-recipe") == 4
    assert not list(tmp_path.glob("*-1/runs/*/*"))
    alone, sharded = SPIKY.fit(f"{url}-fewer").state_dict(), stoker.read_weights(f"{url}-True")
    assert resumed_at(f"{url}-fewer") == [("stage1", 6)]
    assert (alone["embedding.weight"] - sharded["embedding.weight"]).abs().max() < 1e-4
