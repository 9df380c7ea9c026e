"""The demo's data: Bach's chorales as an installed music21 has them, edited by Margaret Greentree."""

from pathlib import Path
from typing import Any

from music21 import converter, corpus, midi

from stoker.runs.files import replacing

_CHORALES = 120


def write_chorales(folder: Path, most: int | None = None) -> list[Path]:
    found = sorted(path for path in map(Path, corpus.getComposer("bach")) if path.suffix == ".mxl")
    targets = [folder / f"{source.stem}.mid" for source in found[:most]]
    for source, target in zip(found, targets, strict=False):
        if not target.exists():
            score: Any = converter.parse(source, forceSource=True, storePickle=False)
            with replacing(target) as partial:
                partial.write_bytes(midi.translate.streamToMidiFile(score).writestr())
    return targets


def write_demo(folder: Path) -> tuple[Path, dict[str, Any], Path]:
    """Write the demo's files, and return its training data, its settings and a file to try."""
    first, *_ = write_chorales(folder, _CHORALES)
    sizes = {"width": 96, "prior_width": 96, "prior_layers": 2, "batch_size": 96}
    return folder, sizes | {"steps": 1200, "epochs": (0.5, 12, 2, 4)}, first
