"""What a run keeps of the model of --init: all that its weights depend on, unless a flag says otherwise."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from stoker.kit.launch import Launch
from stoker.kit.stored import read_setup
from stoker.nn.encoders import PretrainedEncoder, rebuild_pretrained
from stoker.nn.fresh_encoder import FRESH
from stoker.recipes.tag.config import ENCODER, MAX_TOKENS, Config
from stoker.recipes.tag.predict import ENCODER_FOLDER, Setup
from stoker.runs.files import read_json, write_text, writing
from stoker.runs.folder import RunFolder
from stoker.runs.model_folder import ModelFolder

_COPY = ".init"
_FILES = ("tag.json", f"{ENCODER_FOLDER}/config.json", f"{ENCODER_FOLDER}/tokenizer.json")


@dataclass(frozen=True)
class Parent:
    folder: Path
    setup: Setup
    max_tokens: int

    def encoder(self, max_tokens: int) -> PretrainedEncoder:
        """Without its weights."""
        built = rebuild_pretrained(self.folder / ENCODER_FOLDER)
        built.tokenizer.enable_truncation(min(max_tokens, self.max_tokens))
        return PretrainedEncoder(built.network, built.tokenizer)

    def vocabulary(self) -> dict[str, int]:
        import tokenizers

        return tokenizers.Tokenizer.from_file(str(self.folder / _FILES[2])).get_vocab()


def keep_copy(parent: Parent | None, run: Path) -> None:
    """So that the run resumes alike, whatever becomes of the folder of --init."""
    folder = RunFolder(run).path / _COPY
    with writing(folder):
        (folder / ENCODER_FOLDER).mkdir(parents=True, exist_ok=True)
    if parent is not None:
        for name in _FILES:
            write_text(folder / name, (parent.folder / name).read_text(encoding="utf-8"))


def find_parent(config: Config, launch: Launch) -> Parent | None:
    """None unless --init names a finished `tag` run or its model."""
    if config.init is None:
        return None
    run, init = RunFolder(launch.out), RunFolder(config.init)
    places = (
        [run.path / _COPY] if run.has_begun() and (run.path / _COPY).exists() else [init.path, init.model]
    )
    for folder in places:
        if all((folder / name).exists() for name in _FILES):
            max_tokens = read_json(folder / _FILES[2])["truncation"]["max_length"]
            return Parent(folder, read_setup(ModelFolder(folder, "tag"), Setup), max_tokens)
    return None


def settled(config: Config, parent: Parent | None) -> Config:
    """With a value for each default. An `encoder` that is still None is the parent's pretrained one."""
    if parent is None:
        encoder, max_tokens = config.encoder or ENCODER, config.max_tokens or MAX_TOKENS
        return dataclasses.replace(config, encoder=encoder, max_tokens=max_tokens)
    max_tokens = config.max_tokens or parent.max_tokens
    # Only the original knows how long a window it can take.
    own = FRESH if parent.setup.fresh else ENCODER if max_tokens > parent.max_tokens else None
    return dataclasses.replace(
        config,
        encoder=config.encoder or own,
        max_tokens=max_tokens,
        label_names=config.label_names or tuple(parent.setup.label_names),
        units=config.units or ("characters" if parent.setup.units == "characters" else None),
    )
