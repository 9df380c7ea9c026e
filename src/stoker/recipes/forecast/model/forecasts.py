"""A model's forecasts at some origins, and the paths and risk figures that follow from them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.errors import StokerError
from stoker.recipes.forecast.data.conformal import factors_at
from stoker.recipes.forecast.data.features import Flags, Floats
from stoker.recipes.forecast.data.prepare import History, Rows
from stoker.recipes.forecast.model.copula import Copula
from stoker.recipes.forecast.model.network import Forecaster
from stoker.recipes.forecast.model.risk import Sampler
from stoker.recipes.forecast.model.student_t import SkewedT

_ROWS_A_PASS = 4096
_VALUES_A_DRAW = 1 << 21


@dataclass(frozen=True)
class Forecasts:
    """In percent log returns. Where an asset is not `ready`, its numbers mean nothing."""

    times: Rows
    """[origin]: its time as a number, which seeds its paths whatever else is forecast."""
    ready: Flags
    """[origin, asset]"""
    marginals: SkewedT
    """[origin, asset, step]"""
    copula: Copula
    quantiles: Floats | None = None
    """[origin, asset, step, level], of the quantile head."""

    @classmethod
    def joined(cls, parts: Sequence["Forecasts"]) -> "Forecasts":
        """Without the quantile head."""
        marginals = zip(*(vars(part.marginals).values() for part in parts), strict=True)
        copulas = zip(*(vars(part.copula).values() for part in parts), strict=True)
        tensors: list[Any] = [None if own[0] is None else torch.cat(own) for own in copulas]
        times, ready = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("times", "ready")
        )
        return cls(times, ready, SkewedT(*map(np.concatenate, marginals)), Copula(*tensors))

    def __getitem__(self, origins: Rows) -> "Forecasts":
        """Without the quantile head."""
        copula = self.copula.part(torch.from_numpy(origins))
        return Forecasts(self.times[origins], self.ready[origins], self.marginals[origins], copula)

    def independent(self) -> "Forecasts":
        nothing = torch.zeros_like(self.copula.loadings[..., :1])
        return dataclasses.replace(self, copula=Copula.of_components(nothing, self.copula.noise.shape[-1]))

    def sampler(self, origin: int, levels: tuple[float, ...], samples: int | None, seed: int = 0) -> Sampler:
        """Of the assets that are ready."""
        ready = self.ready[origin]
        copula = self.copula.part(slice(origin, origin + 1), torch.from_numpy(ready))
        return Sampler(self.marginals[origin, ready], copula, levels, samples, seed)

    def paths(self, origin: int, count: int, seed: int, stretch: Floats | None = None) -> Floats:
        """[ready asset, step, sample]. With [ready asset, level] stretches, each return is calibrated."""
        ready = self.ready[origin]
        copula = self.copula.part(slice(origin, origin + 1), torch.from_numpy(ready))
        own, rng = (
            self.marginals[origin, ready],
            np.random.default_rng([seed, int(self.times[origin]) % (1 << 63)]),
        )
        found, size = torch.empty(*own.mu.shape, count), max(1, _VALUES_A_DRAW // own.mu.size)
        for part in found.split(size, dim=-1):
            part.copy_(own.at_scores(scores := copula.draw(part.shape[-1], rng)))
            if stretch is not None:
                medians, factors = (
                    torch.from_numpy(own.quantiles((0.5,))),
                    factors_at(stretch[:, None], scores.numpy()),
                )
                part.sub_(medians).mul_(torch.from_numpy(factors)).add_(medians)
        return found.numpy()


@torch.no_grad()
def marginals_at(
    model: Forecaster, history: History, origins: Rows, steps: int | None = None
) -> tuple[SkewedT, Floats, torch.Tensor]:
    """The skewed t, the quantile head and the hidden states, each [origin, asset, ...], in fp32."""
    shape, device = (len(origins), len(history.panel.assets)), next(model.parameters()).device
    rows, assets = map(
        torch.from_numpy, (np.repeat(origins, shape[1]), np.tile(np.arange(shape[1]), shape[0]))
    )
    parts = []
    with torch.autocast(device.type, enabled=False):
        for some in zip(rows.split(_ROWS_A_PASS), assets.split(_ROWS_A_PASS), strict=True):
            window, state, seasons = (one.to(device) for one in history.windows(*some).inputs)
            parts.append([part.cpu() for part in model.marginals(window, state, seasons[:, :steps])])
    mu, scale, nu, skew, quantiles, _, hidden = (
        torch.cat(own).unflatten(0, shape) for own in zip(*parts, strict=True)
    )
    if not (scale.isfinite().all() and quantiles.isfinite().all()):
        raise StokerError("The model gives NaN or infinite forecasts. Train it again with a lower --lr.")
    unit = history.unit[origins, :, None]
    student = SkewedT(unit * mu.numpy(), unit * scale.numpy(), nu.double().numpy(), skew.double().numpy())
    return student, unit[..., None] * quantiles.numpy(), hidden


@torch.no_grad()
def forecasts_at(model: Forecaster, history: History, origins: Rows, steps: int | None = None) -> Forecasts:
    student, quantiles, hidden = marginals_at(model, history, origins, steps)
    ready, device = history.ready[origins], next(model.parameters()).device
    inputs = (hidden, torch.from_numpy(history.components[origins]), torch.from_numpy(ready))
    found = model.copula(*(part.to(device) for part in inputs)).part(slice(None), steps=steps)
    copula = dataclasses.replace(
        found, **{n: part.cpu() for n, part in vars(found).items() if part is not None}
    )
    return Forecasts(history.panel.times[origins].astype(np.int64), ready, student, copula, quantiles)
