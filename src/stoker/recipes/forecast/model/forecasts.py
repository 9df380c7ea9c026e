"""A model's forecasts at some origins, and the paths and risk figures that follow from them."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import torch

from stoker.errors import StokerError
from stoker.recipes.forecast.data.features import Flags, Floats
from stoker.recipes.forecast.data.prepare import History, Rows
from stoker.recipes.forecast.model.copula import Copula
from stoker.recipes.forecast.model.network import Forecaster
from stoker.recipes.forecast.model.risk import Sampler
from stoker.recipes.forecast.model.student_t import StudentT, from_normal

_ROWS_A_PASS = 4096
_VALUES_A_DRAW = 1 << 21


@dataclass(frozen=True)
class Forecasts:
    """In percent log returns. Where an asset is not `ready`, its numbers mean nothing."""

    times: Rows
    """[origin]: its time as a number, which seeds its paths whatever else is forecast."""
    ready: Flags
    """[origin, asset]"""
    marginals: StudentT
    """[origin, asset, step]"""
    copula: Copula
    quantiles: Floats | None = None
    """[origin, asset, step, level], of the quantile head."""

    def independent(self) -> "Forecasts":
        nothing = torch.zeros_like(self.copula.loadings[..., :1])
        return dataclasses.replace(self, copula=Copula.of_components(nothing, self.copula.noise.shape[-1]))

    def sampler(self, origin: int, samples: int | None = None, seed: int = 0) -> Sampler:
        """Of the assets that are ready."""
        ready = self.ready[origin]
        copula = self.copula.part(slice(origin, origin + 1), torch.from_numpy(ready))
        return Sampler(self.marginals[origin, ready], copula, samples, seed)

    def paths(self, origin: int, count: int, seed: int, steps: int | None = None) -> Floats:
        """[ready asset, step, sample]"""
        ready = self.ready[origin]
        copula = self.copula.part(slice(origin, origin + 1), torch.from_numpy(ready), steps)
        own = self.marginals[origin, ready, :steps]
        mu, scale, nu = (torch.tensor(part, dtype=torch.float32) for part in (own.mu, own.scale, own.nu))
        rng = np.random.default_rng([seed, int(self.times[origin]) % (1 << 63)])
        found, size = torch.empty(*mu.shape, count), max(1, _VALUES_A_DRAW // mu.numel())
        for part in found.split(size, dim=-1):
            standard = from_normal(copula.draw(part.shape[-1], rng), nu)
            part.copy_(standard.mul_(scale[..., None]).add_(mu[..., None]))
        return found.numpy()


@torch.no_grad()
def marginals_at(model: Forecaster, history: History, origins: Rows) -> tuple[StudentT, Floats, torch.Tensor]:
    """The Student-t head, the quantile head and the hidden states, each [origin, asset, ...], in fp32."""
    shape, device = (len(origins), len(history.panel.assets)), next(model.parameters()).device
    rows, assets = map(
        torch.from_numpy, (np.repeat(origins, shape[1]), np.tile(np.arange(shape[1]), shape[0]))
    )
    parts = []
    with torch.autocast(device.type, enabled=False):
        for some in zip(rows.split(_ROWS_A_PASS), assets.split(_ROWS_A_PASS), strict=True):
            inputs = (one.to(device) for one in history.windows(*some).inputs)
            parts.append([part.cpu() for part in model.marginals(*inputs)])
    mu, scale, nu, quantiles, _, hidden = (
        torch.cat(own).unflatten(0, shape) for own in zip(*parts, strict=True)
    )
    if not (scale.isfinite().all() and quantiles.isfinite().all()):
        raise StokerError("The model gives NaN or infinite forecasts. Train it again with a lower --lr.")
    unit = history.unit[origins, :, None]
    student = StudentT(unit * mu.numpy(), unit * scale.numpy(), nu.double().numpy())
    return student, unit[..., None] * quantiles.numpy(), hidden


@torch.no_grad()
def forecasts_at(model: Forecaster, history: History, origins: Rows) -> Forecasts:
    student, quantiles, hidden = marginals_at(model, history, origins)
    ready, device = history.ready[origins], next(model.parameters()).device
    inputs = (hidden, torch.from_numpy(history.components[origins]), torch.from_numpy(ready))
    found = model.copula(*(part.to(device) for part in inputs))
    copula = dataclasses.replace(
        found, **{n: part.cpu() for n, part in vars(found).items() if part is not None}
    )
    return Forecasts(history.panel.times[origins].astype(np.int64), ready, student, copula, quantiles)
