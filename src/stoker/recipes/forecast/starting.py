"""What a run or a backtest starts from: its kind of model, and its first weights."""

from typing import Any

import numpy as np
import torch

from stoker.errors import InputError, listing
from stoker.kit.launch import Launch
from stoker.kit.stored import read_setup
from stoker.recipes.forecast.config import Config, Setup
from stoker.recipes.forecast.data.features import LEAST_MARKET
from stoker.recipes.forecast.data.panel import Panel
from stoker.recipes.forecast.model.network import Forecaster
from stoker.runs.folder import RunFolder

_OPTIONAL = ("marginals.skew.", "marginals.bar_rule.", "marginals.covariate_rule.", "copula.asymmetry.")
"""Layers that add nothing at first, and that the model of --init may have or lack."""


def setup_of(config: Config, launch: Launch, panel: Panel, seen: int, trained: int | None = None) -> Setup:
    """For a model that is trained on the first `trained` rows, and sees the first `seen`."""
    folder, counts = RunFolder(launch.out), (~np.isnan(panel.returns[1:trained])).sum(axis=1)
    # A run of an earlier version goes on with its symmetric model.
    kind = {
        "skewed": not folder.has_begun(),
        "market": bool(np.sum(counts >= LEAST_MARKET) > 0.1 * len(counts)),
    }
    if folder.has_begun():
        kind |= {name: value for name, value in folder.require_record()["config"].items() if name in kind}
    elif (config.freeze_marginals or config.backtest) and (parent := launch.parent(config)):
        theirs = read_setup(parent.require_model(), Setup)
        panel.require_step(theirs.step_seconds)
        if theirs.covariates != config.covariates:
            names = listing(theirs.covariates) or "none"
            raise InputError(f"--freeze-marginals needs the --covariates of {parent.path}: {names}.")
        kind = {name: getattr(theirs, name) for name in kind}
    return Setup(
        *(config.horizon, config.width, config.layers, config.copula),
        market=kind["market"],
        seen_until=str(panel.label(seen - 1)) if panel.dated else None,
        format=config.only_format(),
        sheet=config.sheet,
        step_seconds=panel.step_seconds,
        skewed=kind["skewed"],
        covariates=config.covariates,
        quantiles=config.quantiles,
    )


def recorded(launch: Launch, setup: Setup) -> dict[str, Any]:
    """The settings from which a resume gets its kind of model. A run of an earlier version has none."""
    folder = RunFolder(launch.out)
    is_earlier = folder.has_begun() and "skewed" not in folder.require_record()["config"]
    return {} if is_earlier else {"skewed": setup.skewed, "market": setup.market}


def fingerprints(panel: Panel, setup: Setup) -> dict[str, str]:
    extras = (
        {"bars and covariates": panel.extras_fingerprint} if setup.skewed and panel.extras is not None else {}
    )
    return {"returns": panel.fingerprint, **extras}


def first_model(config: Config, launch: Launch, setup: Setup) -> Forecaster:
    torch.manual_seed(config.seed)
    model = Forecaster(setup)
    if (parent := launch.parent(config)) is None:
        return model
    weights, own = parent.weights(), model.state_dict()
    shapes = [{k: v.shape for k, v in one.items() if not k.startswith(_OPTIONAL)} for one in (weights, own)]
    if shapes[0] != shapes[1]:
        raise InputError(f"{parent.path} is no forecast model of this --horizon, --width and --layers.")
    folder, afresh = parent.model(), ["copula."] * config.freeze_marginals
    if folder is None or read_setup(folder, Setup).covariates != setup.covariates:
        afresh.append("marginals.covariate_rule.")
    model.load_state_dict(
        own | {k: v for k, v in weights.items() if k in own and not k.startswith(tuple(afresh))}
    )
    return model
