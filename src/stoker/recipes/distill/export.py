"""A distilled encoder for onnxruntime and for plain transformers."""

import functools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.preprocessing import normalize
from torch import Tensor, nn

from stoker.errors import Say, StokerError
from stoker.inputs.tables import ERROR_CELLS, cell_text
from stoker.nn.encoders import ONLY_OWN_CODE, quietly
from stoker.nn.unpadded import padded_means
from stoker.recipes.distill.config import Evaluating
from stoker.recipes.distill.data.windows import PASSAGE
from stoker.recipes.distill.evaluation.probe import read_probe
from stoker.recipes.distill.model.stored import write_pooling
from stoker.recipes.distill.predict import MOST_ROWS_SCORED, Embedder, load
from stoker.runs.files import read_manifest
from stoker.runs.model_folder import MANIFEST, ModelFolder
from stoker.shipping.graphs import Exported, Quantizable, difference, write_graph
from stoker.shipping.texts import TEXTS, TOKEN_AXES, save_tokenizer, token_feed

_WINDOWS = r'''def windows_of(text):
    """The token ids of a text, in even windows that the model can read."""
    text = unicodedata.normalize("NFC", text.strip().replace("\r\n", "\n").replace("\xa0", " "))
    gaps = {gaps}.split("|")
    windows = []
    for passage in re.findall(r"{passage}", "" if text in gaps else text):
        ids = {tokenizing}
        count = -(-len(ids) // {room})
        windows += [ids[len(ids) * n // count : len(ids) * (n + 1) // count] for n in range(count)]
    return [{before} + ids + {after} for ids in windows] or [{blank}]'''
_ONNX = """import re
import unicodedata

import numpy
import onnxruntime
import tokenizers

folder = {folder!r}
tokenizer = tokenizers.Tokenizer.from_file(folder + "/tokenizer.json")
session = onnxruntime.InferenceSession(folder + "/model.onnx")


{windows}


def embed(text):
    windows = windows_of(text)
    feeds = [dict(input_ids=[ids], attention_mask=[[1] * len(ids)]) for ids in windows]
    means = [session.run(None, feed)[0][0] for feed in feeds]
    return numpy.average(means, axis=0, weights=[len(ids) for ids in windows])


embeddings = numpy.stack([embed(text) for text in ["Anna Berg lives in Oslo."]])"""
_HF = """import re
import unicodedata

import torch
import transformers

folder = {folder!r}
tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
model = transformers.AutoModel.from_pretrained(folder, {own_code})


{windows}


@torch.no_grad()
def embed(text):
    states = [model(torch.tensor([ids])).last_hidden_state for ids in windows_of(text)]
    return torch.cat(states, dim=1).mean(dim=1)


embedding = embed("Anna Berg lives in Oslo.")"""
_SENTENCE_TRANSFORMERS = """

`sentence_transformers.SentenceTransformer(folder)` gives the same embeddings of texts that fit one window,
which is {tokens} tokens. It truncates longer ones."""
_LEAST_COSINE = 0.98
_LONG = " ".join(TEXTS) + "\r\n"
_CHECKED = (*TEXTS, "", " \n", "#N/A", " cafe\u0301\xa0\u1112\u1161\u11ab ", _LONG * 8, _LONG * 70)


class _Graph(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        return {"embedding": padded_means(self.network, input_ids, attention_mask)}


def to_onnx(folder: ModelFolder, out: Path) -> Exported:
    embedder = load(folder, "cpu")
    windower, path = embedder.windower, out / "tokenizer.json"
    tokenizer = save_tokenizer(
        windower.tokenizer, embedder.network.config.pad_token_id, windower.max_tokens, path
    )
    example = token_feed(tokenizer.encode_batch(["a", "a b"]))
    tokenizer.no_truncation()  # the graph refuses a text past its window, which would otherwise be cut unseen
    tokenizer.save(str(path))
    write_graph(_Graph(embedder.network), example, TOKEN_AXES, out / "model.onnx")
    usage, found, card = _checked(
        _ONNX, "tokenizer.encode(passage, add_special_tokens=False).ids", embedder, out
    )
    typical = {
        name: ids[:, : windower.max_tokens] for name, ids in token_feed([tokenizer.encode(TEXTS[0])]).items()
    }
    return Exported(
        usage, found, [Quantizable(out / "model.onnx", typical, functools.partial(_scores, card))]
    )


def _scores(
    card: dict[str, Any], sessions: Mapping[str, Any], test: Path | None, say: Say
) -> dict[str, dict[str, float]]:
    """Through the card's own program, whose variables are `card`."""
    probe = read_probe(test, Evaluating(), MOST_ROWS_SCORED, say) if test else None
    table, vectors = {}, {}
    for name, card["session"] in sessions.items():
        vectors[name] = np.vstack([card["embed"](text) for text in (probe.texts if probe else _CHECKED)])
    for name, own in vectors.items():
        if (
            not (cosine := float((normalize(own) * normalize(vectors["fp32"])).sum(axis=1).mean()))
            >= _LEAST_COSINE
        ):
            raise StokerError(
                f"In {name}, the embeddings have a cosine of only {cosine:.2f} with the model's own, so the "
                "export was not written. Leave out --int8."
            )
        table[name] = {"cosine_to_fp32": cosine}
        table[name] |= {probe.metric: probe.score(probe.outcomes(own))} if probe else {}
    return table


def to_hf(folder: ModelFolder, out: Path) -> Exported:
    embedder = load(folder, "cpu")
    for name in read_manifest(folder.path / MANIFEST)["files"]:
        (out / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder.path / name, out / name)
    write_pooling(out, embedder.network.config)  # which the folders of earlier versions lack
    embedder.network.config.to_json_file(out / "config.json")  # as it was loaded, which names no kernel
    tokenizing = "tokenizer.encode(passage, add_special_tokens=False, verbose=False)"
    with quietly():
        usage, found, _ = _checked(_HF, tokenizing, embedder, out)
    return Exported(usage + _SENTENCE_TRANSFORMERS.format(tokens=embedder.windower.max_tokens), found)


def _checked(
    template: str, tokenizing: str, embedder: Embedder, out: Path
) -> tuple[str, float, dict[str, Any]]:
    """The card's program, its largest difference on short, blank and long texts, and its variables."""
    windower = embedder.windower
    windows = _WINDOWS.format(
        passage=PASSAGE.pattern,
        gaps=repr("|".join(sorted(ERROR_CELLS))),
        tokenizing=tokenizing,
        room=windower.room,
        before=windower.before,
        after=windower.after,
        blank=windower.windows([""])[0][0].tolist(),
    )
    own_code = ", ".join(f"{name}={value}" for name, value in ONLY_OWN_CODE.items())
    program = functools.partial(template.format, windows=windows, own_code=own_code)
    exec(program(folder=str(out)), names := dict[str, Any]())
    found = np.vstack([names["embed"](text) for text in _CHECKED])
    usage = f"```python\n{program(folder='.')}\n```"
    return usage, difference(found, embedder.vectors(map(cell_text, _CHECKED))), names
