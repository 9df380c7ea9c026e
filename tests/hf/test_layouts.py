"""hf_task's loss and gradients against the model called as usual."""

import contextlib
import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from support.hf import VOCABULARY, assert_as_usual, rows_for, tiny, tokenizer, usual_loss
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stoker
from stoker.hf.packed import can_pack
from stoker.nn import chunked_loss
from stoker.nn.unpadded import DECODERS, ENCODERS

SEQUENCE, TOKEN = "SequenceClassification", "TokenClassification"
PACKED = [(layout, head) for layout in ENCODERS for head in (SEQUENCE, TOKEN, "MaskedLM")]
PACKED += [(layout, head) for layout in DECODERS for head in (SEQUENCE, "CausalLM")]
PADDED = [("mpnet", SEQUENCE), ("mpnet", "MaskedLM"), ("t5", "Seq2SeqLM"), ("bart", "Seq2SeqLM")]
PADDED += [("gemma2", "CausalLM"), ("granite", "CausalLM"), ("mixtral", "CausalLM")]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(chunked_loss._LOGITS_A_CHUNK, "cpu", 1)


def check(model, head, rows=None, given=None, **options):
    rows = rows or rows_for(head)
    assert_as_usual(model, stoker.hf_task(given or rows, **options), lambda m: usual_loss(m, rows, head))


@pytest.mark.parametrize(("layout", "head"), PACKED + PADDED)
def test_loss_and_gradients_are_those_of_each_row_alone(layout, head):
    model = tiny(layout, head)
    assert can_pack(model) == ((layout, head) in PACKED)
    check(model, head)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("deberta-v2", {"share_att_key": False, "position_buckets": -1, "max_relative_positions": 9}),
        (
            "deberta-v2",
            {"pos_att_type": ["p2c"], "position_biased_input": False, "max_position_embeddings": 32},
        ),
        ("deberta-v2", {"relative_attention": False}),
        ("modernbert", {"classifier_pooling": "cls"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("llama", {"is_causal": False}),
        ("bert", {"is_decoder": True}),
        ("bert", {"output_hidden_states": True}),
    ],
    ids=str,
)
def test_options_of_a_layout_are_kept(layout, options):
    check(tiny(layout, SEQUENCE, **options), SEQUENCE)


@pytest.mark.parametrize("layout", ["bert", "deberta-v2", "roberta"])
def test_segments_and_a_padding_token_inside_a_row_are_kept(layout):
    rows = rows_for(SEQUENCE)
    for row in rows:
        row["input_ids"][1] = 1
        row["token_type_ids"] = [int(place > 2) for place in range(len(row["input_ids"]))]
    check(tiny(layout, SEQUENCE), SEQUENCE, rows)


@pytest.mark.parametrize("head", [SEQUENCE, "CausalLM"])
@pytest.mark.parametrize("layout", ["gpt2", "mistral"])
def test_a_start_that_all_rows_share_is_computed_once_with_the_same_result(layout, head):
    model, rows = tiny(layout, head), rows_for(head, [12, 70, 20, 9, 33, 9])
    for row in rows:
        row["input_ids"][:9] = range(10, 19)
    check(model, head, rows)
    task = stoker.hf_task(rows)
    with shapes() as seen:
        task.loss(model, task.collate(rows))
    assert (1, 153 - 5 * 9, model.config.hidden_size) in seen


@pytest.mark.parametrize(("classes", "label"), [(1, 0.5), (3, [1.0, 0.0, 1.0])], ids=["regression", "multi"])
def test_regression_and_multi_label_classification(classes, label):
    rows = [row | {"labels": torch.tensor(label) * (n % 2)} for n, row in enumerate(rows_for(SEQUENCE))]
    given = [{"input_ids": row["input_ids"], "label": row["labels"].tolist()} for row in rows]
    check(tiny("bert", SEQUENCE, num_labels=classes), SEQUENCE, rows, given)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("layout", "head", "collator"),
    [
        ("bert", SEQUENCE, "WithPadding"),
        ("bert", TOKEN, "ForTokenClassification"),
        ("gpt2", "CausalLM", "ForSeq2Seq"),
        ("t5", "Seq2SeqLM", "ForSeq2Seq"),
    ],
)
def test_the_usual_collators_work_beside_columns_that_the_model_does_not_take(layout, head, collator, side):
    collate = getattr(transformers, f"DataCollator{collator}")(tokenizer(side), pad_to_multiple_of=8)
    given = [row | {"text": "a", "id": n, "tags": [0] * n} for n, row in enumerate(rows_for(head))]
    refused = (layout, side) == ("t5", "left")  # its decoder would read the padding
    with pytest.raises(stoker.InputError, match="on the right") if refused else contextlib.nullcontext():
        check(tiny(layout, head), head, given=given, collate=collate)


def test_a_collator_may_make_the_labels():
    given = [{"input_ids": row["input_ids"]} for row in rows_for("CausalLM")]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer("left"), mlm=False)
    rows = [row | {"labels": row["input_ids"]} for row in given]
    check(tiny("llama", "CausalLM"), "CausalLM", rows, given, collate=collate)


@pytest.mark.parametrize(("layout", "head"), [("gpt2", "CausalLM"), ("mpnet", TOKEN), ("t5", "Seq2SeqLM")])
@pytest.mark.parametrize("side", ["left", "right"])
def test_rows_that_are_padded_already_lose_their_padding(layout, head, side):
    def padded(values, filler, side=side):
        return (
            [filler] * (75 - len(values)) * (side == "left")
            + values
            + [filler] * (75 - len(values)) * (side != "left")
        )

    given = [
        {
            "input_ids": padded(row["input_ids"], 1),
            "attention_mask": padded([1] * len(row["input_ids"]), 0),
            "labels": padded(row["labels"], -100, "right") if layout == "t5" else padded(row["labels"], 1),
        }
        for row in rows_for(head)
    ]
    check(tiny(layout, head), head, given=given)
    assert stoker.hf_task(given).length(given[0]) == 5


@pytest.mark.parametrize(
    ("layout", "head", "adapter"),
    [
        ("llama", "CausalLM", peft.LoraConfig("CAUSAL_LM", target_modules="all-linear")),
        (
            "llama",
            "CausalLM",
            peft.LoraConfig("CAUSAL_LM", target_modules=["v_proj", "lm_head"], use_dora=True),
        ),
        ("llama", "CausalLM", peft.IA3Config("CAUSAL_LM")),
        ("gpt2", "CausalLM", peft.LoraConfig("CAUSAL_LM", fan_in_fan_out=True)),
        ("bert", SEQUENCE, peft.LoraConfig("SEQ_CLS", target_modules=["query", "dense"])),
        ("bert", SEQUENCE, peft.PromptTuningConfig("SEQ_CLS", num_virtual_tokens=3)),
    ],
    ids=["lora", "dora-on-the-head", "ia3", "conv1d", "lora-classifier", "prompt"],
)
def test_peft_models(layout, head, adapter):
    model = peft.get_peft_model(tiny(layout, head), adapter).eval()
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows_for(head)]
    check(model, head, rows)


@pytest.mark.parametrize(
    ("layout", "head"), [("bert", SEQUENCE), ("deberta-v2", SEQUENCE), ("gpt2", "CausalLM")]
)
def test_gradient_checkpointing_repeats_the_same_dropout(layout, head):
    plain, task = tiny(layout, head).train(), stoker.hf_task(rows_for(head))
    (checkpointed := copy.deepcopy(plain)).gradient_checkpointing_enable()
    losses = []
    for model, seed in ((plain, 1), (plain, 0), (checkpointed, 0)):
        torch.manual_seed(seed)
        model.zero_grad()
        losses.append(task.loss(model, task.collate(task.rows)).total)
        losses[-1].backward()
    assert losses[0] != losses[1] == losses[2]
    for mine, theirs in zip(checkpointed.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad)


class Weighted(transformers.BertForSequenceClassification):
    def forward(self, labels=None, **inputs):
        logits = super().forward(**inputs).logits
        return {"loss": F.cross_entropy(logits, labels, torch.tensor([1.0, 25.0]), label_smoothing=0.1)}


def on_the_whole_batch(rows):
    return lambda model: model(**transformers.DataCollatorForSeq2Seq(tokenizer("right"))(rows)).loss


def test_a_subclass_with_class_weights_is_weighed_by_them():
    rows = rows_for(SEQUENCE)
    batch = transformers.DataCollatorWithPadding(tokenizer("right"))(rows)
    model = Weighted(tiny("bert", SEQUENCE).config).eval()
    assert_as_usual(model, stoker.hf_task(rows), lambda model: model(**batch)["loss"])


class ByLastPosition(transformers.GPT2Model):
    def forward(self, input_ids, attention_mask, labels):
        states = super().forward(input_ids, attention_mask=attention_mask).last_hidden_state
        return {"loss": F.cross_entropy(states[:, -1], labels)}


def test_a_subclass_gets_its_batch_as_the_collator_padded_it():
    collate = transformers.DataCollatorWithPadding(tokenizer("left"))
    model, rows = (
        ByLastPosition(tiny("gpt2", SEQUENCE).config).eval(),
        rows_for(SEQUENCE, [70, 5, 2, 7, 3, 70]),
    )
    assert_as_usual(model, stoker.hf_task(rows, collate=collate), lambda m: m(**collate(rows))["loss"])


def test_a_hook_or_a_layer_that_mixes_tokens_is_never_given_packed_rows():
    hooked, wrapped = tiny("bert", SEQUENCE), tiny("bert", SEQUENCE)
    hooked.bert.embeddings.register_forward_hook(lambda module, inputs, states: states + states[:, :1])
    wrapped.bert.embeddings.dropout = type(
        "Mixing", (torch.nn.Module,), {"forward": lambda _, x: x + x[:, :1]}
    )()
    check(hooked, SEQUENCE)
    check(wrapped, SEQUENCE)


def test_logits_that_a_hook_changes_in_place_are_computed_whole():
    model = tiny("llama", "CausalLM")
    model.lm_head.register_forward_hook(
        lambda module, inputs, logits: logits[..., :9].mul_(2).is_cpu and None
    )
    check(model, "CausalLM")


def test_an_auxiliary_loss_is_refused_unless_batches_stay_whole():
    model, rows = tiny("mixtral", "CausalLM", output_router_logits=True), rows_for("CausalLM")
    with pytest.raises(stoker.InputError, match="split=False"):
        check(model, "CausalLM")
    assert_as_usual(model, stoker.hf_task(rows, split=False), on_the_whole_batch(rows))


def test_images_are_weighed_by_row():
    model = tiny("vit", "ImageClassification", image_size=8, patch_size=4)
    rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": number % 2} for number in range(6)]
    check(model, "ImageClassification", rows)


@contextlib.contextmanager
def shapes():
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            seen.extend(
                x.shape for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_contiguous()
            )
            return result

    with Watching():
        yield seen


@pytest.mark.parametrize(
    ("layout", "head"),
    [
        ("llama", "CausalLM"),
        ("gemma2", "CausalLM"),
        ("bert", "MaskedLM"),
        ("t5", "Seq2SeqLM"),
        ("bart", "Seq2SeqLM"),
    ],
)
def test_logits_exist_only_in_chunks(layout, head):
    model, task = tiny(layout, head), stoker.hf_task(rows_for(head, [60] * 30))
    with shapes() as seen:
        task.loss(model, task.collate(task.rows)).total.backward()
    assert max(shape.numel() for shape in seen if shape[-1:] == (VOCABULARY,)) <= 64 * VOCABULARY


@pytest.mark.parametrize(("layout", "head"), [("bert", SEQUENCE), ("bert", TOKEN), ("llama", "CausalLM")])
@torch.no_grad()
def test_accuracy_is_over_the_labels(layout, head):
    model, task, right = tiny(layout, head), stoker.hf_task(rows_for(head)), []
    for row in task.rows:
        guesses = model(input_ids=torch.tensor([row["input_ids"]])).logits.argmax(dim=-1).flatten().tolist()
        labels = torch.tensor(row["labels"]).flatten().tolist()[head == "CausalLM" :]
        right += [guess == label for guess, label in zip(guesses, labels, strict=False) if label != -100]
    accuracy = task.score(model, task.collate(task.rows))["accuracy"]
    assert (accuracy.total, accuracy.weight) == (sum(right), len(right))


@pytest.mark.parametrize(("layout", "head"), [("bert", TOKEN), ("llama", "CausalLM")])
def test_a_micro_batch_without_labels_has_no_weight_and_no_gradient(layout, head):
    model, task = tiny(layout, head), stoker.hf_task([{"input_ids": [4, 5], "labels": [-100, -100]}])
    (mean := task.loss(model, task.collate(task.rows))).total.backward()
    assert mean.total == mean.weight == 0
    assert all(not parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize(("layout", "head"), [("deberta-v2", "MaskedLM"), ("llama", "CausalLM")])
def test_mixed_precision_gives_nearly_the_same_gradients(layout, head):
    model, task, gradients = tiny(layout, head, initializer_range=0.05), stoker.hf_task(rows_for(head)), []
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            total = task.loss(model, task.collate(task.rows)).total
        found = torch.autograd.grad(total, [*model.parameters()], materialize_grads=True)
        gradients.append(torch.nn.utils.parameters_to_vector(x.contiguous() for x in found))
    assert 0 < (gradients[0] - gradients[1]).norm() < 0.03 * gradients[0].norm()


@pytest.mark.parametrize("autocast", [False, True])
def test_lora_on_bf16_weights_gives_nearly_the_usual_gradients(autocast):
    adapter = peft.LoraConfig("CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(tiny("llama", "CausalLM", initializer_range=0.05).bfloat16(), adapter)
    task, trained = stoker.hf_task(rows_for("CausalLM")), [p for p in model.parameters() if p.requires_grad]
    with torch.autocast("cpu", enabled=autocast):
        mean = task.loss(model, task.collate(task.rows))
        losses = mean.total / mean.weight, usual_loss(model, task.rows, "CausalLM")
    found, usual = (torch.cat([x.flatten() for x in torch.autograd.grad(loss, trained)]) for loss in losses)
    assert (found - usual).norm() < 0.03 * usual.norm()
