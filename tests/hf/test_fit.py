"""hf_task in the engine: resuming, ranks, another device, and the model afterwards."""

import copy

import datasets
import peft
import pytest
import torch
import transformers
from support import standin
from support.hf import LENGTHS, rows_for, tiny, tokenizer, usual_loss
from support.processes import on_ranks, succeed
from support.toy import assert_identical, largest_difference

import stoker
from stoker import InputError, Optim, Runtime, Stage, StokerError
from stoker.engine.hardware.devices import enforce_deterministic_kernels, kernels
from stoker.nn import packing

SEQUENCE = "SequenceClassification"
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "dropout_rate": 0.0}


def fit(model, task, out, device="cpu", **runtime):
    stage = Stage("main", task, 3, 5, Optim(kind="sgd", lr=0.05), eval_every=3)
    return stoker.fit(model, stage, out, runtime=Runtime(device, precision="fp32", **runtime)).metrics


def trained(layout, head, out, **runtime):
    model, rows = tiny(layout, head, **NO_DROPOUT), rows_for(head)
    if layout == "llama":
        model = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", target_modules="all-linear"))
    return model, fit(model, stoker.hf_task(rows, rows), out, **runtime)


def test_a_masked_language_model_resumes_bit_for_bit_with_a_seeded_collator(tmp_path):
    def run(out, **runtime):
        rows = datasets.Dataset.from_list(
            [{"input_ids": r["input_ids"], "text": "a"} for r in rows_for(SEQUENCE)]
        )
        collate = transformers.DataCollatorForLanguageModeling(tokenizer("right"), seed=3)
        fit(model := tiny("bert", "MaskedLM"), stoker.hf_task(rows, rows, collate=collate), out, **runtime)
        return model

    with pytest.raises(stoker.Stopped):
        run(tmp_path / "paused", stop_after="2 steps")
    assert_identical(run(tmp_path / "paused"), run(tmp_path / "whole"))


def test_the_model_is_as_it_was_but_for_its_weights_and_saves_as_usual(tmp_path):
    def structure(model):
        own = [(type(m), {n for n in vars(m) if "stays_in_eval" not in n}) for m in model.modules()]
        return own, model.config.to_dict(), model.config._attn_implementation

    model, rows = tiny("bert", SEQUENCE, problem_type="single_label_classification"), rows_for(SEQUENCE)
    before = structure(model)
    metrics = fit(model, stoker.hf_task(rows, val=rows), tmp_path / "run", micro_batch=2)
    assert structure(model) == before
    model.save_pretrained(tmp_path / "saved")
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    assert metrics["loss"] == pytest.approx(usual_loss(loaded, rows, SEQUENCE).item(), rel=1e-5)
    assert 0 < metrics["accuracy"] <= 1


def on_two_ranks(folder, alone):
    for (layout, head), (weights, metrics) in alone.items():
        for shard in (False, True):
            model, found = trained(layout, head, folder / f"{layout}-{shard}", shard=shard, micro_tokens=75)
            torch.testing.assert_close(model.state_dict(), torch.load(weights), atol=1e-5, rtol=1e-4)
            assert found == pytest.approx(metrics, rel=1e-4)


def test_two_ranks_train_as_one_does(tmp_path):
    alone = {}
    for layout, head in [("deberta-v2", SEQUENCE), ("llama", "CausalLM"), ("t5", "Seq2SeqLM")]:
        model, metrics = trained(layout, head, tmp_path / layout)
        torch.save(model.state_dict(), tmp_path / f"{layout}.pt")
        alone[layout, head] = tmp_path / f"{layout}.pt", metrics
    codes, output = on_ranks(2, on_two_ranks, tmp_path, alone)
    assert codes == [0, 0], output


def on_stand_in(folder):
    standin.install()
    for layout, head in [("bert", SEQUENCE), ("deberta-v2", "MaskedLM"), ("llama", "CausalLM")]:
        on_host, _ = trained(layout, head, folder / f"{layout}-host")
        with standin.counting_steps() as waits:
            model, _ = trained(layout, head, folder / layout, device=standin.NAME, micro_batch=3)
        assert largest_difference(model.cpu(), on_host) < 1e-4
        assert [len(own) for own in waits[1:]] == [1, 1], waits


def test_another_device_trains_as_the_cpu_does_and_is_waited_for_once_a_step(tmp_path):
    succeed(on_stand_in, tmp_path)


def test_the_loss_is_the_same_under_the_compiler():
    torch.compiler.reset()
    model, task = (
        tiny("bert", "TokenClassification", num_hidden_layers=1),
        stoker.hf_task(rows_for("TokenClassification")),
    )
    compiled, batch = torch.compile(task.loss, backend="eager"), task.collate(task.rows)
    assert compiled(model, batch).value == pytest.approx(task.loss(model, batch).value, rel=1e-5)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["text"], "Tokenize the rows"),
        ([{"input_ids": [3, 4]}], 'no "labels"'),
        ([{"input_ids": [3, 4], "label": "positive"}], "numbers"),
        (
            [{"input_ids": [3], "label": 0, "position_ids": [0] * n} for n in (2, 3)],
            '"position_ids" makes no',
        ),
    ],
)
def test_rows_that_cannot_work_are_refused_with_the_way_out(tmp_path, rows, message):
    with pytest.raises(StokerError, match=message):
        fit(tiny("bert", SEQUENCE), stoker.hf_task(rows), tmp_path)


def test_a_model_without_a_head_is_refused(tmp_path):
    with pytest.raises(InputError, match="with a head"):
        fit(tiny("bert", SEQUENCE).bert, stoker.hf_task(rows_for(SEQUENCE)), tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "head"), [("modernbert", "MaskedLM"), ("qwen2", "CausalLM")])
def test_variable_length_attention_agrees_with_padded_attention_and_repeats(layout, head, monkeypatch):
    if not packing.has_varlen_kernel(torch.empty(1, 1, 8, dtype=torch.bfloat16, device="cuda")):
        pytest.skip("this GPU has no FlashAttention")
    model = tiny(layout, head, hidden_size=32, head_dim=8, initializer_range=0.1).cuda()
    task, device = stoker.hf_task(rows_for(head, LENGTHS * 4)), stoker.Device.of(Runtime("cuda"))

    def gradient():
        with kernels(device.where, deterministic=True):
            enforce_deterministic_kernels(True)
            with device.autocast():
                total = task.loss(own := copy.deepcopy(model), device.move(task.collate(task.rows))).total
            total.backward()
        return torch.cat([parameter.grad.flatten() for parameter in own.parameters()])

    first, second = gradient(), gradient()
    monkeypatch.setattr(packing, "has_varlen_kernel", lambda value: False)
    assert torch.equal(first, second)
    assert (first - gradient()).norm() < 0.03 * first.norm()
