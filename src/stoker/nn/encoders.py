"""Text encoders: any Hugging Face encoder, or a small one over bytes that needs no download."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoker.errors import InputError, listing
from stoker.nn import unpadded
from stoker.nn.byte_encoder import ByteEncoder
from stoker.nn.packing import Tokens
from stoker.runs.files import digest_of

BYTES = "bytes"
ONLY_OWN_CODE = {"trust_remote_code": False, "use_kernels": False}
"""For a model's `from_pretrained`. It would offer to run a folder's code, and fetch kernels for a GPU."""


class PretrainedEncoder(nn.Module):
    """A Hugging Face encoder and its tokenizer."""

    pretrained = True

    def __init__(self, network: Any, tokenizer: Any) -> None:
        super().__init__()
        if getattr(network, "pooler", None) is not None:
            network.pooler = None
        unpadded.prepare(network)
        self.network = network
        self.packed = unpadded.is_packable(network.config)
        self.width: int = network.config.hidden_size
        self.tokenizer = tokenizer
        self.max_tokens: int = tokenizer.truncation["max_length"]
        self._pad = getattr(network.config, "pad_token_id", None) or 0
        self.tokenizer_digest = digest_of(tokenizer.to_str())

    def tokenize(self, texts: Sequence[str]) -> tuple[list[list[int]], int]:
        """Each text's ids, and how many texts were truncated."""
        encodings = self.tokenizer.encode_batch_fast(list(texts))
        return [e.ids or [self._pad] for e in encodings], sum(bool(e.overflowing) for e in encodings)

    def token_states(self, tokens: Tokens) -> Tensor:
        return unpadded.token_states(self.network, tokens)

    def forward(self, tokens: Tokens) -> Tensor:
        """One embedding per text: its last hidden states, mean-pooled."""
        return tokens.means(self.token_states(tokens))

    def save_setup(self, folder: Path) -> None:
        """Write all but the weights."""
        folder.mkdir()
        self.network.config.to_json_file(folder / "config.json")
        self.tokenizer.save(str(folder / "tokenizer.json"))


TextEncoder = ByteEncoder | PretrainedEncoder


def load_encoder(name: str, max_tokens: int) -> TextEncoder:
    """The encoder with this name on the hub, in this folder, or "bytes"."""
    return ByteEncoder(max_tokens) if name == BYTES else load_pretrained(name, max_tokens, offline=BYTES)


def load_pretrained(name: str, max_tokens: int, offline: str) -> PretrainedEncoder:
    """`offline` is the encoder to suggest if this one cannot be loaded."""
    advice = f"Check the name and the connection, or pass --encoder {offline}, which needs no download."
    found = read_pretrained(name, read_config(name, advice), advice)
    tokenizer = found.wrapper.backend_tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(min(max_tokens, found.positions, found.wrapper.model_max_length))
    return PretrainedEncoder(found.network, tokenizer)


@dataclass(frozen=True)
class Pretrained:
    """An encoder as transformers gives it, with all its weights and a tokenizer that fits."""

    network: Any
    wrapper: Any
    """transformers' tokenizer, which wraps the one from the tokenizers library."""
    positions: int
    """The most tokens that the network can read."""


def config_of(transformers: Any, name: str | Path) -> Any:
    """The model's config, without the settings that would make transformers run remote code."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config._attn_implementation = config._experts_implementation = None  # either may name a kernel on the hub
    return config


def read_config(name: str, advice: str) -> Any:
    """`advice` ends the error message if the encoder cannot be loaded."""
    with _transformers(name, advice) as transformers:
        config = config_of(transformers, name)
    if config.is_encoder_decoder or not hasattr(config, "hidden_size"):
        raise InputError(f'"{name}" is a {config.model_type} model, and not a text encoder such as BERT.')
    return config


def read_pretrained(name: str, config: Any, advice: str) -> Pretrained:
    with _transformers(name, advice) as transformers:
        # fp32 whatever was stored: one AdamW step makes fp16 weights non-finite.
        network, report = transformers.AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, **ONLY_OWN_CODE
        )
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise InputError(
                f'"{name}" has no weights for {listing(missing, 3)}, which would be random. '
                "Save the encoder itself, with save_pretrained."
            )
        wrapper = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        known = max(wrapper.backend_tokenizer.get_vocab().values(), default=-1) + 1  # ids may have gaps
    embedded = network.get_input_embeddings().num_embeddings
    if not len(wrapper.all_special_ids) < known <= embedded:
        raise InputError(
            f'"{name}" has {known:,} tokens for {embedded:,} embeddings. Its tokenizer is not its own.'
        )
    return Pretrained(network, wrapper, positions_of(network))


def positions_of(network: Any) -> int:
    """The most tokens that it can read. In RoBERTa and its like, positions start after the padding id."""
    skipped = getattr(getattr(network, "embeddings", None), "padding_idx", None)
    return getattr(network.config, "max_position_embeddings", 1 << 30) - (
        0 if skipped is None else skipped + 1
    )


def rebuild_encoder(folder: Path, max_tokens: int) -> TextEncoder:
    """The encoder whose `save_setup` was given `folder`, ready for its weights."""
    return rebuild_pretrained(folder) if folder.exists() else ByteEncoder(max_tokens)


def rebuild_pretrained(folder: Path) -> PretrainedEncoder:
    import tokenizers

    with _transformers(str(folder), "Upgrade transformers.") as transformers:
        config = config_of(transformers, folder)
        network = transformers.AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
    return PretrainedEncoder(network, tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))


@contextlib.contextmanager
def quietly() -> Iterator[Any]:
    """The transformers library without its progress bars and load reports."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import transformers

    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def _transformers(name: str, advice: str) -> Iterator[Any]:
    """transformers, silenced, with its exceptions turned into an `InputError`."""
    with quietly() as transformers:
        try:
            yield transformers
        except InputError:
            raise
        except Exception as error:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise InputError(f'The encoder "{name}" cannot be loaded: {cause}\n{advice}') from error
