"""The hold-out that the recipes share, and the record of what a model trained on."""

import shutil

import numpy as np
import pytest

from stoker import InputError
from stoker.inputs.cache import key_of
from stoker.kit.holdout import hold_out
from stoker.kit.lineage import Lineage, Trained, lineage_of
from stoker.runs.folder import RunFolder


def keys_of(names):
    return np.array([key_of(str(name)) for name in names])


def test_a_rows_side_depends_on_neither_its_position_nor_the_other_rows():
    keys = keys_of(range(1500))
    held = set(keys[hold_out(keys)])
    grown = np.random.default_rng(0).permutation(keys_of(range(2000)))
    assert 120 < len(held) < 180
    assert set(grown[hold_out(grown)]) & set(keys) == held


@pytest.mark.parametrize("count", [2, 3, 9, 20, 45])
def test_a_small_dataset_has_rows_on_both_sides(count):
    for attempt in range(50):
        held = hold_out(keys_of(f"{attempt} {n}" for n in range(count)))
        assert max(1, count // 20) <= held.sum() <= max(1, round(count / 5))


def test_copies_stay_together_and_every_class_stays_in_training():
    keys, classes = keys_of(np.arange(900) % 300), np.minimum(np.arange(900) % 300, 100)
    held = hold_out(keys, classes=classes)
    assert held.any()
    assert not set(keys[held]) & set(keys[~held])
    assert set(classes[~held]) == set(classes)


def test_a_large_dataset_gives_up_only_so_many_rows():
    assert hold_out(keys_of(range(5000)), max_rows=100).sum() == 100


@pytest.fixture
def parent(tmp_path):
    """A run that trained on 1,000 rows less its hold-out, and the keys that it trained on."""
    keys, run = keys_of(range(1000)), RunFolder(tmp_path / "run")
    trained = keys[~hold_out(keys)]
    run.model.mkdir(parents=True)
    lineage = Lineage(({"row": Trained(trained)},))
    lineage.write(run)
    lineage.write_for_model(run.model)
    return run, trained


@pytest.mark.parametrize("named", ["run", "run/model", "copy"])
def test_no_row_that_an_ancestor_trained_on_is_held_out(tmp_path, parent, named):
    run, trained = parent
    shutil.copytree(run.model, tmp_path / "copy")
    keys = keys_of(range(500, 1200))
    held = hold_out(keys, fraction=0.15, unseen=lineage_of(tmp_path / named).unseen({"row": keys}))
    assert held.sum() > 50
    assert not np.isin(keys[held], trained).any()


def test_a_model_folder_does_not_tell_which_rows_were_trained_on(tmp_path, parent):
    run, trained = parent
    assert lineage_of(run.model).trained_on({"row": trained}).all()
    assert not lineage_of(shutil.copytree(run.model, tmp_path / "copy")).trained_on({"row": trained}).any()


def test_a_model_of_unknown_training_rows_is_refused_with_the_ways_out(tmp_path):
    keys = keys_of(range(100))
    with pytest.raises(InputError, match=r"--val.*--new-data"):
        hold_out(keys, unseen=lineage_of(tmp_path).unseen({"row": keys}))
