"""Which style and which split each song has: by its sub-folder and by chance, or by the user's table."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from stoker.errors import InputError, suggest
from stoker.inputs.tables import open_table

_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "dev": "val", "test": "test"}


@dataclass(frozen=True)
class Listing:
    style: str = ""
    split: str = ""


def _plain(name: str) -> str:
    """Without a suffix, and without the zeros that a spreadsheet drops from 007."""
    bare = re.sub(r"\.(midi?|kar|rmi)$", "", name.replace("\\", "/").casefold())
    return re.sub(r"(^|/)0+(?=\d+$)", r"\1", bare)


class Catalogue:
    def __init__(self, path: Path | None, encoding: str | None) -> None:
        self._listed: dict[str, Listing] = {}
        self.notes: list[str] = []
        if path is None:
            return
        with open_table(path, ["song", "style", "split"], encoding) as table:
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
                self._listed[_plain(row.cells[song])] = Listing(style, _SPLITS.get(split.lower(), ""))
            self.notes = table.notes()

    def find(self, name: str) -> Listing | None:
        """By the longest end of the file's path that the table has."""
        parts = _plain(name).split("/")
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((self._listed[end] for end in ends if end in self._listed), None)


def folder_styles(names: list[str]) -> list[str]:
    """Each file's first folder below those that all of them share."""
    folders = [PurePosixPath(name.replace("\\", "/")).parent.parts for name in names]
    shared = 0
    while all(len(parts) > shared and parts[shared] == folders[0][shared] for parts in folders):
        shared += 1
    return [parts[shared] if len(parts) > shared else "" for parts in folders]
