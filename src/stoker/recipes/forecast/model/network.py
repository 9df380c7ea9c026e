"""The network: a linear model of volatility features, plus a correction by a transformer on the window."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor, nn

from stoker.nn.transfers import to_device
from stoker.nn.transformer import Block
from stoker.recipes.forecast.data.features import MARKET_FEATURES, OWN_FEATURES, SEASONS, WINDOW
from stoker.recipes.forecast.model.copula import CopulaHead
from stoker.recipes.forecast.model.student_t import LEAST_NU

LEVELS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975, 0.99)
RISK_LEVELS = LEVELS[:3]
SCALE_FLOOR = 0.05
"""As a fraction of the typical size of a return."""

_PATCH = 16
_FEATURES = OWN_FEATURES + MARKET_FEATURES
# Market features are the same for all assets of a day, so without noise the network memorises the day.
_NOISE = (0.1,) * OWN_FEATURES + (1.0,) * MARKET_FEATURES
_CORRECTION = 0.3
_FADING = (1.0, 0.9, 0.6)


def constant(values: tuple[float, ...], like: Tensor) -> Tensor:
    """As `like.new_tensor`, which would synchronise with a GPU."""
    return to_device(torch.tensor(values, dtype=like.dtype), like.device)


class Marginal(NamedTuple):
    """In units of the typical size of a return. The first three are [row, step]."""

    mu: Tensor
    scale: Tensor
    nu: Tensor
    quantiles: Tensor
    """[row, step, level]"""
    log_volatility: Tensor
    """[row]: of the root mean square over the horizon."""
    hidden: Tensor
    """[row, width + feature]"""


class Marginals(nn.Module):
    def __init__(self, horizon: int, width: int, layers: int) -> None:
        super().__init__()
        self.patches = nn.Linear(3 * _PATCH, width)
        self.positions = nn.Parameter(0.02 * torch.randn(WINDOW // _PATCH, width))
        self.state = nn.Linear(_FEATURES, width)
        self.blocks = nn.ModuleList(Block(width, width // 16, dropout=0.1) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Linear(width, width)
        self.steps = nn.Parameter(0.3 * torch.randn(horizon, width))
        # The log scale, the log of nu, and the log of each gap between two quantiles.
        self.correction = nn.Linear(width, 2 + len(LEVELS) - 1)
        self.rule = nn.Linear(_FEATURES, 2 * 3)
        self.seasons = nn.Linear(SEASONS, 2, bias=False)
        self.volatility = nn.Linear(width, 1)
        self.centres = nn.Parameter(torch.zeros(2))  # the mean and the median: no skill in direction
        self.log_gaps = nn.Parameter(torch.tensor(stats.t.ppf(LEVELS, 5)).float().diff().log())
        self.correction.weight.data *= 0.1
        for parameter in (self.correction.bias, *self.rule.parameters(), self.seasons.weight):
            nn.init.zeros_(parameter)

    def forward(self, window: Tensor, state: Tensor, seasons: Tensor) -> Marginal:
        """`window` is [row, WINDOW] returns with NaN if missing, and `seasons` [row, step, season]."""
        values = window.nan_to_num(0.0).asinh()
        patches = torch.stack([values, values.abs() - 0.7, window.isnan().float()], -1)
        tokens = self.patches(patches.unflatten(1, (-1, _PATCH)).flatten(2)) + self.positions
        noisy = state + torch.randn_like(state) * constant(_NOISE, state) if self.training else state
        states = torch.cat([tokens, self.state(noisy)[:, None]], 1)
        for block in self.blocks:
            states = block(states)
        hidden = self.norm(states[:, -1].float())
        by_step = F.gelu(self.mix(hidden)[:, None] + self.steps)
        with torch.autocast(state.device.type, enabled=False):
            correction = _CORRECTION * self.correction(by_step.float())  # [row, step, output]
            # A shock fades over the horizon, so the rule has a lasting part and two that decay.
            fading = constant(_FADING, state)[:, None] ** torch.arange(len(self.steps), device=state.device)
            rule = (self.rule(state).unflatten(1, (2, 3)) @ fading).mT
            size, tail = (
                (0.1 * rule + 0.5 * self.seasons(seasons) + correction[..., :2]).clamp(-8, 6).unbind(-1)
            )
            scale, nu = SCALE_FLOOR + size.exp(), LEAST_NU + (1 + tail).exp()
            # Every gap is above 0, so the quantiles cannot cross. The outer ones widen as nu falls.
            outer = torch.linspace(-1, 1, len(LEVELS) - 1, device=state.device).abs() ** 3
            gaps = (self.log_gaps + correction[..., 2:] + 3 * (1 / nu[..., None] - 0.2) * outer).exp()
            rising = F.pad(gaps.cumsum(-1), (1, 0))
            mu, median = (0.03 + 0.1 * self.centres).unbind()
            quantiles = median + scale[..., None] * (rising - rising[..., len(LEVELS) // 2, None])
            volatility = self.volatility(hidden)[:, 0]
        return Marginal(mu.expand_as(scale), scale, nu, quantiles, volatility, torch.cat([hidden, state], 1))


class Forecaster(nn.Module):
    def __init__(self, horizon: int, width: int, layers: int, copula: str) -> None:
        super().__init__()
        self.horizon = horizon
        self.marginals = Marginals(horizon, width, layers)
        self.copula = CopulaHead(width + _FEATURES, horizon, student_t=copula == "student-t")
