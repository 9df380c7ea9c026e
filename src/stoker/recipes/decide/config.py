"""The settings of `decide`."""

from dataclasses import dataclass
from typing import Any, Literal

from stoker.engine.settings import require_count, require_within
from stoker.recipes.config import Reading, TrainConfig


@dataclass(frozen=True)
class Config(TrainConfig):
    label: str = "label"
    """The column of answers."""
    question: str | None = None
    """What the answers answer. By default, the name of their column."""
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A Hugging Face encoder by name or folder; or bytes, which needs no download."""
    freeze_encoder: bool = False
    """Keep the encoder as it is, and encode each distinct text once."""
    lexical: bool = True
    """Blend in a model of word and character n-grams."""
    text: tuple[str, ...] = ()
    """Columns to read as text, whatever they look like."""
    numeric: tuple[str, ...] = ()
    """Columns to read as numbers."""
    categorical: tuple[str, ...] = ()
    """Columns to read as categories."""
    ignore: tuple[str, ...] = ()
    """Columns that the model must not see."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, where the numbers leave it in doubt."""
    max_tokens: int = 256
    """The encoder reads this much of a text."""
    batch_size: int | None = None
    """Rows a step. By default 32 to fine-tune an encoder, else up to 256."""
    lr: float = 2e-3
    """The peak rate of all but a pretrained encoder."""
    encoder_lr: float | None = None
    """The peak rate of a pretrained encoder. By default 1e-4 at width 384, and less for wider ones."""
    patience: int | None = None
    """Stop a stage after this many evaluations without a gain."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("max_tokens", self.max_tokens, least=8)
        require_count("batch_size", self.batch_size)
        require_count("patience", self.patience)
        require_within("lr", self.lr, 0)
        require_within("encoder_lr", self.encoder_lr or 0, 0)


@dataclass(frozen=True)
class Predicting(Reading):
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, where the numbers leave it in doubt."""


Evaluating = Predicting

PRESETS: dict[str, dict[str, Any]] = {
    "fast": {"freeze_encoder": True},
    "offline": {"encoder": "bytes"},
}
