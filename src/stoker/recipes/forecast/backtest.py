"""`stoker backtest`: one run whose stages refit a model as it walks forward through a history."""

import copy
import dataclasses
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from stoker.engine.public import Optim, Result, Stage, Task
from stoker.errors import InputError, listing
from stoker.kit.launch import Launch
from stoker.kit.outputs import written
from stoker.kit.stored import read_setup, write_setup
from stoker.kit.summary import Summary
from stoker.recipes.forecast import starting
from stoker.recipes.forecast.config import Backtesting, Config, Positions, Setup, Walk, WalkOfModel
from stoker.recipes.forecast.data.panel import Panel, without_jumps, without_stale
from stoker.recipes.forecast.data.prepare import History, Rows
from stoker.recipes.forecast.data.reading import Reader
from stoker.recipes.forecast.data.seen import Period, Seen
from stoker.recipes.forecast.evaluation.baselines import LEAST_ROWS, RECENT_ROWS
from stoker.recipes.forecast.evaluation.walk import PORTFOLIO, Walked
from stoker.recipes.forecast.model.network import Forecaster
from stoker.recipes.forecast.model.portfolios import Portfolio
from stoker.recipes.forecast.model.stages import BATCH_SIZE, Panels, copula_batch_size
from stoker.runs.files import read_json, write_text
from stoker.runs.folder import RunFolder
from stoker.runs.model_folder import MANIFEST, WEIGHTS, ModelFolder

_FORECASTS = "forecasts.csv"
_MOST_REFITS = 300
_LR, _EPOCHS = 1e-3, 2


def settings(folder: ModelFolder, options: Backtesting) -> Config:
    """Those of a run that backtests this model, which a resume then does not need."""
    setup = read_setup(folder, Setup)
    shape = {
        name: getattr(setup, name)
        for name in ("horizon", "width", "layers", "copula", "covariates", "quantiles")
    }
    given = {name: getattr(options, name) for name in ("jumps", "encoding", "seed", "new_data")}
    form, sheet = options.format_for(setup)
    flags = {field.name: getattr(options, field.name) for field in dataclasses.fields(Walk)}
    walk = WalkOfModel(**flags, model=read_json(folder.path / MANIFEST)["files"][WEIGHTS])
    return Config(**shape, **given, **vars(form), sheet=sheet, init=folder.path, lr=_LR, backtest=walk)


class _Walker(nn.Module):
    """The forecaster that trains, and the weights of its earlier fits, which so are in every checkpoint."""

    earlier: torch.Tensor

    def __init__(self, forecaster: Forecaster, fits: int) -> None:
        super().__init__()
        self.forecaster, size = forecaster, len(parameters_to_vector(forecaster.parameters()))
        self.register_buffer("earlier", torch.zeros(fits - 1, size))

    def keep(self, number: int) -> None:
        self.earlier[number] = parameters_to_vector(self.forecaster.parameters()).detach()

    def fits(self) -> Iterator[Forecaster]:
        for weights in self.earlier:
            assert weights.any()
            vector_to_parameters(weights.clone(), (found := copy.deepcopy(self.forecaster)).parameters())
            yield found
        yield self.forecaster


def train(config: Config, walk: Walk, launch: Launch) -> Result:
    if (table := (run := RunFolder(launch.out)).path / _FORECASTS).exists() and not run.has_begun():
        raise InputError(f"A backtest would overwrite {table}. Choose another --out.")
    reader = Reader(config, launch.say, config.encoding, config.sheet, covariates=config.covariates)
    as_read = reader.read([launch.data])[0]
    inherited = Seen.inherited(config, launch, as_read)
    first = _first_row(as_read, walk, inherited)
    panel = without_jumps(without_stale(as_read, launch.say), config.jumps, first, launch.say, felt=False)
    starts, blocks = _refits(panel, first, walk)
    setup = starting.setup_of(config, launch, panel, starts[-1] + 1)
    history = History(panel, setup)
    known = [history.origins(max(start + 1 - RECENT_ROWS, 0), start + 1) for start in starts]
    if min(map(len, known)) < LEAST_ROWS:
        raise InputError(
            f"{panel.name} has {min(map(len, known))} origins to refit on before --since {walk.since}; "
            f"it takes {LEAST_ROWS}. Give a longer history or a later --since."
        )
    held = _portfolios(history, setup, walk, np.concatenate(blocks), config.seed)
    launch.say(f"{len(blocks):,} refits, from {panel.label(starts[0])} to {panel.label(starts[-1])}")
    model = _Walker(starting.first_model(config, launch, setup), len(blocks))
    seen = inherited | Seen(*[Period.of(as_read, starts[-1] + 1)] * 2)

    def finish(model: _Walker, folder: Path) -> Summary:
        write_setup(folder, "forecast", setup)
        seen.write_for_model(folder)
        walked = Walked.of(zip(model.fits(), blocks, strict=True), history, held)
        write_text(table, "".join(f"{line!s}\n" for line in written(walked.lines(), table)))
        summary = walked.summary(len(blocks))
        return dataclasses.replace(
            summary, remarks=[*summary.remarks, f"Each row's figures are in {_FORECASTS}."]
        )

    panels = Panels.of(history, setup, known[0], config.seed)
    refits = enumerate(zip(starts, known, strict=True))
    return launch.fit(
        model,
        [
            stage
            for at, (start, own) in refits
            for stage in _refit(panels, own, at, panel.label(start), config, walk)
        ],
        config,
        finish,
        starting.fingerprints(panel, setup),
        settings=starting.recorded(launch, setup),
        prepare=functools.partial(seen.write_for_run, inherited),
        keeps="forecaster",
    )


def _first_row(panel: Panel, walk: Walk, inherited: Seen) -> int:
    """The first whose return is forecast."""
    first, seen = panel.first_row_from(walk.since, "--since"), inherited.chosen.rows_in(panel)
    if first == len(panel.times):
        raise InputError(f"{panel.name} ends at {panel.label(-1)}, before --since {walk.since}.")
    if first < seen:
        later = f"Give --since {panel.label(seen)} or later" if seen < len(panel.times) else "Add later rows"
        raise InputError(
            f"The model's training and validation cover {panel.name} up to {panel.label(seen - 1)}, so a "
            f"backtest from {walk.since} would know its future. {later}, or train a model on earlier rows."
        )
    return first


def _refits(panel: Panel, first: int, walk: Walk) -> tuple[list[int], list[Rows]]:
    """The last row that each refit sees, and its origins. A spike's row is none: the next row mended it."""
    origins = np.arange(max(first - 1, 0), len(panel.times) - 1)
    if not len(origins := origins[~panel.in_hindsight(origins)]):
        raise InputError(f"{panel.name} has no return to test from {walk.since} on. Give an earlier --since.")
    starts, places = np.unique(origins - (origins - first + 1) % walk.refit_every, return_index=True)
    if len(starts) > _MOST_REFITS:
        raise InputError(
            f"That takes {len(starts):,} refits, and the limit is {_MOST_REFITS}. "
            "Give a larger --refit-every or a later --since."
        )
    return starts.clip(0).tolist(), np.split(origins, places[1:])


def _portfolios(history: History, setup: Setup, walk: Walk, origins: Rows, seed: int) -> dict[str, Portfolio]:
    """Empty for one asset with no position given, which is tested itself. A random one is half short."""
    positions = Positions.of(walk.weights, walk.holdings)
    own, assets = Portfolio.of(history, setup, positions), len(history.panel.assets)
    if np.isnan(own.outcomes(origins)[1]).all():
        raise InputError(
            f"{history.panel.name} has no return of the portfolio from {walk.since} on. "
            f"Give an earlier --since, or {positions.flag} of assets that have prices then."
        )
    ready, begun = history.ready[origins[0]], history.ready[: origins[0] + 1, own.columns].any(axis=0)
    if own.weights is not None and len(late := own.columns[(own.weights != 0) & ~begun]):
        raise InputError(
            f"{positions.flag}: {listing(history.panel.assets[at] for at in late)} cannot be forecast by "
            f"{walk.since}, for want of history. Give a later --since, or another portfolio."
        )
    if walk.portfolios and ready.sum() < 2:
        raise InputError("--portfolios needs two assets or more that can be forecast at --since.")
    found = {PORTFOLIO: own} if assets > 1 or positions.sizes() else {}
    for number in range(1, walk.portfolios + 1):
        weights = np.zeros(assets)
        weights[ready] = np.random.default_rng([seed, number]).normal(size=ready.sum())
        weights[ready] -= weights[ready].mean()
        found[f"random {number}"] = Portfolio(history, np.arange(assets), weights / np.abs(weights).sum())
    return found


def _refit(
    panels: Panels, origins: Rows, number: int, label: object, config: Config, walk: Walk
) -> Iterator[Stage]:
    """It takes a fixed number of steps on all recent rows, so none has to be held out."""

    def marginal_tasks(model: _Walker) -> dict[str, Task]:
        if number:
            model.keep(number - 1)
        return _of_walker(panels.marginal_tasks(origins, None, config.volatility_weight))

    def copula_tasks(model: _Walker) -> dict[str, Task]:
        return _of_walker(panels.copula_tasks(model.forecaster, origins, None))

    history, optim = panels.whole, Optim(lr=config.lr, weight_decay=0.1)
    # Frequent refits are short, or together they would overfit.
    epochs = walk.refit_epochs or _EPOCHS * min(walk.refit_every / Walk.refit_every, 1)
    steps = math.ceil(epochs * history.scorable(origins).sum() / BATCH_SIZE)
    yield Stage(f"marginals {label}", marginal_tasks, steps, BATCH_SIZE, optim, trains="forecaster.marginals")
    if len(history.panel.assets) * history.horizon > 1:
        batch_size = copula_batch_size(history)
        steps = min(math.ceil(epochs * len(origins) / batch_size), steps)
        yield Stage(f"copula {label}", copula_tasks, steps, batch_size, optim, trains="forecaster.copula")


def _of_walker(tasks: dict[str, Task]) -> dict[str, Task]:
    def within(loss: Any) -> Any:
        return lambda model, batch, step: loss(model.forecaster, batch, step)

    return {name: dataclasses.replace(task, loss=within(task.loss)) for name, task in tasks.items()}
