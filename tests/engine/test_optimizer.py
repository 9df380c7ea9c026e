import copy
import functools
import itertools

import pytest
import torch
from support.processes import on_ranks
from support.toy import assert_identical, checkpoints
from torch import nn

import stoker
from stoker import Mean, Optim, Runtime, Stage, Task
from stoker.engine.optim.muon import orthogonalize
from stoker.engine.optim.optimizer import Optimizer
from stoker.engine.optim.parameters import roles


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(5, 12), nn.Linear(12, 20), nn.LayerNorm(20), nn.Linear(20, 3))


def steps(model, step, count=6):
    for number in range(count):
        torch.manual_seed(number)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        step()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def ours(optim, fast_bf16=False):
    optimizer = Optimizer(model := network(), optim, fast_bf16)
    return steps(model, lambda: optimizer.step(1.0))


def undecayed(model):
    return [model[0].weight, model[1].bias, *model[2].parameters(), model[3].bias]


def test_adamw_agrees_with_torch():
    model = network()
    groups = [
        {"params": undecayed(model), "weight_decay": 0},
        {"params": [model[1].weight], "weight_decay": 0.3},
        {"params": [model[3].weight], "weight_decay": 0.3, "lr": 0.2},
    ]
    reference = torch.optim.AdamW(groups, lr=0.05, betas=(0.8, 0.9), eps=1e-3, foreach=False)
    optim = Optim(lr=0.05, weight_decay=0.3, betas=(0.8, 0.9), eps=1e-3, rates={"3.weight": 0.2})
    torch.testing.assert_close(ours(optim), steps(model, reference.step))


def test_sgd_agrees_with_torch():
    reference = torch.optim.SGD((model := network()).parameters(), lr=0.05, momentum=0.9)
    torch.testing.assert_close(ours(Optim(0.05, "sgd", weight_decay=0)), steps(model, reference.step))


@pytest.mark.parametrize("fast_bf16", [False, True])
def test_muon_agrees_with_torch_within_the_rounding_of_its_bf16(fast_bf16):
    model = network()
    start = steps(copy.deepcopy(model), None, count=0)
    muon = torch.optim.Muon([model[1].weight], lr=0.05, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    groups = [{"params": undecayed(model), "weight_decay": 0}, {"params": [model[3].weight]}]
    adamw = torch.optim.AdamW(groups, lr=0.05, weight_decay=0.1)
    expected = steps(model, lambda: (muon.step(), adamw.step())) - start
    found = ours(Optim(0.05, "muon", weight_decay=0.1), fast_bf16) - start
    hidden = slice(60, 300)
    assert (found - expected)[hidden].norm() < 0.05 * expected[hidden].norm()
    torch.testing.assert_close(found[300:], expected[300:])


@pytest.mark.parametrize("rank", [1, 5, 48])
@pytest.mark.parametrize("shape", [(48, 48), (48, 200), (200, 48)])
def test_muon_maps_each_singular_value_by_its_polynomial(shape, rank):
    torch.manual_seed(0)
    matrix = torch.randn(shape[0], rank) * torch.logspace(0, -4, rank) @ torch.randn(rank, shape[1])
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = left * values @ right
    assert (orthogonalize(matrix) - expected).norm() < 0.01 * expected.norm()


def test_a_parameter_without_a_gradient_neither_moves_nor_ages():
    model, reference = network(), network()
    optimizer = Optimizer(model, Optim(lr=0.05, weight_decay=0), fast_bf16=False)
    adamw = torch.optim.AdamW(reference.parameters(), lr=0.05, weight_decay=0)
    turns = itertools.cycle([False, True, True, False])

    def with_gaps(model, step):
        return steps(model, lambda: (next(turns) and setattr(model[1].bias, "grad", None), step()), count=4)

    torch.testing.assert_close(
        with_gaps(model, lambda: optimizer.step(1.0)), with_gaps(reference, adamw.step)
    )


def test_decay_goes_by_module_type_and_shape_and_not_by_name():
    model = nn.ModuleDict(
        {
            "norm": nn.Linear(3, 3),
            "plain": nn.LayerNorm([3, 3]),
            "table": nn.Embedding(3, 3),
            "embedding": nn.Conv1d(3, 3, 1),
        }
    )
    model.start_token = nn.Parameter(torch.zeros(1, 1, 3))
    decayed = {name for name, role in roles(model, Optim()).items() if role.decays}
    assert decayed == {"norm.weight", "embedding.weight"}


def test_the_longest_matching_name_sets_the_rate():
    model = nn.ModuleDict({"a": nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), "ab": nn.Linear(1, 1)})
    found = roles(model, Optim(lr=1, rates={"a.1": 3, "a": 2}))
    assert [found[f"{name}.weight"].lr for name in ("ab", "a.0", "a.1")] == [1, 2, 3]


def fit_small_updates(out, dtype, kind, **runtime):
    """Each update is far below what bf16 resolves at 1."""
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)).to(dtype)
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    task = Task([0.0] * 2, lambda model, batch: Mean(sum(p.sum() for p in model.parameters()), 1))
    optim = Optim(lr=3e-4, kind=kind, schedule="constant", clip=None)
    stoker.fit(model, [Stage("main", task, 100, optim=optim)], out, runtime=Runtime("cpu", "fp32", **runtime))
    return model


@pytest.mark.parametrize("kind", ["adamw", "sgd", "muon"])
def test_bf16_weights_move_as_fp32_ones_do_and_resume_exactly(tmp_path, kind):
    exact = fit_small_updates(tmp_path / "fp32", torch.float32, kind)
    rounded = fit_small_updates(tmp_path / "bf16", torch.bfloat16, kind)
    assert rounded[0].weight.max() < 1
    assert_identical(rounded, exact.bfloat16())
    with pytest.raises(stoker.Stopped):
        fit_small_updates(tmp_path / "paused", torch.bfloat16, kind, stop_after="37 steps")
    assert_identical(fit_small_updates(tmp_path / "paused", torch.bfloat16, kind), rounded)
    last = [checkpoints(tmp_path / run)[-2] / "optimizer.safetensors" for run in ("paused", "bf16")]
    assert last[0].read_bytes() == last[1].read_bytes()


def test_sharded_bf16_weights_move_too(tmp_path):
    codes, output = on_ranks(
        2, functools.partial(fit_small_updates, shard=True), tmp_path / "two", torch.bfloat16, "muon"
    )
    assert codes == [0, 0], output
    assert_identical(tmp_path / "two", fit_small_updates(tmp_path / "one", torch.bfloat16, "muon"))
