"""An untrained music model writes as many notes as it may, which takes long. These make it write few."""

import contextlib
from unittest import mock

import numpy as np

from stoker.recipes.music.data.phrases import END
from stoker.recipes.music.evaluation import assessment
from stoker.recipes.music.model import vae
from stoker.recipes.music.model.notes import drafts
from stoker.recipes.music.model.notes.writing import _Writer


def _few_positions(before, ticks, order, allowed=vae.allowed_positions):
    return allowed(before, ticks, order.masked_fill(order > 4, vae.MOST_NOTES))


def _ending_soon(self, logits, *rest, draw=_Writer._draw):
    return draw(self, logits + 6 * (np.arange(logits.shape[1]) == END), *rest)


@contextlib.contextmanager
def short_music():
    with (
        mock.patch.object(vae, "allowed_positions", _few_positions),
        mock.patch.object(_Writer, "_draw", _ending_soon),
        mock.patch.object(drafts, "DRAFTS", 4),
        mock.patch.multiple(assessment, GENERATED_SONGS=2, COMPARED_BARS=2, COUNTDOWN=0, _CONTROLLED_BARS=1),
    ):
        yield
