"""The settings of `decide`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stoker.engine.settings import LearningRate, require_count, require_lr, require_within
from stoker.errors import InputError
from stoker.kit.config import Keeping, TrainConfig

QuestionKind = Literal["one", "yes-no", "score", "several"]
Repeats = Literal["copies", "real"]


def check_max_error(value: float | None) -> None:
    _check_fraction("max_error", value, 0.02)


def check_coverage(value: float | None) -> None:
    _check_fraction("coverage", value, 0.95)


def _check_fraction(name: str, value: float | None, usual: float) -> None:
    if value is not None and not 0 < value < 1:
        raise InputError(
            f"{name} is a fraction above 0 and below 1, such as {usual} for {usual:.0%}, and not {value}."
        )


@dataclass(frozen=True)
class TaskConfig:
    """What may differ between the tasks of one model. As flags, these hold for every task."""

    label: str = "label"
    """The label column."""
    question: str | None = None
    """The question that the labels answer. By default, the label column's name."""
    kind: QuestionKind | None = None
    """one: multi-class (the default); yes-no: binary; score: ordinal; several: multi-label."""
    levels: tuple[str, ...] = ()
    """A score's choices, from the lowest to the highest."""
    choices: Path | None = None
    """A table with the columns choice and description, or a .txt file of one choice a line."""
    votes: tuple[str, ...] = ()
    """Instead of --label: a column of votes or probabilities for each choice, or a pattern: 'votes_*'."""
    acceptable: str | None = None
    """A column that lists every answer that counts as right."""
    none: str | None = None
    """Add a choice of this name, which means "none of these". Rows may give it as their answer."""
    max_error: float | None = None
    """Abstain as needed to keep the error rate of the remaining answers below this, such as 0.02."""
    coverage: float | None = None
    """Also predict a set of choices, which holds the answer in this fraction of rows, such as 0.95."""
    text: tuple[str, ...] = ()
    """Columns to read as text, whatever they look like."""
    numeric: tuple[str, ...] = ()
    """Columns to read as numbers."""
    categorical: tuple[str, ...] = ()
    """Columns to read as categories."""
    grid: str | None = None
    """A column that holds a grid, or a size such as 8x8 if each cell has a column of its own."""
    ignore: tuple[str, ...] = ()
    """Columns that the model must not see."""
    group: str | None = None
    """A column whose equal values stay on one side of the validation split."""
    repeats: Repeats | None = None
    """Whether identical rows are duplicates of one record, or separate cases. By default, inferred."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, if the numbers are ambiguous."""
    teacher: Path | None = None
    """A decide run or model to distil: its probabilities become soft labels."""
    teacher_weight: float = 0.5
    """The teacher's weight in the target of a row that also has a label."""
    unlabelled: Path | None = None
    """Unlabelled rows, for the teacher to label."""
    choice_dropout: float | None = None
    """The probability that training hides a choice from a row. By default 0.25 with --none, else 0."""
    cross_entropy: float | None = None
    """The weight of the cross-entropy on hard labels: the right, most voted or acceptable answers."""
    soft_cross_entropy: float | None = None
    """The weight of the cross-entropy on soft labels. If neither weight is given, the labels decide."""
    brier: float = 0.0
    """The weight of the squared error of the probabilities."""
    score_regression: float = 0.0
    """The weight of the squared error of a score's expected level."""

    def __post_init__(self) -> None:
        check_max_error(self.max_error)
        check_coverage(self.coverage)
        require_within("teacher_weight", self.teacher_weight, 0, 1)
        require_within("choice_dropout", self.choice_dropout or 0, 0, 0.9)
        terms = ("cross_entropy", "soft_cross_entropy", "brier", "score_regression")
        for name in terms:
            require_within(name, getattr(self, name) or 0, 0)
        log_losses = (self.cross_entropy, self.soft_cross_entropy)
        if log_losses != (None, None) and not any(getattr(self, name) for name in terms):
            raise InputError("Every term of the loss has a weight of 0. Give one of them more.")
        if self.levels and self.kind not in (None, "score"):
            raise InputError(f"--levels orders a score, but --kind is {self.kind}. Drop one of them.")
        if len(set(self.levels)) < len(self.levels):
            raise InputError("--levels names a level twice.")
        if self.none is not None and not self.none.strip():
            raise InputError('--none needs a name, such as "none of these".')


@dataclass(frozen=True)
class Config(TaskConfig, TrainConfig):
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A Hugging Face encoder by name or folder; or bytes, which needs no download."""
    freeze_encoder: bool = False
    """Freeze the encoder's weights, and encode each distinct text only once."""
    lexical: bool = True
    """Blend in a model of word and character n-grams."""
    trees: bool = True
    """Blend in boosted trees over the numeric and categorical columns."""
    max_tokens: int = 256
    """Truncate each text to this many tokens."""
    batch_size: int | None = None
    """Rows per step. By default 32 to fine-tune an encoder, else up to 256."""
    lr: LearningRate = 2e-3
    """The peak learning rate of everything but a pretrained encoder. With auto, short trials choose it or,
    if an encoder is fine-tuned and --encoder-lr is not given, the encoder's."""
    encoder_lr: float | None = None
    """The peak learning rate of a pretrained encoder. By default 1e-4 at width 384, lower if wider."""
    patience: int | None = None
    """Stop a stage after this many evaluations without improvement."""

    def __post_init__(self) -> None:
        TrainConfig.__post_init__(self)
        TaskConfig.__post_init__(self)
        require_count("max_tokens", self.max_tokens, least=8)
        require_count("batch_size", self.batch_size)
        require_count("patience", self.patience)
        require_lr("lr", self.lr)
        require_within("encoder_lr", self.encoder_lr or 0, 0)


@dataclass(frozen=True)
class Predicting(Keeping):
    task: str | None = None
    """In a multi-task model: the task of rows that name none."""
    max_error: float | None = None
    """Override the model's max_error: abstain to keep the error rate below this, such as 0.02."""
    coverage: float | None = None
    """Override the model's coverage: predict sets that hold the answer in this fraction of rows."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, if the numbers are ambiguous."""

    def __post_init__(self) -> None:
        check_max_error(self.max_error)
        check_coverage(self.coverage)


@dataclass(frozen=True)
class Evaluating(Predicting):
    all_rows: bool = False
    """Also score the rows that the model trained on."""


PRESETS: dict[str, dict[str, Any]] = {
    "fast": {"freeze_encoder": True},
    "offline": {"encoder": "bytes"},
}
