"""What a prior is asked to write."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.recipes.music.data.sequences import Repertoire, Template, conditions
from stoker.recipes.music.data.song import Ints, Song

LONGEST_FREE_SONG = 256
SHORTEST_FREE_SONG = 4


@dataclass(frozen=True, eq=False)
class Request:
    """One song to write, in C major or A minor."""

    template: Template
    bars: int | None
    """After the prompt. With None the model ends the song."""
    prompt: Song | None = None
    gaps: NDArray[np.bool_] | None = None
    """[bar, track]: the phrases of the prompt to write too."""
    chords: Ints | None = None
    """[bar, half]: a progression, which starts at the first bar to be written, and goes round."""

    @functools.cached_property
    def frame(self) -> Song:
        """The prompt, and empty bars after it."""
        template = self.template
        prompt = self.prompt or Song(template.tracks, [], [], np.empty((0, 6), np.int64))
        meters = prompt.meters + [template.meter] * (LONGEST_FREE_SONG if self.bars is None else self.bars)
        start = int(prompt.bar_starts[-1])
        tempos = [*((tick, tempo) for tick, tempo in prompt.tempos if tick < start), (start, template.tempo)]
        return dataclasses.replace(prompt, meters=meters, tempos=tempos)

    @functools.cached_property
    def wanted(self) -> NDArray[np.bool_]:
        """[bar, track]: the phrases of the frame to write."""
        wanted = np.ones((len(self.frame.meters), len(self.frame.tracks)), bool)
        if self.prompt is not None:
            wanted[: len(self.prompt.meters)] = False if self.gaps is None else self.gaps
        return wanted

    def conditions(self, repertoire: Repertoire) -> tuple[Ints, NDArray[np.float32]]:
        densities = np.full(len(self.frame.meters), self.template.density)
        return conditions(self.frame, self.template, repertoire, densities, ends=self.bars is not None)
