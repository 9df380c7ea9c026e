"""Damaged checkpoints, full disks, second writers and moved folders."""

import os
import resource
import shutil
import signal

import pytest
from support.processes import Process, succeed
from support.toy import Toy, assert_identical, checkpoints, events, flip_a_bit, history, summary

import stoker
from stoker import InputError, Select, StokerError, StokerWarning

TOY = Toy(steps=(20,), width=64).but(checkpoint_every=3)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    TOY.fit(run := tmp_path_factory.mktemp("straight"))
    return run


@pytest.fixture
def paused(tmp_path):
    with pytest.raises(stoker.Stopped):
        TOY.but(stop_after="10 steps").fit(tmp_path / "run")
    return tmp_path / "run"


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("harm", [truncate, os.unlink, flip_a_bit])
@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.safetensors", "state.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(paused, straight, file, harm):
    harm(checkpoints(paused)[-1] / file)
    process = succeed(TOY.fit, paused)
    assert file in process.output and "Falling back" in process.output
    assert events(paused, "resume")[-1]["step"] == 9
    assert_identical(paused, straight)
    assert history(paused) == history(straight)


@pytest.mark.parametrize("harm", [lambda path: flip_a_bit(path / "model.safetensors"), shutil.rmtree])
def test_with_no_whole_checkpoint_the_run_fails_and_never_starts_afresh(paused, harm):
    for checkpoint in checkpoints(paused):
        harm(checkpoint)
    before = contents(paused)
    for _ in range(2):
        process = Process(TOY.fit, paused)
        assert process.wait() == 1
        assert "no whole checkpoint" in process.output
    assert contents(paused) == before


def test_a_damaged_best_checkpoint_is_not_delivered(tmp_path):
    toy = Toy(select=Select("loss", mode="max", from_start=False), eval_every=4).but(checkpoint_every=1)
    with pytest.raises(stoker.Stopped):
        toy.but(stop_after="11 steps").fit(tmp_path / "run")
    flip_a_bit(
        next(path for path in checkpoints(tmp_path / "run") if "step4" in path.name) / "model.safetensors"
    )
    with pytest.warns(StokerWarning, match="does not match its checksum"):
        model = toy.fit(tmp_path / "run")
    assert_identical(model, toy.fit(tmp_path / "straight"))


def test_a_model_outlives_the_log_and_the_checkpoints_of_its_run(tmp_path, straight):
    run = shutil.copytree(straight, tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    for name in ("metrics.jsonl", "summary.json"):
        (run / name).unlink()
    before = contents(run)
    with pytest.raises(stoker.StokerError, match="another folder"):
        Toy(salt=3).fit(run)
    assert contents(run) == before


@pytest.mark.parametrize("name", ["model/encoder/config.json", "model"])
def test_a_new_run_refuses_a_folder_with_a_users_file_where_it_would_write(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(stoker.InputError, match="Choose another folder"):
        Toy().fit(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_users_file_that_came_into_the_model_folder_during_the_run_is_kept(tmp_path):
    recipe = stoker.Recipe("mine", finish=lambda model, folder: (folder / "card.md").write_text("new") and {})
    with pytest.raises(stoker.Stopped):
        Toy().but(stop_after="1 step").fit(tmp_path, recipe=recipe)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "card.md").write_text("mine")
    with pytest.warns(StokerWarning, match="card.md.yours"):
        Toy().fit(tmp_path, recipe=recipe)
    assert [path.read_text() for path in sorted((tmp_path / "model").glob("card*"))] == ["new", "mine"]


def test_a_damaged_model_folder_is_refused(tmp_path, straight):
    shutil.copytree(straight / "model", tmp_path / "model")
    flip_a_bit(tmp_path / "model" / "model.safetensors")
    with pytest.raises(StokerError, match="does not match its checksum"):
        stoker.read_weights(tmp_path / "model")


def fit_with_files_limited_to(size, toy, run):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    toy.fit(run)


@pytest.mark.parametrize("room", ["for the log only", "for half a line"])
@pytest.mark.parametrize("checkpoint_every", [3, None])
def test_a_full_disk_is_reported_and_spares_earlier_checkpoints(paused, straight, room, checkpoint_every):
    size = 30_000 if room == "for the log only" else (paused / "metrics.jsonl").stat().st_size + 100
    before = contents(paused / "checkpoints")
    process = Process(fit_with_files_limited_to, size, TOY.but(checkpoint_every=checkpoint_every), paused)
    assert process.wait() == 1
    assert "cannot write" in process.output
    assert contents(paused / "checkpoints") == before
    assert summary(paused)["status"] == "failed"
    assert events(paused)
    succeed(TOY.fit, paused)
    assert_identical(paused, straight)
    assert history(paused) == history(straight)


def fit_until_the_folder_turns_read_only(toy, run):
    def at_step_11(event):
        if event["step"] == 11:
            (run / "checkpoints").chmod(0o555)
            if os.getuid() == 0:  # whom permissions do not bind
                os.setuid(65534)

    toy.fit(run, on_event=at_step_11)


def test_a_read_only_folder_is_reported_and_spares_earlier_checkpoints(paused, straight):
    before = contents(paused / "checkpoints")
    process = Process(fit_until_the_folder_turns_read_only, TOY, paused)
    assert process.wait() == 1
    assert "cannot write (Permission denied)" in process.output
    assert contents(paused / "checkpoints") == before
    (paused / "checkpoints").chmod(0o755)
    succeed(TOY.fit, paused)
    assert_identical(paused, straight)


def test_a_second_process_is_refused_and_a_dead_holder_does_not_block(tmp_path, straight):
    holder = Process(TOY.but(pause=100, workers=2).fit, tmp_path)
    holder.until(lambda: checkpoints(tmp_path))
    second = Process(TOY.fit, tmp_path)
    assert second.wait() == 1
    assert "in use by another process" in second.output
    assert holder.kill() == -signal.SIGKILL
    succeed(TOY.fit, tmp_path)
    assert_identical(tmp_path, straight)


@pytest.mark.parametrize("select", [None, Select("loss", mode="max", patience=2)])
def test_a_finished_run_started_again_takes_no_step_and_writes_nothing(tmp_path, select):
    toy = Toy(steps=(30,), select=select)
    succeed(toy.fit, tmp_path)
    assert summary(tmp_path)["steps"] == (12 if select else 30)
    before = contents(tmp_path)
    assert_identical(toy.fit(tmp_path), tmp_path)
    assert contents(tmp_path) == before
    shutil.rmtree(tmp_path / "checkpoints")
    assert_identical(toy.fit(tmp_path), tmp_path)
    assert not (tmp_path / "checkpoints").exists()


def test_a_moved_folder_resumes_and_keeps_the_users_files(paused, straight, tmp_path):
    moved = paused.rename(tmp_path / "else where é")
    oldest = checkpoints(moved)[1].relative_to(moved)
    names = ["notes.txt", "checkpoints/best.pt", "checkpoints/keep/model.safetensors", "model/README.md"]
    for name in [*names, oldest / "why.txt"]:
        (moved / name).parent.mkdir(exist_ok=True)
        (moved / name).write_text("mine")
    shutil.copytree(moved / oldest, moved / f"{oldest}.backup")
    theirs = contents(moved / f"{oldest}.backup")
    succeed(TOY.fit, moved)
    assert_identical(moved, straight)
    assert [(moved / name).read_text() for name in names] == ["mine"] * 4
    assert [path.name for path in (moved / oldest).iterdir()] == ["why.txt"]
    assert contents(moved / f"{oldest}.backup") == theirs


@pytest.mark.parametrize("name", ["metrics.jsonl", "summary.json", "run.json"])
def test_a_new_run_does_not_overwrite_another_programs_files(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(InputError, match="Choose another folder"):
        TOY.fit(tmp_path)
    assert (tmp_path / name).read_text() == '{"mine": 1}'
