"""The settings of `distill`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stoker.engine.settings import LearningRate, require_count, require_lr, require_within
from stoker.errors import InputError
from stoker.kit.config import Reading, TrainConfig

TEACHER = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS = 2
MAX_TOKENS = 128
_LARGEST = {"width": 6144, "embedding_width": 6144, "ffn_width": 4 * 6144, "layers": 48}


@dataclass(frozen=True)
class Config(TrainConfig):
    teacher: str | None = None
    """A Hugging Face encoder by name or folder; or a finished decide or tag run, which gives a run of that
    recipe. By default the encoder of --init, or else sentence-transformers/all-MiniLM-L6-v2."""
    teacher_layer: int | None = None
    """The teacher layer to distil, counted from 1. By default the last."""
    field: tuple[str, ...] = ()
    """The columns or nested fields that hold the corpus's text, such as turns[].text. By default text."""
    probe: Path | None = None
    """A table of labelled texts, or of scored pairs, on which to compare the frozen student and teacher."""
    label: str | None = None
    """The probe's label column. By default label, or score for pairs."""
    max_tokens: int | None = None
    """Tokens per window, which is also the student's longest input. By default 128, or a teaching run's."""
    vocabulary: int | None = None
    """How many of the teacher's tokens the student keeps. By default those of the corpus, up to 32,000."""
    embedding_width: int = 128
    """The width of the student's token embeddings."""
    width: int = 192
    """The student's hidden size, which is also that of its text embeddings."""
    layers: int | None = None
    """The student's layers. By default as in --init, or else 2."""
    share_layers: bool = True
    """Give all layers the same weights."""
    heads: int = 6
    """The student's attention heads."""
    ffn_width: int | None = None
    """The size of the student's feed-forward layer. By default 4 times its width."""
    relation_weight: float | None = None
    """The weight of MiniLMv2's relation loss. By default 0, or 1 if --hidden-weight is 0."""
    relation_heads: int = 48
    """The heads of MiniLMv2's relation loss. The number must divide both models' widths."""
    hidden_weight: float = 1.0
    """The weight of the hidden-state loss."""
    svd: bool = True
    """Start from static word vectors that are fitted to the teacher's principal components."""
    crops: float = 0.5
    """The fraction of training windows that are cut down to a short random span."""
    noise: float = 0.15
    """The fraction of a crop's tokens that are replaced by random ones; with --crops 0, of every window's."""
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
        for name in ("hidden_weight", "relation_weight", "warmup"):
            require_within(name, getattr(self, name) or 0, 0)
        for name in ("noise", "crops"):
            require_within(name, getattr(self, name), 0, 1)
        if not self.hidden_weight and not self.relations:
            raise InputError("Both losses have a weight of 0. Raise --hidden-weight or --relation-weight.")
        for name in ("width", "embedding_width"):
            require_count(name, getattr(self, name), least=4)
        relation_heads = self.relation_heads if self.relations else 1
        for flag, parts in (("--heads", self.heads), ("--relation-heads", relation_heads)):
            if self.width % parts:
                raise InputError(
                    f"--width {self.width} cannot be split into {flag} {parts}. "
                    f"Change one of them; a width of {-(-self.width // parts) * parts} would do for this."
                )

    @property
    def window(self) -> int:
        return self.max_tokens or MAX_TOKENS

    @property
    def relations(self) -> float:
        """The weight of the relation loss."""
        return float(not self.hidden_weight) if self.relation_weight is None else self.relation_weight

    def teacher_run(self) -> Path | None:
        """The teacher, if that is a run or a model of Stoker's, and not a plain encoder."""
        folder = Path(self.teacher or "").expanduser()
        is_ours = self.teacher and any((folder / name).exists() for name in ("run.json", "stoker.json"))
        return folder if is_ours and not (folder / "config.json").exists() else None

    def paths(self) -> dict[str, Path]:
        return super().paths() | ({"teacher": run} if (run := self.teacher_run()) else {})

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


_MINILM_V2 = {"hidden_weight": 0.0, "svd": False, "crops": 0.0, "noise": 0.0, "optimizer": "adamw"}

PRESETS: dict[str, dict[str, Any]] = {
    "minilmv2": _MINILM_V2 | {"lr": 6e-4},
    "korean": {
        **_MINILM_V2,
        "teacher": "klue/roberta-base",
        "max_tokens": 128,
        "batch_size": 128,
        "steps": 30_000,
        "lr": 2e-4,
        "warmup": 0.1,
    },
}
