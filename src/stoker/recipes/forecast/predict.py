"""A trained `forecast` model in use."""

import dataclasses
import io
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stoker.errors import InputError, Say, listing, suggest, warn
from stoker.inputs.tables import cell_text
from stoker.kit.outputs import Line, written
from stoker.kit.stored import predicting_on, read_setup, rebuilt
from stoker.kit.summary import Summary
from stoker.recipes.forecast.config import Evaluating, Positions, Predicting, Setup, Using
from stoker.recipes.forecast.data.conformal import LEVELS, MEMORY
from stoker.recipes.forecast.data.features import LEAST_HISTORY, Floats
from stoker.recipes.forecast.data.panel import Panel, without_jumps, without_stale
from stoker.recipes.forecast.data.prepare import History, Rows
from stoker.recipes.forecast.data.reading import Reader
from stoker.recipes.forecast.data.seen import Seen
from stoker.recipes.forecast.evaluation import assessment, pictures
from stoker.recipes.forecast.model.calibration import Record
from stoker.recipes.forecast.model.forecasts import forecasts_at
from stoker.recipes.forecast.model.network import Forecaster
from stoker.recipes.forecast.model.output_lines import Origin
from stoker.recipes.forecast.model.portfolios import Portfolio
from stoker.runs.model_folder import ModelFolder

_CHARTS = (".png", ".svg", ".pdf")
_MOST_DRAWN = 200_000_000
_WINDOWS_A_PASS = 2048


class Predictor:
    """What `stoker.load` returns for a `forecast` model."""

    def __init__(self, model: Forecaster, setup: Setup, seen: Seen) -> None:
        self._model, self._setup, self._seen = model, setup, seen

    def predict(self, prices: Any, **options: Any) -> list[Line]:
        """The lines of `stoker predict`.

        Args:
            prices: a file or a folder; or a data frame, or what pandas makes one of.
            options: the flags of `stoker predict`, such as since="2022-01-03", paths=100 or
                holdings={"AAPL": 60_000, "MSFT": 40_000}.
        """
        known = [field.name for field in dataclasses.fields(Predicting)]
        for name in options.keys() - set(known):
            raise InputError(f'predict has no option "{name}". {suggest(name, known)}')
        options |= {name: as_flag(name, options.get(name)) for name in ("weights", "holdings")}
        if (levels := options.pop("quantiles", None)) is not None:
            options["quantiles"] = tuple(np.ravel(levels).tolist())
        options |= {
            name: cell_text(options[name]) for name in ("since", "until") if options.get(name) is not None
        }
        return list(self._lines(prices, Predicting(**options), warn))

    def _read(self, prices: Any, options: Using, say: Say) -> Panel:
        """Read prices with the flags of training, except where `options` overrides them."""
        kept, (form, sheet) = options.kept_flags(self._setup), options.format_for(self._setup)
        reader = Reader(form, say, options.encoding, sheet, covariates=self._setup.covariates)
        try:
            on_disk = isinstance(prices, str | os.PathLike)
            panel = reader.read([Path(prices)])[0] if on_disk else reader.read_frame(prices)
        except InputError as fault:
            if not kept:
                raise
            flags = " ".join(
                f"--{name.replace('_', '-')} {shlex.quote(value)}" for name, value in kept.items()
            )
            raise InputError(
                f"{fault} It was read as in training, with {flags}; --new-format drops that."
            ) from None
        panel.require_step(self._setup.step_seconds)
        return panel

    def _history(self, panel: Panel, options: Using, first: int, say: Say) -> History:
        """For forecasts from the row `first` on."""
        panel = without_jumps(without_stale(panel, say), options.jumps, first, say)
        return History(panel, self._setup)

    def _lines(self, prices: Any, options: Predicting, say: Say) -> Iterator[Line]:
        panel = self._read(prices, options, say)
        panel = panel if options.until is None else panel.until(options.until)
        first = (
            len(panel.times) - 1 if options.since is None else panel.first_row_from(options.since, "--since")
        )
        if first == len(panel.times):
            raise InputError(f"{panel.name} ends at {panel.label(-1)}, before --since {options.since}.")
        history = self._history(panel, options, first, say)
        positions = Positions.of(options.weights, options.holdings)
        origins, weights = _origins(history, first, positions, say), None
        if positions.given:
            history, _, weights, _ = Portfolio.of(history, self._setup, positions)
            _require_forecasts(history, origins, weights, positions)
        if len(panel.assets) * history.horizon * (options.paths or 0) > _MOST_DRAWN:
            raise InputError(f"That is over {_MOST_DRAWN:,} values an origin. Ask for fewer paths.")
        options = dataclasses.replace(options, quantiles=options.quantiles or self._setup.quantiles)
        # In parts, to bound the memory of calibration. The row of a spike is a part of its own.
        spikes = np.flatnonzero(history.panel.in_hindsight(origins))
        for part in np.split(origins, sorted({*range(0, len(origins), MEMORY), *spikes, *spikes + 1})):
            if history.panel.in_hindsight(part).any():
                known = History(history.panel.as_of(part[0]), self._setup)
                yield from self._lines_at(known, part, weights, options)
            elif len(part):
                yield from self._lines_at(history, part, weights, options)

    def _lines_at(
        self, history: History, origins: Rows, weights: Floats | None, options: Predicting
    ) -> Iterator[Line]:
        panel, stretches, money = history.panel, None, bool(options.holdings)
        is_portfolio = money or bool(options.weights)
        if self._model.skewed and not options.uncalibrated:
            record = Record.of(self._model, history, origins)
            stretches = record.of_portfolio(weights, money)[1] if is_portfolio else record.of_assets()
        size = max(1, _WINDOWS_A_PASS // len(panel.assets))
        for start in range(0, len(origins), size):
            forecasts = forecasts_at(self._model, history, origins[start : start + size])
            for at, ready in enumerate(forecasts.ready):
                own = Origin(forecasts, at, options, self._model.skewed)
                stretch = None if stretches is None else stretches[start + at]
                if is_portfolio:
                    held = ready / ready.sum() if weights is None else weights
                    found = own.of_portfolio(held[ready], stretch)
                else:
                    assets = [panel.assets[column] for column in np.flatnonzero(ready)]
                    of_assets = own.of_paths if options.paths else own.of_assets
                    found = of_assets(assets, None if stretch is None else stretch[ready])
                origin = {"origin": panel.label(origins[start + at])}
                yield from (origin | line for line in found)


def as_flag(name: str, positions: Any) -> tuple[str, ...]:
    """From weights or holdings as a mapping or a pandas Series, or as the flag's words."""
    if hasattr(positions, "items"):
        positions = [f"{asset}={size}" for asset, size in positions.items()] or [""]
    words = (positions,) if isinstance(positions, str) else () if positions is None else positions
    if not isinstance(words, list | tuple) or not all(isinstance(word, str) and word for word in words):
        raise InputError(f'{name} takes one asset or more by name, as in {{"AAPL": 60, "MSFT": 40}}.')
    return tuple(words)


def _origins(history: History, first: int, positions: Positions, say: Say) -> Rows:
    panel, origins = history.panel, first + np.flatnonzero(history.ready[first:].any(axis=1))
    need = f"a value at the origin and {LEAST_HISTORY} price moves up to it"
    if not len(origins):
        raise InputError(f"{panel.name}: no asset has {need}. Give a longer history.")
    skipped = [panel.assets[column] for column in np.flatnonzero(~history.ready[first:].all(axis=0))]
    if skipped and positions.are_available:
        say(f"{listing(skipped)}: left out at some or all origins, as a forecast needs {need}")
    return origins


def _require_forecasts(history: History, origins: Rows, weights: Floats | None, positions: Positions) -> None:
    panel, given = history.panel, positions.sizes()
    if weights is not None and (lacking := ~history.ready[origins] & (weights != 0)).any():
        last = np.flatnonzero(lacking.any(axis=1))[-1]
        assets = listing(panel.assets[column] for column in np.flatnonzero(lacking[last]))
        whole = np.flatnonzero(history.ready[:, weights != 0].all(axis=1))
        ways = ["leave them out" if given else "pass --weights available for those that have one"]
        if len(whole):
            ways.append(
                "give a later --since" if whole[-1] > origins[last] else f"--until {panel.label(whole[-1])}"
            )
        raise InputError(
            f"{positions.flag}: there is no forecast of {assets} at {panel.label(origins[last])}, for want "
            f"of a price or of history. Fill in the prices, or {', or '.join(ways)}."
        )


def load_model(folder: ModelFolder) -> tuple[Forecaster, Setup]:
    setup = read_setup(folder, Setup)
    return rebuilt(folder, lambda: Forecaster(setup)), setup


def load(folder: ModelFolder, device: str) -> Predictor:
    model, setup = load_model(folder)
    return Predictor(model.to(predicting_on(device).where).eval(), setup, Seen.of_model(folder))


def predict_file(
    predictor: Predictor, path: Path, out: Path | None, options: Predicting, say: Say
) -> Iterator[str | bytes]:
    """The output's lines, or its bytes, by origin, asset and step."""
    if out is not None and out.suffix.lower() in _CHARTS:
        if options.since or options.paths or options.quantiles:
            raise InputError(
                "A fan chart has fixed levels, at the last row. Leave out --since, --paths and --quantiles."
            )
        drawn = list(predictor._lines(path, dataclasses.replace(options, quantiles=LEVELS), say))
        if len(drawn) > pictures.MOST_FANS * predictor._setup.horizon:
            say(f"The chart shows the first {pictures.MOST_FANS} assets")
        pictures.fans(drawn).savefig(image := io.BytesIO(), format=out.suffix.lower()[1:])
        return iter([image.getvalue()])
    return written(predictor._lines(path, options, say), out)


def evaluate_file(predictor: Predictor, path: Path, options: Evaluating, say: Say) -> Summary:
    """The scores of the model and its baselines, in the shape of a run's summary."""
    panel, chosen = predictor._read(path, options, say), predictor._seen.chosen
    rows, seen = len(panel.times), chosen.rows_in(panel)
    # Without --since, the first fifth is kept to fit the baselines on.
    start = asked = rows // 5 if options.since is None else panel.first_row_from(options.since, "--since")
    if not options.all_rows:
        if not chosen.can_tell(panel):
            raise InputError(
                f"This model has no record by which to know its training rows in {panel.name}. Train it "
                "again, or pass --all-rows, with --since for the first row that it has not seen."
            )
        if (start := max(start, seen)) > asked and start + predictor._setup.horizon > rows:
            raise InputError(
                f"The model's training and validation cover {panel.name} up to {panel.label(seen - 1)}, "
                "which leaves nothing to score. Give later rows, or pass --all-rows to score these anyway."
            )
    history = predictor._history(panel, options, min(max(start - 1, 0), rows - 1), say)
    if not len(origins := history.origins(start, rows)):
        raise InputError(
            f"{panel.name} has no origin to score: that takes {LEAST_HISTORY} price moves before it and "
            f"{history.horizon} rows after it. Give a longer history or an earlier --since."
        )
    summary = assessment.report(predictor._model, history, origins, str(path))
    if seen > asked:
        period = f"the {seen:,} rows up to {panel.label(seen - 1)}, the period of its training and validation"
        remark = f"The model is {'also' if options.all_rows else 'not'} scored on {period}."
        return dataclasses.replace(summary, remarks=[*summary.remarks, remark])
    return summary
