"""The network: a linear model of volatility features, plus a correction by a transformer on the window."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor, nn

from stoker.nn.transfers import to_device
from stoker.nn.transformer import Block
from stoker.recipes.forecast.config import Setup
from stoker.recipes.forecast.data.conformal import LEVELS
from stoker.recipes.forecast.data.extras import BAR_FEATURES, FEATURES_A_COVARIATE
from stoker.recipes.forecast.data.features import MARKET_FEATURES, OWN_FEATURES, SEASONS, WINDOW
from stoker.recipes.forecast.model.copula import CopulaHead
from stoker.recipes.forecast.model.student_t import LEAST_NU

SCALE_FLOOR = 0.05
"""As a fraction of the typical size of a return."""

_PATCH = 16
_FEATURES = OWN_FEATURES + MARKET_FEATURES
# Market features are the same for all assets of a day, so without noise the network memorises the day.
_NOISE = (0.1,) * OWN_FEATURES + (1.0,) * MARKET_FEATURES
_CORRECTION = 0.3
_FADING = (1.0, 0.9, 0.6)
_MOST_SKEW = 0.6
_COVARIATE_GAIN = 3  # one covariate may tell as much as many of the other features together


def constant(values: tuple[float, ...], like: Tensor) -> Tensor:
    """As `like.new_tensor`, which would synchronise with a GPU."""
    return to_device(torch.tensor(values, dtype=like.dtype), like.device)


class Marginal(NamedTuple):
    """In units of the typical size of a return. The first four are [row, step]."""

    mu: Tensor
    scale: Tensor
    nu: Tensor
    skew: Tensor
    quantiles: Tensor
    """[row, step, level]"""
    log_volatility: Tensor
    """[row]: of the root mean square over the horizon."""
    hidden: Tensor
    """[row, width + feature]"""


def _zeroed(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    """It adds nothing at first, so a model without it may be the start of one with it."""
    layer = nn.Linear(inputs, outputs, bias)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Marginals(nn.Module):
    def __init__(self, horizon: int, width: int, layers: int, skewed: bool, covariates: int) -> None:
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
        self.bar_rule = _zeroed(BAR_FEATURES, 2 * 3) if skewed else None
        self.covariate_rule = _zeroed(FEATURES_A_COVARIATE * covariates, 2 * 3) if covariates else None
        self.skew = _zeroed(width, 1, bias=True) if skewed else None

    def forward(self, window: Tensor, state: Tensor, seasons: Tensor) -> Marginal:
        """`window` is [row, WINDOW] returns with NaN if missing, and `seasons` [row, step, season].

        A `state` ends with the features of bars and covariates. With fewer steps, only those are forecast.
        """
        values, extras, state = window.nan_to_num(0.0).asinh(), state[:, _FEATURES:], state[:, :_FEATURES]
        patches = torch.stack([values, values.abs() - 0.7, window.isnan().float()], -1)
        tokens = self.patches(patches.unflatten(1, (-1, _PATCH)).flatten(2)) + self.positions
        noisy = state + torch.randn_like(state) * constant(_NOISE, state) if self.training else state
        states = torch.cat([tokens, self.state(noisy)[:, None]], 1)
        for block in self.blocks:
            states = block(states)
        hidden = self.norm(states[:, -1].float())
        by_step = F.gelu(self.mix(hidden)[:, None] + self.steps[: seasons.shape[1]])
        with torch.autocast(state.device.type, enabled=False):
            correction = _CORRECTION * self.correction(by_step.float())  # [row, step, output]
            # A shock fades over the horizon, so the rule has a lasting part and two that decay.
            fading = constant(_FADING, state)[:, None] ** torch.arange(seasons.shape[1], device=state.device)
            parts = self.rule(state)
            if self.bar_rule is not None:
                parts = parts + self.bar_rule(extras[:, :BAR_FEATURES])
            if self.covariate_rule is not None:
                parts = parts + _COVARIATE_GAIN * self.covariate_rule(extras[:, BAR_FEATURES:])
            rule = (parts.unflatten(1, (2, 3)) @ fading).mT
            size, tail = (
                (0.1 * rule + 0.5 * self.seasons(seasons) + correction[..., :2]).clamp(-8, 6).unbind(-1)
            )
            scale, nu = SCALE_FLOOR + size.exp(), LEAST_NU + (1 + tail).exp()
            skew = torch.zeros_like(scale)
            if self.skew is not None:
                skew = _MOST_SKEW * torch.tanh(_CORRECTION * self.skew(by_step.float())[..., 0])
            # Every gap is above 0, so the quantiles cannot cross. The outer ones widen as nu falls.
            outer = torch.linspace(-1, 1, len(LEVELS) - 1, device=state.device).abs() ** 3
            gaps = (self.log_gaps + correction[..., 2:] + 3 * (1 / nu[..., None] - 0.2) * outer).exp()
            rising = F.pad(gaps.cumsum(-1), (1, 0))
            mu, median = (0.03 + 0.1 * self.centres).unbind()
            quantiles = median + scale[..., None] * (rising - rising[..., len(LEVELS) // 2, None])
            volatility = self.volatility(hidden)[:, 0]
        hidden = torch.cat([hidden, state], 1)
        return Marginal(mu.expand_as(scale), scale, nu, skew, quantiles, volatility, hidden)


class Forecaster(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.horizon, self.skewed, student_t = setup.horizon, setup.skewed, setup.copula == "student-t"
        self.marginals = Marginals(
            setup.horizon, setup.width, setup.layers, setup.skewed, len(setup.covariates)
        )
        self.copula = CopulaHead(
            setup.width + _FEATURES, setup.horizon, student_t, student_t and setup.skewed
        )
