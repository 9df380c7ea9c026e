"""What a run keeps of the model of --init: all that its weights depend on, unless a flag says otherwise."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from stoker.kit.launch import Launch
from stoker.kit.parent import Parent
from stoker.kit.stored import read_setup
from stoker.nn.encoders import PretrainedEncoder, rebuild_pretrained
from stoker.nn.fresh_encoder import FRESH
from stoker.recipes.tag.config import ENCODER, MAX_TOKENS, Config
from stoker.recipes.tag.predict import ENCODER_FOLDER, Setup
from stoker.runs.files import read_json, write_text, writing
from stoker.runs.folder import RunFolder
from stoker.runs.model_folder import ModelFolder

_FILES = ("tag.json", f"{ENCODER_FOLDER}/config.json", f"{ENCODER_FOLDER}/tokenizer.json")


@dataclass(frozen=True)
class Inherited:
    folder: Path
    setup: Setup
    max_tokens: int

    def encoder(self, max_tokens: int) -> PretrainedEncoder:
        """The encoder's architecture and tokenizer, without its weights."""
        built = rebuild_pretrained(self.folder / ENCODER_FOLDER)
        built.tokenizer.enable_truncation(min(max_tokens, self.max_tokens))
        return PretrainedEncoder(built.network, built.tokenizer)

    def vocabulary(self) -> dict[str, int]:
        import tokenizers

        return tokenizers.Tokenizer.from_file(str(self.folder / _FILES[2])).get_vocab()


def keep_copy(inherited: Inherited | None, run: Path) -> None:
    """Copy its files into the run, so that a resume does not need the folder of --init."""
    folder = RunFolder(run).inherited
    with writing(folder):
        (folder / ENCODER_FOLDER).mkdir(parents=True, exist_ok=True)
    if inherited is not None:
        for name in _FILES:
            write_text(folder / name, (inherited.folder / name).read_text(encoding="utf-8"))


def find_inherited(config: Config, launch: Launch) -> Inherited | None:
    """None unless --init names a finished `tag` run or its model."""
    if config.init is None:
        return None
    run = RunFolder(launch.out)
    if run.has_begun() and run.inherited.exists():
        model: ModelFolder | None = ModelFolder(run.inherited, launch.recipe)
    else:
        model = Parent(config.init, launch.recipe).model()
    if model is None or not all((model.path / name).exists() for name in _FILES):
        return None
    max_tokens = read_json(model.path / _FILES[2])["truncation"]["max_length"]
    return Inherited(model.path, read_setup(model, Setup), max_tokens)


def with_defaults(config: Config, inherited: Inherited | None) -> Config:
    """Fill in the settings not given. An `encoder` that is still None is the pretrained one of --init."""
    if inherited is None:
        encoder, max_tokens = config.encoder or ENCODER, config.max_tokens or MAX_TOKENS
        return dataclasses.replace(config, encoder=encoder, max_tokens=max_tokens)
    max_tokens = config.max_tokens or inherited.max_tokens
    # The stored encoder is cut to its max_tokens, so longer windows need the original.
    own = FRESH if inherited.setup.fresh else ENCODER if max_tokens > inherited.max_tokens else None
    return dataclasses.replace(
        config,
        encoder=config.encoder or own,
        max_tokens=max_tokens,
        label_names=config.label_names or tuple(inherited.setup.label_names),
        units=config.units or ("characters" if inherited.setup.units == "characters" else None),
    )
