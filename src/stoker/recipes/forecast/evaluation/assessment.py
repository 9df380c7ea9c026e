"""Scoring a model beside its baselines."""

import math
from typing import Any

import numpy as np

from stoker.kit.summary import ScoredOn, Summary, Verdict, relation
from stoker.recipes.forecast.data.features import Flags, Floats
from stoker.recipes.forecast.data.prepare import History, Rows, thinned
from stoker.recipes.forecast.evaluation import baselines, metrics
from stoker.recipes.forecast.model.forecasts import Forecasts, forecasts_at
from stoker.recipes.forecast.model.network import LEVELS, Forecaster
from stoker.recipes.forecast.model.risk import Sampler

MOST_TARGETS = 400_000
_PATHS, _FIRST_STEPS = 250, 2000
_CLOSE_CALL_PATHS = 4096  # enough for one quantile of an equal-weight portfolio within 1%
_COVERAGES = (0.5, 0.8, 0.9, 0.98)
_PIT_BINS = 20


def scored_origins(history: History, origins: Rows) -> Rows:
    return thinned(origins, max(MOST_TARGETS // (len(history.panel.assets) * history.horizon), 50))


def report(model: Forecaster, history: History, every_origin: Rows, split: str) -> Summary:
    origins = scored_origins(history, every_origin)
    targets = history.all_targets(origins)  # [origin, asset, step]
    own, references = forecasts_at(model, history, origins), baselines.outlooks(history, origins)
    outlooks, known = {"model": own, **references}, ~np.isnan(targets)
    losses = {name: _losses(forecasts, targets) for name, forecasts in outlooks.items()}
    assert own.quantiles is not None
    losses["quantile head"] = {"pinball": metrics.pinball(targets, own.quantiles, LEVELS)}
    quantiles = {name: forecasts.marginals[:, :, 0].quantiles(LEVELS) for name, forecasts in outlooks.items()}
    quantiles["quantile head"] = own.quantiles[:, :, 0]
    scores = {
        name: {key: float(values[known].mean()) for key, values in losses[name].items()} for name in losses
    }
    if len(history.panel.assets) * history.horizon > 1:
        outlooks["independent"] = own.independent()
    portfolio = {}
    for name, forecasts in outlooks.items():
        energies, portfolio[name] = _by_paths(forecasts, targets)
        scores.setdefault(name, {})["energy"] = float(energies.mean())
    overlap = math.ceil(history.horizon * len(origins) / len(every_origin))
    gains = {
        f"{key} against {baseline}": metrics.diebold_mariano(
            np.nanmean(losses[baseline][key] - losses[name][key], axis=(1, 2)), overlap
        )
        for baseline in references
        for name, key in (("model", "nll"), ("model", "crps"), ("quantile head", "pinball"))
    }
    panel, pit = history.panel, own.marginals.cdf(targets)
    span = f"The origins run from {panel.label(origins[0])} to {panel.label(origins[-1])}"
    sampled = f"; {len(origins):,} of the {len(every_origin):,} are scored, evenly spaced"
    calibration = {
        "pit_counts": np.histogram(pit[known], _PIT_BINS, (0, 1))[0].tolist(),
        "coverage": {str(w): _fraction_by_step(np.abs(pit - 0.5) <= w / 2, known) for w in _COVERAGES},
    }
    return Summary(
        scores["model"],
        ScoredOn(split, int(known.sum()), "returns", {"origins": len(origins)}),
        variants={name: scores[name] for name in scores if name != "model" and name not in references},
        baselines={name: scores[name] for name in references},
        tables={
            "step 1": {name: _first_step(targets[..., 0], found) for name, found in quantiles.items()},
            "equal-weight portfolio": portfolio,
            "gain (Diebold-Mariano)": {
                name: {"gain": gain, "standard_error": error if math.isfinite(error) else None}
                for name, (gain, error) in gains.items()
            },
        },
        verdict=_verdict(gains),
        remarks=[
            span + sampled * (len(origins) < len(every_origin)) + ".",
            "The model forecasts the size of returns. It has no skill in their direction.",
        ],
        details={"calibration": calibration},
    )


def _fraction_by_step(flags: Any, known: Any) -> list[float]:
    return ((flags & known).sum(axis=(0, 1)) / np.maximum(known.sum(axis=(0, 1)), 1)).tolist()


def _losses(forecasts: Forecasts, targets: Floats) -> dict[str, Floats]:
    own = forecasts.marginals
    pinball = metrics.pinball(targets, own.quantiles(LEVELS), LEVELS)
    return {"nll": own.nll(targets), "crps": own.crps(targets), "pinball": pinball}


def _first_step(targets: Floats, quantiles: Floats) -> dict[str, float]:
    known = ~np.isnan(targets)
    if not known.any():
        return {}
    below = {level: targets < quantiles[..., LEVELS.index(level)] for level in (0.01, 0.05, 0.95)}
    # Assets breach together, so each is tested on its own.
    series = [flags[own] for flags, own in zip(below[0.01].T, known.T, strict=True) if own.any()]
    return {
        "breach_1%_rate": float(below[0.01][known].mean()),
        "breach_5%_rate": float(below[0.05][known].mean()),
        "90%_coverage": float((below[0.95] & ~below[0.05])[known].mean()),
        "assets_failing_kupiec": sum(metrics.kupiec(flags, 0.01) < 0.05 for flags in series),
    }


def _by_paths(forecasts: Forecasts, targets: Floats) -> tuple[Floats, dict[str, float]]:
    """Each origin's energy score, and the breaches of a portfolio of the assets that have targets."""
    energies, first, whole = [], [], []
    for origin, ready in enumerate(forecasts.ready):
        values = targets[origin, ready]
        known, paths = ~np.isnan(values), forecasts.paths(origin, _PATHS, seed=0)
        energies.append(metrics.energy_score(values[known], paths[known]))
        sampler = forecasts.sampler(origin, _CLOSE_CALL_PATHS)
        if (held := known[:, 0]).any():
            draws = forecasts.paths(origin, _FIRST_STEPS, seed=1, steps=1)
            first.append(_breaches(sampler, held, values[:, :1], draws, (0.01, 0.05)))
        if (held := known.all(axis=1)).any():
            whole += _breaches(sampler, held, values, paths, (0.05,))
    found = {}
    if first:
        rare, common = np.array(first).T
        found = {"breach_1%_rate": float(rare.mean()), "breach_5%_rate": float(common.mean())}
        found |= {"kupiec_p": metrics.kupiec(rare, 0.01), "christoffersen_p": metrics.christoffersen(rare)}
    return np.array(energies), found | ({"horizon_5%_rate": float(np.mean(whole))} if whole else {})


def _breaches(
    sampler: Sampler, held: Flags, values: Floats, paths: Floats, levels: tuple[float, ...]
) -> list[bool]:
    """Whether the sum of the `held` assets' [asset, step] values is below each of its quantiles.

    The [asset, step, sample] paths decide most origins. Only a close call needs the precise quantile.
    """
    total, centre = values[held].sum(), sampler.marginals.mu[held, : values.shape[1]].sum()
    count, tails = paths.shape[-1], 2 * np.array(levels)
    beyond = (np.abs(paths[held].sum(axis=(0, 1)) - centre) > centre - total).mean()
    if (np.abs(beyond - tails) > 4 * np.sqrt(tails * (1 - tails) / count)).all():
        return (beyond < tails).tolist()
    quantiles = sampler.total(held.astype(float), values.shape[1]).quantiles
    return [bool(total < quantiles[LEVELS.index(level)]) for level in levels]


def _verdict(gains: dict[str, tuple[float, float]]) -> Verdict:
    def judged(key: str, baseline: str) -> str:
        gain, error = gains[f"{key} against {baseline}"]
        return f"{relation(gain - 1.96 * error, gain + 1.96 * error)} {baseline}"

    sentences = (
        f"In {key.upper()}, the model {judged(key, baselines.GJR)} and {judged(key, baselines.EWMA)}."
        for key in ("nll", "crps")
    )
    return Verdict(" ".join(sentences))
