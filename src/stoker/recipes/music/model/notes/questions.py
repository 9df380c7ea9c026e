"""Songs as choices with their true answers: the rows and the batches that train the prior."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stoker.nn.packing import Packing, TracedPacking, mask_of
from stoker.recipes.music.data.phrases import END, FIELDS
from stoker.recipes.music.data.song import Ints
from stoker.recipes.music.model.notes import form
from stoker.recipes.music.model.notes.hints import Hints
from stoker.recipes.music.model.notes.phrase import Surroundings
from stoker.recipes.music.model.notes.sheet import NEW, OVER, VARIATION, Places

UNASKED = -1


@dataclass(frozen=True)
class Question:
    hints: Hints
    answers: Tensor

    @classmethod
    def of(cls, hints: Hints, answers: NDArray[Any]) -> "Question":
        return cls(hints, torch.tensor(answers, dtype=torch.int64))

    @classmethod
    def joined(cls, parts: Sequence["Question"]) -> "Question":
        return cls(Hints.joined([own.hints for own in parts]), torch.cat([own.answers for own in parts]))


@dataclass(frozen=True)
class Phrases:
    """Packed without padding. Each has a step for each note, and one for its end."""

    hints: Hints
    latents: Tensor
    """[phrase, 2, LATENT]: of its source, and of the track before it."""
    fields: list[Question]
    lengths: tuple[int, ...]
    owners: Tensor
    """[step]: the index of the step's phrase."""
    mask: Tensor
    """[phrase, step]: the attention mask, for compiled code."""

    @classmethod
    def of(cls, hints: Hints, latents: Tensor, fields: list[Question], lengths: tuple[int, ...]) -> "Phrases":
        owners = torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths))
        return cls(hints, latents, fields, lengths, owners, mask_of([*lengths, 0])[:-1])

    @classmethod
    def at(cls, at: Places) -> "Phrases":
        around, notes = Surroundings(at), [at.sheet.pool.notes[phrase] for phrase in at.own["phrase"]]
        cursor, events = around.through(notes)
        answers = np.where((events[:, :1] == END) & (np.arange(len(FIELDS)) > 0), UNASKED, events)
        fields = [Question.of(around.hints(cursor, events[:, :n]), answers[:, n]) for n in range(len(FIELDS))]
        lengths = tuple(len(own) + 1 for own in notes)
        return cls.of(around.phrase_hints(), torch.from_numpy(around.latents), fields, lengths)

    @classmethod
    def joined(cls, parts: Sequence["Phrases"]) -> "Phrases":
        return cls.of(
            Hints.joined([own.hints for own in parts]),
            torch.cat([own.latents for own in parts]),
            [Question.joined(field) for field in zip(*(own.fields for own in parts), strict=True)],
            tuple(length for own in parts for length in own.lengths),
        )

    def packing(self) -> Packing | TracedPacking:
        if torch.compiler.is_compiling():
            return TracedPacking(self.mask, len(self.owners), causal=True)
        return Packing(self.lengths, self.owners.device, causal=True)


@dataclass(frozen=True)
class Lesson:
    """Consecutive slots of one song, [slot, ...], or a batch of such, [slot, row, ...]."""

    labels: Tensor
    numbers: Tensor
    past_labels: Tensor
    past_latents: Tensor
    bars: Tensor
    """The flat indices of the slots at which a bar begins, or the song ends."""
    plan: list[Question]
    """For each of those, the echo and the two chords."""
    slots: Tensor
    """The flat indices of all slots but padding and the song's end."""
    echoed: Tensor
    """For each of those, the latent of the track's phrase in the echoed bar."""
    kinds: Question
    written: Tensor
    """Which of those are new or variations."""
    phrases: Phrases

    @classmethod
    def at(cls, at: Places, labels: Ints, numbers: NDArray[np.float32]) -> "Lesson":
        is_bar, is_slot = at.track == 0, at.own["echo"] != OVER
        bars, slots = at.where(is_bar), at.where(is_slot)
        chords = np.where(is_slot[is_bar, None], bars.own["chords"], UNASKED)
        plan = [Question.of(form.echo_hints(bars), bars.own["echo"])]
        plan += [Question.of(form.chord_hints(bars, half), chords[:, half]) for half in (0, 1)]
        own, (past_labels, past_latents) = slots.own, form.past(at)
        is_written = np.isin(own["kind"], (NEW, VARIATION))
        return cls(
            labels=torch.tensor(labels, dtype=torch.int64),
            numbers=torch.tensor(numbers),
            past_labels=torch.from_numpy(past_labels),
            past_latents=torch.from_numpy(past_latents),
            bars=torch.from_numpy(np.flatnonzero(is_bar)),
            plan=plan,
            slots=torch.from_numpy(np.flatnonzero(is_slot)),
            echoed=torch.from_numpy(form.source_latents(slots, own["echo"])),
            kinds=Question.of(form.kind_hints(slots), form.kind_class(own["kind"], own["lag"])),
            written=torch.from_numpy(np.flatnonzero(is_written)),
            phrases=Phrases.at(slots.where(is_written)),
        )

    def length(self) -> int:
        return len(self.labels)


def collate_lessons(rows: Sequence[Lesson]) -> Lesson:
    padded = {
        field.name: pad_sequence([getattr(row, field.name) for row in rows])
        for field in dataclasses.fields(Lesson)[:4]
    }
    firsts = np.cumsum([0, *(len(row.slots) for row in rows)]).tolist()
    return Lesson(
        **padded,
        bars=torch.cat([row.bars * len(rows) + number for number, row in enumerate(rows)]),
        plan=[Question.joined(own) for own in zip(*(row.plan for row in rows), strict=True)],
        slots=torch.cat([row.slots * len(rows) + number for number, row in enumerate(rows)]),
        echoed=torch.cat([row.echoed for row in rows]),
        kinds=Question.joined([row.kinds for row in rows]),
        written=torch.cat([row.written + first for row, first in zip(rows, firsts, strict=False)]),
        phrases=Phrases.joined([row.phrases for row in rows]),
    )
