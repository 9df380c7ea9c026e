"""The settings of `forecast`."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import tyro

from stoker.engine.settings import LearningRate, require_count, require_lr, require_within
from stoker.errors import InputError
from stoker.kit.config import Reading, TrainConfig, named_numbers

LONGEST_HORIZON = 64
MOST_SAMPLES = 1_000_000
LARGEST_WEIGHT = 1e15
RAREST_LEVEL, MOST_LEVELS, MOST_PORTFOLIOS = 0.001, 99, 100
Head = Literal["student-t", "quantile"]


@dataclass(frozen=True)
class Format:
    """How to read a file of prices."""

    column: str | None = None
    """The column of prices; by default the adjusted close, else the close. With all, each is an asset."""
    date_column: str | None = None
    """The column of dates, by its title or its number from 1. With none, rows are steps, oldest first."""
    asset_column: str | None = None
    """The column that names the asset of each row."""
    returns: Literal["simple", "log", "simple-percent", "log-percent"] | None = None
    """The values are returns of this kind, not prices."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    """The order of day, month and year, if the dates are ambiguous."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, if the numbers are ambiguous."""

    def only_format(self) -> "Format":
        return Format(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Format)})


@dataclass(frozen=True)
class Prices(Format):
    jumps: Literal["real", "splits"] | None = None
    """Whether moves near a split's ratio, or from pounds to pence, are real returns or splits to remove."""


@dataclass(frozen=True)
class Using(Prices, Reading):
    new_format: bool = False
    """Read the file without the flags of training, such as --column and --returns."""

    def kept_flags(self, setup: "Setup") -> dict[str, Any]:
        """The flags of training that still apply."""
        kept = {
            name: value for name, value in vars(setup.format).items() if value and getattr(self, name) is None
        }
        return {} if self.new_format else kept

    def format_for(self, setup: "Setup") -> tuple[Format, str | None]:
        """How to read a file for that model, and its sheet."""
        sheet = self.sheet or (None if self.new_format else setup.sheet)
        return dataclasses.replace(self.only_format(), **self.kept_flags(setup)), sheet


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
    skewed: bool = False
    """False for a model of earlier versions: symmetric, uncalibrated, blind to bars and to small markets."""
    covariates: tuple[str, ...] = ()
    quantiles: tuple[float, ...] = ()
    """The levels that it gives unless asked for others. Empty for the usual ones."""


@dataclass(frozen=True)
class Positions:
    """A portfolio, as --weights or --holdings gives it."""

    given: tuple[str, ...]
    money: bool

    @classmethod
    def of(cls, weights: tuple[str, ...], holdings: tuple[str, ...]) -> "Positions":
        if weights and holdings:
            raise InputError("Give either --weights or --holdings, not both.")
        (found := cls(holdings or weights, bool(holdings))).sizes()
        return found

    @property
    def flag(self) -> str:
        return "--holdings" if self.money else "--weights"

    @property
    def are_available(self) -> bool:
        """Whether it has equal weights on the assets that have a forecast."""
        return self.given in ((), ("available",))

    def sizes(self) -> dict[str, float]:
        """By asset. Empty for equal weights."""
        if self.money:
            form = "ASSET=AMOUNT, as in AAPL=60000, each asset once"
        elif self.are_available or self.given == ("equal",):
            return {}
        else:
            form = "ASSET=WEIGHT, each asset once; or pass equal"
        found = named_numbers(self.flag, self.given, form)
        if not 1 / LARGEST_WEIGHT <= max(map(abs, found.values())) <= LARGEST_WEIGHT:
            raise InputError(
                f"{self.flag}: the largest size must be from {1 / LARGEST_WEIGHT:g} to {LARGEST_WEIGHT:g}."
            )
        return found


def _require_levels(levels: tuple[float, ...]) -> None:
    if len(levels) > MOST_LEVELS:
        raise InputError(f"--quantiles takes at most {MOST_LEVELS} levels, not {len(levels)}.")
    for level in levels:
        require_within("Each of --quantiles", level, RAREST_LEVEL, 1 - RAREST_LEVEL)


@dataclass(frozen=True, kw_only=True)
class Walk:
    since: str
    """The first date, or row number, whose return is forecast. The model must not have seen it."""
    refit_every: int = 250
    """The rows from one refit to the next. The first is just before --since."""
    refit_epochs: float | None = None
    """The passes of each refit over the recent rows. By default 2, or 2 every 250 rows if that is fewer."""
    weights: tuple[str, ...] = ()
    """The portfolio to test: weights as in AAPL=0.6 MSFT=0.4, equal, or available, which is the default."""
    holdings: tuple[str, ...] = ()
    """The portfolio to test, in money, as in AAPL=60000 MSFT=-40000. Its figures are then in money too."""
    portfolios: int = 0
    """Also test this many random long-short portfolios."""

    def __post_init__(self) -> None:
        require_count("refit_every", self.refit_every)
        require_within("refit_epochs", 1 if self.refit_epochs is None else self.refit_epochs, 1e-3, 100)
        require_count("portfolios", self.portfolios, least=0, most=MOST_PORTFOLIOS)
        Positions.of(self.weights, self.holdings)


@dataclass(frozen=True, kw_only=True)
class WalkOfModel(Walk):
    model: str
    """The checksum of its weights, so that another model does not resume this one's backtest."""


@dataclass(frozen=True, kw_only=True)
class Backtesting(Using, Walk):
    seed: int = 0
    """Seeds the refits and the random portfolios."""
    new_data: bool = False
    """The model saw other assets, so its dates do not count as seen."""


@dataclass(frozen=True)
class Config(Prices, TrainConfig):
    horizon: int = 10
    """How many rows ahead to forecast."""
    val_from: str | None = None
    """The first date, or row number, of validation. By default it has the last 15% before the test."""
    test_from: str | None = None
    """The first date of the test, which is evaluated once when the run finishes."""
    copula: Literal["student-t", "gaussian"] = "student-t"
    """The copula that joins the returns. Only student-t has tail dependence and is asymmetric."""
    covariates: tuple[str, ...] = ()
    """Further columns of numbers to forecast from, each known by the close of its row."""
    quantiles: tuple[float, ...] = ()
    """The levels that the model gives unless asked for others, such as 0.005 0.01 0.5."""
    freeze_marginals: bool = False
    """Keep the marginals of --init as they are, and train only a new copula."""
    volatility_weight: float = 0.1
    """The weight of the auxiliary loss on the realised volatility over the horizon."""
    width: int = 32
    """The transformer's width, a multiple of 16."""
    layers: int = 1
    """The transformer's depth."""
    lr: LearningRate = 3e-3
    """The peak learning rate. With auto, short trials choose it."""
    batch_size: int | None = None
    """Windows per step of the marginals. By default 512."""
    backtest: tyro.conf.Suppress[WalkOfModel | None] = None
    """Set by `stoker backtest`, whose run refits the model of `init`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, most in (("horizon", LONGEST_HORIZON), ("width", 1024), ("layers", 24)):
            require_count(name, getattr(self, name))
            require_within(name, getattr(self, name), 1, most)
        if self.width % 16:
            raise InputError(f"--width must be a multiple of 16, not {self.width}.")
        require_lr("lr", self.lr)
        require_within("volatility_weight", self.volatility_weight, 0)
        _require_levels(self.quantiles)
        if self.freeze_marginals and self.init is None:
            raise InputError("--freeze-marginals needs --init RUN, the model whose marginals to keep.")
        if (self.val and self.val_from) or (self.test and self.test_from):
            name = "val" if self.val and self.val_from else "test"
            raise InputError(f"Give either --{name} or --{name}-from, not both.")


@dataclass(frozen=True)
class Evaluating(Using):
    since: str | None = None
    """Score the returns from this date on. By default those after the model's validation period."""
    all_rows: bool = False
    """Also score the model's training and validation period, which inflates the scores."""


@dataclass(frozen=True)
class Predicting(Using):
    since: str | None = None
    """Forecast from every row from this date on. By default only from the last row."""
    until: str | None = None
    """Read no row after this date."""
    head: Head = "student-t"
    """Which head gives the quantiles and the value at risk of single steps."""
    quantiles: tuple[float, ...] = ()
    """The levels, such as 0.005 0.01 0.5. Those below 0.5 also get a value at risk and a shortfall."""
    uncalibrated: bool = False
    """Give the model's own figures, without the correction from its past breaches."""
    weights: tuple[str, ...] = ()
    """Forecast a portfolio instead of its assets: equal, available, or weights as in AAPL=0.6 MSFT=0.4."""
    holdings: tuple[str, ...] = ()
    """Forecast the profit or loss of these amounts of money, as in AAPL=60000 MSFT=-40000."""
    paths: int | None = None
    """Write this many joint sample paths instead of the distributions."""
    samples: int | None = None
    """A fixed number of paths for cumulative and portfolio figures. By default enough to be within 1%."""
    seed: int = 0
    """The seed of the sampled paths."""

    def __post_init__(self) -> None:
        require_count("seed", self.seed, least=0)
        for name, value, least in (("paths", self.paths, 1), ("samples", self.samples, 200)):
            require_count(name, value, least)
            require_within(name, value or least, least, MOST_SAMPLES)
        positions = Positions.of(self.weights, self.holdings)
        if self.head != "student-t" and (positions.given or self.paths):
            raise InputError("Paths and portfolios come from the Student-t head. Leave out --head.")
        if positions.given and self.paths:
            raise InputError(f"Give either {positions.flag} or --paths, not both.")
        _require_levels(self.quantiles)
