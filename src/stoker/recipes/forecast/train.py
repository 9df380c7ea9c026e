"""The two stages of `forecast`: each asset's own distributions, then the copula that joins them."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from stoker.engine.public import Mean, Optim, Recipe, Result, Select, Stage, Task
from stoker.errors import InputError, listing
from stoker.kit.launch import Launch
from stoker.kit.stored import write_setup
from stoker.recipes.forecast.config import Config, Predicting
from stoker.recipes.forecast.data.panel import without_jumps, without_stale
from stoker.recipes.forecast.data.prepare import History, Rows, Splits, split_origins, split_rows, thinned
from stoker.recipes.forecast.data.reading import Reader
from stoker.recipes.forecast.data.seen import Period, Seen
from stoker.recipes.forecast.evaluation import assessment, pictures
from stoker.recipes.forecast.model import lines
from stoker.recipes.forecast.model.network import LEVELS, Forecaster, constant
from stoker.recipes.forecast.model.outlook import marginals_at, outlook_at
from stoker.recipes.forecast.model.student import log_density
from stoker.recipes.forecast.predict import Setup
from stoker.report.pictures import Chart, Pictures

_BATCH_SIZE, _EPOCHS, _LEAST_STEPS, _MOST_STEPS = 512, 5, 200, 4000
_COPULA_STEPS = 400
_ALONE_SHARE = 0.1
_MOST_FANS = 4
_MOST_VAL_WINDOWS, _MOST_COPULA_VALUES = 40_000, 2_000_000
# What scoring takes on two cores, to leave time for under a budget.
_SECONDS_A_FIT, _SECONDS_AN_ORIGIN, _SECONDS_A_TARGET = 0.06, 0.012, 1e-4


def train(config: Config, launch: Launch) -> Result:
    # A run of format 1 goes on with the rows that it began with: unquestioned, and whatever --init had seen.
    current, paths = launch.began_in_format > 1, config.split_paths(launch.data)
    reader = Reader(config, launch.say, config.encoding, config.sheet, asks=current)
    as_read, starts = reader.read(list(paths.values()))
    stored = launch.first_weights(config)
    inherited = Seen.inherited(config, launch, as_read) if current else Seen()
    rows = split_rows(as_read, config, dict(zip(paths, starts, strict=True)), inherited)
    panel = as_read
    if current:
        panel = without_stale(panel, launch.say)
        panel = without_jumps(panel, config.jumps, rows["val"].start, launch.say, felt=False)
    history = History(panel, config.horizon)
    splits = split_origins(history, rows)
    if not (market := history.has_market(splits["train"])):
        history = History(panel, config.horizon, market=False)
    if rows["val"].start > rows["train"].stop or ("test" in rows and rows["test"].start > rows["val"].stop):
        launch.say("Rows that the model of --init has seen are left out of validation and test")
    _tell(history, splits, launch)
    torch.manual_seed(config.seed)
    model = Forecaster(config.horizon, config.width, config.layers, config.copula)
    if stored is not None:
        if {k: v.shape for k, v in stored.items()} != {k: v.shape for k, v in model.state_dict().items()}:
            raise InputError(f"{config.init} is no forecast model of this --horizon, --width and --layers.")
        model.load_state_dict(stored)
    seen = inherited | Seen(*(Period.of(as_read, rows[name].stop) for name in ("train", "val")))
    shape = (config.horizon, config.width, config.layers, config.copula)
    until = str(panel.label(rows["val"].stop - 1)) if panel.dated else None
    setup = Setup(*shape, market, until, config.only_format(), config.sheet, panel.step_seconds)
    final = "test" if "test" in splits else "val"
    if (budget := launch.budget(config, closing_rows=0)) and budget.seconds:
        closing = min(_closing_seconds(history, splits[final]), budget.seconds / 2)
        budget = dataclasses.replace(budget, spent=budget.spent + closing)

    def finish(model: Forecaster, folder: Path) -> dict[str, Any]:
        write_setup(folder, "forecast", setup)
        seen.write_for_model(folder)
        summary = assessment.report(model, history, splits[final], final)
        fans = _last_fans(model, history, splits[final][-1:])
        return summary | {"pictures": Pictures([*pictures.calibration(**summary["calibration"]), *fans])}

    stages = [_marginal_stage(history, splits, config)]
    if len(panel.assets) * config.horizon > 1:  # one value depends on nothing
        stages.append(_copula_stage(history, splits, config))
    record = functools.partial(seen.write_for_run, inherited) if current else None
    recipe = Recipe("forecast", data={"returns": panel.fingerprint}, finish=finish, prepare=record)
    return launch.fit(recipe, model, stages, config, budget)


def _tell(history: History, splits: Splits, launch: Launch) -> None:
    panel = history.panel
    spans = (
        f"{len(rows):,} {name} ({panel.label(rows[0])} to {panel.label(rows[-1])})"
        for name, rows in splits.items()
    )
    launch.say(f"Assets: {listing(panel.assets)}. Origins: {', '.join(spans)}")
    if short := [panel.assets[at] for at in np.flatnonzero(~history.ready.any(axis=0))]:
        launch.say(f"{listing(short)}: too few price moves for a forecast")


def _last_fans(model: Forecaster, history: History, origin: Rows) -> list[Chart]:
    panel, outlook = history.panel, outlook_at(model, history, origin)
    columns = np.flatnonzero(outlook.ready[0])[:_MOST_FANS]
    assets, followed = [panel.assets[column] for column in columns], history.all_targets(origin)[0, columns]
    outlook = dataclasses.replace(outlook, ready=np.isin(np.arange(len(panel.assets)), columns)[None])
    found = list(lines.of_assets(outlook, 0, assets, Predicting()))
    shown = zip(assets, followed, strict=True)
    return [pictures.fan(found, asset, panel.label(origin[0]), returns) for asset, returns in shown]


def _closing_seconds(history: History, origins: Rows) -> float:
    assets, count = len(history.panel.assets), len(assessment.scored_origins(history, origins))
    return assets * _SECONDS_A_FIT + count * (
        _SECONDS_AN_ORIGIN + assets * history.horizon * _SECONDS_A_TARGET
    )


def _marginal_stage(history: History, splits: Splits, config: Config) -> Stage:
    def windows(origins: Rows) -> TensorDataset:
        places, assets = np.nonzero(history.scorable(origins))
        return TensorDataset(torch.from_numpy(origins[places]), torch.from_numpy(assets))

    def score(model: Forecaster, batch: list[Tensor]) -> dict[str, Mean]:
        rows, assets = batch
        # Some windows are shown without their market, so that the model can also forecast a lone asset.
        alone = torch.rand(len(rows), device=rows.device) < _ALONE_SHARE * model.marginals.training
        inputs, unit, followed = history.windows(rows, assets, alone)
        found, targets = model.marginals(*inputs), followed / unit
        known, targets = ~targets.isnan(), targets.nan_to_num()
        nll = -(log_density(targets, found.mu, found.scale, found.nu) * known).sum()
        misses = targets[..., None] - found.quantiles
        pinball = (misses * (constant(LEVELS, misses) - (misses < 0).float())).mean(-1) * known
        counts = known.sum(1)
        realised = (targets.square().sum(1) / counts + 0.01).log() / 2
        volatility = ((found.log_volatility - realised).square() * counts).sum()
        return {
            "loss": Mean(nll + pinball.sum() + config.volatility_weight * volatility, counts.sum()),
            "nll": Mean(nll + (unit.log() * known).sum(), counts.sum()),
            "pinball": Mean((pinball * unit).sum(), counts.sum()),
        }

    def place(index: int) -> str:
        row, asset = map(int, rows[index])
        return f"{history.panel.name}, {history.panel.assets[asset]} after {history.panel.label(row)}"

    rows = windows(splits["train"])
    held_out = windows(thinned(splits["val"], _MOST_VAL_WINDOWS // len(history.panel.assets)))
    task = Task(rows, lambda model, batch: score(model, batch)["loss"], held_out, score=score, place=place)
    # Under a budget, a limit: more would only fit the noise.
    steps = int(np.clip(math.ceil(_EPOCHS * len(rows) / _BATCH_SIZE), _LEAST_STEPS, _MOST_STEPS))
    return Stage(
        "marginals",
        task,
        None if config.steps else steps,
        _BATCH_SIZE,
        Optim(lr=config.lr, weight_decay=0.1),
        trains="marginals",
        select=Select("nll", patience=6),
        eval_every=None if config.steps else math.ceil(steps / 10),
        share=3,
    )


def copula_loss(model: Forecaster, batch: list[Tensor]) -> Mean:
    """Minus the log density for each value, of the whole path and of its first step in equal parts.

    One chi-square serves a whole path, and a fit to that alone gives a single day's tails too little weight.
    """
    hidden, components, present, scores = batch
    with torch.autocast(scores.device.type, enabled=False):
        copula, known, scores = (
            model.copula(hidden, components, present),
            ~scores.isnan(),
            scores.nan_to_num(),
        )
        first = copula.part(slice(None), steps=1).log_density(scores[..., :1], known[..., :1])
        whole = copula.log_density(scores, known)
    return Mean(-(whole + model.horizon * first).sum() / 2, known.sum())


def _copula_task(model: Forecaster, history: History, splits: Splits) -> Task:
    def transforms(origins: Rows) -> TensorDataset:
        student, _, hidden = marginals_at(model, history, origins)
        scores = student.normal_scores(history.all_targets(origins)).astype(np.float32)
        others = (history.components[origins], history.ready[origins], scores)
        return TensorDataset(hidden, *map(torch.from_numpy, others))

    panel = history.panel
    most = _MOST_COPULA_VALUES // (len(panel.assets) * max(history.horizon, 10))
    trained, held_out = thinned(splits["train"], most), thinned(splits["val"], most // 4)
    return Task(
        transforms(trained),
        copula_loss,
        transforms(held_out),
        place=lambda index: f"{panel.name}, after {panel.label(trained[index])}",
    )


def _copula_stage(history: History, splits: Splits, config: Config) -> Stage:
    return Stage(
        "copula",
        functools.partial(_copula_task, history=history, splits=splits),
        None if config.steps else _COPULA_STEPS,
        int(np.clip(12_800 // (len(history.panel.assets) * config.horizon), 4, 64)),
        Optim(lr=2 * config.lr, weight_decay=0.1),
        trains="copula",
        select=Select("loss", patience=6, from_start=True),
        eval_every=None if config.steps else _COPULA_STEPS // 10,
    )
