"""Which songs train, which validate and which test. No song is scored that a copy of it trained."""

import dataclasses
from collections import Counter
from pathlib import Path

import numpy as np

from stoker.errors import InputError
from stoker.inputs.names import folded
from stoker.kit.holdout import Mask, hold_out
from stoker.kit.lineage import Lineage
from stoker.recipes.music.config import Config
from stoker.recipes.music.data.catalogue import Catalogue, Listing
from stoker.recipes.music.data.midi import UNALIGNED, Player
from stoker.recipes.music.data.playback import play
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
    for name in sorted(splits.keys() - {"train"}):
        seen = ancestors.trained_on(splits[name].keys)
        if not (seen | ancestors.unseen(splits[name].keys)).all():
            notes.append(
                f"The model of --init has no full record of its songs. Scores hold if no {name} song is one."
            )
        _leave_out(splits, name, seen, "songs that the model of --init trained on", notes)
    for name, scored in (("val", "test"), ("train", "test"), ("train", "val")):
        if name in splits and scored in splits:
            copies = np.isin(splits[name].tunes, splits[scored].tunes)
            _leave_out(splits, name, copies, f"copies of {scored} songs", notes)
    if "train" in splits and "val" not in splits:
        songs = splits["train"]
        held = hold_out(songs.tunes, most=MOST_HELD_OUT, unseen=ancestors.unseen(songs.keys))
        splits |= {"train": songs.where(~held), "val": songs.where(held)}
    if not (splits.get("train") and splits.get("val")):
        raise InputError(
            f"{data} has too few songs to train on some and hold out others. Add songs, or pass --val."
        )
    sizes = (f"{len(splits[name]):,} {name}" for name in ("train", "val", "test") if name in splits)
    return splits | {"train": _spelt_alike(splits["train"])}, [*notes, f"Songs: {', '.join(sizes)}"]


def given_splits(
    data: Path, config: Config, player: Player, least_in_a_folder: int
) -> tuple[Splits, list[str]]:
    """As the flags and the table of songs have them. A folder of fewer tunes is named for those: no style."""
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


def _leave_out(splits: Splits, name: str, songs: Mask, what: str, notes: list[str]) -> None:
    if songs.all():
        raise InputError(f"All {len(songs):,} {name} songs are {what}. Name other songs for one of the two.")
    if songs.any():
        notes.append(f"{songs.sum():,} {name} songs are left out, as they are {what}")
        splits[name] = splits[name].where(~songs)


def _spelt_alike(songs: Split) -> Split:
    """Each style in its commonest spelling."""
    counts = Counter(style.strip() for style in songs.styles)
    spellings = {folded(style): style for style in sorted(counts, key=lambda style: (counts[style], style))}
    return dataclasses.replace(songs, styles=[spellings[folded(style)] for style in songs.styles])
