"""What travels to and from a bucket, and what is refused."""

import json
import os
from pathlib import Path

import pytest
import torch
from support import bucket_runs as remote
from support import standin
from support.bucket_runs import head, local, objects, until
from support.commands import command, replayed
from support.processes import succeed
from support.s3 import KEY, SECRET
from support.tables import customers
from support.toy import Toy, assert_identical

import stoker
from stoker import InputError, Stopped
from stoker.runs.buckets import Bucket
from stoker.runs.mirror.writer import Mirror


@pytest.fixture
def url(s3, move_to, tmp_path, monkeypatch):
    move_to("first")
    monkeypatch.chdir(tmp_path)
    yield f"{s3.url}/runs/mine"
    assert not list(tmp_path.glob("*:"))


def downloaded(s3):
    """Since the last call, by their paths in a run folder."""
    keys = {request.key for request in s3.requests if request.method == "GET"}
    s3.requests.clear()
    return {key.split("/", 4)[-1] for key in keys if "/files/" in key}


def test_a_recipe_trains_resumes_and_is_used_by_its_url_alone(url, s3, move_to, tmp_path):
    data = customers(tmp_path / "a.csv", 80)
    train = ["train", "decide", data, "--steps", 9, "--out"]
    command(*train, "plain")
    command(*train, url, "--stop-after", "5 steps", code=75)
    move_to("second")
    assert "has no model yet" in command("predict", url, data, code=2).err
    assert f"error: {url} holds a run" in command(*train, url, "--lr", 0.5, code=2).err
    command(*train, url, "--stop-after", "1 step", code=75)
    paused = stoker.read_weights(local(url))

    move_to("third")
    downloaded(s3)
    [status] = command("status", url, "--json").lines
    assert [status[key] for key in ("run", "status", "saved_steps", "behind_steps")] == [url, "stopped", 6, 0]
    assert {path for path in downloaded(s3) if not path.startswith("log/")} == {"run.json", "summary.json"}
    torch.testing.assert_close(stoker.read_weights(url), paused, rtol=0, atol=0)
    assert f"The run is in {url}" in command("resume", url).err
    assert_identical(local(url), "plain")

    move_to("reader")
    downloaded(s3)
    assert command("predict", url, data).out == (predicted := command("predict", "plain", data).out)
    assert {path.partition("/")[0] for path in downloaded(s3)} == {"model"}
    assert command("evaluate", url, data).out == command("evaluate", "plain", data).out
    assert "finished" in Path(command("report", url).out.strip()).read_text()
    assert not any(path.startswith(("model/", "checkpoints/")) for path in downloaded(s3))
    assert replayed(url, 8)
    files = command("status", url).out.split("files are in ")[1].strip()
    assert set(objects(files)) == {path.name for path in Path("plain/model").iterdir()}
    assert command("predict", files, data).out == predicted
    assert type(stoker.load(url)) is type(stoker.load("plain"))
    assert "would overwrite data of the run" in command("predict", url, "-", "--out", data, code=2).err

    for name, parent in (("child", url), ("plain-child", "plain")):
        command(*train, name, "--init", parent, "--steps", 1)
    assert_identical("child", "plain-child")
    assert json.loads(Path("child/run.json").read_text())["command"]["settings"]["init"] == url
    stored = [Bucket(url).read(key) for key in objects(url)]
    stored += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(word.encode() in data for data in stored for word in (KEY, SECRET, s3.endpoint))


def test_what_cannot_work_is_refused_before_training(url, s3, tmp_path, monkeypatch):
    data = customers(tmp_path / "a.csv", 80)
    for words, cause in {
        f"train decide {data} --out gcs://b/run": "begins with s3://",
        f"train decide {data} --out s3://me:hunter2@b/run": "password",
        f"train decide {data} --out run --init {url}?X-Amz-Signature=hunter2": "signature",
        f"train decide {data} --out s3://absent/run": "no such bucket",
        f"train decide {url}.csv --out run": "is a URL",
        f"predict run {data} --out {url}.csv": "is a URL",
        f"export run --to onnx --out {url}": "is a URL",
        f"doctor --folder {url}": "is a URL",
        f"resume {url}": "holds no run",
        f"status {url}": "holds no run",
    }.items():
        error = command(*words.split(), code=2).err
        assert cause in error and "hunter2" not in error, words
    assert not objects(s3.url) and not Path("run").exists()

    never = pytest.fail
    for key, cause in (("head.json", "not written by Stoker"), ("run.json", "copy of a local run")):
        Bucket(f"{url}-{key}").write(key, b"{}")
        with pytest.raises(InputError, match=cause):
            Toy().fit(f"{url}-{key}", on_event=never)
        assert Bucket(f"{url}-{key}").read(key) == b"{}"
    with monkeypatch.context() as careless, pytest.raises(InputError, match="ignores conditional writes"):
        careless.setattr(Bucket, "replace", lambda self, key, data, version: self.write(key, data))
        Toy().fit(url, on_event=never)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wrong")
    with pytest.raises(InputError, match="access is denied"):
        Toy().fit(url, on_event=never)


def test_the_same_url_on_another_endpoint_has_another_local_copy(url, s3, monkeypatch):
    first = local(url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint + "/other")
    assert local(url) != first


def test_frozen_weights_go_up_once_and_the_bucket_keeps_only_the_newest_checkpoints(url, s3, move_to):
    toy = Toy(steps=(2, 6)).but(checkpoint_every=2, keep=2, workers=1)

    def keep_pace(event):
        until(lambda: not any(local(url).with_name(".outbox").glob("*")))

    with pytest.raises(Stopped):
        toy.but(stop_after="7 steps").fit(url, on_event=keep_pace)
    contents = head(url)["contents"]
    newest = sorted(contents["checkpoints"])[-2:]
    needed = {need for name in newest for need in contents["checkpoints"][name]["needs"]}
    assert {Path(key).parent.name for key in objects(url) if "checkpoints/" in key} == {*newest, *needed}
    move_to("second")
    assert_identical(toy.fit(url), toy.fit("plain"))
    sent = [r.key.split("/", 4)[4] for r in s3.requests if r.method == "PUT" and ".safetensors" in r.key]
    assert len(sent) == len(set(sent)) and any(path.startswith("frozen/") for path in sent)


def test_a_growing_log_goes_up_in_few_pieces_and_may_be_cut_back(url, s3, move_to):
    mirror, line = Mirror(Bucket(url)), lambda: json.dumps(os.urandom(500).hex()) + "\n"
    log = mirror.copy.folder.log
    with mirror.opened():
        mirror.begin(None, keep=2)
        for number in range(1, 25):
            with log.open("a") as file:
                if number == 20:
                    file.truncate(10 * len(line()))
                file.write(line())
            mirror.flush()
    sent = sum(request.sent for request in s3.requests if "/log/" in request.key)
    assert sent < 80 * len(line()) and len(head(url)["contents"]["log"]) <= 4  # whole each time: 255 lines
    move_to("second")
    with Mirror(Bucket(url)).opened():
        assert (local(url) / log.name).read_bytes() == log.read_bytes()


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_a_checkpoint_that_the_disk_has_damaged_never_replaces_a_whole_one(url, s3, monkeypatch):
    toy = Toy(steps=(4,))
    with pytest.raises(Stopped):
        toy.but(stop_after="2 steps").fit(url)
    post = Mirror.post

    def post_damaged(mirror):
        for file in local(url).glob("checkpoints/*step3/model.safetensors"):
            file.write_bytes(b"rotten")
        post(mirror)

    with monkeypatch.context() as rotting, pytest.raises(stoker.StokerError, match="NOT complete"):
        rotting.setattr(Mirror, "post", post_damaged)
        toy.but(stop_after="1 step").fit(url)
    assert remote.saved_steps(url) == 2
    assert_identical(toy.fit(url), toy.fit("plain"))


def _on_the_stand_in_device(url):
    standin.install()
    toy = Toy(steps=(3,)).but(device=standin.NAME)
    with pytest.raises(Stopped):
        toy.but(stop_after="2 steps").fit(url)
    os.environ["STOKER_CACHE"] += "-second"
    assert_identical(toy.fit(url).cpu(), toy.fit("plain").cpu())


def test_a_run_on_the_stand_in_device_goes_on_from_the_bucket(url, s3):
    succeed(_on_the_stand_in_device, url, environment=remote.environment(s3))


def test_a_failed_run_is_uploaded_with_its_reason(url, move_to):
    with pytest.raises(stoker.StokerError, match="no such picture"):
        Toy(raising=Toy().rows_of(3)[0]).fit(url)
    move_to("second")
    [status] = command("status", url, "--json").lines
    assert (status["status"], status["saved_steps"]) == ("failed", 2) and "no such picture" in status[
        "reason"
    ]
