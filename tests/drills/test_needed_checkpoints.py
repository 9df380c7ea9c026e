"""Damage to what a run will need later: its best weights, a rollback's target, and objects in a bucket."""

import dataclasses
import shutil

import pytest
import torch
from support import bucket_runs as remote
from support.bucket_runs import at_step, local
from support.toy import Toy, assert_identical, checkpoints, events, flip_a_bit, history, loss

import stoker
from stoker import Guard, Mean, StokerError, StokerWarning, Stopped
from stoker.runs.buckets import Bucket
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.outbox import pack
from stoker.runs.mirror.writer import Mirror

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")


def best_at_step_4(model, batch, step):
    mean = loss(model, batch)
    return Mean(mean.total + (not model.training) * 9 * abs(step.index - 4) * mean.weight, mean.weight)


class Selecting(Toy):
    def stages(self):
        [stage] = super().stages()
        task = dataclasses.replace(stage.task, loss=best_at_step_4)
        return [dataclasses.replace(stage, task=task, select="loss", watch=lambda *_: {"eye": torch.eye(2)})]


SMALL = {"steps": (10,), "batch_size": 2, "val_rows": 2, "keep": 2, "checkpoint_every": 2}
SELECTING = Selecting(eval_every=2, guard=None).but(**SMALL)
UNSTABLE = Toy(guard=Guard(bad_steps=1, anchor_every=4), nan_loss=(8,), eval_every=10).but(**SMALL)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    SELECTING.fit(run := tmp_path_factory.mktemp("straight"))
    return run


def damage(run, *steps):
    for step in steps:
        flip_a_bit(next(run.glob(f"checkpoints/*-step{step}/model.safetensors")))


@pytest.mark.parametrize("toy", [SELECTING, UNSTABLE])
def test_a_checkpoint_that_is_damaged_by_the_time_it_is_needed_is_trained_anew(tmp_path, toy):
    with pytest.raises(StokerError, match=r"step4.*Run the same command again"):
        toy.fit(run := tmp_path / "run", on_event=at_step(7, lambda: damage(run, 4)))
    assert_identical(toy.fit(run), toy.fit(tmp_path / "straight"))
    assert history(run) == history(tmp_path / "straight")


def test_with_nothing_to_train_the_best_weights_from_the_run_warns_and_ends_on_its_last(tmp_path):
    with pytest.warns(StokerWarning, match=r"step4.*cannot be used"):
        SELECTING.fit(tmp_path, on_event=at_step(9, lambda: damage(tmp_path, 2, 4)))
    assert events(tmp_path, "stage_end")[0]["selected_step"] == 10


def test_a_finished_run_whose_last_checkpoint_is_damaged_keeps_its_result(tmp_path, straight):
    run, best = shutil.copytree(straight, tmp_path / "run"), stoker.read_weights(straight)
    assert any(name.endswith("step4") for name in pack(RunFolder(run), tmp_path / "outbox").checkpoints)
    flip_a_bit(checkpoints(run)[-1] / "state.json")
    shutil.rmtree((without_model := shutil.copytree(run, tmp_path / "other")) / "model")
    damage(run, 2, 4)
    for folder in (without_model, run):
        torch.testing.assert_close(stoker.read_weights(folder), best, rtol=0, atol=0)
    assert_identical(SELECTING.fit(run), straight)


def test_the_disk_and_the_bucket_mend_each_other(s3, move_to, straight):
    move_to("first")
    url = f"{s3.url}/run"
    with pytest.raises(Stopped):
        SELECTING.but(stop_after="6 steps").fit(url)
    picture = next(path for path in remote.head(url)["contents"]["files"] if path.startswith("samples/"))
    remote.flip_a_bit(url, remote.key_of(url, picture))  # it must not hold up later uploads

    move_to("second")
    with pytest.raises(StokerError, match="Run the same command again"):
        SELECTING.fit(url, on_event=at_step(9, lambda: damage(local(url), 2, 4)))
    assert_identical(SELECTING.fit(url), straight)

    for machine in ("second", "third"):  # one has the model, and the other finds its bytes in a checkpoint
        remote.flip_a_bit(url, remote.key_of(url, "model/model.safetensors"))
        move_to(machine)
        SELECTING.fit(url)
        model = stoker.read_weights(f"{url}/{remote.head(url)['contents']['model']}")
        torch.testing.assert_close(model, stoker.read_weights(straight), rtol=0, atol=0)


def test_damage_in_the_bucket_is_remembered_until_it_is_mended_there(s3, move_to):
    move_to("first")
    url, path = f"{s3.url}/run", "checkpoints/000001-stage1-step0/model.safetensors"
    with pytest.raises(Stopped):
        UNSTABLE.but(stop_after="1 step").fit(url)
    whole = (local(url) / path).read_bytes()
    remote.flip_a_bit(url, remote.key_of(url, path))
    move_to("second")
    with Mirror(Bucket(url)).opened():  # a start that mends its own copy, and ends before it uploads
        (local(url) / path).write_bytes(whole)
    with pytest.raises(Stopped):
        UNSTABLE.but(stop_after="1 step").fit(url)
    assert Bucket(url).read(remote.key_of(url, path)) == whole


def test_a_log_of_steps_is_not_uploaded_without_a_checkpoint(s3, move_to, straight):
    move_to("first")
    with (mirror := Mirror(Bucket(url := f"{s3.url}/run"))).opened():
        shutil.copytree(straight, local(url), dirs_exist_ok=True)
        flip_a_bit((newest := checkpoints(local(url))[-1]) / "state.json")
        mirror.begin(newest.name, keep=2)
        with pytest.raises(StokerError, match="NOT complete"):
            mirror.flush()
    assert not remote.head(url)["contents"]["log"]
