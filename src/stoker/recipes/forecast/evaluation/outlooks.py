"""What is scored of a model or a baseline, and the rows of the tables."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from stoker.kit.summary import relation
from stoker.recipes.forecast.data import conformal
from stoker.recipes.forecast.data.conformal import LEVELS
from stoker.recipes.forecast.data.features import Flags, Floats
from stoker.recipes.forecast.evaluation import metrics
from stoker.recipes.forecast.model.risk import Risk
from stoker.recipes.forecast.model.student_t import SkewedT

MODEL, UNCALIBRATED = "model", "uncalibrated"
UNITS = "NLL is in nats. The other losses are in percent log returns, 100 * log(P[t] / P[t-1])."
Losses = dict[str, Floats]
"""By metric, each origin's sum over its targets."""
Row = dict[str, float | None]


@dataclass(frozen=True)
class Outlook:
    """Of the assets, at some origins."""

    first: Risk
    """[origin, asset], of step 1."""
    losses: Losses

    @classmethod
    def of(
        cls, marginals: SkewedT, targets: Floats, stretch: Floats | None = None, density: bool = True
    ) -> "Outlook":
        """Its quantiles are calibrated by [origin, asset, level] stretches, and its density is not."""

        def quantiles(step: int) -> Floats:
            found = marginals[:, :, step].quantiles(LEVELS)
            return found if stretch is None else conformal.stretched(found, stretch)

        scores = {"nll": marginals.nll, "crps": marginals.crps} if density else {}
        losses = {key: np.nansum(score(targets), axis=(1, 2)) for key, score in scores.items()}
        return cls(
            Risk.exact(marginals[:, :, 0]).stretched(stretch), losses | pinball_losses(targets, quantiles)
        )

    @classmethod
    def joined(cls, parts: list["Outlook"]) -> "Outlook":
        losses = {key: np.concatenate([part.losses[key] for part in parts]) for key in parts[0].losses}
        return cls(Risk.joined([part.first for part in parts]), losses)


def pinball_losses(targets: Floats, quantiles: Callable[[int], Floats]) -> Losses:
    """`quantiles(step)` is [origin, asset, level]."""
    steps = (metrics.pinball(targets[..., at], quantiles(at), LEVELS) for at in range(targets.shape[-1]))
    return {"pinball": functools.reduce(np.add, (np.nansum(own, axis=1) for own in steps))}


def means(losses: Losses, counts: Floats | Flags) -> dict[str, float]:
    """`counts` adds up to the number of targets."""
    return {key: float(sums.sum() / counts.sum()) for key, sums in losses.items()}


def of_assets(followed: Floats, risk: Risk) -> Row:
    """From [origin, asset] next returns. Assets breach together, so each is tested on its own."""
    known = ~np.isnan(followed)
    if not known.any():
        return {}
    below = {level: followed < risk.quantiles[..., LEVELS.index(level)] for level in (0.01, 0.05, 0.95)}
    series = [flags[own] for flags, own in zip(below[0.01].T, known.T, strict=True) if own.any()]
    return {
        "breach_1%_rate": float(below[0.01][known].mean()),
        "breach_5%_rate": float(below[0.05][known].mean()),
        "90%_coverage": float((below[0.95] & ~below[0.05])[known].mean()),
        "assets_failing_kupiec": sum(metrics.kupiec(flags, 0.01) < 0.05 for flags in series),
    }


def of_series(followed: Floats, risk: Risk) -> Row:
    """From the [origin] next returns of one asset or portfolio."""
    if not (known := ~np.isnan(followed)).any():
        return {}
    returns, risk = followed[known], risk[known]
    rare, basel, common = (returns < risk.quantiles[:, LEVELS.index(level)] for level in (0.01, 0.025, 0.05))
    ratio, p_value = metrics.shortfall_test(returns[basel], risk.tail_means[basel, LEVELS.index(0.025)])
    return {
        "pinball": float(metrics.pinball(returns, risk.quantiles, LEVELS).mean()),
        "breach_1%_rate": float(rare.mean()),
        "breach_5%_rate": float(common.mean()),
        "kupiec_p": metrics.kupiec(rare, 0.01),
        "kupiec_5%_p": metrics.kupiec(common, 0.05),
        "christoffersen_p": metrics.christoffersen(rare),
        "es_ratio": ratio,
        "es_p": p_value,
    }


def gain(own: Floats, theirs: Floats, counts: Floats, overlap: int) -> Row:
    """The Diebold-Mariano test, from each origin's sums of losses over `counts` targets."""
    scored = counts > 0
    mean, error = metrics.diebold_mariano((theirs - own)[scored] / counts[scored], overlap)
    return {"gain": mean, "standard_error": error if math.isfinite(error) else None}


def judged(row: Mapping[str, float | None]) -> str:
    """The words for a `gain`."""
    mean, error = row["gain"] or 0.0, math.inf if row["standard_error"] is None else row["standard_error"]
    return relation(mean - 1.96 * error, mean + 1.96 * error)
