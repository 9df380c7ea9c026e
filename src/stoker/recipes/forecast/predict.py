"""A trained `forecast` model in use."""

import dataclasses
import io
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stoker.errors import InputError, Say, listing, suggest, warn
from stoker.inputs.names import folded
from stoker.inputs.tables import cell_text
from stoker.kit.outputs import Line, written
from stoker.kit.stored import predicting_on, read_setup, rebuilt
from stoker.kit.summary import Summary
from stoker.recipes.forecast.config import Evaluating, Format, Predicting, Using
from stoker.recipes.forecast.data.features import LEAST_HISTORY, Floats
from stoker.recipes.forecast.data.panel import Panel, without_jumps, without_stale
from stoker.recipes.forecast.data.prepare import History, Rows
from stoker.recipes.forecast.data.prices.times import in_words
from stoker.recipes.forecast.data.reading import Reader
from stoker.recipes.forecast.data.seen import Seen
from stoker.recipes.forecast.evaluation import assessment, pictures
from stoker.recipes.forecast.model import output_lines
from stoker.recipes.forecast.model.forecasts import forecasts_at
from stoker.recipes.forecast.model.network import Forecaster
from stoker.runs.model_folder import ModelFolder

_CHARTS = (".png", ".svg", ".pdf")
_MOST_DRAWN = 200_000_000
_WINDOWS_A_PASS = 2048


@dataclass(frozen=True)
class Setup:
    """All of a model but its tensors."""

    horizon: int
    width: int
    layers: int
    copula: str
    market: bool
    """Whether it was trained on enough assets to use market features."""
    seen_until: str | None
    """The last date of training and validation."""
    format: Format
    """How its data was read."""
    sheet: str | None = None
    step_seconds: int | None = None
    """The usual time from row to row in its data, if that is known."""


class Predictor:
    """What `stoker.load` returns for a `forecast` model."""

    def __init__(self, model: Forecaster, setup: Setup, seen: Seen) -> None:
        self._model, self._setup, self._seen = model, setup, seen

    def predict(self, prices: Any, **options: Any) -> list[Line]:
        """The lines of `stoker predict`.

        Args:
            prices: a file or a folder; or a data frame, or what pandas makes one of.
            options: the flags of `stoker predict`, such as since="2022-01-03", paths=100 or
                weights={"AAPL": 0.6, "MSFT": 0.4}.
        """
        known = [field.name for field in dataclasses.fields(Predicting)]
        for name in options.keys() - set(known):
            raise InputError(f'predict has no option "{name}". {suggest(name, known)}')
        if isinstance(weights := options.get("weights"), Mapping):
            options["weights"] = tuple(f"{asset}={weight}" for asset, weight in weights.items())
        elif isinstance(weights, str):
            options["weights"] = (weights,)
        options |= {
            name: cell_text(options[name]) for name in ("since", "until") if options.get(name) is not None
        }
        return list(self._lines(prices, Predicting(**options), warn))

    def _read(self, prices: Any, options: Using, say: Say) -> Panel:
        """Read prices with the flags of training, except where `options` overrides them."""
        setup, given = self._setup, {k: v for k, v in vars(options.only_format()).items() if v is not None}
        kept = {
            k: v for k, v in vars(setup.format).items() if v and k not in given and not options.new_format
        }
        sheet = options.sheet or (None if options.new_format else setup.sheet)
        reader = Reader(Format(**kept, **given), say, options.encoding, sheet)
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
        own, trained = panel.step_seconds, setup.step_seconds
        if own and trained and max(own, trained) > 1.4 * min(own, trained):
            raise InputError(
                f"{panel.name} has a row every {in_words(own)}, and the model was trained on one every "
                f"{in_words(trained)}. Give it such prices, or train a model on these."
            )
        return panel

    def _history(self, panel: Panel, options: Using, first: int, say: Say) -> History:
        """For forecasts from the row `first` on."""
        panel = without_jumps(without_stale(panel, say), options.jumps, first, say)
        return History(panel, self._setup.horizon, self._setup.market)

    def _lines(self, prices: Any, options: Predicting, say: Say) -> Iterator[Line]:
        panel = self._read(prices, options, say)
        panel = panel if options.until is None else panel.until(options.until)
        first = (
            len(panel.times) - 1 if options.since is None else panel.first_row_from(options.since, "--since")
        )
        if first == len(panel.times):
            raise InputError(f"{panel.name} ends at {panel.label(-1)}, before --since {options.since}.")
        history = self._history(panel, options, first, say)
        origins = _origins(history, first, options, say)
        held = _weights(history, origins, options)
        if len(panel.assets) * history.horizon * (options.paths or 0) > _MOST_DRAWN:
            raise InputError(f"That is over {_MOST_DRAWN:,} values an origin. Ask for fewer paths.")
        size = max(1, _WINDOWS_A_PASS // len(panel.assets))
        for chunk in np.split(origins, range(size, len(origins), size)):
            forecasts = forecasts_at(self._model, history, chunk)
            for at, ready in enumerate(forecasts.ready):
                assets = [panel.assets[column] for column in np.flatnonzero(ready)]
                if options.paths:
                    found = output_lines.of_paths(forecasts, at, assets, options.paths, options.seed)
                elif options.weights:
                    weights = ready / ready.sum() if held is None else held
                    found = output_lines.of_portfolio(forecasts, at, weights[ready], options)
                else:
                    found = output_lines.of_assets(forecasts, at, assets, options)
                origin = {"origin": panel.label(chunk[at])}
                yield from (origin | line for line in found)


def _origins(history: History, first: int, options: Predicting, say: Say) -> Rows:
    panel, origins = history.panel, first + np.flatnonzero(history.ready[first:].any(axis=1))
    need = f"a value at the origin and {LEAST_HISTORY} price moves up to it"
    if not len(origins):
        raise InputError(f"{panel.name}: no asset has {need}. Give a longer history.")
    skipped = [panel.assets[column] for column in np.flatnonzero(~history.ready[first:].all(axis=0))]
    if skipped and options.weights in ((), ("available",)):
        say(f"{listing(skipped)}: left out at some or all origins, as a forecast needs {need}")
    return origins


def _weights(history: History, origins: Rows, options: Predicting) -> Floats | None:
    """One weight for each asset; None for equal weights over those that have a forecast."""
    panel = history.panel
    if options.weights in ((), ("available",)):
        return None
    given = options.given_weights()
    weights = np.full(len(panel.assets), 0 if given else 1 / len(panel.assets), float)
    columns, taken = {folded(asset): column for column, asset in enumerate(panel.assets)}, set[int]()
    for asset, weight in (given or {}).items():
        if (column := columns.get(folded(asset))) is None:
            raise InputError(
                f'--weights: {panel.name} has no asset "{asset}". {suggest(asset, panel.assets)}'
            )
        if column in taken:
            raise InputError(f"--weights: {panel.assets[column]} is given twice.")
        weights[column] = weight
        taken.add(column)
    if (lacking := ~history.ready[origins] & (weights != 0)).any():
        last = np.flatnonzero(lacking.any(axis=1))[-1]
        assets = listing(panel.assets[column] for column in np.flatnonzero(lacking[last]))
        whole = np.flatnonzero(history.ready[:, weights != 0].all(axis=1))
        ways = ["leave them out" if given else "pass --weights available for those that have one"]
        if len(whole):
            ways.append(
                "give a later --since" if whole[-1] > origins[last] else f"--until {panel.label(whole[-1])}"
            )
        raise InputError(
            f"--weights: there is no forecast of {assets} at {panel.label(origins[last])}, for want of a "
            f"price or of history. Fill in the prices, or {', or '.join(ways)}."
        )
    return weights


def load_model(folder: ModelFolder) -> tuple[Forecaster, Setup]:
    setup = read_setup(folder, Setup)
    return rebuilt(folder, lambda: Forecaster(setup.horizon, setup.width, setup.layers, setup.copula)), setup


def load(folder: ModelFolder, device: str) -> Predictor:
    model, setup = load_model(folder)
    return Predictor(model.to(predicting_on(device).where).eval(), setup, Seen.of_model(folder))


def predict_file(
    predictor: Predictor, path: Path, out: Path | None, options: Predicting, say: Say
) -> Iterator[str | bytes]:
    """The output's lines, or its bytes, by origin, asset and step."""
    found = predictor._lines(path, options, say)
    if out is not None and out.suffix.lower() in _CHARTS:
        if options.since or options.paths:
            raise InputError(
                "A fan chart shows the distributions at the last row. Leave out --since and --paths."
            )
        drawn = list(found)
        if len(drawn) > pictures.MOST_FANS * predictor._setup.horizon:
            say(f"The chart shows the first {pictures.MOST_FANS} assets")
        pictures.fans(drawn).savefig(image := io.BytesIO(), format=out.suffix.lower()[1:])
        return iter([image.getvalue()])
    return written(found, out)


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
