"""What every prior has: a Mamba over a song's slots, which reads their conditions and the latents so far."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stoker.nn.dropout import Dropout
from stoker.recipes.music.data.song import LATENT
from stoker.recipes.music.model.mamba import Mamba, Memory

_INPUT_NOISE = 0.2


class Backbone(nn.Module):
    offsets: Tensor

    def __init__(self, width: int, layers: int, label_counts: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("offsets", torch.tensor([0, *label_counts[:-1]]).cumsum(0), persistent=False)
        self.labels = nn.Embedding(sum(label_counts), width)
        nn.init.normal_(self.labels.weight, std=0.05)
        self.numbers = nn.Linear(2, width, bias=False)
        self.past = nn.Linear(2 * LATENT, width)
        self.dropout = Dropout(0.1)
        self.layers = nn.ModuleList(Mamba(width) for _ in range(layers))
        self.norm = nn.RMSNorm(width)

    def _inputs(self, labels: Tensor, numbers: Tensor, past_labels: Tensor, past_latents: Tensor) -> Tensor:
        given = self.labels(torch.cat([labels, past_labels], dim=-1) + self.offsets).sum(dim=-2)
        if self.training:  # in generation it reads its own samples, which are noisier than real latents
            past_latents = past_latents + _INPUT_NOISE * torch.randn_like(past_latents)
        return given + self.numbers(numbers) + self.dropout(self.past(past_latents.flatten(-2)))

    def forward(self, *inputs: Tensor) -> Tensor:
        """[slot, row, width]."""
        states = self._inputs(*inputs)
        for layer in self.layers:
            states = layer(states)
        return self.dropout(self.norm(states))

    def blank_memories(self, rows: int) -> list[Memory]:
        return [layer.blank_memory(rows) for layer in self.layers if isinstance(layer, Mamba)]

    def step(self, memories: list[Memory], *inputs: Tensor) -> Tensor:
        """As `forward`, for one slot of each row. It updates `memories`."""
        states = self._inputs(*inputs)
        for number, layer in enumerate(self.layers):
            assert isinstance(layer, Mamba)
            states, memories[number] = layer.step(states, memories[number])
        return self.norm(states)
