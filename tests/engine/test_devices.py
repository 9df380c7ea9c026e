import collections
import dataclasses
import warnings

import pytest
import torch
import transformers
from support.toy import Toy, assert_identical, summary

import stoker
from stoker import Device, Mean, Runtime, Stage, StokerError, Task, Tokens
from stoker.engine.step import Stepper


def test_every_tensor_of_a_batch_is_moved_whatever_holds_it():
    pair, one = collections.namedtuple("Pair", "left right"), torch.ones(1)
    batch = {"a": [pair(one, "text")], "b": Tokens(one, (1,)), "c": transformers.BatchEncoding({"ids": one})}
    moved = Device(torch.device("meta"), "fp32").place(batch)
    assert all(tensor.is_meta for tensor in (moved["a"][0].left, moved["b"].ids, moved["c"]["ids"]))
    assert (moved["a"][0].right, dataclasses.replace(moved["b"], ids=None)) == ("text", Tokens(None, (1,)))
    assert batch["b"].ids is one
    packed = Device(torch.device("meta"), "fp32").place(torch.nn.utils.rnn.pack_sequence([one]))
    assert (packed.data.is_meta, packed.batch_sizes.is_cpu) == (True, True)


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize("workers", [0, 2])
def test_fetching_ahead_as_for_a_gpu_changes_no_weight_and_no_error(tmp_path, monkeypatch, workers):
    toy = Toy(steps=(40, 3), nan_loss=tuple(range(25, 30)), most_rows=2).but(
        workers=workers, precision="fp16"
    )
    plain = toy.fit(tmp_path / "plain")
    monkeypatch.setattr(Stepper, "overlaps", property(lambda self: True, lambda self, _: None), raising=False)
    assert_identical(toy.fit(tmp_path / "ahead"), plain)
    with pytest.raises(StokerError, match="for step 7 raised"):
        toy.but(raising=toy.rows_of(7)[0]).fit(tmp_path / "failed")
    assert summary(tmp_path / "failed")["steps"] == 6


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
def test_a_step_on_a_gpu_waits_for_it_once_however_many_micro_batches_it_has(tmp_path):
    network = transformers.BertModel(transformers.BertConfig(100, 24, 1, 2, 32))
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
