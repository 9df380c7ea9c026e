"""The settings of `tag`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stoker.engine.settings import LearningRate, require_count, require_lr, require_within
from stoker.errors import InputError
from stoker.kit.config import Keeping, Reading, TrainConfig, named_numbers

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256
MIN_TARGET_SCORE = 0.5


@dataclass(frozen=True)
class Config(TrainConfig):
    encoder: str | None = None
    """A Hugging Face encoder by name or folder; or fresh, a small untrained one that needs no download. By
    default that of --init, or else sentence-transformers/all-MiniLM-L6-v2."""
    max_tokens: int | None = None
    """Tokens per window; a longer text takes several windows. By default that of --init, or else 256."""
    units: Literal["words", "characters"] | None = None
    """What gets a tag. By default characters, if over 2% of the training spans begin or end inside a word."""
    label_names: tuple[str, ...] = ()
    """What the numbers 0, 1, ... in `labels` stand for, such as O B-PER I-PER. By default 0 is outside."""
    class_weights: tuple[str, ...] = ()
    """Class weights, such as link=5; or auto: the square root of O's count / a label's."""
    label_smoothing: float = 0.0
    """The fraction of each target's probability that is spread evenly over all tags."""
    pages: Path | None = None
    """A table of further pages to link to, with the columns url and title."""
    teacher: Path | None = None
    """A tag run or model to distil: its probabilities become soft labels."""
    teacher_weight: float = 0.5
    """The teacher's weight in the target of a word that also has a label."""
    unlabelled: Path | None = None
    """Unlabelled texts, for the teacher to label."""
    epochs: float | None = None
    """Passes over the data. By default 3 over the windows with a span and 1 over the others; up to 4 under a
    budget, and 15 for the fresh encoder."""
    batch_size: int | None = None
    """Windows per step. By default about 1,500 tokens' worth, from 4 to 32."""
    lr: LearningRate | None = None
    """The encoder's peak learning rate, or auto. By default 2e-4 at width 384, lower by the width squared."""
    warmup: float = 0.1
    """The fraction of the steps for learning-rate warm-up. A linear decay follows."""
    weight_decay: float = 0.01
    """AdamW's weight decay, applied to weight matrices."""
    adam_eps: float = 1e-8
    """AdamW's epsilon."""
    clip: float = 1.0
    """Clip the gradient norm to this."""
    train_embeddings: bool = False
    """Also train a pretrained encoder's token embeddings."""
    patience: int | None = None
    """Stop after this many evaluations without improvement."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("max_tokens", self.max_tokens, least=16)
        for name in ("batch_size", "patience"):
            require_count(name, getattr(self, name))
        require_lr("lr", self.lr)
        for name in ("warmup", "weight_decay", "adam_eps", "clip"):
            require_within(name, getattr(self, name) or 0, 0)
        require_within("label_smoothing", self.label_smoothing, 0, 0.9)
        require_within("teacher_weight", self.teacher_weight, 0, 1)
        if self.unlabelled is not None and self.teacher is None:
            raise InputError("--unlabelled texts need a --teacher to label them.")
        if self.epochs is not None and not 0 < self.epochs < math.inf:
            raise InputError(f"--epochs {self.epochs:g} would take no step.")
        self.given_weights()

    def given_weights(self) -> dict[str, float] | None:
        """None for auto."""
        if self.class_weights == ("auto",):
            return None
        form = "LABEL=WEIGHT, above 0 and each label once; or pass auto"
        return named_numbers("--class-weights", self.class_weights, form, above=0)

    def defining(self) -> dict[str, Any]:
        return {name: value for name, value in super().defining().items() if name != "epochs"}


@dataclass(frozen=True)
class Predicting(Keeping):
    threshold: float | None = None
    """From 0 to 1: a higher one gives fewer and surer spans. By default as tuned on validation."""
    max_spans: int | None = None
    """The most spans for one article or text. Those with the highest scores are kept."""
    view: Literal["json", "spans", "terminal", "html"] | None = None
    """By default json, or html if --out ends in .html. spans gives a line or a table's row for each span."""
    apply: bool = False
    """Write the Markdown or HTML file with the links in."""
    diff: bool = False
    """Write a patch that puts the links in, for patch -p0. The input may be a folder."""
    min_target_score: float = MIN_TARGET_SCORE
    """--apply and --diff link a span only if its first target has this score."""
    pages: Path | None = None
    """A table of further pages to link to, with the columns url and title."""

    def __post_init__(self) -> None:
        require_within("threshold", 0.5 if self.threshold is None else self.threshold, 0.001, 0.999)
        require_count("max_spans", self.max_spans)
        require_within("min_target_score", self.min_target_score, 0, 1)
        if self.apply + self.diff + (self.view is not None) > 1:
            raise InputError("Give only one of --apply, --diff and --view.")
        if self.keep and (self.apply or self.diff or self.view in ("terminal", "html")):
            raise InputError("--keep adds columns to JSON Lines or a table. Drop it, or the other flag.")


@dataclass(frozen=True)
class Evaluating(Reading):
    all_rows: bool = False
    """Also score the texts that the model trained on."""


PRESETS: dict[str, dict[str, Any]] = {
    "offline": {"encoder": "fresh"},
    "large": {
        "encoder": "microsoft/deberta-v3-large",
        "max_tokens": 512,
        "batch_size": 64,
        "precision": "bf16",
        "epochs": 3.0,
        "lr": 2e-5,
        "warmup": 0.1,
        "weight_decay": 0.01,
        "adam_eps": 1e-6,
        "clip": 1.0,
        "patience": 2,
        "train_embeddings": True,
    },
}
