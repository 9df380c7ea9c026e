"""A small text encoder over bytes, which needs no download."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.nn.packing import Tokens
from stoker.nn.transformer import Block

_STRIDE = 4
_PAD, _START = 0, 1


class ByteEncoder(nn.Module):
    """A convolution that folds four bytes into one position, then two transformer blocks."""

    width = 128
    pretrained = False
    packed = False

    def __init__(self, max_tokens: int) -> None:
        super().__init__()
        self.max_bytes = max_tokens * _STRIDE
        self.tokenizer_digest = f"bytes {self.max_bytes}"
        self.embedding = nn.Embedding(258, 32, padding_idx=_PAD)
        self.fold = nn.Linear(32 * 2 * _STRIDE, 2 * self.width)
        self.positions = nn.Embedding(max_tokens, self.width)
        nn.init.normal_(self.positions.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(self.width, heads=4, dropout=0.1) for _ in range(2))
        self.norm = nn.LayerNorm(self.width)

    def tokenize(self, texts: Sequence[str]) -> tuple[list[list[int]], int]:
        """Each text's ids, and how many texts were truncated."""
        encoded = [text.lower().encode() for text in texts]
        ids = [[_START, *(byte + 2 for byte in data[: self.max_bytes - 1])] for data in encoded]
        return ids, sum(len(data) >= self.max_bytes for data in encoded)

    def forward(self, tokens: Tokens) -> Tensor:
        """One vector a text."""
        return self.padded(
            nn.utils.rnn.pad_sequence(list(tokens.ids.split(tokens.lengths)), batch_first=True)
        )

    def padded(self, ids: Tensor) -> Tensor:
        """As `forward`, from [row, byte] with 0 for padding."""
        starts = torch.arange(0, ids.shape[1], _STRIDE, device=ids.device)
        indices = starts[:, None] + torch.arange(2 * _STRIDE, device=ids.device)
        windows = F.pad(ids, (0, 2 * _STRIDE - 1))[:, indices]  # [row, fold, byte]
        mask = windows[..., 0] != _PAD
        states = F.glu(self.fold(self.embedding(windows).flatten(2)))
        states = states + self.positions(starts // _STRIDE)
        for block in self.blocks:
            states = block(states, mask)
        return torch.sum(self.norm(states).float() * mask[..., None], dim=1) / mask.sum(dim=1, keepdim=True)

    def save_setup(self, folder: Path) -> None:
        """It has no config or tokenizer to save."""
