"""The settings of `distill`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stoker.engine.settings import LearningRate, require_count, require_lr, require_within
from stoker.errors import InputError
from stoker.kit.config import Reading, TrainConfig

TEACHER = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS = 3
_LARGEST = {"width": 6144, "embedding_width": 6144, "ffn_width": 4 * 6144, "layers": 48}


@dataclass(frozen=True)
class Config(TrainConfig):
    teacher: str | None = None
    """A Hugging Face encoder by name or folder: BERT, RoBERTa, XLM-R, DistilBERT or ELECTRA. By default that
    of --init, or else sentence-transformers/all-MiniLM-L6-v2."""
    teacher_layer: int | None = None
    """The teacher layer to distil, counted from 1. By default the last."""
    field: tuple[str, ...] = ()
    """The columns or nested fields that hold the corpus's text, such as turns[].text. By default text."""
    probe: Path | None = None
    """A table of labelled texts, or of scored pairs, on which to compare the frozen student and teacher."""
    label: str | None = None
    """The probe's label column. By default label, or score for pairs."""
    max_tokens: int = 128
    """Tokens per window, which is also the student's longest input."""
    vocabulary: int | None = None
    """How many of the teacher's tokens the student keeps. By default those of the corpus, up to 32,000."""
    embedding_width: int = 128
    """The width of the student's token embeddings."""
    width: int = 192
    """The student's hidden size, which is also that of its text embeddings."""
    layers: int | None = None
    """How many times the student applies its one shared layer. By default as in --init, or else 3."""
    heads: int = 6
    """The student's attention heads."""
    ffn_width: int | None = None
    """The size of the student's feed-forward layer. By default 4 times its width."""
    relation_heads: int = 48
    """The heads of MiniLMv2's relation loss. The number must divide both models' widths."""
    hidden_weight: float = 1.0
    """The weight of the hidden-state loss, beside the relation loss."""
    svd: bool = True
    """Initialise the student's embeddings from an SVD of the teacher's."""
    noise: float = 0.15
    """The fraction of training tokens replaced by random ones, for teacher and student alike."""
    batch_size: int | None = None
    """Windows per step. By default about 1,000 tokens' worth."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """Muon takes the weight matrices, and leaves the embeddings to AdamW."""
    lr: LearningRate = 3e-3
    """The peak learning rate. With auto, short trials choose it."""
    warmup: float = 0.05
    """The fraction of the steps for learning-rate warm-up. A linear decay follows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("max_tokens", self.max_tokens, least=8)
        sizes = (
            "vocabulary embedding_width width layers heads ffn_width relation_heads teacher_layer batch_size"
        )
        for name in sizes.split():
            require_count(name, getattr(self, name))
        for name, most in _LARGEST.items():
            require_within(name, getattr(self, name) or 1, 1, most)
        require_lr("lr", self.lr)
        for name in ("hidden_weight", "warmup"):
            require_within(name, getattr(self, name), 0)
        require_within("noise", self.noise, 0, 1)
        for flag, parts in (("--heads", self.heads), ("--relation-heads", self.relation_heads)):
            if self.width % parts:
                raise InputError(
                    f"--width {self.width} cannot be split into {flag} {parts}. "
                    f"Change one of them; a width of {-(-self.width // parts) * parts} would do for this."
                )

    def defining(self) -> dict[str, Any]:
        """A resume may change the probe, as long as the same texts are left to train on."""
        return {name: value for name, value in super().defining().items() if name not in ("probe", "label")}


@dataclass(frozen=True)
class Predicting(Reading):
    field: tuple[str, ...] = ()
    """The columns or nested fields that hold the text. By default text. Several in a row are joined."""


@dataclass(frozen=True)
class Evaluating(Reading):
    label: str | None = None
    """The label column. By default label, or score for pairs."""
    all_rows: bool = False
    """Also score the rows with a text that the model trained on."""


_MINILM_V2 = {"hidden_weight": 0.0, "svd": False, "noise": 0.0, "optimizer": "adamw"}

PRESETS: dict[str, dict[str, Any]] = {
    "minilmv2": _MINILM_V2 | {"lr": 6e-4},
    "korean": {
        "teacher": "klue/roberta-base",
        "max_tokens": 128,
        "batch_size": 128,
        "steps": 30_000,
        "optimizer": "adamw",
        "lr": 2e-4,
        "warmup": 0.1,
    },
}
