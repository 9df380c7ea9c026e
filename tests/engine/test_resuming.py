import shutil

import pytest
import torch
from support.toy import Toy, assert_identical, checkpoints, events, history, summary

import stoker
from stoker import Optim, Select, StokerWarning

TWO_STAGES = Toy(steps=(7, 5), rows=20, select=Select("loss"), eval_every=3)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    run = tmp_path_factory.mktemp("straight")
    TWO_STAGES.fit(run)
    return run


@pytest.mark.parametrize("step", range(1, 12))
def test_a_run_stopped_at_any_step_ends_identical(tmp_path, straight, step):
    # Workers are slow to start. They take part within a stage and at its end, before the stop or after it.
    before, after = {2: (2, 0), 6: (0, 2), 7: (2, 0), 10: (0, 2)}.get(step, (0, 0))
    with pytest.raises(stoker.Stopped) as stopped:
        TWO_STAGES.but(stop_after=f"{step} steps", workers=before).fit(tmp_path)
    assert stopped.value.code == 75
    assert (summary(tmp_path)["status"], summary(tmp_path)["steps"]) == ("stopped", step)
    assert_identical(TWO_STAGES.but(workers=after).fit(tmp_path), straight)
    assert history(tmp_path) == history(straight)


def test_a_run_stopped_after_every_step_ends_identical(tmp_path, straight):
    model, starts = TWO_STAGES.but(stop_after="1 step").fit_through_stops(tmp_path)
    assert starts == 12
    assert_identical(model, straight)
    assert history(tmp_path) == history(straight)


@pytest.mark.parametrize(
    "changes",
    [
        {"optim": Optim(lr=0.01, kind="sgd")},
        {"optim": Optim(lr=0.02, kind="muon")},
        {"optim": Optim(lr=0.02, zclip=True, schedule="restarts", period=5)},
        {"precision": "bf16"},
        {"precision": "fp16"},
        {"micro_batch": 2},
        {"guard": None},
    ],
    ids=str,
)
def test_resume_is_exact_under_any_setting(tmp_path, changes):
    toy = Toy(steps=(32,), rows=20).but(**changes)
    model, starts = toy.but(stop_after="9 steps").fit_through_stops(tmp_path / "stopped")
    assert starts == 4
    assert_identical(model, toy.fit(tmp_path / "straight"))


def test_evaluating_and_saving_more_often_change_no_weight(tmp_path):
    often = Toy(eval_every=1).but(checkpoint_every=1).fit(tmp_path / "often")
    assert_identical(often, Toy(eval_every=100).fit(tmp_path / "seldom"))


def test_another_seed_gives_other_weights(tmp_path):
    one, other = (Toy().fit(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    assert not torch.equal(one.head.weight, other.head.weight)


def test_a_resume_ignores_the_weights_that_the_script_starts_with(tmp_path, straight):
    with pytest.raises(stoker.Stopped):
        TWO_STAGES.but(stop_after="9 steps").fit(tmp_path)
    model = TWO_STAGES.model()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    stoker.fit(model, TWO_STAGES.stages(), tmp_path, runtime=TWO_STAGES.runtime)
    assert_identical(model, straight)


def test_another_layout_goes_on_and_says_that_numbers_may_differ(tmp_path):
    with pytest.raises(stoker.Stopped):
        Toy().but(stop_after="5 steps").fit(tmp_path)
    with pytest.warns(StokerWarning, match="numbers may now differ.*micro_batch"):
        Toy().but(micro_batch=2).fit(tmp_path)
    assert [event["step"] for event in events(tmp_path, "train")] == list(range(1, 13))


def test_retention_keeps_the_latest_few_and_the_two_last_bests(tmp_path):
    toy = Toy(steps=(30,), select=Select("loss", mode="max"), eval_every=1, guard=None)
    with pytest.raises(stoker.Stopped):
        toy.but(checkpoint_every=1, keep=2, stop_after="20 steps").fit(tmp_path)
    best = [event["step"] for event in events(tmp_path, "eval") if event["best"]][-2:]
    assert best[-1] < 10
    assert [int(path.name.rpartition("step")[2]) for path in checkpoints(tmp_path)] == [*best, 19, 20]


def test_a_lost_model_folder_is_written_again_without_a_step(tmp_path, straight):
    shutil.copytree(straight, tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "model")
    TWO_STAGES.fit(tmp_path / "run")
    assert_identical(tmp_path / "run", straight)
    assert history(tmp_path / "run") == history(straight)


def test_init_starts_a_new_run_from_another_runs_weights(tmp_path, straight):
    still = Toy(steps=(1,), optim=Optim(lr=0.0)).fit(tmp_path, init=straight)
    assert torch.equal(still.head.weight, stoker.read_weights(straight)["head.weight"])


def test_init_names_the_weights_that_do_not_fit(tmp_path, straight):
    with pytest.warns(StokerWarning, match="nothing of the right shape for embedding.weight"):
        Toy(width=4).fit(tmp_path, init=straight)
