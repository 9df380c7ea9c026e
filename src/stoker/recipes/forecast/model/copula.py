"""A Gaussian or Student-t copula over all assets and steps of an origin, at a cost linear in the assets.

Its latent value for asset a at step h is

    loadings[a] · factors[h] + lasting[a, h] · drift[a] + noise[a, h] · own[a, h]

where each factor is correlated over the steps, and drift and own are independent normals. Under the
Student-t, all of an origin's values are divided by the root of one chi-square, and then pass through
the two maps of asymmetry.py.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.recipes.forecast.data.features import Floats
from stoker.recipes.forecast.model.asymmetry import MOST_BEND, MOST_LEVERAGE, Bend, Feedback
from stoker.recipes.forecast.model.student_t import NORMAL_NU, from_normal, standard_log_density, to_normal

COMPONENTS, COMPONENTS_IF_SKEWED = 4, 8
"""The first four have gains of their own, and later ones share that of the fourth."""
_TRACKED, _HALF_LIFE = 12, 120


def running_components(scores: Floats, count: int = COMPONENTS) -> Floats:
    """[row, asset, component]: each asset's correlation with the leading principal components so far.

    Every row updates a low-rank factor of the weighted covariance, so no matrix of assets by assets arises.
    """
    values, decay = np.clip(np.nan_to_num(scores), -4, 4), 0.5 ** (1 / _HALF_LIFE)
    found = np.empty((*values.shape, count), np.float32)
    root = np.zeros((values.shape[1], _TRACKED + 1))  # its columns by rising weight; the first is spare
    variance = np.zeros(values.shape[1])
    for row, today in enumerate(values):
        root *= decay**0.5
        root[:, 0] = today
        root = root @ np.linalg.eigh(root.T @ root)[1]
        variance = decay * variance + today**2
        # The constant shrinks the correlations of a short history towards 0.
        found[row] = root[:, : -count - 1 : -1] / np.sqrt(variance + 5)[:, None]
    # The sign of a component is arbitrary. Fix it, or the same seed would give other paths after rounding.
    return found * np.where((found**3).sum(axis=1, keepdims=True) < 0, np.float32(-1), np.float32(1))


@dataclass(frozen=True)
class Copula:
    """The squares of an asset's loadings, lasting part and noise add up to 1."""

    loadings: Tensor
    """[origin, asset, factor]"""
    lasting: Tensor
    """[origin, asset, step]"""
    noise: Tensor
    """[origin, asset, step]"""
    serial: Tensor
    """[origin, step, step]: a Cholesky factor of each factor's correlation over the steps."""
    nu: Tensor | None
    """[origin]; None for the Gaussian."""
    bend: Tensor | None = None
    """[origin]; None, like `leverage`, for a symmetric copula."""
    leverage: Tensor | None = None
    """[origin, asset]"""

    @classmethod
    def of_components(cls, components: Tensor, horizon: int) -> "Copula":
        """The Gaussian copula with the running correlation, and independent steps."""
        noise = (1 - components.square().sum(-1, keepdim=True)).sqrt().expand(-1, -1, horizon)
        serial = torch.eye(horizon).expand(len(components), -1, -1)
        return cls(components, torch.zeros_like(noise), noise, serial, None)

    def part(self, origins: Any, assets: Any = slice(None), steps: int | None = None) -> "Copula":
        """The copula of some origins and assets, and of their first steps. The assets are then its market."""
        return Copula(
            self.loadings[origins][:, assets],
            self.lasting[origins][:, assets, :steps],
            self.noise[origins][:, assets, :steps],
            self.serial[origins][:, :steps, :steps],
            None if self.nu is None else self.nu[origins],
            None if self.bend is None else self.bend[origins],
            None if self.leverage is None else self.leverage[origins][:, assets],
        )

    def bending(self, known: Tensor) -> Bend | None:
        """For [origin, asset, step, path] values. The market is that of the `known` [origin, asset, step]."""
        if self.bend is None or self.nu is None:
            return None
        known, own = known.to(self.loadings.dtype), 1 - self.loadings.square().sum(-1, keepdim=True)
        covariances = known * (self.loadings @ (self.loadings.mT @ known) + own)
        spread = covariances.sum(1, keepdim=True).clamp(min=1e-6).sqrt()
        size, nu = self.bend[:, None, None] * known.amax(1, keepdim=True), self.nu[:, None, None]
        return Bend(*(part[..., None] for part in (size, nu, known / spread, covariances / spread)))

    def feedback(self) -> Feedback | None:
        return None if self.leverage is None or self.nu is None else Feedback(self.leverage, self.nu[:, None])

    def tails(self) -> Tensor:
        """[origin, asset, step]: the nu of the t that each value of `shaped` follows."""
        if feedback := self.feedback():
            return feedback.tails(self.noise.shape[-1])
        return (
            torch.full_like(self.noise, NORMAL_NU)
            if self.nu is None
            else self.nu[:, None, None].expand_as(self.noise)
        )

    def shaped(self, latent: Tensor) -> Tensor:
        """The first origin's [asset, step, path] latent values, after the bend and the feedback."""
        bend, feedback = self.bending(torch.ones(1, len(latent), 1)), self.feedback()
        return feedback(bend(latent[None]))[0] if bend and feedback else latent

    def over_steps(self) -> Tensor:
        """[origin, asset, step, step]: each asset's correlation with itself."""
        common = self.loadings.square().sum(-1)[..., None, None] * (self.serial @ self.serial.mT)[:, None]
        return common + self._own()

    def covariance_with(self, weights: Tensor) -> Tensor:
        """[asset, step, other step]: of the first origin's values with each step's weighted sum of them."""
        loadings, serial = self.loadings[0], self.serial[0] @ self.serial[0].T
        return (loadings @ (loadings.T @ weights))[:, None] * serial + self._own()[0] * weights[:, None]

    def correlation_with(self, assets: Tensor, steps: Tensor) -> Tensor:
        """[asset, step, choice]: of the first origin's values with some that are chosen among them."""
        loadings, serial = self.loadings[0], self.serial[0] @ self.serial[0].T
        found = (loadings @ loadings[assets].T)[:, None] * serial[:, steps]
        found[assets, :, torch.arange(len(assets))] += self._own()[0, assets, steps]
        return found

    def _own(self) -> Tensor:
        return self.lasting[..., None] * self.lasting[..., None, :] + self.noise.square().diag_embed()

    def log_density(self, scores: Tensor, known: Tensor) -> Tensor:
        """[origin], from [origin, asset, step] normal scores. Those not `known` are integrated out."""
        scores, count = scores * known, known.sum((1, 2))
        if self.nu is None:
            squares, log_determinant = self._solve(scores, known)
            return (scores.square().sum((1, 2)) - squares - log_determinant) / 2
        nu, tails = self.nu, self.tails()
        values = from_normal(scores[..., None], tails)[..., 0]
        changes = -(known * standard_log_density(values, tails)).sum((1, 2))
        if (bend := self.bending(known)) and (feedback := self.feedback()):
            values, logs = feedback.undo(values)
            values, unbending = bend.undo(values[..., None])
            values, changes = values[..., 0], changes + unbending - (known * logs).sum((1, 2))
        squares, log_determinant = self._solve(values, known)
        constant = torch.lgamma((nu + count) / 2) - torch.lgamma(nu / 2) - count * (nu * math.pi).log() / 2
        return constant + changes - (log_determinant + (nu + count) * (squares / nu).log1p()) / 2

    def _solve(self, values: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """x' R⁻¹ x and log det R, by Woodbury's identity: first for each asset's drift, then the factors."""
        precision = known / self.noise.square()  # [origin, asset, step]
        pull = precision * self.lasting
        drift = 1 + (pull * self.lasting).sum(-1, keepdim=True)
        solved = precision * values - pull * (pull * values).sum(-1, keepdim=True) / drift
        # Of the factors before `serial` mixes them, [origin, step * factor].
        seen = (self.serial.mT @ solved.mT @ self.loadings).flatten(1)
        by_step = torch.einsum("oah,oak,oal->ohkl", precision, self.loadings, self.loadings)
        direct = torch.einsum("ohs,ohkl,oht->osktl", self.serial, by_step, self.serial)
        shared = ((pull / drift.sqrt() @ self.serial)[..., None] * self.loadings[:, :, None]).flatten(2)
        identity = torch.eye(seen.shape[1], dtype=seen.dtype, device=seen.device)
        capacity = direct.flatten(3).flatten(1, 2) - shared.mT @ shared + identity
        root = torch.linalg.cholesky_ex(capacity).L  # a failure gives a step that the guard sees
        explained = torch.linalg.solve_triangular(root, seen[..., None], upper=False).square().sum((1, 2))
        log_determinant = 2 * (known * self.noise.log()).sum((1, 2)) + drift.log().sum((1, 2))
        log_determinant = log_determinant + 2 * root.diagonal(dim1=1, dim2=2).log().sum(1)
        return (values * solved).sum((1, 2)) - explained, log_determinant

    def normal_draws(self, count: int, rng: np.random.Generator) -> Tensor:
        """[asset, step, sample] draws with the first origin's correlation, on the CPU."""
        (assets, steps), factors = self.noise.shape[1:], self.loadings.shape[-1]
        generator = torch.Generator().manual_seed(int(rng.integers(1 << 62)))
        normal = torch.randn(assets * (steps + 1) + factors * steps, count, generator=generator)
        own, drift, common = normal.split([assets * steps, assets, factors * steps])
        common = (self.serial[0] @ common.view(factors, steps, count)).flatten(1)
        values = (self.loadings[0] @ common).view(assets, steps, count)
        values.addcmul_(self.lasting[0, ..., None], drift[:, None])
        values.addcmul_(self.noise[0, ..., None], own.view_as(values))
        return values

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        """[asset, step, sample] normal scores of the first origin."""
        values = self.normal_draws(count, rng)
        if self.nu is None:
            return values
        nu = float(self.nu[0])
        values *= torch.from_numpy(np.sqrt(nu / rng.chisquare(nu, count))).float()
        return to_normal(self.shaped(values), self.tails()[0])


class CopulaHead(nn.Module):
    """From the assets' hidden states to a copula. It is initialised to the running correlation."""

    def __init__(self, inputs: int, horizon: int, student_t: bool, skewed: bool, width: int = 16) -> None:
        super().__init__()
        self.horizon, self.student_t = horizon, student_t
        self.asset = nn.Linear(inputs + COMPONENTS, width)
        self.loadings = nn.Linear(2 * width, COMPONENTS + 3)
        self.whole = nn.Linear(width, 2)
        self.profile = nn.Parameter(torch.ones(horizon))
        self.asymmetry = nn.Linear(width, 2) if skewed else None
        for layer in filter(None, (self.loadings, self.whole, self.asymmetry)):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def forward(self, hidden: Tensor, components: Tensor, present: Tensor) -> Copula:
        """`hidden` is [origin, asset, width], and `present` is false for the assets without a forecast."""
        own = torch.tanh(self.asset(torch.cat([hidden, 2 * components[..., :COMPONENTS].abs()], -1)))
        pooled = (own * present[..., None]).sum(1) / present.sum(1, keepdim=True).clamp(min=1)
        raw = self.loadings(torch.cat([own, pooled[:, None].expand_as(own)], -1))
        gains, market, lasting, rest = raw.split([COMPONENTS, 1, 1, 1], -1)
        gains = torch.cat([gains, gains[..., -1:].expand(-1, -1, components.shape[-1] - COMPONENTS)], -1)
        # A factor that all assets share joins the components, for what changes faster than they do.
        loadings = torch.cat([components * (2 * torch.tanh(gains / 2)).exp(), 0.1 + market], -1)
        lasting = (0.05 + lasting) * self.profile
        noise = (
            (1 - components.square().sum(-1, keepdim=True) + F.softplus(4 * rest - 3)).clamp(min=1e-3).sqrt()
        )
        total = (loadings.square().sum(-1, keepdim=True) + noise.square()).sqrt()
        own_total = (noise.square() + lasting.square()).sqrt()
        tails, carried = self.whole(pooled).unbind(-1)
        bend = leverage = None
        if self.asymmetry is not None:
            bend = MOST_BEND * torch.tanh(self.asymmetry(pooled)[..., 0])
            leverage = MOST_LEVERAGE * torch.tanh(self.asymmetry(own)[..., 1])
        return Copula(
            loadings / total,
            lasting * noise / (total * own_total),
            noise.square() / (total * own_total),
            _autoregressive_root(0.95 * torch.tanh(carried), self.horizon),
            1 / (0.005 + 0.35 * torch.sigmoid(tails - math.log(3))) if self.student_t else None,
            bend,
            leverage,
        )


def _autoregressive_root(carried: Tensor, steps: int) -> Tensor:
    """The Cholesky factor of the correlations carried ** |i - j|."""
    indices = torch.arange(steps, device=carried.device)
    # Not cumprod, whose backward pass waits for the device to look for zeros.
    powers = carried[:, None, None] ** (indices[:, None] - indices).clamp(min=0)
    fresh = torch.where(indices == 0, 1.0, (1 - carried[:, None].square()).sqrt())
    return powers.tril() * fresh[:, None]
