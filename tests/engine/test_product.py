import shutil

import pytest
import torch
from torch import nn

import stoker
from stoker import Mean, Recipe, Stage, Task


def train(out, keeps):
    model = nn.ModuleDict({"body": nn.Linear(2, 3), "head": nn.Linear(3, 1)})
    task = Task(torch.ones(8, 2), lambda model, x: Mean(model.head(model.body(x)).square().sum(), len(x)))
    stoker.fit(model, Stage("main", task, steps=2), out, recipe=Recipe("mine", keeps=keeps))
    return model


def test_the_model_folder_holds_only_the_part_that_the_recipe_keeps(tmp_path):
    body = train(tmp_path, "body").body.state_dict()
    torch.testing.assert_close(stoker.read_weights(tmp_path / "model"), dict(body), rtol=0, atol=0)
    shutil.rmtree(tmp_path / "checkpoints")
    torch.testing.assert_close(train(tmp_path, "body").body.state_dict(), body, rtol=0, atol=0)


def test_a_misspelt_part_is_refused_before_training(tmp_path):
    with pytest.raises(stoker.InputError, match="bdy"):
        train(tmp_path / "run", "bdy")
    assert not (tmp_path / "run").exists()
