"""Train and eval mode, and the batches that BatchNorm sees."""

import copy

import pytest
import torch
import transformers
from support.processes import on_ranks
from support.toy import largest_difference
from torch import nn

import stoker
from stoker import Mean, Optim, Runtime, Stage, StokerError, Task

FP32 = Runtime("cpu", "fp32")
ROWS = torch.randn(17, 4, generator=torch.Generator().manual_seed(0)) + 3


def squares(model, batch):
    return Mean(model(batch).square().sum(), len(batch))


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.0), nn.Linear(4, 1))


def fit(model, out, runtime=FP32, **task):
    stage = Stage(
        "main", Task(list(ROWS), squares, list(ROWS), **task), None, 8, Optim(0.01, "sgd"), epochs=1
    )
    stoker.fit(model, [stage], out, runtime=runtime)
    return model


def test_layers_that_the_user_put_in_eval_mode_stay_so_in_a_later_fit_too(tmp_path):
    model, seen = normalised(), set()
    model[1].eval(), model[2].eval()
    model[2].register_forward_hook(lambda module, *_: seen.add(module.training))
    fit(fit(model, tmp_path / "one"), tmp_path / "two")
    assert (model[1].num_batches_tracked, seen) == (0, {False})
    assert not torch.equal(model[1].weight, torch.ones(4))
    assert fit(model.train(), tmp_path / "three")[1].num_batches_tracked == 2


def test_a_model_that_came_in_eval_mode_trains(tmp_path):
    assert fit(normalised().eval(), tmp_path / "whole")[1].num_batches_tracked == 2
    config = transformers.ResNetConfig(num_channels=1, embedding_size=4, hidden_sizes=[4], depths=[1])
    model = nn.ModuleDict({"body": transformers.ResNetModel(config).eval(), "head": nn.Linear(4, 1)})

    def loss(model, batch):
        return squares(model["head"], model["body"](batch).pooler_output.flatten(1))

    stoker.fit(
        model, [Stage("main", Task(torch.randn(4, 1, 8, 8), loss), 1)], tmp_path / "part", runtime=FP32
    )
    assert all(m.num_batches_tracked == 1 for m in model.modules() if isinstance(m, nn.BatchNorm2d))


def test_a_stage_that_was_stopped_leaves_no_layer_in_eval_mode_for_the_resume(tmp_path):
    model, task = normalised(), Task(ROWS, squares)
    stages = [Stage("head", task, 2, trains="3"), Stage("all", task, 2)]
    with pytest.raises(stoker.Stopped):
        stoker.fit(model, stages, tmp_path, runtime=Runtime("cpu", "fp32", stop_after="1 step"))
    stoker.fit(model, stages, tmp_path, runtime=FP32)
    assert model[1].num_batches_tracked == 2


def test_a_frozen_encoder_keeps_its_gradient_checkpointing_and_has_no_dropout(tmp_path):
    sizes = {"d_model": 12, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 8}
    body = transformers.BartModel(
        transformers.BartConfig(vocab_size=8, decoder_layers=0, dropout=0.5, **sizes)
    )
    body.requires_grad_(False).gradient_checkpointing_enable()
    plain, passes, outputs = copy.deepcopy(body.encoder).eval(), [], []
    body.encoder.layers[0].fc1.register_forward_hook(lambda *_: passes.append(1))

    def loss(model, batch):
        inputs = model[0](batch)
        outputs.extend(part(inputs_embeds=inputs).last_hidden_state for part in (model[1], plain))
        return Mean(outputs[0][..., 0].sum(), len(batch))

    model = nn.ModuleList([nn.Linear(4, 12), body.encoder])
    stoker.fit(model, [Stage("main", Task(torch.randn(2, 5, 4), loss), 1)], tmp_path, runtime=FP32)
    assert len(passes) == 2  # once more in the backward pass
    assert torch.equal(*outputs)
    assert body.encoder.layers[0].dropout == 0.5


@pytest.mark.parametrize(
    ("task", "limits", "expected"),
    [
        ({}, {}, [8, 9]),
        ({"length": lambda row: 1 + int(row[0].abs() * 900)}, {}, [8, 9]),
        ({"split": True}, {}, [8, 9]),
        ({"split": False}, {"micro_batch": 2}, [8, 9]),
        ({}, {"micro_batch": 2}, [2, 2, 2, 2, 3, 2, 2, 2]),
        ({"length": lambda row: 10}, {"micro_tokens": 50}, [4, 4, 5, 4]),
    ],
)
def test_batchnorm_sees_whole_batches_unless_the_user_sets_a_limit(tmp_path, task, limits, expected):
    model, seen = normalised(), []
    model[1].register_forward_pre_hook(lambda m, inputs: seen.append(len(inputs[0])) if m.training else None)
    fit(model, tmp_path, Runtime("cpu", "fp32", **limits), **task)
    assert seen == expected


def test_out_of_memory_does_not_cut_a_batch_under_batchnorm(tmp_path):
    def run_out(module, inputs):
        if module.training and len(inputs[0]) > 5:
            raise MemoryError

    (model := normalised())[1].register_forward_pre_hook(run_out)
    with pytest.raises(StokerError, match="split=True"):
        fit(model, tmp_path)
    with pytest.warns(stoker.StokerWarning, match="micro-batches of 4"):
        fit(model, tmp_path, split=True)


def fit_anew(out, split):
    return fit(normalised(), out, split=split)


@pytest.mark.parametrize(("split", "whole"), [(None, True), ("ranks", False)])
def test_ranks_cut_a_batch_under_batchnorm_only_if_asked_to(tmp_path, split, whole):
    codes, output = on_ranks(2, fit_anew, tmp_path / "two", split)
    assert codes == [0, 0], output
    assert (largest_difference(tmp_path / "two", fit(normalised(), tmp_path / "one")) < 1e-5) == whole
