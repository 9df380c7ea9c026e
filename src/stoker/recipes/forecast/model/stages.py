"""The two losses of `forecast`, and their rows: each asset's own distributions, then the copula."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from stoker.engine.public import Mean, Step, Task
from stoker.recipes.forecast.config import Setup
from stoker.recipes.forecast.data.conformal import LEVELS
from stoker.recipes.forecast.data.prepare import History, Rows, thinned
from stoker.recipes.forecast.model.forecasts import marginals_at
from stoker.recipes.forecast.model.network import Forecaster, constant
from stoker.recipes.forecast.model.student_t import log_density

BATCH_SIZE = 512
_BARE_FRACTION = 0.1
_MAX_VAL_WINDOWS, _MAX_COPULA_VALUES = 40_000, 2_000_000
_SMALL_MARKETS, _ASSETS_IN_SMALL_MARKETS, _SMALL_MARKET_WEIGHT = (2, 5), 15, 0.125


@dataclass(frozen=True)
class Panels:
    """What a model trains on: the whole file, and small groups of its assets, each as a market of its own.

    Without those, it would misjudge a file or a portfolio of few assets.
    """

    whole: History
    small: Mapping[str, History]
    """By the name of its task."""

    @classmethod
    def of(cls, history: History, setup: Setup, origins: Rows, seed: int) -> "Panels":
        """The groups are drawn from the assets that can be scored at these origins."""
        assets, small = np.flatnonzero(history.scorable(origins).any(axis=0)), {}
        for size in (size for size in _SMALL_MARKETS if size < len(assets) and setup.skewed):
            count = min(len(assets), _ASSETS_IN_SMALL_MARKETS) // size * size
            panel = history.panel.of_assets(np.random.default_rng([seed, size]).permutation(assets)[:count])
            small[f"{size} assets"] = History(panel, setup, group=size)
        return cls(history, small)

    def marginal_tasks(
        self, origins: Rows, held_out: Rows | None, volatility_weight: float
    ) -> dict[str, Task]:
        task = functools.partial(_marginal_task, volatility_weight=volatility_weight)
        return dict(self._tasks(task, origins, held_out))

    def copula_tasks(self, model: Forecaster, origins: Rows, held_out: Rows | None) -> dict[str, Task]:
        return dict(self._tasks(functools.partial(_copula_task, model), origins, held_out))

    def _tasks(
        self,
        task: Callable[[History, Rows, Rows | None, float | None], Task],
        origins: Rows,
        held_out: Rows | None,
    ) -> Iterator[tuple[str, Task]]:
        yield "", task(self.whole, origins, held_out, None)
        for name, history in self.small.items():
            if len(own := origins[history.scorable(origins).any(axis=1)]):
                yield name, task(history, own, None, _SMALL_MARKET_WEIGHT)


def _marginal_task(
    history: History, origins: Rows, held_out: Rows | None, weight: float | None, volatility_weight: float
) -> Task:
    def windows(origins: Rows) -> TensorDataset:
        indices, assets = np.nonzero(history.scorable(origins))
        return TensorDataset(torch.from_numpy(origins[indices]), torch.from_numpy(assets))

    def loss(model: Forecaster, batch: list[Tensor], step: Step) -> Mean:
        rows, assets = batch
        # Some windows are shown without their market or their bars, so that the model can do without them.
        chance = torch.rand(len(rows), device=rows.device)
        bare = _BARE_FRACTION * model.marginals.training
        inputs, unit, future = history.windows(rows, assets, chance < bare, chance > 1 - bare)
        found, targets = model.marginals(*inputs), future / unit
        known, targets = ~targets.isnan(), targets.nan_to_num()
        nll = -(log_density(targets, found.mu, found.scale, found.nu, found.skew) * known).sum()
        errors = targets[..., None] - found.quantiles
        pinball = (errors * (constant(LEVELS, errors) - (errors < 0).float())).mean(-1) * known
        counts = known.sum(1)
        realised = (targets.square().sum(1) / counts + 0.01).log() / 2
        volatility = ((found.log_volatility - realised).square() * counts).sum()
        count = counts.sum()
        # These two in the units of the returns, as in the summary.
        step.log("nll", Mean(nll + (unit.log() * known).sum(), count))
        step.log("pinball", Mean((pinball * unit).sum(), count))
        step.log("volatility_loss", Mean(volatility, count))
        return Mean(nll + pinball.sum() + volatility_weight * volatility, count)

    def place(index: int) -> str:
        row, asset = map(int, rows[index])
        return f"{panel.name}, {panel.assets[asset]} after {panel.label(row)}"

    panel, rows = history.panel, windows(origins)
    val = None if held_out is None else windows(thinned(held_out, _MAX_VAL_WINDOWS // len(panel.assets)))
    return Task(rows, loss, val, weight=weight, place=place)


def copula_loss(model: Forecaster, batch: list[Tensor], step: Step) -> Mean:
    """The copula's NLL per value: the mean of the whole path's and its first step's.

    A path has one chi-square mixing variable, so fitting paths alone would underweight one-day tails.
    """
    hidden, components, present, z = batch
    with torch.autocast(z.device.type, enabled=False):
        copula, known, z = (model.copula(hidden, components, present), ~z.isnan(), z.nan_to_num())
        first = copula.part(slice(None), steps=1).log_density(z[..., :1], known[..., :1])
        whole = copula.log_density(z, known)
    step.log("path_nll", Mean(-whole.sum(), known.sum()))
    step.log("first_step_nll", Mean(-model.horizon * first.sum(), known.sum()))
    return Mean(-(whole + model.horizon * first).sum() / 2, known.sum())


def _copula_task(
    model: Forecaster, history: History, origins: Rows, held_out: Rows | None, weight: float | None
) -> Task:
    def transforms(origins: Rows) -> TensorDataset:
        """A row for each origin and group."""
        marginals, _, hidden = marginals_at(model, history, origins)
        z = marginals.normal_scores(history.all_targets(origins)).astype(np.float32)
        parts = (hidden, *map(torch.from_numpy, (history.components[origins], history.ready[origins], z)))
        return TensorDataset(*(part.reshape(-1, history.group, *part.shape[2:]) for part in parts))

    def place(index: int) -> str:
        return f"{panel.name}, after {panel.label(trained[index * history.group // len(panel.assets)])}"

    panel = history.panel
    most = _MAX_COPULA_VALUES // (len(panel.assets) * max(history.horizon, 10))
    trained = thinned(origins, most if weight is None else int(most * weight))
    val = None if held_out is None else transforms(thinned(held_out, most // 4))
    return Task(transforms(trained), copula_loss, val, weight=weight, place=place)


def copula_batch_size(history: History) -> int:
    return int(np.clip(12_800 // (len(history.panel.assets) * history.horizon), 4, 64))
