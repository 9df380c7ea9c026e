"""A `tag` model for onnxruntime and for plain transformers, with its threshold in the head's bias."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoker.errors import InputError
from stoker.nn.encoders import quietly
from stoker.nn.packing import Tokens
from stoker.nn.unpadded import padded_states
from stoker.recipes.tag.model import Tagger
from stoker.recipes.tag.predict import load_model
from stoker.runs.files import write_json
from stoker.runs.model_folder import ModelFolder
from stoker.shipping.graphs import Exported, difference, write_graph
from stoker.shipping.texts import TEXTS, TOKEN_AXES, TOKENIZING, save_tokenizer, token_feed

_ONNX = f"""```python
import json

import onnxruntime
import tokenizers

{TOKENIZING}
[probabilities] = onnxruntime.InferenceSession("model.onnx").run(None, feed)
tags = [json.load(open("tags.json"))["tags"][place] for place in probabilities[0].argmax(axis=1)]
```"""
_HF = """```python
import transformers

tagger = transformers.pipeline("token-classification", ".", aggregation_strategy="first")
spans = tagger("Anna Berg lives in Oslo.")
```"""
_LIMITS = (
    "A word's tag is that of its first token. The tuned threshold is in the bias of O, so the likeliest tag "
    "follows it. Stoker also reads long texts in windows and decodes whole spans, so its own may differ."
)


@torch.no_grad()
def _with_threshold(folder: ModelFolder) -> tuple[Tagger, list[Tensor]]:
    """The model, and its probabilities for each token of the texts to check on."""
    model, setup = load_model(folder)
    model.eval().head.bias[0] += math.log(setup.threshold / (1 - setup.threshold))
    tokens = Tokens.of(model.encoder.tokenize(TEXTS)[0])
    return model, list(model.head(model.encoder.token_states(tokens)).softmax(dim=1).split(tokens.lengths))


class _Graph(nn.Module):
    def __init__(self, model: Tagger) -> None:
        super().__init__()
        self.network, self.head = model.encoder.network, model.head

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        return {
            "probabilities": self.head(padded_states(self.network, input_ids, attention_mask)).softmax(dim=2)
        }


def to_onnx(folder: ModelFolder, out: Path) -> Exported:
    model, own = _with_threshold(folder)
    encoder = model.encoder
    pad = encoder.network.config.pad_token_id
    tokenizer = save_tokenizer(encoder.tokenizer, pad, encoder.max_tokens, out / "tokenizer.json")
    write_json(out / "tags.json", {"tags": model.tags})
    example, feed = (token_feed(tokenizer.encode_batch(texts)) for texts in (TEXTS[1::2], TEXTS))
    found = write_graph(_Graph(model), example, TOKEN_AXES, out / "model.onnx")(feed)["probabilities"]
    return Exported(
        f"{_ONNX}\n\n{_LIMITS}", difference(found[feed["attention_mask"] > 0], torch.cat(own).numpy())
    )


@torch.no_grad()
def to_hf(folder: ModelFolder, out: Path) -> Exported:
    model, own = _with_threshold(folder)
    with quietly() as transformers:
        config = transformers.AutoConfig.from_pretrained(folder.path / "encoder")
        config.id2label, config.label2id = (
            dict(enumerate(model.tags)),
            {t: n for n, t in enumerate(model.tags)},
        )
        try:
            plain = transformers.AutoModelForTokenClassification.from_config(config, dtype=torch.float32)
            plain.base_model.load_state_dict(model.encoder.network.state_dict())
            plain.classifier.load_state_dict(model.head.state_dict())
        except (ValueError, RuntimeError, AttributeError):
            raise InputError(
                f"transformers has no such head for {config.model_type}. Use --to onnx."
            ) from None
        plain.save_pretrained(out)
        _wrapped(transformers, model).save_pretrained(out)
        tokenizer = transformers.AutoTokenizer.from_pretrained(out)
        network = transformers.AutoModelForTokenClassification.from_pretrained(out)
    feed = tokenizer(list(TEXTS), padding=True, truncation=True, return_tensors="pt")
    found = network(**feed).logits.softmax(dim=2)[feed["attention_mask"] > 0]
    return Exported(f"{_HF}\n\n{_LIMITS}", difference(found.numpy(), torch.cat(own).numpy()))


def _wrapped(transformers: Any, model: Tagger) -> Any:
    """The model folder has only the tokenizer's own file, from which the special tokens' roles follow."""
    tokenizer = type(model.encoder.tokenizer).from_str(model.encoder.tokenizer.to_str())
    tokenizer.no_truncation()
    rules, frame = json.loads(tokenizer.to_str())["model"], tokenizer.encode("").tokens
    roles = {
        "pad_token": tokenizer.id_to_token(model.encoder.network.config.pad_token_id or 0),
        "unk_token": rules.get("unk_token")
        if rules.get("unk_id") is None
        else tokenizer.id_to_token(rules["unk_id"]),
        **(dict(zip(("cls_token", "sep_token"), frame, strict=True)) if len(frame) == 2 else {}),
    }
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=model.encoder.max_tokens,
        model_input_names=["input_ids", "attention_mask"],
        **{role: token for role, token in roles.items() if token},
    )
