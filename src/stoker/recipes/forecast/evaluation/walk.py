"""Scoring a backtest: each fit of the model and of the baselines, on the origins up to the next fit."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from stoker.errors import listing
from stoker.kit.outputs import Line
from stoker.kit.summary import ScoredOn, Summary, Verdict
from stoker.recipes.forecast.data.conformal import LEVELS
from stoker.recipes.forecast.data.features import Flags, Floats
from stoker.recipes.forecast.data.prepare import History, Rows
from stoker.recipes.forecast.evaluation import baselines, metrics, outlooks, pictures, portfolio_baselines
from stoker.recipes.forecast.evaluation.baselines import DCC, EWMA, FHS, GJR, SKEWED_GJR, Filtered
from stoker.recipes.forecast.evaluation.outlooks import MODEL, UNCALIBRATED, Outlook, Row
from stoker.recipes.forecast.model.calibration import Record
from stoker.recipes.forecast.model.forecasts import marginals_at
from stoker.recipes.forecast.model.network import Forecaster
from stoker.recipes.forecast.model.portfolios import Portfolio
from stoker.recipes.forecast.model.risk import Risk
from stoker.recipes.forecast.model.units import MONEY, RETURNS
from stoker.report.pictures import Pictures

PORTFOLIO = "portfolio"
_RISKS = LEVELS[:3]
_TESTS = {
    "kupiec_p": "Kupiec at 1%",
    "kupiec_5%_p": "Kupiec at 5%",
    "christoffersen_p": "Christoffersen",
    "es_p": "the shortfall",
}


@dataclass(frozen=True)
class Walked:
    """All forecasts of a backtest, by the name of the model or baseline."""

    history: History
    origins: Rows
    assets: dict[str, Outlook]
    portfolios: dict[str, dict[str, Risk]]
    """By the portfolio's name first. Each is [origin], of step 1."""
    followed: dict[str, Floats]
    """Each portfolio's [origin] next returns."""
    units: dict[str, str]

    @classmethod
    def of(
        cls, fits: Iterator[tuple[Forecaster, Rows]], history: History, held: Mapping[str, Portfolio]
    ) -> "Walked":
        """`fits` has each fit of the model, with its origins."""
        blocks, assets, portfolios = zip(
            *((origins, *_block(model, history, origins, held)) for model, origins in fits), strict=True
        )
        origins = np.concatenate(blocks)
        return cls(
            history,
            origins,
            {name: Outlook.joined([own[name] for own in assets]) for name in assets[0]},
            {
                title: {name: Risk.joined([own[title][name] for own in portfolios]) for name in names}
                for title, names in portfolios[0].items()
            },
            {title: own.outcomes(origins)[1] for title, own in held.items()},
            {title: own.unit for title, own in held.items()},
        )

    def lines(self) -> Iterator[Line]:
        """The model's risk figures of each next return, beside that return."""
        panel, followed = self.history.panel, self.history.all_targets(self.origins, steps=1)[..., 0]
        series = [
            (name, followed[:, at], self.assets[MODEL].first[:, at], RETURNS)
            for at, name in enumerate(panel.assets)
        ]
        series += [
            (name, self.followed[name], own[MODEL], self.units[name]) for name, own in self.portfolios.items()
        ]
        for at, origin in enumerate(self.origins):
            for name, returns, risk, unit in (own for own in series if not np.isnan(own[1][at])):
                line = {
                    "origin": panel.label(origin),
                    "asset": name,
                    "unit": unit,
                    "return": _short(returns[at]),
                }
                parts = {"var": risk.quantiles[at], "es": risk.tail_means[at]}
                yield line | {
                    k: {str(p): _short(-v) for p, v in zip(_RISKS, own, strict=False)}
                    for k, own in parts.items()
                }

    def summary(self, refits: int) -> Summary:
        panel, targets = self.history.panel, self.history.all_targets(self.origins)
        counts = (~np.isnan(targets)).sum(axis=(1, 2))
        losses = {name: own.losses for name, own in self.assets.items()}
        scores = {name: outlooks.means(own, counts) for name, own in losses.items()}
        references = [name for name in losses if name not in (MODEL, UNCALIBRATED)]
        gain = functools.partial(outlooks.gain, counts=counts, overlap=self.history.horizon)
        gains = {
            f"{key} against {name}": gain(losses[MODEL][key], losses[name][key])
            for key in ("nll", "pinball")
            for name in references
            if key in losses[name]
        }
        title, returns, risks = self._tested(targets[..., 0])
        known = ~np.isnan(returns)
        breaches = {name: returns[known] < risk.quantiles[known, 0] for name, risk in risks.items()}
        tests = {name: outlooks.of_series(returns, risk) for name, risk in risks.items()}
        tables = {
            "step 1": {
                name: outlooks.of_assets(targets[..., 0], own.first) for name, own in self.assets.items()
            },
            title: {name: _only(row, "pinball", "breach", "kupiec", "chris") for name, row in tests.items()},
            "its expected shortfall": {name: _only(row, "es") for name, row in tests.items()},
        }
        if known.sum() >= metrics.BASEL_ROWS:
            tables["Basel's traffic light"] = {name: _traffic_light(own) for name, own in breaches.items()}
        if self.portfolios:
            tables |= self._further_tables(targets[..., 0])
            gains |= _gains_of_portfolio(returns, risks)
        span = f"{panel.label(self.origins[0])} to {panel.label(self.origins[-1])}"
        rows, details = self.origins[known] + 1, {"origins": len(self.origins), "refits": refits}
        unit = self.units.get(PORTFOLIO, RETURNS)
        pinballs = {name: gains[f"pinball against {name}"] for name in references}
        return Summary(
            scores[MODEL],
            ScoredOn("backtest", int(counts.sum()), "returns", details),
            variants={name: scores[name] for name in scores if name == UNCALIBRATED},
            baselines={name: scores[name] for name in references},
            tables=tables | {"gain (Diebold-Mariano)": gains},
            verdict=_verdict(title, tests[MODEL], breaches[MODEL], pinballs),
            remarks=[
                f"The origins run from {span}. Refits of the model and of the baselines: {refits:,}.",
                outlooks.UNITS
                + " The portfolio's pinball loss and its gains are in money." * (unit == MONEY),
            ],
            pictures=Pictures(
                pictures.backtest(panel, rows, title, unit, returns[known], risks[MODEL][known], breaches)
            ),
        )

    def _tested(self, followed: Floats) -> tuple[str, Floats, dict[str, Risk]]:
        """The portfolio, or else the only asset: its title, its next returns and each model's figures."""
        if self.portfolios:
            return PORTFOLIO, self.followed[PORTFOLIO], self.portfolios[PORTFOLIO]
        return "asset", followed[:, 0], {name: own.first[:, 0] for name, own in self.assets.items()}

    def _further_tables(self, followed: Floats) -> dict[str, dict[str, Row]]:
        """The model's tests on each asset, and on each random portfolio."""
        tables: dict[str, dict[str, Row]] = {"asset": {}}
        for at, name in enumerate(self.history.panel.assets):
            row = outlooks.of_series(followed[:, at], self.assets[MODEL].first[:, at])
            tables["asset"][name] = _only(row, "pinball", "breach_1", "kupiec_p", "chris", "es")
        for name in (name for name in self.portfolios if name != PORTFOLIO):
            own, theirs = (
                outlooks.of_series(self.followed[name], self.portfolios[name][n]) for n in (MODEL, DCC)
            )
            row = _only(own, "breach", "kupiec", "pinball") | {"dcc_pinball": theirs.get("pinball")}
            tables.setdefault("long-short", {})[name] = row
        return tables


def _only(row: Row, *beginnings: str) -> Row:
    return {key: row[key] for beginning in beginnings for key in row if key.startswith(beginning)}


def _short(value: float) -> float:
    return float(f"{value:.7g}")


def _block(
    model: Forecaster, history: History, origins: Rows, held: Mapping[str, Portfolio]
) -> tuple[dict[str, Outlook], dict[str, dict[str, Risk]]]:
    targets, marginals = history.all_targets(origins), marginals_at(model, history, origins)[0]
    records, ewma = {history: Record.of(model, history, origins)}, baselines.ewma(history, origins)
    garch = baselines.gjr(history, origins, ewma)
    assets = {MODEL: Outlook.of(marginals, targets, records[history].of_assets() if model.skewed else None)}
    assets |= {UNCALIBRATED: Outlook.of(marginals, targets, density=False)} if model.skewed else {}
    filters = {EWMA: ewma, GJR: garch, SKEWED_GJR: baselines.gjr(history, origins, garch, "skewt")}
    assets |= {name: Outlook.of(own.marginals, targets) for name, own in filters.items()}
    assets[FHS] = _historical(garch, targets)
    portfolios, correlations = {}, {}
    for title, portfolio in held.items():
        own, columns, weights, money = portfolio
        if own not in correlations:
            records[own] = records.get(own) or Record.of(model, own, origins)
            correlations[own] = portfolio_baselines.Dcc.fit(garch.of_assets(columns))
        (risk, stretch), dcc = records[own].of_portfolio(weights, money), correlations[own]
        shares = portfolio.outcomes(origins)[0]
        found = {MODEL: risk.stretched(stretch), UNCALIBRATED: risk} if model.skewed else {MODEL: risk}
        portfolios[title] = found | {
            DCC: dcc.next_returns(shares),
            FHS: portfolio_baselines.historical(dcc.garch, shares, money),
        }
    return assets, portfolios


def _historical(garch: Filtered, targets: Floats) -> Outlook:
    standard, deviations = garch.historical(), garch.deviations

    def at(step: int, figures: Floats) -> Floats:
        return garch.marginals.mu[..., step, None] + deviations[..., step, None] * figures

    first = Risk(LEVELS, at(0, standard.quantiles), at(0, standard.tail_means))
    return Outlook(first, outlooks.pinball_losses(targets, lambda step: at(step, standard.quantiles)))


def _gains_of_portfolio(returns: Floats, risks: Mapping[str, Risk]) -> dict[str, Row]:
    losses = {name: metrics.pinball(returns, risk.quantiles, LEVELS) for name, risk in risks.items()}
    counts = (~np.isnan(returns)).astype(float)
    return {
        f"{PORTFOLIO}'s pinball against {name}": outlooks.gain(losses[MODEL], losses[name], counts, 1)
        for name in (DCC, FHS)
    }


def _traffic_light(breaches: Flags) -> Row:
    counts = metrics.breaches_a_year(breaches)
    zones = metrics.basel_zones(counts)
    rates: Row = {f"{zone}_rate": float(np.mean(zones == at)) for at, zone in enumerate(metrics.ZONES)}
    return rates | {"most_breaches": int(counts.max()), "last_breaches": int(counts[-1])}


def _verdict(title: str, tests: Row, breaches: Flags, gains: Mapping[str, Row]) -> Verdict:
    failed = [name for key, name in _TESTS.items() if (p_value := tests[key]) is not None and p_value < 0.05]
    sentences = [
        f"The {title}'s 1% value at risk was breached {breaches.sum():,} times in {len(breaches):,}.",
        f"Its figures fail the tests of {listing(failed)}." if failed else "No test rejects its figures.",
    ]
    if len(counts := metrics.breaches_a_year(breaches)):
        sentences.append(f"Basel's traffic light ends on {metrics.ZONES[metrics.basel_zones(counts)[-1]]}.")
    else:
        sentences.append(f"On fewer than {metrics.BASEL_ROWS} rows, these tests miss all but gross errors.")
    by_outcome: dict[str, list[str]] = {}
    for name, row in gains.items():
        by_outcome.setdefault(outlooks.judged(row), []).append(name)
    outcomes = "; it ".join(f"{outcome} {listing(own)}" for outcome, own in by_outcome.items())
    return Verdict(" ".join([*sentences, f"In the pinball loss of single assets, the model {outcomes}."]))
