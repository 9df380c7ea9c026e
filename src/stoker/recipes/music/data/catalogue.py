"""Which style and which split each song has: by its sub-folder, or by the user's table."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from stoker.errors import InputError, suggest
from stoker.inputs.names import folded
from stoker.inputs.tables import open_table

_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "dev": "val", "test": "test"}


@dataclass(frozen=True)
class Listing:
    style: str = ""
    split: str = ""


def _plain(name: str) -> str:
    return re.sub(r"\.(midi?|kar|rmi)$", "", folded(name.replace("\\", "/")))


def _unpadded(name: str) -> str:
    """Without the zeros that a spreadsheet drops from 007."""
    return re.sub(r"(^|/)0+(?=\d+$)", r"\1", name)


class Catalogue:
    def __init__(self, path: Path | None, encoding: str | None, sheet: str | None = None) -> None:
        self._listed: dict[str, Listing] = {}
        self.notes: list[str] = []
        if path is None:
            return
        with open_table(path, ["song", "style", "split"], encoding, sheet=sheet) as table:
            song = table.find("file") if table.find("song") is None else None
            song = table.require("song", "It names the MIDI files.") if song is None else song
            columns = [table.find("style"), table.find("split")]
            if columns == [None, None]:
                raise InputError(f'{table.name} has neither a column "style" nor a column "split".')
            for row in table.rows:
                style, split = ("" if column is None else row.cells[column] for column in columns)
                if split and split.lower() not in _SPLITS:
                    raise InputError(
                        f'{table.place(row)}: there is no split "{split}". {suggest(split, _SPLITS)}'
                    )
                listing = Listing(style, _SPLITS.get(split.lower(), ""))
                first = self._listed.setdefault(_plain(row.cells[song]), listing)
                if row.cells[song] and (folded(first.style), first.split) != (folded(style), listing.split):
                    raise InputError(
                        f'{table.place(row)}: "{row.cells[song]}" is listed before with another style or '
                        "split. Keep one of the rows, or tell two files apart by their folders."
                    )
            self.notes = table.notes()
        self._listed = {_unpadded(name): own for name, own in self._listed.items()} | self._listed

    def find(self, name: str) -> Listing | None:
        """By the longest end of the file's path that the table has."""
        parts = _plain(name).split("/")
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        spellings = (spelling for end in ends for spelling in (end, _unpadded(end)))
        return next((self._listed[spelling] for spelling in spellings if spelling in self._listed), None)


def folder_styles(names: list[str]) -> list[str]:
    """Each file's first folder below those that all of them share."""
    folders = [PurePosixPath(name.replace("\\", "/")).parent.parts for name in names]
    shared = 0
    while all(len(parts) > shared and parts[shared] == folders[0][shared] for parts in folders):
        shared += 1
    return [parts[shared] if len(parts) > shared else "" for parts in folders]
