"""A distilled encoder for onnxruntime and for plain transformers."""

import functools
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from stoker.inputs.tables import ERROR_CELLS, cell_text
from stoker.nn.encoders import ONLY_OWN_CODE, quietly
from stoker.nn.unpadded import padded_means
from stoker.recipes.distill.data.windows import PASSAGE
from stoker.recipes.distill.predict import Embedder, load
from stoker.runs.files import read_manifest
from stoker.runs.model_folder import MANIFEST, ModelFolder
from stoker.shipping.graphs import Exported, difference, write_graph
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
    return _checked(_ONNX, "tokenizer.encode(passage, add_special_tokens=False).ids", embedder, out)


def to_hf(folder: ModelFolder, out: Path) -> Exported:
    embedder = load(folder, "cpu")
    for name in read_manifest(folder.path / MANIFEST)["files"]:
        shutil.copyfile(folder.path / name, out / name)
    embedder.network.config.to_json_file(out / "config.json")  # as it was loaded, which names no kernel
    tokenizing = "tokenizer.encode(passage, add_special_tokens=False, verbose=False)"
    with quietly():
        return _checked(_HF, tokenizing, embedder, out)


def _checked(template: str, tokenizing: str, embedder: Embedder, out: Path) -> Exported:
    """The card's program, once it has run on short, blank and long texts."""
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
    return Exported(usage, difference(found, embedder.vectors(map(cell_text, _CHECKED))))
