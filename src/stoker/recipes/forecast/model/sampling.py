"""Weighted paths that make the tails of sums cheap to estimate.

A sum of returns is close to linear in the copula's latent values. That part has one dimension a step, and
comes from scrambled Sobol points, as a direction and a radius. Large radii are drawn far more often than they
occur, and weigh less (importance sampling).
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from stoker.recipes.forecast.data.features import Floats
from stoker.recipes.forecast.model.copula import Copula
from stoker.recipes.forecast.model.student_t import LARGEST_NORMAL_SCORE, SkewedT, from_normal, to_normal

BLOCK = 1 << 14
_TABLE_POINTS = 256
_JUMP_PROBABILITY, _PATHS_A_JUMP = 0.01, 8


class Paths(NamedTuple):
    values: Tensor
    """[..., path]"""
    weights: Tensor
    """[path]: their sum over the first n numbers is n, on average."""
    numbers: Tensor
    """[path]: the index in the Sobol sequence."""

    def mirrored(self) -> "Paths":
        """With the negative of each path too, which is as likely, and half the weights."""
        values = torch.cat([self.values, -self.values], -1)
        return Paths(values, self.weights.repeat(2) / 2, self.numbers.repeat(2))


def _latent(scores: Tensor, copula: Copula) -> Tensor:
    return scores if copula.nu is None else from_normal(scores, copula.nu[0])


class ToReturns:
    """Maps a copula's values to returns less their medians, by a lookup table of their ratio."""

    def __init__(self, marginals: SkewedT, tails: Tensor, points: int = _TABLE_POINTS) -> None:
        """`tails` has the nu of the copula's values. It is [asset, step], or has one step that serves all."""
        self._points, self.medians = points, marginals.quantiles((0.5,))[..., 0]
        self._per_log = points / from_normal(torch.tensor([LARGEST_NORMAL_SCORE]), tails).log1p()
        sizes = ((torch.arange(points) + 0.5) / self._per_log).expm1()
        values, scores = (torch.cat([-own.flip(-1), own], -1) for own in (sizes, to_normal(sizes, tails)))
        self._ratios = replace(marginals, mu=marginals.mu - self.medians).at_scores(scores) / values

    def __call__(
        self, values: Tensor, assets: Tensor | slice = slice(None), steps: int | None = None
    ) -> Tensor:
        """[asset, step, path]. `values` has as many steps, or one that serves them all."""
        ratios, points = self._ratios[assets, :steps], self._points
        logs = values.abs().add_(1).log_().mul_(self._per_log[assets, :steps]).clamp_(max=points - 0.5)
        indices = logs.copysign_(values).add_(points).long()
        return ratios.gather(-1, indices.expand(*ratios.shape[:2], -1)).mul_(values)


class Spherical:
    """[step, path] points of the standard multivariate t, or normal, of a copula's steps."""

    def __init__(self, copula: Copula, seed: int) -> None:
        self._steps, self._seed = copula.noise.shape[-1], seed
        self._scores = np.linspace(-6, 9, 151)
        tails = special.ndtr(-self._scores)
        if copula.nu is None:
            squares = special.chdtri(self._steps, tails)
        else:
            nu = float(copula.nu)
            squares = nu * (1 / special.betaincinv(nu / 2, self._steps / 2, tails) - 1)
        self._log_radii = np.log(squares.clip(1e-30)) / 2

    def __call__(self, start: int, count: int) -> Paths:
        """Of a range that lies within one BLOCK."""
        directions, scores, weights = _sobol(self._steps, self._seed, start // BLOCK)
        part = slice(start % BLOCK, start % BLOCK + count)
        radii = torch.from_numpy(np.interp(scores[part], self._scores, self._log_radii)).float().exp()
        return Paths(directions[:, part] * radii, weights[part], torch.arange(start, start + count))


@functools.lru_cache(maxsize=64)
def _sobol(steps: int, seed: int, block: int) -> tuple[Tensor, Floats, Tensor]:
    """[step, path] unit vectors, the normal scores of their radii, and their weights. Origins share them."""
    engine = torch.quasirandom.SobolEngine(steps + 1, scramble=True, seed=seed % (1 << 62))
    engine = engine.fast_forward(block * BLOCK) if block else engine
    uniform = (engine.draw(BLOCK, dtype=torch.float64).numpy().T + 2.0**-31).clip(max=1 - 2.0**-31)
    # The first coordinates of Sobol points are the most even, so they go to what moves cumulative sums most:
    # the cosines that are the principal components of a random walk.
    odd = 2 * np.arange(steps) + 1
    cosines = np.cos(np.pi * np.outer(odd, odd) / (4 * steps + 2)) * 2 / np.sqrt(2 * steps + 1)
    normal = special.ndtri(uniform[1:])
    directions = torch.from_numpy(cosines @ normal / np.linalg.norm(normal, axis=0)).float()
    return directions, -special.ndtri(uniform[0] ** 2), torch.from_numpy(2 * uniform[0]).float()


class Joint:
    """[asset, step, path] latent values, whose weighted sum at each step follows spherical points.

    The rest is drawn at random, and would seldom show the jump of one heavy-tailed asset. So paths with an
    extreme value are drawn apart, given that value, and count if it is their largest (Asmussen and Kroese).
    """

    def __init__(self, copula: Copula, linear: Tensor, seed: int) -> None:
        """`linear` has the [asset, step] weights of the sums."""
        self._copula, self._linear, self._rng = copula, linear, np.random.default_rng(seed)
        across = copula.covariance_with(linear)
        self.root = torch.linalg.cholesky(torch.einsum("ah,ahg->hg", linear, across))  # of their covariance
        self._whiten = self.root.inverse()
        self._along = across @ self._whiten.T
        self._tail = _JUMP_PROBABILITY / linear.numel()
        self._extreme = float(self._exceeded_with(np.array([self._tail])))
        sizes = linear.abs().flatten().double().numpy()
        self._odds = (sizes / sizes.sum() + 1 / len(sizes)) / 2

    def __call__(self, spherical: Paths) -> Paths:
        count = len(spherical.weights)
        draws = self._copula.normal_draws(count + count // _PATHS_A_JUMP, self._rng)
        usual, jumping = draws[..., :count], draws[..., count:]
        usual -= self._along @ (self._whiten @ self.sums(usual))
        usual.mul_(self._scale_given(spherical.values)).add_(self._along @ spherical.values)
        weights = spherical.weights * (usual.abs().amax((0, 1)) < self._extreme)
        numbers = torch.cat([spherical.numbers, spherical.numbers[::_PATHS_A_JUMP]])
        return Paths(draws, torch.cat([weights, _PATHS_A_JUMP * self._jump(jumping)]), numbers)

    def sums(self, latent: Tensor) -> Tensor:
        """[step, path]"""
        return (self._linear.T[:, None] @ latent.transpose(0, 1))[:, 0]

    def _jump(self, draws: Tensor) -> Tensor:
        """Make one value of each path extreme, in place. Returns the paths' weights."""
        _, steps, count = draws.shape
        indices = self._rng.choice(len(self._odds), count, p=self._odds)
        uniform, paths = 1 - self._rng.random(count), torch.arange(count)
        asset, step = torch.from_numpy(indices // steps), torch.from_numpy(indices % steps)
        values = self._exceeded_with(self._tail * uniform**3)
        pull = self._copula.correlation_with(asset, step)
        draws.sub_(pull * draws[asset, step, paths]).mul_(self._scale_given(values[None])).add_(pull * values)
        largest = draws.abs().amax((0, 1)) <= draws[asset, step, paths]
        return largest * torch.from_numpy(3 * uniform**2 * self._tail / self._odds[indices]).float()

    def _exceeded_with(self, probabilities: Floats) -> Tensor:
        scores = np.minimum(-special.ndtri(probabilities / 2), LARGEST_NORMAL_SCORE)
        return _latent(torch.from_numpy(scores).float(), self._copula)

    def _scale_given(self, known: Tensor) -> Tensor | float:
        """Given [dimension, path] whitened values of a multivariate t, the rest is a t of another scale."""
        if self._copula.nu is None:
            return 1.0
        nu = float(self._copula.nu)
        chi_square = torch.from_numpy(self._rng.chisquare(nu + len(known), known.shape[1])).float()
        return ((nu + known.square().sum(0)) / chi_square).sqrt()
