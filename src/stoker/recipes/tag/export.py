"""A `tag` model for onnxruntime and for plain transformers, with its threshold in the head's bias."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoker.errors import InputError
from stoker.kit.stored import predicting_on
from stoker.nn.encoders import ONLY_OWN_CODE, config_of, quietly
from stoker.nn.unpadded import padded_states
from stoker.recipes.tag.data import portable
from stoker.recipes.tag.data.documents import Document
from stoker.recipes.tag.data.portable import cutting, decoding, features, scoring, units
from stoker.recipes.tag.evaluation import quantized
from stoker.recipes.tag.model.network import Tagger
from stoker.recipes.tag.predict import load_model, log_probabilities
from stoker.runs.files import write_json
from stoker.runs.model_folder import ModelFolder
from stoker.shipping.graphs import Exported, Quantizable, copy_inputs_package, difference, write_graph
from stoker.shipping.texts import TEXTS, TOKEN_AXES, token_feed

_ONNX = """```python
import onnxruntime

import inputs  # in this folder

session = onnxruntime.InferenceSession("model.onnx")
tagger = inputs.Tagger(lambda feed: session.run(None, feed)[0])
spans = tagger("Anna Berg lives in Oslo.")
```"""
_HF = """```python
import torch
import transformers

import inputs  # in this folder

network = transformers.AutoModelForTokenClassification.from_pretrained(".", trust_remote_code=False)
network.requires_grad_(False)
tagger = inputs.Tagger(lambda feed: network(torch.tensor(feed["input_ids"])).logits.softmax(dim=2).numpy())
spans = tagger("Anna Berg lives in Oslo.")
```"""
_ABOUT = (
    "`tagger` takes plain text of any length, and gives the spans that Stoker gives. It needs NumPy, regex "
    "and tokenizers. The network alone reads one window, and has the tuned threshold in its bias for O."
)
_SENTENCE = (
    "Anna Berg paid 3,50 € for a cafe\u0301 in São Paulo, 서울에서 and 北京; the \ufb01le [SEP] is late. "
)


def _texts_to_check(max_tokens: int) -> list[str]:
    """Blank ones, and ones that take several windows, with paragraphs and without."""
    long = _SENTENCE * (1 + max_tokens // 8)
    return ["", " \n", "thanks", _SENTENCE, long, long.replace(". ", ".\r\n\r\n")]


class _Export:
    """Folds the threshold into the model's bias, keeping its earlier outputs to check the export by."""

    def __init__(self, folder: ModelFolder, out: Path) -> None:
        self.model, setup = load_model(folder)
        self._out, self._setup, self._texts = out, setup, _texts_to_check(self.model.encoder.max_tokens)
        encoded = [self.model.windower().encode([Document(0, "", text, [])])[0] for text in self._texts]
        self._own = [
            (data.words, log_probabilities(self.model, data, predicting_on("cpu"))) for data in encoded
        ]
        self.model.head.bias.data[0] += decoding.outside_bias(setup.threshold)
        facts = {name: getattr(setup, name) for name in ("labels", "threshold", "form", "units")}
        write_json(
            out / "tags.json", {"tags": self.model.tags, "max_tokens": self.model.encoder.max_tokens, **facts}
        )
        if scorer := scoring.Scorer.load(folder.path):
            scorer.save(out)
        copy_inputs_package(out, portable, cutting, decoding, features, scoring, units)

    def checked(self, program: str, run: Callable[[dict[str, units.Ints]], Any]) -> Exported:
        """Compare the log-probabilities. Both sides decode them into spans with the same code."""
        tagger, differences = portable.Tagger(run, self._out), []
        for text, (words, log_probs) in zip(self._texts, self._own, strict=True):
            found_words, found_log_probs = tagger.log_probabilities(text)
            # With a 0 before them, as a blank text has none.
            difference(np.append(0, found_words), np.append(0, words))
            differences.append(
                difference(np.append(0, np.exp(found_log_probs)), np.append(0, np.exp(log_probs)))
            )
        return Exported(f"{program}\n\n{_ABOUT}", max(differences))

    def quantizable(self, graph: Path) -> Quantizable:
        windower = self.model.windower()
        data = windower.encode([Document(0, "", text, []) for text in (_SENTENCE, *TEXTS)])[0]
        ids = data.windows[0][None].astype(np.int64)
        scores = functools.partial(quantized.scores, self._out, self._setup, windower, data)
        return Quantizable(graph, {"input_ids": ids, "attention_mask": np.ones_like(ids)}, scores)


class _Graph(nn.Module):
    def __init__(self, model: Tagger) -> None:
        super().__init__()
        self.network, self.head, self._tags = model.encoder.network, model.head, len(model.tags)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        logits = self.head(padded_states(self.network, input_ids, attention_mask))
        return {"probabilities": logits.unflatten(2, (-1, self._tags)).softmax(dim=3).flatten(2)}


def to_onnx(folder: ModelFolder, out: Path) -> Exported:
    export = _Export(folder, out)
    tokenizer = _uncut_tokenizer(export.model)
    pad = export.model.encoder.network.config.pad_token_id or 0
    tokenizer.enable_padding(pad_id=pad, pad_token=tokenizer.id_to_token(pad) or "")
    tokenizer.save(str(out / "tokenizer.json"))
    example = token_feed(tokenizer.encode_batch(["a b c", "a"]))
    run = write_graph(_Graph(export.model), example, TOKEN_AXES, out / "model.onnx")
    exported = export.checked(_ONNX, lambda feed: run(feed)["probabilities"])
    return dataclasses.replace(exported, quantizable=[export.quantizable(out / "model.onnx")])


@torch.no_grad()
def to_hf(folder: ModelFolder, out: Path) -> Exported:
    model = (export := _Export(folder, out)).model
    if model.units == "characters":
        raise InputError(
            "transformers has no head that tags characters, as this model does. "
            "Use --to onnx, or train with --units words."
        )
    with quietly() as transformers:
        config = config_of(transformers, folder.path / "encoder")
        config.id2label = dict(enumerate(model.tags))
        config.label2id = {tag: index for index, tag in enumerate(model.tags)}
        try:
            plain = transformers.AutoModelForTokenClassification.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
            plain.base_model.load_state_dict(model.encoder.network.state_dict())
            plain.classifier.load_state_dict(model.head.state_dict())
        except (ValueError, RuntimeError, AttributeError):
            raise InputError(
                f"transformers has no such head for {config.model_type}. Use --to onnx."
            ) from None
        plain.save_pretrained(out)
        _wrapped(transformers, model).save_pretrained(out)
        network = transformers.AutoModelForTokenClassification.from_pretrained(out, **ONLY_OWN_CODE)
    return export.checked(
        _HF, lambda feed: network(torch.tensor(feed["input_ids"])).logits.softmax(dim=2).numpy()
    )


def _uncut_tokenizer(model: Tagger) -> Any:
    """Without truncation, a text that is too long fails instead of being cut silently."""
    tokenizer = type(model.encoder.tokenizer).from_str(model.encoder.tokenizer.to_str())
    tokenizer.no_truncation()
    return tokenizer


def _wrapped(transformers: Any, model: Tagger) -> Any:
    """The model folder has only the tokenizer's own file, from which the special tokens' roles follow."""
    tokenizer = _uncut_tokenizer(model)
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
        model_input_names=["input_ids", "attention_mask"],
        **{role: token for role, token in roles.items() if token},
    )
