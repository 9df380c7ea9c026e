"""A trained `forecast` model in use."""

import dataclasses
import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from stoker.errors import InputError, Say, listing, suggest, warn
from stoker.inputs.tables import Row, Table, cell_text
from stoker.recipes.forecast import lines, plots, scoring
from stoker.recipes.forecast.config import Evaluating, Format, Predicting
from stoker.recipes.forecast.data import History, Rows
from stoker.recipes.forecast.features import LEAST_HISTORY, Floats
from stoker.recipes.forecast.model import Forecaster
from stoker.recipes.forecast.outlook import outlook_at
from stoker.recipes.forecast.panel import doubts
from stoker.recipes.forecast.reading import Reader
from stoker.recipes.outputs import Line, written
from stoker.recipes.stored import predicting_on, read_setup, rebuilt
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


class Predictor:
    """What `stoker.load` returns for a `forecast` model."""

    def __init__(self, model: Forecaster, setup: Setup) -> None:
        self._model, self._setup = model, setup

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
            options["weights"] = tuple(f"{asset}={share}" for asset, share in weights.items())
        elif isinstance(weights, str):
            options["weights"] = (weights,)
        if options.get("since") is not None:
            options["since"] = cell_text(options["since"])
        return list(self._lines(prices, Predicting(**options), lambda note: None))

    def _history(self, prices: Any, options: Predicting | Evaluating, say: Say) -> History:
        """A file is read with the flags of training, unless others are given or they do not fit it."""
        given = {name: value for name, value in vars(options.only_format()).items() if value is not None}
        forms = dict.fromkeys([dataclasses.replace(self._setup.format, **given), options.only_format()])
        faults = []
        for form in forms:
            notes: list[str] = []
            reader = Reader(form, notes.append, options.encoding)
            try:
                on_disk = isinstance(prices, str | os.PathLike)
                panel = reader.read([Path(prices)])[0] if on_disk else reader.read_table(_as_table(prices))
            except InputError as fault:
                faults.append(fault)
                continue
            for note in notes:
                say(note)
            for doubt in doubts(panel):
                warn(doubt)
            return History(panel, self._setup.horizon, self._setup.market)
        raise faults[0]

    def _lines(self, prices: Any, options: Predicting, say: Say) -> Iterator[Line]:
        history = self._history(prices, options, say)
        panel, origins = history.panel, _origins(history, options, say)
        shares = _shares(history, origins, options)
        if len(panel.assets) * history.horizon * (options.paths or options.samples) > _MOST_DRAWN:
            raise InputError(
                f"That is over {_MOST_DRAWN:,} values an origin. Ask for fewer paths or samples."
            )
        size = max(1, _WINDOWS_A_PASS // len(panel.assets))
        for chunk in np.split(origins, range(size, len(origins), size)):
            outlook = outlook_at(self._model, history, chunk)
            for at, ready in enumerate(outlook.ready):
                assets = [panel.assets[column] for column in np.flatnonzero(ready)]
                if options.paths:
                    found = lines.of_paths(outlook, at, assets, options.paths, options.seed)
                elif options.weights:
                    weights = ready / ready.sum() if shares is None else shares
                    found = lines.of_portfolio(outlook, at, weights[ready], options)
                else:
                    found = lines.of_assets(outlook, at, assets, options)
                origin = {"origin": panel.label(chunk[at])}
                yield from (origin | line for line in found)


def _as_table(prices: Any) -> Table:
    try:
        frame = pandas.DataFrame(prices)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"predict takes a path, or a data frame with a column for each asset ({error})."
        ) from None
    names = [str(name) if not isinstance(name, int) else f"column {name + 1}" for name in frame.columns]
    indexed = not isinstance(frame.index, pandas.RangeIndex)
    values = frame.itertuples(index=indexed, name=None)
    grid = [[cell_text(frame.index.name)] * indexed + names, *([*map(cell_text, row)] for row in values)]
    return Table("prices", [], (Row(number, cells) for number, cells in enumerate(grid)), unit="row")


def _origins(history: History, options: Predicting, say: Say) -> Rows:
    panel = history.panel
    first = len(panel.times) - 1 if options.since is None else panel.first_row_from(options.since, "--since")
    if first == len(panel.times):
        raise InputError(f"{panel.name} ends at {panel.label(-1)}, before --since {options.since}.")
    origins = first + np.flatnonzero(history.ready[first:].any(axis=1))
    need = f"a value at the origin and {LEAST_HISTORY} price moves up to it"
    if not len(origins):
        raise InputError(f"{panel.name}: no asset has {need}. Give a longer history.")
    if skipped := [panel.assets[column] for column in np.flatnonzero(~history.ready[first:].all(axis=0))]:
        say(f"{listing(skipped)}: left out at some or all origins, as a forecast needs {need}")
    return origins


def _shares(history: History, origins: Rows, options: Predicting) -> Floats | None:
    """One for each asset; None for equal ones."""
    if not (given := options.given_weights()):
        return None
    panel, shares = history.panel, np.zeros(len(history.panel.assets))
    for asset, share in given.items():
        if asset not in panel.assets:
            raise InputError(
                f'--weights: {panel.name} has no asset "{asset}". {suggest(asset, panel.assets)}'
            )
        shares[column := panel.assets.index(asset)] = share
        if share and len(missing := origins[~history.ready[origins, column]]):
            raise InputError(
                f"--weights: {asset} has no forecast at {panel.label(missing[-1])}, for want of a price "
                "or of history. Leave it out, or give a later --since."
            )
    return shares


def load_model(folder: ModelFolder) -> tuple[Forecaster, Setup]:
    setup = read_setup(folder, Setup)
    return rebuilt(folder, lambda: Forecaster(setup.horizon, setup.width, setup.layers, setup.copula)), setup


def load(folder: ModelFolder, device: str) -> Predictor:
    model, setup = load_model(folder)
    return Predictor(model.to(predicting_on(device).where).eval(), setup)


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
        if len(drawn) > plots.MOST_FANS * predictor._setup.horizon:
            say(f"The chart shows the first {plots.MOST_FANS} assets")
        plots.fans(drawn).savefig(image := io.BytesIO(), format=out.suffix.lower()[1:])
        return iter([image.getvalue()])
    return written(found, out)


def evaluate_file(predictor: Predictor, path: Path, options: Evaluating, say: Say) -> dict[str, Any]:
    """The scores of the model and its baselines, in the shape of a run's summary."""
    history = predictor._history(path, options, say)
    panel, seen_until = history.panel, predictor._setup.seen_until
    rows = len(panel.times)
    unseen = int((panel.times <= np.datetime64(seen_until)).sum()) if panel.dated and seen_until else 0
    if options.since is not None:
        start = panel.first_row_from(options.since, "--since")
    else:  # the baselines need rows to be fitted on
        start = unseen if rows // 5 <= unseen < rows - history.horizon else max(rows // 5, unseen % rows)
    if not len(origins := history.origins(start, rows)):
        raise InputError(
            f"{panel.name} has no origin to score: that takes {LEAST_HISTORY} price moves before it and "
            f"{history.horizon} rows after it. Give a longer history or an earlier --since."
        )
    summary = scoring.report(predictor._model, history, origins, str(path))
    if start < unseen:
        summary["remarks"].append(
            f"The model was trained and chosen on dates up to {seen_until}, which flatters it."
        )
    return summary
