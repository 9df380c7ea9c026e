"""The two stages of `forecast`: each asset's own distributions, then the copula that joins them."""

import dataclasses
import functools
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from stoker.engine.public import Mean, Optim, Result, Select, Stage, Step, Task
from stoker.errors import listing
from stoker.kit.launch import Launch
from stoker.kit.stored import write_setup
from stoker.kit.summary import Summary
from stoker.recipes.forecast.config import Config, Predicting
from stoker.recipes.forecast.data.panel import without_jumps, without_stale
from stoker.recipes.forecast.data.prepare import History, Rows, Splits, split_origins, split_rows, thinned
from stoker.recipes.forecast.data.reading import Reader
from stoker.recipes.forecast.data.seen import Period, Seen
from stoker.recipes.forecast.evaluation import assessment, pictures
from stoker.recipes.forecast.model import output_lines
from stoker.recipes.forecast.model.forecasts import forecasts_at, marginals_at
from stoker.recipes.forecast.model.network import LEVELS, Forecaster, constant
from stoker.recipes.forecast.model.student_t import log_density
from stoker.recipes.forecast.predict import Setup
from stoker.report.pictures import Chart, Pictures

_BATCH_SIZE, _EPOCHS, _MIN_STEPS, _MAX_STEPS = 512, 5, 200, 4000
_COPULA_STEPS = 400
_NO_MARKET_FRACTION = 0.1
_MAX_FANS = 4
_MAX_VAL_WINDOWS, _MAX_COPULA_VALUES = 40_000, 2_000_000
# What scoring takes on two cores, to leave time for under a budget.
_SECONDS_PER_FIT, _SECONDS_PER_ORIGIN, _SECONDS_PER_TARGET = 0.06, 0.012, 1e-4


def train(config: Config, launch: Launch) -> Result:
    # A run of format 1 keeps its rows: the newer checks, and what --init has seen, do not apply to it.
    current, paths = launch.began_in_format > 1, config.split_paths(launch.data)
    reader = Reader(config, launch.say, config.encoding, config.sheet, asks=current)
    as_read, starts = reader.read(list(paths.values()))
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
    _describe_data(history, splits, launch)
    torch.manual_seed(config.seed)
    model = Forecaster(config.horizon, config.width, config.layers, config.copula)
    if parent := launch.parent(config):
        parent.load_into(model, "--horizon, --width and --layers")
    seen = inherited | Seen(*(Period.of(as_read, rows[name].stop) for name in ("train", "val")))
    shape = (config.horizon, config.width, config.layers, config.copula)
    until = str(panel.label(rows["val"].stop - 1)) if panel.dated else None
    setup = Setup(*shape, market, until, config.only_format(), config.sheet, panel.step_seconds)
    final = "test" if "test" in splits else "val"

    def finish(model: Forecaster, folder: Path) -> Summary:
        write_setup(folder, "forecast", setup)
        seen.write_for_model(folder)
        summary = assessment.report(model, history, splits[final], final)
        fans = _last_fans(model, history, splits[final][-1:])
        charts = [*pictures.calibration(**summary.details["calibration"]), *fans]
        return dataclasses.replace(summary, pictures=Pictures(charts))

    stages = [_marginal_stage(history, splits, config)]
    if len(panel.assets) * config.horizon > 1:  # a single value needs no copula
        stages.append(_copula_stage(history, splits, config))
    return launch.fit(
        model,
        stages,
        config,
        finish,
        {"returns": panel.fingerprint},
        closing_seconds=_closing_seconds(history, splits[final]),
        prepare=functools.partial(seen.write_for_run, inherited) if current else None,
    )


def _describe_data(history: History, splits: Splits, launch: Launch) -> None:
    panel = history.panel
    spans = (
        f"{len(rows):,} {name} ({panel.label(rows[0])} to {panel.label(rows[-1])})"
        for name, rows in splits.items()
    )
    launch.say(f"Assets: {listing(panel.assets)}. Origins: {', '.join(spans)}")
    if short := [panel.assets[at] for at in np.flatnonzero(~history.ready.any(axis=0))]:
        launch.say(f"{listing(short)}: too few price moves for a forecast")


def _last_fans(model: Forecaster, history: History, origin: Rows) -> list[Chart]:
    panel, forecasts = history.panel, forecasts_at(model, history, origin)
    columns = np.flatnonzero(forecasts.ready[0])[:_MAX_FANS]
    assets, future = [panel.assets[column] for column in columns], history.all_targets(origin)[0, columns]
    forecasts = dataclasses.replace(forecasts, ready=np.isin(np.arange(len(panel.assets)), columns)[None])
    found = list(output_lines.of_assets(forecasts, 0, assets, Predicting()))
    shown = zip(assets, future, strict=True)
    return [pictures.fan(found, asset, panel.label(origin[0]), returns) for asset, returns in shown]


def _closing_seconds(history: History, origins: Rows) -> float:
    assets, count = len(history.panel.assets), len(assessment.scored_origins(history, origins))
    return assets * _SECONDS_PER_FIT + count * (
        _SECONDS_PER_ORIGIN + assets * history.horizon * _SECONDS_PER_TARGET
    )


def _marginal_stage(history: History, splits: Splits, config: Config) -> Stage:
    def windows(origins: Rows) -> TensorDataset:
        indices, assets = np.nonzero(history.scorable(origins))
        return TensorDataset(torch.from_numpy(origins[indices]), torch.from_numpy(assets))

    def loss(model: Forecaster, batch: list[Tensor], step: Step) -> Mean:
        rows, assets = batch
        # Some windows are shown without their market, so that the model can also forecast a lone asset.
        alone = torch.rand(len(rows), device=rows.device) < _NO_MARKET_FRACTION * model.marginals.training
        inputs, unit, future = history.windows(rows, assets, alone)
        found, targets = model.marginals(*inputs), future / unit
        known, targets = ~targets.isnan(), targets.nan_to_num()
        nll = -(log_density(targets, found.mu, found.scale, found.nu) * known).sum()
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
        return Mean(nll + pinball.sum() + config.volatility_weight * volatility, count)

    def place(index: int) -> str:
        row, asset = map(int, rows[index])
        return f"{history.panel.name}, {history.panel.assets[asset]} after {history.panel.label(row)}"

    rows = windows(splits["train"])
    held_out = windows(thinned(splits["val"], _MAX_VAL_WINDOWS // len(history.panel.assets)))
    task = Task(rows, loss, held_out, place=place)
    batch_size = config.batch_size or _BATCH_SIZE
    # Also the most under a budget, as more would only overfit.
    steps = config.stage_steps(min(_EPOCHS * len(rows) / batch_size, _MAX_STEPS), _MIN_STEPS)
    return Stage(
        "marginals",
        task,
        steps,
        batch_size,
        Optim(lr=config.lr, weight_decay=0.1),
        trains="marginals",
        select=Select("nll", patience=6),
        eval_every=steps and math.ceil(steps / 10),
        share=3,
    )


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


def _copula_task(model: Forecaster, history: History, splits: Splits) -> Task:
    def transforms(origins: Rows) -> TensorDataset:
        student, _, hidden = marginals_at(model, history, origins)
        z = student.normal_scores(history.all_targets(origins)).astype(np.float32)
        others = (history.components[origins], history.ready[origins], z)
        return TensorDataset(hidden, *map(torch.from_numpy, others))

    panel = history.panel
    most = _MAX_COPULA_VALUES // (len(panel.assets) * max(history.horizon, 10))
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
        config.stage_steps(_COPULA_STEPS),
        int(np.clip(12_800 // (len(history.panel.assets) * config.horizon), 4, 64)),
        Optim(lr="auto" if config.lr == "auto" else 2 * config.lr, weight_decay=0.1),
        trains="copula",
        select=Select("loss", patience=6, from_start=True),
        eval_every=None if config.steps else _COPULA_STEPS // 10,
    )
