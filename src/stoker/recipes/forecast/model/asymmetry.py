"""Two invertible maps that make a Student-t copula asymmetric, and leave its margins nearly as they were.

The *bend* makes falls more joint than rises. At each step it lowers every latent value, in proportion to its
correlation with the market (the sum of all assets' values), by more the further the market moves either way.
The *feedback* makes volatility follow the path: an asset's falls widen its later values; rises narrow them.

Each map is followed by an approximate correction of the margins. The density and the draws use the same
maps, so they agree exactly.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

MOST_BEND, MOST_LEVERAGE = 0.35, 0.2
_FADING = 0.85
# Rough values for a copula's usual tails: the variance of `_shock`, and the fraction of a variance
# that counts in the mean of a root.
_SHOCK_VARIANCE, _ROOT_FRACTION = 0.72, 0.75


def _shock(values: Tensor) -> Tensor:
    """Bounded, as the exponential of a Student-t has no mean."""
    return 2 - 4 * values.sigmoid()  # -2 tanh(values / 2), at a third of its cost


@dataclass(frozen=True)
class Bend:
    """Its tensors broadcast against [origin, asset, step, path] values."""

    size: Tensor
    nu: Tensor
    weights: Tensor
    """Of each value in the market, which they give a scale of 1."""
    correlations: Tensor
    """Of each value with the market."""

    def __call__(self, latent: Tensor) -> Tensor:
        market = (self.weights * latent).sum(1, keepdim=True)
        pull, (flat, rising) = self.size * self.correlations, self._market_given_one()
        bent = latent.addcmul(pull, market.square_().add_(1).sqrt_(), value=-1)
        # The solution of bent = values - pull * sqrt(flat + rising * values²)
        rest = 1 - pull.square() * rising
        return bent.addcmul_(pull, bent.square().mul_(rising).add_(flat * rest).sqrt_()).mul_(1 / rest)

    def undo(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The latent values, and each origin's log determinant of this map."""
        pull, (flat, rising) = self.size * self.correlations, self._market_given_one()
        usual = (flat + rising * values.square()).sqrt()
        bent = values - pull * usual
        # The solution of seen = market - size * sqrt(1 + market²)
        seen, rest = (self.weights * bent).sum(1, keepdim=True), 1 - self.size.square()
        market = (seen + self.size * (seen.square() + rest).sqrt()) / rest
        root = (1 + market.square()).sqrt()
        own, common = (-pull * rising * values / usual).log1p(), (-self.size * market / root).log1p()
        return bent + pull * root, own.sum((1, 2, 3)) - common.sum((1, 2, 3))

    def _market_given_one(self) -> tuple[Tensor, Tensor]:
        """Given one value, the mean of sqrt(1 + market²) is about sqrt(flat + rising * value²)."""
        explained = self.correlations.square()
        unknown = _ROOT_FRACTION * (1 - explained) / (self.nu - 1)
        return 1 + unknown * self.nu, explained + unknown


@dataclass(frozen=True)
class Feedback:
    leverage: Tensor
    """[..., asset]: the rise in log volatility after a fall of one standard unit."""
    nu: Tensor
    """The copula's, which broadcasts against `leverage`."""

    def tails(self, steps: int) -> Tensor:
        """[..., asset, step]: the nu of each result, whose log scale varies as much as that Student-t's."""
        memory = _fading(steps, self.leverage).square().sum(1)
        variance = _SHOCK_VARIANCE * self.leverage[..., None].square() * memory
        return 1 + 1 / (1 / (self.nu[..., None] - 1) + 2 * variance)

    def __call__(self, values: Tensor, mirrored: bool = False) -> Tensor:
        """Of [..., asset, step, path] values. If `mirrored`, the results for their negatives follow."""
        steps = values.shape[-2]
        logs = (self.leverage[..., None, None] * _fading(steps, values)) @ _shock(values)
        factors, values = logs.exp_(), values * self._centres(steps).exp()[..., None]
        return (
            torch.cat([values * factors, values.div_(factors).neg_()], -1)
            if mirrored
            else values.mul_(factors)
        )

    def undo(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """From [..., asset, step] values to those before the feedback, and the logarithms of its factors."""
        found, logs, level = [], [], torch.zeros_like(self.leverage)
        for value, centre in zip(values.unbind(-1), self._centres(values.shape[-1]).unbind(-1), strict=True):
            logs.append(level + centre)
            found.append(value * (-logs[-1]).exp())
            level = _FADING * level + self.leverage * _shock(found[-1])
        return torch.stack(found, -1), torch.stack(logs, -1)

    def _centres(self, steps: int) -> Tensor:
        """What gives each result the mean log scale of its standard Student-t."""
        after, before = 1 / self.tails(steps), 1 / self.nu[..., None]
        return (after - before) / 2 + (after.square() - before.square()) / 6


def _fading(steps: int, like: Tensor) -> Tensor:
    """[step, earlier step]: how much of a shock is left."""
    indices = torch.arange(steps, device=like.device, dtype=like.dtype)
    return (_FADING ** (indices[:, None] - indices - 1).clamp(min=0)).tril(-1)
