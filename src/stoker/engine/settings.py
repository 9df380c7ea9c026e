"""The settings of a run. No torch here: the command line reads these to print its help."""

import dataclasses
import math
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from stoker.errors import InputError, suggest
from stoker.units import parse_seconds

OptimizerKind = Literal["adamw", "sgd", "muon"]
Schedule = Literal["cosine", "linear", "constant", "constant-then-decay", "restarts"]
LearningRate = float | Literal["auto"]
Tracker = Literal["tensorboard", "wandb"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


@dataclass(frozen=True)
class Optim:
    """How a stage turns gradients into updates."""

    lr: LearningRate = 1e-3
    """The peak learning rate. With "auto", short trials choose it, for a fifth of the stage's cost."""
    kind: OptimizerKind | Callable[[list[dict[str, Any]]], Any] = "adamw"
    """Muon takes the hidden weight matrices, and leaves the rest to AdamW at the same learning rate. A
    function builds any `torch.optim.Optimizer` from groups that carry "params", "lr" and "weight_decay"."""
    weight_decay: float = 0.01
    """Decoupled decay of weight matrices. Norms, biases and embeddings get none."""
    schedule: Schedule | Callable[[int, int], float] = "cosine"
    """The learning-rate schedule after warm-up. A function `schedule(index, total)` gives the factor on the
    peak, and replaces the warm-up and the floor too."""
    warmup: float = 0.05
    """A fraction of the stage if below 1, else a number of steps."""
    floor: float = 0.0
    """The final learning rate, as a fraction of the peak."""
    decay: float = 0.2
    """The fraction of the stage over which "constant-then-decay" falls."""
    period: int = 1000
    """The steps before the first warm restart."""
    period_growth: int = 2
    """How many times as long each period is as the one before."""
    clip: float | None = 1.0
    """The largest gradient norm; None for no limit."""
    zclip: bool = False
    """Also clip gradient norms that are outliers against their recent history (ZClip)."""
    rates: Mapping[str, LearningRate] = field(default_factory=dict)
    """Peak learning rates for sub-modules or parameters, by name. The longest matching name wins."""
    betas: tuple[float, float] = (0.9, 0.999)
    """AdamW's betas."""
    eps: float = 1e-8
    """AdamW's epsilon."""
    momentum: float | None = None
    """By default 0.9 for SGD and 0.95 for Muon."""
    average: float | None = None
    """The decay of an exponential moving average of the weights, which is then evaluated and kept."""

    def __post_init__(self) -> None:
        for name, options in (("kind", OptimizerKind), ("schedule", Schedule)):
            if not callable(getattr(self, name)):
                require_one_of(name, getattr(self, name), get_args(options))
        require_within("average", self.average or 0, 0, 1 - 1e-9)
        for name in ("weight_decay", "warmup", "eps"):
            require_within(name, getattr(self, name), 0)
        require_lr("lr", self.lr)
        for name, rate in self.rates.items():
            require_lr(f'rates["{name}"]', rate)
        fractions = {"floor": self.floor, "decay": self.decay, "momentum": self.momentum or 0}
        for name, fraction in fractions.items():
            require_within(name, fraction, 0, 1)
        for beta in self.betas:
            require_within("betas", beta, 0, 1 - 1e-9)
        require_count("period", self.period)
        require_count("period_growth", self.period_growth)
        if self.clip is not None and not self.clip > 0:
            raise InputError(f"clip must be above 0, not {self.clip}. Pass None for no clipping.")

    @property
    def is_auto(self) -> bool:
        return "auto" in (self.lr, *self.rates.values())

    @property
    def usual_lr(self) -> float:
        """Where a search begins."""
        return 0.1 if self.kind == "sgd" else 1e-3

    def at(self, chosen: float | None = None) -> "Optim":
        """With the chosen learning rate, or else the usual one, for each "auto"."""
        lr = chosen or self.usual_lr
        rates = {name: lr if rate == "auto" else rate for name, rate in self.rates.items()}
        return dataclasses.replace(self, lr=lr if self.lr == "auto" else self.lr, rates=rates)


def require_lr(name: str, value: LearningRate | None) -> None:
    if value is not None and value != "auto":
        require_within(name, value, 0)


_LOWER_IS_BETTER = {"loss", "nll", "error", "mse", "mae", "rmse", "brier", "ece", "perplexity", "crps"}
_HIGHER_IS_BETTER = {"accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "r2", "spearman"}


@dataclass(frozen=True)
class Select:
    """End a stage on its best weights by a validation metric, and stop when that stalls."""

    metric: str = "loss"
    """"loss", or a name that the task's `score` or `summarize` gives."""
    mode: Literal["min", "max"] | None = None
    """Which way is better. Common names, such as "accuracy", need none."""
    patience: int | None = None
    """Stop after this many evaluations in a row without a gain."""
    min_gain: float = 0.0
    """An improvement must exceed this to renew the patience."""
    from_start: bool = True
    """The weights that the stage starts with compete too. Patience counts from the next evaluation."""

    def __post_init__(self) -> None:
        if self.mode is None:
            words = set(re.split(r"[^a-z0-9]+", self.metric.rpartition("/")[2].lower()))
            lower, higher = bool(words & _LOWER_IS_BETTER), bool(words & _HIGHER_IS_BETTER)
            if lower == higher:
                raise InputError(f'Is a higher "{self.metric}" better? Pass Select(mode="max") or "min".')
            object.__setattr__(self, "mode", "min" if lower else "max")
        require_one_of("mode", self.mode, ("min", "max"))
        require_count("patience", self.patience)
        require_within("min_gain", self.min_gain, 0)


@dataclass(frozen=True)
class Guard:
    """When a stage gives up on a stretch of steps and rolls back."""

    bad_steps: int = 5
    """Roll back after this many steps in a row whose loss or gradient is not finite."""
    spike_steps: int | None = 10
    """Roll back after this many steps in a row far above the usual loss; None never does."""
    rollbacks: int = 3
    """Fail when this many rollbacks in a row have brought no progress."""
    anchor_every: int | None = None
    """Steps between the checkpoints to roll back to. By default 20 to 1,000, by the stage and the model."""

    def __post_init__(self) -> None:
        for name in ("bad_steps", "spike_steps", "anchor_every"):
            require_count(name, getattr(self, name))
        require_count("rollbacks", self.rollbacks, least=0)


@dataclass(frozen=True)
class Budget:
    """A total for the run, in time or in steps, which its stages divide by their shares."""

    time: float | str | None = None
    """Seconds, or a duration such as "15m"."""
    steps: int | None = None
    """Steps over all stages."""
    spent: float = 0.0
    """Seconds of the time that went by before `fit` was called."""
    closing_rows: int = 0
    """Rows that will be scored after the last stage, to leave time for."""

    def __post_init__(self) -> None:
        if (self.time is None) == (self.steps is None):
            raise InputError("A budget is either a time or a number of steps: give one of them.")
        require_count("steps", self.steps)
        if self.seconds == 0:
            raise InputError("A budget of no time would take no step.")

    @property
    def seconds(self) -> float | None:
        return None if self.time is None else parse_seconds(self.time, "budget")


@dataclass(frozen=True)
class Runtime:
    """Where and how a run executes. All of it may change between resumes."""

    device: str = "auto"
    """cpu, mps, cuda or cuda:N. auto takes the machine's accelerator if it has one."""
    precision: Precision = "auto"
    """auto is bf16 where the hardware is fast at it, else fp32."""
    micro_batch: int | None = None
    """The most rows in one forward pass."""
    micro_tokens: int | None = None
    """The most tokens in one forward pass, with padding. By default at most 2,048 on a CPU, else 32,768."""
    workers: int = 0
    """Processes that fetch and collate rows ahead of the step."""
    checkpoint_every: int | None = None
    """Steps between checkpoints. By default it goes by time."""
    keep: int = 3
    """How many of the newest checkpoints stay, beside the best one and the rollback targets."""
    stop_after: float | str | None = None
    """Pause after this long, such as 2h, or after a count such as "500 steps"."""
    compile: bool = False
    """Run the training loss through torch.compile."""
    shard: bool = False
    """With several ranks, shard weights and optimiser state (FSDP2) instead of copying them (DDP)."""
    deterministic: bool = True
    """Use only kernels that repeat their results, which exact resume needs."""
    reuse_memory: bool = True
    """With glibc, keep freed memory for the next step. That is faster, but the process stays larger."""
    price_per_hour: float | None = None
    """What the machine costs, for the summary."""
    track: tuple[Tracker, ...] = ()
    """Also log to TensorBoard, in the run folder, or to Weights & Biases, which uploads."""

    def __post_init__(self) -> None:
        track: object = self.track
        object.__setattr__(self, "track", (track,) if isinstance(track, str) else tuple(self.track))
        for tracker in self.track:
            require_one_of("track", tracker, get_args(Tracker))
        require_one_of("precision", self.precision, get_args(Precision))
        for name in ("micro_batch", "micro_tokens", "checkpoint_every"):
            require_count(name, getattr(self, name))
        require_count("workers", self.workers, least=0)
        require_count("keep", self.keep, least=2)  # one to fall back to
        require_within("price_per_hour", self.price_per_hour or 0, 0)
        self.stop_limits()

    def stop_limits(self) -> tuple[float, float]:
        """`stop_after` as (seconds, steps)."""
        if self.stop_after is None:
            return math.inf, math.inf
        if count := re.fullmatch(r"\s*(\d+)\s*steps?\s*", str(self.stop_after)):
            return math.inf, int(count[1])
        return parse_seconds(self.stop_after, "stop_after"), math.inf


@dataclass(frozen=True)
class Recipe:
    """What a program that wraps `fit` adds to a run."""

    name: str
    config: Mapping[str, Any] = field(default_factory=dict)
    """Its settings, as JSON values. A resume with others is refused."""
    data: Mapping[str, Any] = field(default_factory=dict)
    """Fingerprints of its files. A resume with others is refused."""
    command: Mapping[str, Any] = field(default_factory=dict)
    """What it takes to start the program again. It is recorded, and may change."""
    finish: Callable[[Any, Path], Mapping[str, Any]] | None = None
    """`finish(model, folder)` runs on the first rank after the last stage. What it writes into the folder
    joins the weights in model/, and what it returns joins the summary."""
    keeps: str = ""
    """The sub-module whose weights model/ holds, under their own names. By default the whole model."""
    prepare: Callable[[Path], None] | None = None
    """`prepare(run_folder)` runs on the first rank whenever the run starts or resumes, to add files to it."""


def require_one_of(name: str, value: object, options: tuple[str, ...]) -> None:
    if value not in options:
        raise InputError(f'{name} cannot be "{value}". {suggest(str(value), options)}')


def require_within(name: str, value: object, least: float, most: float = math.inf) -> None:
    if not isinstance(value, numbers.Real) or not least <= float(value) <= most or math.isinf(value):
        span = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise InputError(f"{name} must be a number {span}, not {value!r}.")


def require_count(name: str, value: object, least: int = 1, most: float = 2**64 - 1) -> None:
    if value is not None and (not isinstance(value, numbers.Integral) or int(value) < least):
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if isinstance(value, int) and value > most:
        raise InputError(f"{name} must be at most {most}.")
