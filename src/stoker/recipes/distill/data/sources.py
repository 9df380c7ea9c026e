"""What a corpus is made of: a file, a folder, an archive or shards, or the sources that a TOML file lists."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

from stoker.decoding import decode
from stoker.errors import InputError
from stoker.inputs.patterns import is_pattern, joined
from stoker.inputs.text import read_toml
from stoker.runs.buckets import shown


@dataclass(frozen=True)
class Source:
    path: Path | None = None
    """A file, a folder or an archive, or shards by a pattern or a URL."""
    dataset: str | None = None
    """A Hugging Face dataset, by name or folder."""
    subset: str | None = None
    """The dataset's configuration name."""
    split: str = "train"
    """The dataset's split."""
    field: str | tuple[str, ...] = ()
    """The columns or nested fields that hold text."""
    sheet: str | None = None
    """The sheet of a workbook."""
    cap: int | None = None
    """Read only the first this many texts."""
    weight: float = 1.0
    """The sampling weight of each text, relative to those of the other sources."""

    @property
    def name(self) -> str:
        return shown(self.path) if self.path else str(self.dataset)

    @property
    def is_shards(self) -> bool:
        return self.path is not None and (is_pattern(self.path) or self.path.suffix.lower() == ".zst")

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,) if isinstance(self.field, str) else self.field


@dataclass(frozen=True)
class _Listing:
    source: tuple[Source, ...] = ()


def sources_of(path: Path, fields: tuple[str, ...], sheet: str | None = None) -> list[Source]:
    """`fields` and `sheet` are for the sources that name none."""
    if path.suffix.lower() != ".toml":
        if str(path) != "-" and not path.exists() and not is_pattern(path):
            raise InputError(
                f"{path}: there is no such file or folder. "
                'A Hugging Face dataset goes into a TOML file, as [[source]] and dataset = "NAME".'
            )
        return [Source(path, field=fields, sheet=sheet)]
    if not (listed := decode(_Listing, read_toml(path), str(path)).source):
        raise InputError(f'{path} lists no source. Write [[source]] and under it path = "FILE".')
    return [
        _located(
            dataclasses.replace(source, field=source.fields or fields, sheet=source.sheet or sheet),
            path,
            number,
        )
        for number, source in enumerate(listed, 1)
    ]


def _located(source: Source, listing: Path, number: int) -> Source:
    """Validate the source, and resolve its path from the TOML file's folder."""
    place = f"{listing}, source {number}"
    if (source.path is None) == (not source.dataset):
        raise InputError(f"{place}: give either a path or a dataset.")
    if source.cap is not None and source.cap < 1:
        raise InputError(f"{place}: a cap of {source.cap} would read no text. Leave it out to read all.")
    if not 0 < source.weight < math.inf:
        raise InputError(f"{place}: the weight must be above 0, not {source.weight:g}.")
    if source.path is None:
        folder = listing.parent / Path(source.name).expanduser()
        return dataclasses.replace(source, dataset=str(folder.resolve())) if folder.is_dir() else source
    if source.subset is not None or source.split != Source.split:
        raise InputError(f"{place}: only a dataset has a subset and a split. Name the split's own file.")
    if not (path := joined(listing.parent, source.path.expanduser())).exists() and not is_pattern(path):
        raise InputError(f"{place}: there is no file or folder {path}. Paths start from the TOML file.")
    return dataclasses.replace(source, path=path)
