"""The prior's heads for the next latent: flow matching, or regression."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.recipes.music.data.song import LATENT

_FLOW_STEPS = 12
_DRAWS = 2
_COSINE_WEIGHT = 0.1


class Flow(nn.Module):
    """Conditional flow matching (Lipman et al. 2023): the velocity on a straight path from noise."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.given, self.point = nn.Linear(width, 3 * width), nn.Linear(LATENT + 16, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width)
            )
            for _ in range(3)
        )
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, LATENT))

    def _velocity(self, points: Tensor, times: Tensor, given: Tensor) -> Tensor:
        angles = times * torch.arange(1, 9, device=times.device) * torch.pi / 2
        states = self.point(torch.cat([points, angles.sin(), angles.cos()], dim=-1))
        for block, guide in zip(self.blocks, given.chunk(3, dim=-1), strict=True):
            states = states + guide
            states = states + block(states)
        return self.out(states).float()

    def losses(self, states: Tensor, latents: Tensor) -> Tensor:
        """One for each row of `latents`."""
        noise = torch.randn(_DRAWS, *latents.shape, device=latents.device)
        times = torch.rand(_DRAWS, len(latents), 1, device=latents.device)
        velocity = self._velocity(noise.lerp(latents, times), times, self.given(states))
        return (velocity - (latents - noise)).square().mean(dim=(0, 2))

    def draw(self, states: Tensor, noise: Tensor) -> Tensor:
        points, given = noise, self.given(states)
        for step in range(_FLOW_STEPS):
            times = points.new_full((len(points), 1), step / _FLOW_STEPS)
            points = points + self._velocity(points, times, given) / _FLOW_STEPS
        return points


class Regression(nn.Module):
    """The baseline. It predicts the mean of the next latent, and cannot sample."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.out = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, LATENT))

    def losses(self, states: Tensor, latents: Tensor) -> Tensor:
        predicted = self.out(states).float()
        return (predicted - latents).square().mean(dim=1) + _COSINE_WEIGHT * (
            1 - F.cosine_similarity(predicted, latents)
        )

    def draw(self, states: Tensor, noise: Tensor) -> Tensor:
        return self.out(states).float()
