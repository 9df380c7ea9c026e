"""The two stages of `forecast`: each asset's own distributions, then the copula that joins them."""

import dataclasses
import functools
import math
from pathlib import Path

import numpy as np

from stoker.engine.public import Optim, Result, Select, Stage
from stoker.errors import InputError, listing
from stoker.kit.launch import Launch
from stoker.kit.stored import write_setup
from stoker.kit.summary import Summary
from stoker.recipes.forecast import backtest, starting
from stoker.recipes.forecast.config import Config, Predicting
from stoker.recipes.forecast.data.conformal import MEMORY
from stoker.recipes.forecast.data.extras import BAR_MEASURES
from stoker.recipes.forecast.data.panel import without_jumps, without_stale
from stoker.recipes.forecast.data.prepare import History, Rows, Splits, split_origins, split_rows
from stoker.recipes.forecast.data.reading import Reader
from stoker.recipes.forecast.data.seen import Period, Seen
from stoker.recipes.forecast.evaluation import assessment, pictures
from stoker.recipes.forecast.model.calibration import Record
from stoker.recipes.forecast.model.forecasts import forecasts_at
from stoker.recipes.forecast.model.network import Forecaster
from stoker.recipes.forecast.model.output_lines import Origin
from stoker.recipes.forecast.model.stages import BATCH_SIZE, Panels, copula_batch_size
from stoker.report.pictures import Chart, Pictures

_EPOCHS, _MIN_STEPS, _MAX_STEPS = 5, 200, 4000
_COPULA_STEPS = 400
_MAX_FANS = 4
# What scoring takes on two cores, to leave time for under a budget.
_SECONDS_PER_FIT, _SECONDS_PER_ORIGIN, _SECONDS_PER_TARGET, _SECONDS_PER_CALIBRATED = 0.06, 0.012, 1e-4, 5e-5


def train(config: Config, launch: Launch) -> Result:
    if config.backtest is not None:
        return backtest.train(config, config.backtest, launch)
    # A run of format 1 keeps its rows: the newer checks, and what --init has seen, do not apply to it.
    current, paths = launch.began_in_format > 1, config.split_paths(launch.data)
    reader = Reader(config, launch.say, config.encoding, config.sheet, current, config.covariates)
    as_read, starts = reader.read(list(paths.values()))
    inherited = Seen.inherited(config, launch, as_read) if current else Seen()
    rows = split_rows(as_read, config, dict(zip(paths, starts, strict=True)), inherited)
    panel = as_read
    if current:
        panel = without_stale(panel, launch.say)
        panel = without_jumps(panel, config.jumps, rows["val"].start, launch.say, felt=False)
    setup = starting.setup_of(config, launch, panel, rows["val"].stop, rows["train"].stop)
    history = History(panel, setup)
    splits = split_origins(history, rows)
    if rows["val"].start > rows["train"].stop or ("test" in rows and rows["test"].start > rows["val"].stop):
        launch.say("Rows that the model of --init has seen are left out of validation and test")
    _describe_data(history, splits, launch)
    seen = inherited | Seen(*(Period.of(as_read, rows[name].stop) for name in ("train", "val")))
    final = "test" if "test" in splits else "val"

    def finish(model: Forecaster, folder: Path) -> Summary:
        write_setup(folder, "forecast", setup)
        seen.write_for_model(folder)
        summary = assessment.report(model, history, splits[final], final)
        fans = _last_fans(model, history, splits[final][-1:])
        charts = [*pictures.calibration(**summary.details["calibration"]), *fans]
        return dataclasses.replace(summary, pictures=Pictures(charts))

    panels = Panels.of(history, setup, splits["train"], config.seed)
    stages = [] if config.freeze_marginals else [_marginal_stage(panels, splits, config)]
    if len(panel.assets) * config.horizon > 1:  # a single value needs no copula
        stages.append(_copula_stage(panels, splits, config))
    if not stages:
        raise InputError("One step of one asset has no copula to train. Leave out --freeze-marginals.")
    return launch.fit(
        starting.first_model(config, launch, setup),
        stages,
        config,
        finish,
        starting.fingerprints(panel, setup),
        closing_seconds=_closing_seconds(history, splits[final]),
        settings=starting.recorded(launch, setup),
        prepare=functools.partial(seen.write_for_run, inherited) if current else None,
    )


def _describe_data(history: History, splits: Splits, launch: Launch) -> None:
    panel = history.panel
    spans = (
        f"{len(rows):,} {name} ({panel.label(rows[0])} to {panel.label(rows[-1])})"
        for name, rows in splits.items()
    )
    launch.say(f"Assets: {listing(panel.assets)}. Origins: {', '.join(spans)}")
    if (
        panel.extras is not None
        and (barred := np.flatnonzero(~np.isnan(panel.extras[..., :BAR_MEASURES]).all((0, 2)))).size
    ):
        launch.say(f"With ranges or volumes: {listing(panel.assets[at] for at in barred)}")
    if short := [panel.assets[at] for at in np.flatnonzero(~history.ready.any(axis=0))]:
        launch.say(f"{listing(short)}: too few price moves for a forecast")


def _last_fans(model: Forecaster, history: History, origin: Rows) -> list[Chart]:
    panel, forecasts = history.panel, forecasts_at(model, history, origin)
    columns = np.flatnonzero(forecasts.ready[0])[:_MAX_FANS]
    assets, future = [panel.assets[column] for column in columns], history.all_targets(origin)[0, columns]
    forecasts = dataclasses.replace(forecasts, ready=np.isin(np.arange(len(panel.assets)), columns)[None])
    stretch = Record.of(model, history, origin).of_assets()[0, columns] if model.skewed else None
    found = list(Origin(forecasts, 0, Predicting(), model.skewed).of_assets(assets, stretch))
    shown = zip(assets, future, strict=True)
    return [pictures.fan(found, asset, panel.label(origin[0]), returns) for asset, returns in shown]


def _closing_seconds(history: History, origins: Rows) -> float:
    assets, count = len(history.panel.assets), len(assessment.scored_origins(history, origins))
    return assets * (_SECONDS_PER_FIT + (MEMORY + len(origins)) * _SECONDS_PER_CALIBRATED) + count * (
        _SECONDS_PER_ORIGIN + assets * history.horizon * _SECONDS_PER_TARGET
    )


def _marginal_stage(panels: Panels, splits: Splits, config: Config) -> Stage:
    tasks = panels.marginal_tasks(splits["train"], splits["val"], config.volatility_weight)
    batch_size = config.batch_size or BATCH_SIZE
    # Also the most under a budget, as more would only overfit.
    steps = config.stage_steps(min(_EPOCHS * len(tasks[""].rows) / batch_size, _MAX_STEPS), _MIN_STEPS)
    return Stage(
        "marginals",
        tasks,
        steps,
        batch_size,
        Optim(lr=config.lr, weight_decay=0.1),
        trains="marginals",
        select=Select("nll", patience=6),
        eval_every=steps and math.ceil(steps / 10),
        share=3,
    )


def _copula_stage(panels: Panels, splits: Splits, config: Config) -> Stage:
    return Stage(
        "copula",
        functools.partial(panels.copula_tasks, origins=splits["train"], held_out=splits["val"]),
        config.stage_steps(_COPULA_STEPS),
        copula_batch_size(panels.whole),
        Optim(lr="auto" if config.lr == "auto" else 2 * config.lr, weight_decay=0.1),
        trains="copula",
        select=Select("loss", patience=6, from_start=True),
        eval_every=None if config.steps else _COPULA_STEPS // 10,
    )
