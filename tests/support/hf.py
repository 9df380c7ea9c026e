"""Tiny transformers models with rows for them, and their loss when called as usual on each row alone."""

import copy
import random

import torch
import transformers
from tokenizers import Tokenizer, models

VOCABULARY, PAD = 50, 1
LENGTHS = (5, 70, 2, 33, 7, 7)
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 32, "max_position_embeddings": 80, "initializer_range": 0.3}
SIZES |= {"pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": 2}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 6}
_WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "type_vocab_size": 2}
_TWO_SIDED = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "encoder_ffn_dim": 8}
OPTIONS = {
    "albert": {"embedding_size": 12},
    "bart": _TWO_SIDED | {"init_std": 0.3},
    "deberta-v2": _RELATIVE | {"position_buckets": 8, "share_att_key": True, "norm_rel_ebd": "layer_norm"},
    "distilbert": {"hidden_dim": 32},
    "electra": {"embedding_size": 12},
    "gemma2": _GROUPED | {"final_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma3_text": _GROUPED | _WINDOWED | {"final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "gpt_neox": {"num_attention_heads": 3},
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 6},
    "mixtral": _GROUPED | {"num_local_experts": 3, "experts_implementation": "eager"},
    "modernbert": {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2, "classifier_pooling": "mean"},
    "qwen2": _GROUPED | _WINDOWED | {"use_sliding_window": True},
    "qwen3": _GROUPED,
    "t5": {"d_kv": 6, "d_ff": 32, "num_decoder_layers": 1, "decoder_start_token_id": PAD},
}


def tiny(layout, head, **options):
    """In eval mode. `head` is the end of an auto class's name."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(layout, **SIZES | OPTIONS.get(layout, {}) | options)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()


def rows_for(head, lengths=LENGTHS):
    chance = random.Random(0)

    def tokens(count):
        return [chance.randrange(3, VOCABULARY) for _ in range(count)]

    def labels(ids):
        return {
            "SequenceClassification": chance.randrange(2),
            "TokenClassification": [chance.choice([0, 1, -100]) for _ in ids[1:]] + [1],
            "MaskedLM": [chance.choice([own, -100, -100]) for own in ids[1:]] + [7],
            "CausalLM": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :],
            "Seq2SeqLM": tokens(chance.randrange(1, 9)),
        }[head]

    return [{"input_ids": ids, "labels": labels(ids)} for ids in map(tokens, lengths)]


def tokenizer(side):
    words = ["[CLS]", "[PAD]", "[MASK]", *map(str, range(3, VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "[MASK]"))
    special = {"pad_token": "[PAD]", "mask_token": "[MASK]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, padding_side=side, **special)


def usual_loss(model, rows, head):
    """The mean over all labels."""
    total, weight = 0, 0
    for row in rows:
        inputs = {name: torch.as_tensor(values)[None] for name, values in row.items()}
        scored = inputs["labels"][:, 1:] if head == "CausalLM" else inputs["labels"]
        count = (scored != -100).sum()
        total, weight = total + model(**inputs).loss * count, weight + count
    return total / weight


def assert_as_usual(model, task, expected):
    """The task's loss and gradients, over two micro-batches, are those of `expected(model)`."""
    stock, rows = copy.deepcopy(model), [task.rows[index] for index in range(len(task.rows))]
    (wanted := expected(stock)).backward()
    parts = [rows] if task.split is False else [rows[:4], rows[4:]]
    means = [task.loss(model, task.collate(part)) for part in parts]
    (found := sum(mean.total for mean in means) / sum(mean.weight for mean in means)).backward()
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6)
    for (name, mine), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert (mine.grad is None) == (theirs.grad is None), name
        if mine.grad is not None:
            assert (mine.grad - theirs.grad).norm() <= 2e-4 * theirs.grad.norm() + 1e-5, name
