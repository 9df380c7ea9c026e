import collections
import dataclasses
import warnings

import pytest
import torch
import transformers
from support import standin
from support.processes import on_ranks, succeed
from support.toy import Toy, assert_identical, events, largest_difference, summary
from torch import nn

import stoker
from stoker import Device, InputError, Mean, Optim, Runtime, Stage, StokerError, Task, Tokens

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")


def test_every_tensor_of_a_batch_is_moved_whatever_holds_it():
    pair, one = collections.namedtuple("Pair", "left right"), torch.ones(1)
    batch = {"a": [pair(one, "text")], "b": Tokens(one, (1,)), "c": transformers.BatchEncoding({"ids": one})}
    moved = Device(torch.device("meta"), "fp32").move(batch)
    assert all(tensor.is_meta for tensor in (moved["a"][0].left, moved["b"].ids, moved["c"]["ids"]))
    assert (moved["a"][0].right, dataclasses.replace(moved["b"], ids=None)) == ("text", Tokens(None, (1,)))
    assert batch["b"].ids is one
    packed = Device(torch.device("meta"), "fp32").move(torch.nn.utils.rnn.pack_sequence([one]))
    assert (packed.data.is_meta, packed.batch_sizes.is_cpu) == (True, True)


def behave_as_a_gpu():
    standin.install()
    ones = torch.ones(3, device=standin.NAME)
    for refused in (lambda: ones + torch.ones(3), ones.numpy, lambda: torch.ones(3)[ones.long()]):
        with pytest.raises((RuntimeError, TypeError)):
            refused()
    waiting = [
        ones.sum().item,
        ones.tolist,
        ones.cpu,
        ones.nonzero,
        lambda: ones[ones > 0],
        lambda: ones[[0]],
    ]
    for number, wait in enumerate([*waiting, lambda: torch.ones(3).to(ones.device)], 1):
        wait()
        assert (ones * torch.tensor(2) + torch.ones(3).to(ones.device, non_blocking=True)).shape == (3,)
        assert len(standin.waits) == number


def test_the_stand_in_refuses_and_counts_what_a_gpu_would():
    succeed(behave_as_a_gpu)


def survive_on_stand_in(folder, workers):
    standin.install()
    toy = Toy(steps=(32, 3), nan_loss=tuple(range(22, 27)), most_rows=2).but(workers=workers, dropout=0)
    on_host, toy = toy.fit(folder / "host"), toy.but(device=standin.NAME)
    assert largest_difference(toy.fit(folder / "device").cpu(), on_host) < 1e-4
    assert events(folder / "device", "rollback")
    with pytest.raises(StokerError, match="for step 7 raised"):  # though it was fetched during step 6
        toy.but(raising=toy.rows_of(7)[0]).fit(folder / "failed")
    assert summary(folder / "failed")["steps"] == 6


@pytest.mark.parametrize("workers", [0, 2])
def test_faults_and_fetching_ahead_end_on_another_device_as_they_do_on_the_cpu(tmp_path, workers):
    succeed(survive_on_stand_in, tmp_path, workers)


def resume_on_stand_in(folder, shard):
    standin.install()
    toy = Toy(steps=(6, 3), select=stoker.Select()).but(device=standin.NAME, shard=shard)
    with pytest.raises(stoker.Stopped):
        toy.but(stop_after="4 steps").fit(folder / "paused")
    with pytest.raises(InputError, match="code has changed"):
        toy.but(dropout=0.6).fit(folder / "paused")
    toy.fit(folder / "paused")
    toy.fit(folder / "straight")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resume_on_another_device_is_exact_and_notices_an_edit(tmp_path, ranks):
    codes, output = on_ranks(ranks, resume_on_stand_in, tmp_path, ranks > 1)
    assert codes == [0] * ranks, output
    assert_identical(tmp_path / "paused", tmp_path / "straight")


def step_on_stand_in(folder):
    standin.install()
    task = Task(torch.randn(16, 4).bfloat16(), lambda model, batch: Mean(model(batch).sum(), len(batch)))
    for kind in ("adamw", "sgd", "muon"):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).bfloat16()
        with standin.counting_steps() as waits:
            stage = Stage("main", task, 3, 8, Optim(kind=kind, zclip=True))
            stoker.fit(model, [stage], folder / kind, runtime=Runtime(standin.NAME, micro_batch=4))
        assert list(map(len, waits)) == [1, 1, 1], waits


def test_a_step_waits_once_with_any_optimiser_bf16_weights_buffers_and_micro_batches(tmp_path):
    succeed(step_on_stand_in, tmp_path)


@pytest.mark.gpu
def test_a_step_on_a_gpu_waits_for_it_once_however_many_micro_batches_it_has(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    network = transformers.BertModel(transformers.BertConfig(vocab_size=100, **sizes))
    task = Task(
        [list(range(5, 10 + n)) for n in range(16)],
        lambda model, tokens: Mean(stoker.token_states(model, tokens)[:, 0].sum(), len(tokens.ids)),
        collate=Tokens.of,
    )

    def count_during_step_5(event):
        torch.cuda.set_sync_debug_mode(
            "warn" if (event["event"], event["step"]) == ("train", 4) else "default"
        )

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runtime = Runtime("cuda", micro_batch=4)
        stoker.fit(
            network, [Stage("main", task, 8, 16)], tmp_path, runtime=runtime, on_event=count_during_step_5
        )
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
