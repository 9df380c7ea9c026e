"""Text encoders: any Hugging Face encoder, or a small one over bytes that needs no download."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.errors import InputError
from stoker.nn.transformer import Block
from stoker.runs.files import digest_of

BYTES = "bytes"


class ByteEncoder(nn.Module):
    """A convolution that folds four bytes into one position, then two transformer blocks."""

    width = 128
    pretrained = False
    _STRIDE = 4
    _PAD, _START = 0, 1

    def __init__(self, max_tokens: int) -> None:
        super().__init__()
        self.max_bytes = max_tokens * self._STRIDE
        self.tokenizer_digest = f"bytes {self.max_bytes}"
        self.embedding = nn.Embedding(258, 32, padding_idx=self._PAD)
        self.fold = nn.Conv1d(32, 2 * self.width, kernel_size=2 * self._STRIDE, stride=self._STRIDE)
        self.positions = nn.Embedding(max_tokens, self.width)
        nn.init.normal_(self.positions.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(self.width, heads=4, dropout=0.1) for _ in range(2))
        self.norm = nn.LayerNorm(self.width)

    def tokenize(self, texts: Sequence[str]) -> tuple[list[list[int]], int]:
        """Each text's ids, and how many texts were cut."""
        encoded = [text.lower().encode() for text in texts]
        ids = [[self._START, *(byte + 2 for byte in data[: self.max_bytes - 1])] for data in encoded]
        return ids, sum(len(data) >= self.max_bytes for data in encoded)

    def forward(self, ids: Tensor, real: Tensor) -> Tensor:
        """From ids padded on the right, [batch, position], to one vector a text."""
        embedded = F.pad(self.embedding(ids) * real[..., None], (0, 0, 0, 2 * self._STRIDE - 1))
        states = F.glu(self.fold(embedded.transpose(1, 2)), dim=1).transpose(1, 2)  # [batch, fold, width]
        real = real[:, :: self._STRIDE]
        states = states + self.positions.weight[: states.shape[1]]
        for block in self.blocks:
            states = block(states, real)
        return _mean_of_real(self.norm(states), real)

    def save_setup(self, folder: Path) -> None:
        """There is nothing but the weights."""


class PretrainedEncoder(nn.Module):
    """The mean of a Hugging Face encoder's last states."""

    pretrained = True

    def __init__(self, network: Any, tokenizer: Any) -> None:
        super().__init__()
        if getattr(network, "pooler", None) is not None:
            network.pooler = None
        self.network = network
        self.width: int = network.config.hidden_size
        self._tokenizer = tokenizer
        self._pad = getattr(network.config, "pad_token_id", None) or 0
        self.tokenizer_digest = digest_of(tokenizer.to_str())

    def tokenize(self, texts: Sequence[str]) -> tuple[list[list[int]], int]:
        """Each text's ids, and how many texts were cut."""
        encodings = self._tokenizer.encode_batch_fast(list(texts))
        return [e.ids or [self._pad] for e in encodings], sum(bool(e.overflowing) for e in encodings)

    def forward(self, ids: Tensor, real: Tensor) -> Tensor:
        """From ids padded on the right, [batch, position], to one vector a text."""
        output = self.network(input_ids=ids.masked_fill(~real, self._pad), attention_mask=real.long())
        return _mean_of_real(output.last_hidden_state, real)

    def save_setup(self, folder: Path) -> None:
        """Write all but the weights."""
        folder.mkdir()
        self.network.config.to_json_file(folder / "config.json")
        self._tokenizer.save(str(folder / "tokenizer.json"))


TextEncoder = ByteEncoder | PretrainedEncoder


def _mean_of_real(states: Tensor, real: Tensor) -> Tensor:
    return (states.float() * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True)


def load_encoder(name: str, max_tokens: int) -> TextEncoder:
    """The encoder with this name on the hub, in this folder, or "bytes"."""
    if name == BYTES:
        return ByteEncoder(max_tokens)
    with _transformers(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name)
        if config.is_encoder_decoder or not hasattr(config, "hidden_size"):
            raise InputError(f'"{name}" is a {config.model_type} model, and not a text encoder such as BERT.')
        for setting in ("attention_probs_dropout_prob", "attention_dropout"):
            if hasattr(config, setting):
                setattr(config, setting, 0.0)  # it would rule out the fused attention kernel
        # fp32 whatever was stored: one AdamW step makes fp16 weights non-finite.
        network = transformers.AutoModel.from_pretrained(name, config=config, dtype=torch.float32)
        wrapper = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer = wrapper.backend_tokenizer
    known, embedded = tokenizer.get_vocab_size(), network.get_input_embeddings().num_embeddings
    if not len(wrapper.all_special_ids) < known <= embedded:
        raise InputError(
            f'"{name}" has {known:,} tokens for {embedded:,} embeddings. Its tokenizer is not its own.'
        )
    # RoBERTa's positions start after its padding id.
    positions = getattr(config, "max_position_embeddings", max_tokens + 2) - 2
    tokenizer.no_padding()
    tokenizer.enable_truncation(min(max_tokens, positions, wrapper.model_max_length))
    return PretrainedEncoder(network, tokenizer)


def rebuild_encoder(folder: Path, max_tokens: int) -> TextEncoder:
    """The encoder whose `save_setup` was given `folder`, ready for its weights."""
    if not folder.exists():
        return ByteEncoder(max_tokens)
    import tokenizers

    with _transformers(str(folder)) as transformers:
        config = transformers.AutoConfig.from_pretrained(folder)
        network = transformers.AutoModel.from_config(config, dtype=torch.float32)
    return PretrainedEncoder(network, tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))


@contextlib.contextmanager
def _transformers(name: str) -> Iterator[Any]:
    """The library without its progress bars and load reports, and with its failures made plain."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import transformers

    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise InputError(
            f'The encoder "{name}" cannot be loaded: {cause}\nCheck the name and the connection, '
            f"name a folder, or pass --encoder {BYTES}, which needs no download."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
