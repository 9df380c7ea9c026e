"""A distilled encoder for onnxruntime and for plain transformers."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoker.nn.encoders import quietly
from stoker.nn.unpadded import padded_means
from stoker.recipes.distill.predict import Embedder, load
from stoker.runs.files import read_manifest
from stoker.runs.model_folder import MANIFEST, ModelFolder
from stoker.shipping.graphs import Exported, difference, write_graph
from stoker.shipping.texts import TEXTS, TOKEN_AXES, TOKENIZING, save_tokenizer, token_feed

_ONNX = f"""```python
import onnxruntime
import tokenizers

{TOKENIZING}
[embeddings] = onnxruntime.InferenceSession("model.onnx").run(None, feed)
```"""
_HF = """```python
import transformers

tokenizer = transformers.AutoTokenizer.from_pretrained(".")
model = transformers.AutoModel.from_pretrained(".")
tokens = tokenizer("Anna Berg lives in Oslo.", truncation=True, return_tensors="pt")
embedding = model(**tokens).last_hidden_state.mean(dim=1)
```"""
_CUT = "A text longer than the model's window is cut here, where Stoker would average its windows."


class _Graph(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        return {"embedding": padded_means(self.network, input_ids, attention_mask)}


def _fitting(embedder: Embedder) -> list[str]:
    """Texts of one window each."""
    windows = embedder.windower.windows(TEXTS)
    return [*(text for text, own in zip(TEXTS, windows, strict=True) if len(own) == 1), "a", "a b"]


def to_onnx(folder: ModelFolder, out: Path) -> Exported:
    embedder = load(folder, "cpu")
    texts, windower = _fitting(embedder), embedder.windower
    own = embedder.embed(texts)
    pad = embedder.network.config.pad_token_id
    tokenizer = save_tokenizer(windower.tokenizer, pad, windower.max_tokens, out / "tokenizer.json")
    example = token_feed(tokenizer.encode_batch(texts[-2:]))
    run = write_graph(_Graph(embedder.network), example, TOKEN_AXES, out / "model.onnx")
    return Exported(
        f"{_ONNX}\n\n{_CUT}", difference(run(token_feed(tokenizer.encode_batch(texts)))["embedding"], own)
    )


@torch.no_grad()
def to_hf(folder: ModelFolder, out: Path) -> Exported:
    for name in read_manifest(folder.path / MANIFEST)["files"]:
        shutil.copyfile(folder.path / name, out / name)
    texts = _fitting(embedder := load(folder, "cpu"))
    with quietly() as transformers:
        tokenizer, network = (
            kind.from_pretrained(out) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
        )
    found = [network(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(dim=1) for text in texts]
    return Exported(f"{_HF}\n\n{_CUT}", difference(torch.cat(found).numpy(), embedder.embed(texts)))
