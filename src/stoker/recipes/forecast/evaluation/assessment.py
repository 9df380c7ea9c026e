"""Scoring one model beside its baselines."""

import math
from typing import Any

import numpy as np

from stoker.kit.summary import ScoredOn, Summary, Verdict
from stoker.recipes.forecast.data.conformal import LEVELS
from stoker.recipes.forecast.data.features import Flags, Floats
from stoker.recipes.forecast.data.prepare import History, Rows, thinned
from stoker.recipes.forecast.evaluation import baselines, metrics, outlooks
from stoker.recipes.forecast.evaluation.outlooks import MODEL, UNCALIBRATED, Outlook, Row
from stoker.recipes.forecast.model import portfolios
from stoker.recipes.forecast.model.calibration import Record
from stoker.recipes.forecast.model.forecasts import Forecasts, forecasts_at
from stoker.recipes.forecast.model.network import Forecaster
from stoker.recipes.forecast.model.risk import Risk, Sampler

MOST_TARGETS = 400_000
_PATHS = 250
_CLOSE_CALL_PATHS = 2048  # enough for one quantile of an equal-weight portfolio within 1%
_HORIZON_LEVEL = 0.05
_COVERAGES = (0.5, 0.8, 0.9, 0.98)
_PIT_BINS = 20
_HEAD = "quantile head"


def scored_origins(history: History, origins: Rows) -> Rows:
    return thinned(origins, max(MOST_TARGETS // (len(history.panel.assets) * history.horizon), 50))


def report(model: Forecaster, history: History, every_origin: Rows, split: str) -> Summary:
    origins = scored_origins(history, every_origin)
    targets = history.all_targets(origins)  # [origin, asset, step]
    own = forecasts_at(model, history, origins)
    known, ewma = ~np.isnan(targets), baselines.ewma(history, origins)
    filters = {baselines.EWMA: ewma, baselines.GJR: baselines.gjr(history, origins, ewma)}
    references = {name: fitted.forecasts(history, origins) for name, fitted in filters.items()}
    record = Record.of(model, history, origins) if model.skewed else None
    stretch = record.of_assets() if record else None
    found = {MODEL: Outlook.of(own.marginals, targets, stretch)}
    found |= {UNCALIBRATED: Outlook.of(own.marginals, targets, density=False)} if record else {}
    found |= {_HEAD: _of_head(own, targets, found[MODEL].first)}
    found |= {name: Outlook.of(forecasts.marginals, targets) for name, forecasts in references.items()}
    scores = {name: outlooks.means(one.losses, known) for name, one in found.items()}
    joint, portfolio = {MODEL: own, **references}, dict[str, Row]()
    if len(history.panel.assets) * history.horizon > 1:
        joint["independent"] = own.independent()
    weights, followed = history.portfolio(origins, None)
    for name, forecasts in joint.items():
        calibrated = record.of_portfolio(None) if record and name == MODEL else None
        risk, of_portfolio = calibrated or (portfolios.next_returns(forecasts, weights), None)
        energy, horizon = _by_paths(forecasts, targets, stretch if calibrated else None, of_portfolio)
        scores.setdefault(name, {})["energy"] = energy
        portfolio[name] = outlooks.of_series(followed, risk.stretched(of_portfolio)) | horizon
        portfolio |= {UNCALIBRATED: outlooks.of_series(followed, risk)} if calibrated else {}
    for row in portfolio.values() if len(origins) < len(every_origin) else ():
        row.pop("christoffersen_p", None)  # it is a test of consecutive rows
    counts, overlap = known.sum(axis=(1, 2)), math.ceil(history.horizon * len(origins) / len(every_origin))
    gains = {
        f"{key} against {name}": outlooks.gain(
            found[MODEL].losses[key], found[name].losses[key], counts, overlap
        )
        for name in references
        for key in found[name].losses
    }
    panel, pit = history.panel, own.marginals.cdf(targets)
    span = f"The origins run from {panel.label(origins[0])} to {panel.label(origins[-1])}"
    sampled = f"; {len(origins):,} of the {len(every_origin):,} are scored, evenly spaced"
    calibration = {
        "pit_counts": np.histogram(pit[known], _PIT_BINS, (0, 1))[0].tolist(),
        "coverage": {str(w): _fraction_by_step(np.abs(pit - 0.5) <= w / 2, known) for w in _COVERAGES},
    }
    return Summary(
        scores[MODEL],
        ScoredOn(split, int(known.sum()), "returns", {"origins": len(origins)}),
        variants={name: scores[name] for name in scores if name != MODEL and name not in references},
        baselines={name: scores[name] for name in references},
        tables={
            "step 1": {name: outlooks.of_assets(targets[..., 0], one.first) for name, one in found.items()},
            "equal-weight portfolio": portfolio,
            "gain (Diebold-Mariano)": gains,
        },
        verdict=_verdict(gains),
        remarks=[
            span + sampled * (len(origins) < len(every_origin)) + ".",
            "The model forecasts the size of returns. It has no skill in their direction.",
            outlooks.UNITS,
        ],
        details={"calibration": calibration},
    )


def _of_head(forecasts: Forecasts, targets: Floats, first: Risk) -> Outlook:
    """It has no shortfall of its own, and no table shows one."""
    learnt = forecasts.quantiles
    assert learnt is not None
    losses = outlooks.pinball_losses(targets, lambda step: learnt[:, :, step])
    return Outlook(Risk(LEVELS, learnt[:, :, 0], np.full_like(first.tail_means, np.nan)), losses)


def _fraction_by_step(flags: Any, known: Any) -> list[float]:
    return ((flags & known).sum(axis=(0, 1)) / np.maximum(known.sum(axis=(0, 1)), 1)).tolist()


def _by_paths(
    forecasts: Forecasts, targets: Floats, of_assets: Floats | None, of_portfolio: Floats | None
) -> tuple[float, Row]:
    """The energy score, and how often the assets that have all targets breach together over the horizon.

    The last two arguments are the stretches of calibration.
    """
    energies, breaches = [], []
    for origin, ready in enumerate(forecasts.ready):
        values, stretch = targets[origin, ready], None if of_assets is None else of_assets[origin, ready]
        known, paths = ~np.isnan(values), forecasts.paths(origin, _PATHS, 0, stretch)
        energies.append(metrics.energy_score(values[known], paths[known]))
        if (held := known.all(axis=1)).any():
            sampler = forecasts.sampler(origin, (_HORIZON_LEVEL, 0.5), _CLOSE_CALL_PATHS)
            stretch = None if of_portfolio is None else of_portfolio[origin]
            breaches.append(_is_breach(sampler, held, values, paths, stretch))
    return float(np.mean(energies)), {"horizon_5%_rate": float(np.mean(breaches))} if breaches else {}


def _is_breach(sampler: Sampler, held: Flags, values: Floats, paths: Floats, stretch: Floats | None) -> bool:
    """Whether the sum of the `held` assets' [asset, step] values is below its quantile at the first level.

    The [asset, step, sample] paths decide most origins. Only a close call needs the precise quantile.
    """
    total, level = values[held].sum(), sampler.levels[0]
    if (paths[held].sum(axis=(0, 1)) < total).mean() > 3 * level:
        return False
    return bool(total < sampler.total(held.astype(float)).stretched(stretch).quantiles[0])


def _verdict(gains: dict[str, Row]) -> Verdict:
    def judged(key: str, baseline: str) -> str:
        return f"{outlooks.judged(gains[f'{key} against {baseline}'])} {baseline}"

    sentences = (
        f"In {key.upper()}, the model {judged(key, baselines.GJR)} and {judged(key, baselines.EWMA)}."
        for key in ("nll", "crps")
    )
    return Verdict(" ".join(sentences))
