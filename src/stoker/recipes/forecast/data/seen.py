"""Which rows a model and its ancestors were trained and validated on, so that none is scored on them.

Rows are known by their dates, and also by their content, as a file may have no dates. A mark is a hash of the
pattern in a window of an asset's moves: whether each is up, and larger than the one before. It holds no price
and no return, and survives a new name, a new unit and cut rows.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view

from stoker.errors import InputError
from stoker.kit.config import TrainConfig
from stoker.kit.holdout import Keys
from stoker.kit.launch import Launch
from stoker.kit.lineage import Generation, Lineage, Trained, lineage_of
from stoker.kit.parent import Parent
from stoker.recipes.forecast.data.features import Floats, Indices
from stoker.recipes.forecast.data.panel import Panel
from stoker.recipes.forecast.data.prices.times import Times
from stoker.runs.files import read_json
from stoker.runs.folder import RunFolder
from stoker.runs.model_folder import ModelFolder

_FILE = "seen.safetensors"
_WINDOW, _STRIDE = 28, 16
"""A mark hashes `_WINDOW` moves, and also stands for the `_STRIDE` moves after them."""


def _no_keys() -> Keys:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Period:
    """A history's rows up to some point."""

    until: Keys = field(default_factory=_no_keys)
    """Its last second, counted from 1970; empty if it had no dates."""
    marks: Keys = field(default_factory=_no_keys)

    def __or__(self, other: "Period") -> "Period":
        return Period(np.union1d(self.until, other.until)[-1:], np.union1d(self.marks, other.marks))

    @classmethod
    def of(cls, panel: Panel, rows: int) -> "Period":
        # From the end, so that the last mark tells exactly where the period stops.
        marks = [_marks(returns[:rows])[1][::-1][_STRIDE::_STRIDE] for returns in panel.returns.T]
        until = _last_second(panel.times[rows - 1 : rows]) if panel.dated else _no_keys()
        return cls(until, np.unique(np.concatenate(marks)))

    def can_tell(self, panel: Panel) -> bool:
        return bool(len(self.marks) or (len(self.until) and panel.dated))

    def rows_in(self, panel: Panel) -> int:
        """The number of the panel's rows up to the last that belongs to the period."""
        # A file may begin too near the period's end to show a mark.
        found = min(_WINDOW + _STRIDE + 1, len(panel.times)) if len(self.marks) else 0
        if len(self.until) and panel.dated:
            found = int((panel.times.astype("datetime64[s]").astype(np.int64) <= self.until[0]).sum())
        for returns in panel.returns.T if len(self.marks) else ():
            rows, marks = _marks(returns)
            indices = np.searchsorted(self.marks, marks).clip(max=len(self.marks) - 1)
            if len(known := np.flatnonzero(self.marks[indices] == marks)):
                last = known[-1] + _STRIDE
                found = max(found, int(rows[last]) + 1 if last < len(rows) else len(returns))
        return found


def _last_second(times: Times) -> Keys:
    return (times + 1).astype("datetime64[s]").astype(np.int64) - 1


def _marks(returns: Floats) -> tuple[Indices, Keys]:
    """The mark of each window of moves, and the row at which it ends."""
    rows = np.flatnonzero(np.abs(returns) > 1e-9)
    if len(rows) <= _WINDOW:
        return rows[:0], _no_keys()
    moves = returns[rows]
    digits = 2 * (moves[1:] > 0) + (np.abs(moves[1:]) > np.abs(moves[:-1]) * 1.0001)
    codes = sliding_window_view(digits.astype(np.uint64), _WINDOW) @ 4 ** np.arange(_WINDOW, dtype=np.uint64)
    # A one-way hash. Stored models hold its values, so it must never change.
    one, other = codes * np.uint64(0x9E3779B97F4A7C15), codes * np.uint64(0xBF58476D1CE4E5B9)
    return rows[_WINDOW:], ((one ^ other >> np.uint64(29)) * (other ^ one >> np.uint64(31)) + one).view(
        np.int64
    )


@dataclass(frozen=True)
class Seen:
    trained: Period = field(default_factory=Period)
    chosen: Period = field(default_factory=Period)
    """Training and validation."""

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(self.trained | other.trained, self.chosen | other.chosen)

    def _arrays(self) -> dict[str, Keys]:
        return {
            f"{name}_{part}": keys for name, own in vars(self).items() for part, keys in vars(own).items()
        }

    @classmethod
    def _of_arrays(cls, arrays: dict[str, Keys]) -> "Seen":
        return cls(
            *(Period(arrays[f"{name}_until"], arrays[f"{name}_marks"]) for name in ("trained", "chosen"))
        )

    @classmethod
    def _of_generation(cls, generation: Generation) -> "Seen":
        return cls._of_arrays({kind: own.keys for kind, own in generation.items()}) if generation else cls()

    def write_for_run(self, inherited: "Seen", run: Path) -> None:
        """Also store what it inherited, so that a resume gets the same split without the folder of --init."""
        both = ({kind: Trained(keys) for kind, keys in own._arrays().items()} for own in (inherited, self))
        Lineage(tuple(both)).write(RunFolder(run))

    def write_for_model(self, folder: Path) -> None:
        safetensors.numpy.save_file(self._arrays(), folder / _FILE)

    @classmethod
    def of_model(cls, folder: ModelFolder) -> "Seen":
        if (folder.path / _FILE).exists():
            return cls._of_arrays(safetensors.numpy.load_file(folder.path / _FILE))
        # Format 1 has only the last date of validation.
        until = read_json(folder.path / "forecast.json").get("seen_until")
        period = Period(_last_second(np.array([until], "datetime64")) if until else _no_keys())
        return cls(period, period)

    @classmethod
    def inherited(cls, config: TrainConfig, launch: Launch, panel: Panel) -> "Seen":
        """What the model of --init has seen. A run that has begun has its own record of that."""
        run = RunFolder(launch.out)
        if run.has_begun() and run.trained_rows.exists():
            return cls._of_generation(lineage_of(launch.out).generations[0])
        if config.init is None:
            return cls()
        if "trained_marks" in (last := lineage_of(config.init).generations[-1]):
            found = cls._of_generation(last)
        elif model := Parent(config.init, launch.recipe).model():
            found = cls.of_model(model)
        else:
            found = cls()
        if config.new_data:  # the assets may be others, so go by the marks and not by the dates
            return cls(Period(marks=found.trained.marks), Period(marks=found.chosen.marks))
        if not found.trained.can_tell(panel):
            raise InputError(
                f"{config.init} has no record by which to know its training rows in {panel.name}, which "
                "must not be scored. Train without --init, or pass --new-data if it saw none of these rows."
            )
        return found
