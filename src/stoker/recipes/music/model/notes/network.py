"""The prior that writes notes: a Mamba over slots, and a small transformer within each phrase."""

import functools
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.nn.dropout import Dropout
from stoker.nn.transformer import Block
from stoker.recipes.music.config import HEAD_WIDTH
from stoker.recipes.music.data.sequences import Repertoire
from stoker.recipes.music.data.song import LATENT, Meter, Song, Track
from stoker.recipes.music.model.backbone import Backbone
from stoker.recipes.music.model.notes.form import PAST_COUNTS
from stoker.recipes.music.model.notes.hints import Hints, Layout
from stoker.recipes.music.model.notes.questions import UNASKED, Lesson, Phrases, Question
from stoker.recipes.music.model.notes.sheet import analysed
from stoker.recipes.music.model.vae import FORBIDDEN, attend_to_past

_PHRASE_LAYERS = 2
_DROPOUT = 0.1
_OTHER_TARGETS = 13
"""Of pointers: no class, and the pitch classes."""


class Inputs(nn.EmbeddingBag):
    def __init__(self, width: int, layout: Layout) -> None:
        super().__init__(layout.inputs, width, mode="sum")
        nn.init.normal_(self.weight, std=0.1)


class Choice(nn.Module):
    """The logits of one choice. Each pointer adds a logit of its own, and one that its group shares."""

    groups: Tensor

    def __init__(self, width: int, inner: int, layout: Layout) -> None:
        super().__init__()
        self.inputs = Inputs(width, layout)
        self.feed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, inner),
            nn.GELU(),
            nn.Linear(inner, width),
            Dropout(_DROPOUT),
        )
        self.norm = nn.LayerNorm(width)
        self.sizes = layout.classes, layout.counts, sum(layout.pointers), len(layout.pointers)
        self.outputs = nn.Embedding(sum(self.sizes), width)
        nn.init.normal_(self.outputs.weight, std=0.005)
        groups = torch.from_numpy(np.repeat(np.arange(len(layout.pointers)), layout.pointers))
        self.register_buffer("groups", groups, persistent=False)

    def forward(self, states: Tensor, hints: Hints) -> tuple[Tensor, Tensor]:
        """The logits, and the states for the next choice. `states` already have the hints' inputs."""
        states = states + self.feed(states)
        classes, counts, own, shared = self.outputs.weight.split(self.sizes)
        weight = torch.cat([classes, counts, own + F.embedding(self.groups, shared)])
        logits, trust, pointed = F.linear(self.norm(states), weight).float().split(self.sizes[:3], dim=1)
        count, (rows, counted, kinds) = logits.shape[1], hints.counted
        summed = F.pad(logits, (0, _OTHER_TARGETS)).scatter_add(1, hints.pointers.long(), pointed)
        votes = trust.flatten().index_select(0, rows * trust.shape[1] + kinds) * hints.strengths
        summed = summed.flatten().index_add(0, rows * summed.shape[1] + counted, votes).view_as(summed)
        logits = summed[:, :count]
        if count == 128:  # pitches
            logits = logits + summed[:, -12:].repeat(1, 11)[:, :count]
        return logits.where(hints.allowed, FORBIDDEN), states

    def given(self, states: Tensor, hints: Hints) -> tuple[Tensor, Tensor]:
        return self(states + self.inputs(hints.inputs), hints)


@functools.cache
def _any_lesson() -> Lesson:
    """For the sizes of the choices."""
    song = Song([Track("", 0, False)], [Meter()], [], np.array([[0, 0, 0, 60, 24, 84]]))
    sheet = analysed(song, np.zeros((1, LATENT), np.float32))
    return Lesson.at(
        sheet.at(np.zeros(1, np.int64), 0), np.zeros((1, 0), np.int64), np.zeros((1, 0), np.float32)
    )


def _numbered(choices: Iterable[Choice]) -> nn.ModuleDict:
    """Not a list, whose members sharding would gather only for their `forward`."""
    return nn.ModuleDict({str(number): choice for number, choice in enumerate(choices)})


def _losses(logits: Tensor, question: Question) -> Tensor:
    return F.cross_entropy(logits, question.answers, ignore_index=UNASKED, reduction="none")


class NotePrior(Backbone):
    def __init__(self, width: int, layers: int, repertoire: Repertoire) -> None:
        super().__init__(width, layers, [*repertoire.label_counts(), *PAST_COUNTS])
        lesson = _any_lesson()
        heads = max((n for n in range(1, width // HEAD_WIDTH + 1) if width % n == 0), default=1)
        self.plan = _numbered(Choice(width, 2 * width, own.hints.layout) for own in lesson.plan)
        self.echoed = nn.Linear(LATENT, width, bias=False)
        self.kind = Choice(width, 2 * width, lesson.kinds.hints.layout)
        self.phrase = Inputs(width, lesson.phrases.hints.layout)
        self.references = nn.Linear(2 * LATENT, width, bias=False)
        self.guide = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.blocks = nn.ModuleList(Block(width, heads, _DROPOUT) for _ in range(_PHRASE_LAYERS))
        inner = (width, 3 * width, 2 * width, width // 2 + 1)
        self.fields = _numbered(
            Choice(width, size, own.hints.layout)
            for size, own in zip(inner, lesson.phrases.fields, strict=True)
        )

    def plan_choices(self) -> list[Choice]:
        return [choice for choice in self.plan.values() if isinstance(choice, Choice)]

    def field_choices(self) -> list[Choice]:
        return [choice for choice in self.fields.values() if isinstance(choice, Choice)]

    def kind_logits(self, states: Tensor, echoed: Tensor, hints: Hints) -> tuple[Tensor, Tensor]:
        return self.kind.given(states + self.dropout(self.echoed(echoed)), hints)

    def guides(self, states: Tensor, latents: Tensor, hints: Hints) -> Tensor:
        """What each step of a phrase starts from, given the states after its kind."""
        references = self.dropout(self.references(latents.flatten(1)))
        return self.guide(states + references).float() + self.phrase(hints.inputs)

    def next_note(self, states: Tensor, pasts: list[list[Tensor]]) -> Tensor:
        """One step of each phrase through the blocks. It extends their KV caches, `pasts`."""
        for block, past in zip(self.blocks, pasts, strict=True):
            states = block(states, attention=functools.partial(attend_to_past, past))
        return states

    def phrase_losses(self, states: Tensor, phrases: Phrases) -> list[Tensor]:
        """For each field, the negative log-likelihood of each step."""
        choices, packing = self.field_choices(), phrases.packing()
        states = F.embedding(phrases.owners, self.guides(states, phrases.latents, phrases.hints))
        states = F.pad(states + choices[0].inputs(phrases.fields[0].hints.inputs), (0, 0, 0, packing.filler))
        for block in self.blocks:
            states = block(states, attention=functools.partial(packing.attend, p=0.0, scale=None))
        states, losses = states[: len(phrases.owners)], []
        for field, (choice, question) in enumerate(zip(choices, phrases.fields, strict=True)):
            logits, states = (choice.given if field else choice)(states, question.hints)
            losses.append(_losses(logits, question))
        return losses

    def losses(self, lesson: Lesson) -> list[Tensor]:
        """Negative log-likelihoods: of echoes, first chords, second chords, kinds, and the four fields."""
        states = self(lesson.labels, lesson.numbers, lesson.past_labels, lesson.past_latents).flatten(0, 1)
        planning, losses = F.embedding(lesson.bars, states), []
        for choice, question in zip(self.plan_choices(), lesson.plan, strict=True):
            logits, planning = choice.given(planning, question.hints)
            losses.append(_losses(logits, question))
        logits, states = self.kind_logits(
            F.embedding(lesson.slots, states), lesson.echoed, lesson.kinds.hints
        )
        notes = self.phrase_losses(F.embedding(lesson.written, states), lesson.phrases)
        return [*losses, _losses(logits, lesson.kinds), *notes]
