"""The settings of `music`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stoker.engine.settings import LearningRate, require_count, require_lr, require_within
from stoker.errors import InputError
from stoker.kit.config import Reading, TrainConfig

Head = Literal["notes", "flow", "mse"]
MOST_BARS = 2000
HEAD_WIDTH = 32
_WIDEST, _MOST_LAYERS = 2048, 48


@dataclass(frozen=True)
class Config(TrainConfig):
    songs: Path | None = None
    """A table whose column song names files, with a column style, a column split, or both."""
    unaligned: bool = False
    """Train although the bar lines seem not to be where the music has them, as in free playing."""
    width: int = 192
    """The width of the VAE's transformers."""
    layers: int = 2
    """The layers of the VAE's encoder, and as many of its decoder."""
    prior_width: int = 192
    """The width of the prior, a Mamba over the VAE's latents."""
    prior_layers: int = 3
    """The layers of the prior."""
    head: Head = "notes"
    """How the prior writes a phrase: note by note, or as a latent, by flow matching or by regression."""
    sigma_reparam: bool = False
    """Use σReparam, a learned spectral norm, in the VAE's layers."""
    restarts: bool = False
    """Restart the learning rate after 1,000 steps and at doubling periods, instead of one decay."""
    freeze_vae: bool = False
    """Freeze the VAE of --init, and train only a new prior."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """The optimiser of the weight matrices."""
    lr: LearningRate = 3e-3
    """The VAE's peak learning rate. Its last stage uses a tenth of it. With auto, short trials choose it."""
    prior_lr: float | None = None
    """The prior's peak learning rate. By default 5e-3, or 2e-3 with --head flow or mse."""
    weight_decay: float = 0.01
    """The weight decay of the weight matrices."""
    label_smoothing: float = 0.02
    """The label smoothing of the decoder's targets."""
    epochs: tuple[float, float, float, float] | None = None
    """Epochs of infilling (0 skips it), autoencoder, VAE and prior; under --steps or --budget, weights.
    By default 0.5 12 2 5, or 20 for a prior over latents."""
    batch_size: int = 192
    """Phrases per step."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("batch_size", self.batch_size)
        for name in ("layers", "prior_layers", "width", "prior_width"):
            require_count(name, getattr(self, name))
            require_within(name, getattr(self, name), 1, _WIDEST if "width" in name else _MOST_LAYERS)
        if self.width % HEAD_WIDTH:
            raise InputError(f"--width must be a multiple of {HEAD_WIDTH}, not {self.width}.")
        require_lr("lr", self.lr)
        for name in ("prior_lr", "weight_decay"):
            require_within(name, getattr(self, name) or 0, 0)
        require_within("label_smoothing", self.label_smoothing, 0, 0.5)
        for epochs in self.stage_epochs:
            require_within("epochs", epochs, 0, 1e6)
        if len(self.stage_epochs) != 4 or min(self.stage_epochs[1:]) <= 0:
            raise InputError("--epochs takes four numbers, of which only the first may be 0.")
        if self.freeze_vae and self.init is None:
            raise InputError("--freeze-vae needs --init, the run whose VAE to keep.")

    @property
    def stage_epochs(self) -> tuple[float, ...]:
        """A prior that writes notes learns its songs by heart sooner."""
        return (0.5, 12, 2, 5 if self.head == "notes" else 20) if self.epochs is None else self.epochs


@dataclass(frozen=True)
class Generating:
    bars: int | None = None
    """How many bars to write, after any prompt. By default the model ends the song."""
    key: str | None = None
    """Such as "A minor" or "F# major"."""
    tempo: float | None = None
    """Quarter notes per minute."""
    density: float | None = None
    """From 0, as sparse as the sparsest training song, to 1, as dense as the densest."""
    style: str | None = None
    """One of the styles of the training songs."""
    meter: str | None = None
    """Such as 3/4."""
    prompt: Path | None = None
    """A MIDI file to continue. Its tracks, key, tempo, meter and density go on."""
    redo: str | None = None
    """Bars of --prompt to write anew, so that they fit both sides, such as 9-16. The first bar is 1."""
    accompany: Path | None = None
    """A MIDI file, such as a melody, to add the other tracks to."""
    chords: str | None = None
    """A progression to follow and repeat: "Am F C G" has a chord a bar, and "Am | F G" two in its second."""
    temperature: float = 0.9
    """The sampling temperature: higher is more varied."""
    seed: int = 0
    """The same seed gives the same song."""

    def __post_init__(self) -> None:
        require_count("bars", self.bars)
        require_count("seed", self.seed, least=0)
        require_within("bars", self.bars or 1, 1, MOST_BARS)
        require_within("tempo", 120 if self.tempo is None else self.tempo, 10, 1000)
        require_within("density", self.density or 0, 0, 1)
        require_within("temperature", self.temperature, 0, 2)
        if self.accompany is not None and self.prompt is not None:
            raise InputError("Give either --accompany or --prompt, not both.")
        if self.redo is not None and self.prompt is None:
            raise InputError("--redo needs --prompt, the song whose bars to write anew.")
        for flag in ("accompany", "redo"):
            for name in ("bars", "tempo", "meter"):
                if getattr(self, flag) is not None and getattr(self, name) is not None:
                    raise InputError(
                        f"--{flag} keeps the bars, tempo and meter of the file. Leave out --{name}."
                    )


@dataclass(frozen=True)
class Sounding:
    soundfont: Path | None = None
    """For an --out that ends in .wav: the .sf2 or .sf3 file of its instruments. By default a plain tone."""


@dataclass(frozen=True)
class GeneratingFile(Sounding, Generating):
    pass


@dataclass(frozen=True)
class Predicting(Sounding, Reading):
    interpolate: tuple[int, int] | None = None
    """Two bars of the input, counted from 1. The output goes from the one to the other."""
    bars: int = 8
    """The length of an interpolation."""
    picture: Path | None = None
    """Also draw the piano roll, as PNG, SVG or PDF."""


@dataclass(frozen=True)
class Evaluating(Reading):
    all_rows: bool = False
    """Also score the songs that the model trained on."""


PRESETS: dict[str, dict[str, Any]] = {
    "large": {
        "width": 416,
        "layers": 4,
        "prior_width": 384,
        "prior_layers": 5,
        "sigma_reparam": True,
        "restarts": True,
        "optimizer": "adamw",
        "lr": 3e-4,
        "prior_lr": 1e-4,
        "label_smoothing": 0.1,
        "epochs": (5, 20, 10, 50),
    }
}
