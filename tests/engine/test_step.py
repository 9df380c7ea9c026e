import copy

import pytest
import torch
import torch.nn.functional as F
from support import toy
from support.toy import Toy, events, largest_difference
from torch import nn
from torch.utils.data import TensorDataset

import stoker
from stoker import InputError, Mean, Optim, Runtime, Stage, StokerError, Task

PLAIN_SGD = Optim(lr=0.5, kind="sgd", momentum=0, weight_decay=0, clip=None, schedule="constant", warmup=0)
EXACT = Toy(steps=(1,), batch_size=23, dropout=0, buffers=False, noisy=False, optim=PLAIN_SGD)
FP32 = Runtime(device="cpu", precision="fp32")


def by_hand(clip=None):
    """One step of torch's own weighted mean over the whole padded batch."""
    model = EXACT.model()
    ids, noise, _ = toy.collate([toy.Sequences(23, noisy=False)[index] for index in range(23)])
    labels = (ids % 3).masked_fill(ids == 0, -100)
    loss = F.cross_entropy(model(ids, noise).transpose(1, 2), labels, toy.CLASS_WEIGHTS)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    return model, loss.item(), norm.item()


@pytest.mark.parametrize(
    "limits", [{}, *({"micro_batch": n} for n in (1, 2, 5, 22)), *({"micro_tokens": n} for n in (1, 9, 40))]
)
def test_any_split_gives_the_update_of_the_whole_batch(tmp_path, limits):
    expected, loss, norm = by_hand()
    assert largest_difference(expected, EXACT.model()) > 1e-2
    assert largest_difference(EXACT.but(**limits).fit(tmp_path), expected) < 1e-6
    [logged] = events(tmp_path, "train")
    assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss, norm), rel=1e-5)


def test_clipping_agrees_with_torch(tmp_path):
    expected, _, norm = by_hand(clip=0.1)
    assert norm > 0.2
    optim = Optim(**{**vars(PLAIN_SGD), "clip": 0.1})
    assert largest_difference(EXACT.but(optim=optim, micro_batch=4).fit(tmp_path), expected) < 1e-6


def line_task(loss, rows=8):
    return Task(TensorDataset(torch.arange(rows).float()[:, None]), loss)


def squares(model, batch):
    return Mean(model(batch[0]).square().sum(), len(batch[0]))


def test_a_step_of_weight_zero_changes_nothing_and_is_no_fault(tmp_path):
    def loss(model, batch):
        counted = (batch[0] == 3).float()
        return Mean((model(batch[0]) * counted).sum(), counted.sum())

    model = nn.Linear(1, 1)
    before = model.weight.item()
    result = stoker.fit(model, [Stage("main", line_task(loss), 8, 1, PLAIN_SGD)], tmp_path, runtime=FP32)
    assert model.weight.item() == pytest.approx(before - 0.5 * 3)
    assert result.stages[0].skipped == 0


def test_a_stage_with_no_update_at_all_fails(tmp_path):
    task = line_task(lambda model, batch: Mean(model(batch[0]).sum() * 0, 0))
    with pytest.raises(StokerError, match="made no update"):
        stoker.fit(nn.Linear(1, 1), [Stage("main", task, 3)], tmp_path)


def test_a_task_that_refuses_splitting_gets_its_batch_whole(tmp_path):
    sizes = []
    task = Task([(torch.ones(1),)] * 8, lambda m, b: sizes.append(len(b[0])) or squares(m, b), split=False)
    stoker.fit(nn.Linear(1, 1), [Stage("main", task, 2, 8)], tmp_path, runtime=Runtime(micro_batch=2))
    assert sizes == [8, 8]


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda model, batch: model(batch[0]).mean(), r"Return Mean\(total, weight\)"),
        (lambda model, batch: Mean(model(batch[0]), 8), "Sum it first"),
        (lambda model, batch: Mean(model(batch[0]).sum(), -1), "cannot be negative"),
        (lambda model, batch: Mean(model(batch[0]).sum(), model(batch[0]).sum()), "Detach it"),
        (lambda model, batch: Mean(model(batch[0]).sum().detach(), 8), "reaches no parameter"),
    ],
)
def test_a_loss_of_the_wrong_form_is_explained(tmp_path, loss, message):
    with pytest.raises(InputError, match=message):
        stoker.fit(nn.Linear(1, 1), [Stage("main", line_task(loss), 1)], tmp_path)


def test_sparse_gradients_train_as_dense_ones_do(tmp_path):
    task = Task(TensorDataset(torch.arange(6)), squares)
    dense = nn.Embedding(9, 3)
    sparse = copy.deepcopy(dense)
    sparse.sparse = True
    for name, model in (("dense", dense), ("sparse", sparse)):
        stoker.fit(model, [Stage("main", task, 5, 4)], tmp_path / name, runtime=Runtime("cpu", micro_batch=3))
    assert largest_difference(dense, sparse) < 1e-7


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        model[1].weight = model[0].weight
        return model

    stages = [Stage("main", line_task(squares), 3)]
    stoker.fit(trained := tied(), stages, tmp_path)
    stoker.fit(again := tied(), stages, tmp_path)
    assert again[1].weight is again[0].weight
    toy.assert_identical(again, trained)
