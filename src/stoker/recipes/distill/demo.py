"""The demo's data: the docstrings of Python's standard library, and a stand-in teacher made from them."""

import ast
import csv
import os
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from scipy import sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

from stoker.errors import InputError
from stoker.nn.encoders import quietly
from stoker.nn.fresh_encoder import fresh_encoder

_PACKAGES = "asyncio email http importlib logging multiprocessing unittest urllib xml".split()
_MAX_TOKENS = 48
_TEACHER_WIDTH = 192


def write_demo(folder: Path) -> tuple[Path, dict[str, Any], Path]:
    """Write the demo's files, and return its training data, its settings and a file to try."""
    files = folder / sysconfig.get_python_version()
    if not files.exists():  # kept as they are, so that the demo's run can resume
        partial = folder / f".{os.getpid()}"
        partial.mkdir(exist_ok=True)
        try:
            _write_files(partial)
            if not files.exists():  # another demo may have been quicker
                partial.rename(files)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    sizes = {"embedding_width": 48, "width": 96, "layers": 2, "heads": 3, "relation_heads": 12}
    settings = {"teacher": str(files / "teacher"), "probe": files / "probe.csv", "max_tokens": _MAX_TOKENS}
    return files / "docstrings.txt", settings | sizes | {"steps": 300}, files / "probe.csv"


def _write_files(folder: Path) -> None:
    packages = {text: package for package in _PACKAGES for text in _docstrings(package)}
    if len(packages) < 500:
        raise InputError("This Python has no source files of its standard library, which the demo reads.")
    probed = list(packages)[::4]
    corpus = [text for index, text in enumerate(packages) if index % 4]
    (folder / "docstrings.txt").write_text("".join(f"{text}\n" for text in corpus), encoding="utf-8")
    with (folder / "probe.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *((text, packages[text]) for text in probed)])
    _write_teacher(corpus, folder / "teacher")


def _docstrings(package: str) -> list[str]:
    documented = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
    files = sorted(Path(sysconfig.get_path("stdlib"), package).glob("**/*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    texts = (ast.get_docstring(node) or "" for node in nodes if isinstance(node, documented))
    return [" ".join(words) for text in texts if len(words := text.split()) >= 5]


def _write_teacher(texts: list[str], folder: Path) -> None:
    """A BERT with untrained layers, over word vectors from latent semantic analysis."""
    tokenizer = fresh_encoder(texts, max_tokens=512).tokenizer
    rows, size = [found.ids[1:-1] for found in tokenizer.encode_batch(texts)], tokenizer.get_vocab_size()
    starts = np.cumsum([0, *map(len, rows)])
    counts = sparse.csr_matrix((np.ones(starts[-1]), np.concatenate(rows), starts), (len(rows), size))
    counts.sum_duplicates()
    weighted = TfidfTransformer(sublinear_tf=True).fit_transform(counts)
    vectors = TruncatedSVD(_TEACHER_WIDTH, random_state=0).fit_transform(weighted.T)
    torch.manual_seed(0)
    network = transformers.BertModel(
        transformers.BertConfig(
            vocab_size=size,
            hidden_size=_TEACHER_WIDTH,
            num_hidden_layers=2,
            num_attention_heads=6,
            intermediate_size=4 * _TEACHER_WIDTH,
            initializer_range=0.04,
        )
    )
    network.get_input_embeddings().weight.data += 3 * torch.from_numpy(normalize(vectors)).float()
    special = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep")}
    with quietly():
        network.save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
