"""Which songs train, which validate and which test. No copy of a training song is scored."""

import dataclasses
from collections import Counter
from pathlib import Path

import numpy as np

from stoker.errors import InputError
from stoker.inputs.names import folded
from stoker.kit.lineage import Lineage
from stoker.kit.splits import split_by_keys
from stoker.recipes.music.config import Config
from stoker.recipes.music.data.catalogue import Catalogue, Listing
from stoker.recipes.music.data.midi.playback import play
from stoker.recipes.music.data.midi.reading import UNALIGNED, Player
from stoker.recipes.music.data.prepare import Split, read_songs

Splits = dict[str, Split]
MOST_HELD_OUT = 200


def prepare(data: Path, config: Config, ancestors: Lineage) -> tuple[Splits, list[str]]:
    """The splits "train", "val" and perhaps "test", and notes on how they were read."""
    splits, notes = given_splits(data, config, play, least_in_a_folder=2)
    if not config.unaligned and (doubt := next((note for note in notes if UNALIGNED in note), None)):
        raise InputError(
            f"{doubt.removeprefix('warning: ')}, and a model would learn no rhythm from these songs. "
            "Align the files to their beats, or pass --unaligned to train on them as they are."
        )
    if "train" not in splits:
        raise InputError(f"{config.songs} leaves no song of {data} for training. Give some the split train.")
    tunes = {name: songs.tunes for name, songs in splits.items()}
    chosen = split_by_keys(
        tunes, ancestors, notes.append, kind="tune", unit="song", max_held_out=MOST_HELD_OUT
    )
    splits = {name: splits.get(name, splits["train"]).where(rows) for name, rows in chosen.rows.items()}
    sizes = (f"{len(splits[name]):,} {name}" for name in ("train", "val", "test") if name in splits)
    return splits | {"train": _spelt_alike(splits["train"])}, [*notes, f"Songs: {', '.join(sizes)}"]


def given_splits(
    data: Path, config: Config, player: Player, least_in_a_folder: int
) -> tuple[Splits, list[str]]:
    """The splits that the flags and --songs give. A folder with too few tunes is not taken for a style."""
    catalogue, splits = Catalogue(config.songs, config.encoding, config.sheet), Splits()
    notes = list(catalogue.notes)
    for name, path in config.split_paths(data).items():
        songs, read = read_songs(path, player)
        found = [catalogue.find(file) for file in songs.names]
        notes += read
        if config.songs is not None and name == "train" and None in found:
            if not any(found):
                example = Path(songs.names[0]).name
                raise InputError(f'{config.songs} names no file of {path}. Write each as "{example}".')
            notes.append(f"{found.count(None):,} songs are not in {config.songs}")
        listed = [listing or Listing() for listing in found]
        tunes = Counter(folder for folder, _ in {*zip(map(folded, songs.styles), songs.tunes, strict=True)})
        styles = [
            listing.style or (folder if name != "train" or tunes[folded(folder)] >= least_in_a_folder else "")
            for listing, folder in zip(listed, songs.styles, strict=True)
        ]
        sides = np.array([listing.split or name if name == "train" else name for listing in listed])
        for side in np.unique(sides).tolist():
            if side in splits:
                raise InputError(f"Both {config.songs} and --{side} name {side} songs. Drop one of them.")
            splits[side] = dataclasses.replace(songs, styles=styles).where(sides == side)
    return splits, notes


def _spelt_alike(songs: Split) -> Split:
    """Each style in its commonest spelling."""
    counts = Counter(style.strip() for style in songs.styles)
    spellings = {folded(style): style for style in sorted(counts, key=lambda style: (counts[style], style))}
    return dataclasses.replace(songs, styles=[spellings[folded(style)] for style in songs.styles])
