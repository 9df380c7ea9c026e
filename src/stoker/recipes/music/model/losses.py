"""The losses of the four stages."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stoker.engine.public import Mean, Step
from stoker.nn.compiling import uncompiled
from stoker.nn.transfers import to_device
from stoker.recipes.music.data.phrases import END, FIELDS, Batch
from stoker.recipes.music.data.sequences import SlotBatch
from stoker.recipes.music.model.network import Composer, LatentPrior
from stoker.recipes.music.model.notes.network import NotePrior
from stoker.recipes.music.model.notes.questions import UNASKED, Lesson
from stoker.recipes.music.model.vae import FORBIDDEN

MASKED_FRACTION = 0.15
MEAN_SPAN = 3
KL_WEIGHT = 0.01
# Velocities are mostly the noise of playing, which would use up the latent's capacity.
_FIELD_WEIGHTS = (1.0, 1.0, 1.0, 0.25)
_KIND_WEIGHT = 0.25


def spans_to_mask(lengths: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.bool_]:
    """[step, field]: 15% of each phrase's events, rounded at random, in spans of about 3. Never its end."""
    masked, start = np.zeros(sum(lengths) * len(FIELDS), bool), 0
    for length in lengths:
        events = (length - 1) * len(FIELDS)
        count = int(MASKED_FRACTION * events + rng.random())
        if count:
            spans = max(1, int(count / MEAN_SPAN + rng.random()))
            sizes = 1 + rng.multinomial(count - spans, np.full(spans, 1 / spans))
            gaps = np.sort(rng.choice(events - count + 1, spans, replace=False))
            masked[start + np.repeat(gaps, sizes) + np.arange(count)] = True
        start += length * len(FIELDS)
    return masked.reshape(-1, len(FIELDS))


@uncompiled
def _draw_masked(batch: Batch) -> list[Tensor]:
    """The mask, [step, field], and then each field's masked steps."""
    chosen = spans_to_mask(batch.lengths, np.random.default_rng(int(torch.randint(1 << 62, ()))))
    arrays = chosen, *map(np.flatnonzero, chosen.T)
    return [to_device(torch.from_numpy(array), batch.events.device) for array in arrays]


def infilling_loss(model: Composer, batch: Batch) -> Mean:
    masked, *by_field = _draw_masked(batch)
    states, total = model.encoder.states(batch, masked), torch.zeros(())
    for field, (head, steps) in enumerate(zip(model.infilling, by_field, strict=True)):
        total = total + F.cross_entropy(
            head(states[steps]).float(), batch.events[steps, field], reduction="sum"
        )
    return Mean(total, masked.sum())


def divergences(mean: Tensor, log_variance: Tensor) -> Tensor:
    """The KL divergence from the standard normal, [phrase, dimension], in nats."""
    return (mean.square() + log_variance.exp() - 1 - log_variance) / 2


@dataclass(frozen=True)
class Reconstruction:
    """The VAE's loss: cross-entropy per event, plus the KL weight times the KL per dimension."""

    mean_notes: float
    """Per training phrase. Dividing by a constant keeps the loss a sum over phrases, which splits exactly."""
    smoothing: float
    kl_weight: float

    def __call__(self, model: Composer, batch: Batch, step: Step) -> Mean:
        mean, log_variance = model.encoder(batch)
        latents = mean + (log_variance / 2).exp() * torch.randn_like(mean) if self.kl_weight else mean
        is_note, phrases = batch.events[:, 0] != END, len(batch.ticks)
        total, right = torch.zeros(()), is_note
        for field, logits in enumerate(model.decoder(latents, batch)):
            log_p, allowed, true = logits.log_softmax(dim=1), logits > FORBIDDEN, batch.events[:, field]
            uniform = (log_p * allowed).sum(dim=1) / allowed.sum(dim=1)  # only over what the grammar allows
            losses = -log_p.gather(1, true[:, None])[:, 0].lerp(uniform, self.smoothing)
            total = total + _FIELD_WEIGHTS[field] * (losses * is_note if field else losses).sum()
            if field < 3 and not torch.is_grad_enabled():
                right = right & (logits.argmax(dim=1) == true)
        divergence = divergences(mean, log_variance).mean(dim=1).sum()
        reconstruction = total / (len(FIELDS) * self.mean_notes + 1)
        if not torch.is_grad_enabled():
            step.log("note_accuracy", Mean(right.sum(), is_note.sum()))
        step.log("reconstruction", Mean(reconstruction, phrases))
        step.log("kl", Mean(divergence, phrases))
        return Mean(reconstruction + self.kl_weight * divergence, phrases)


def note_prior_loss(model: Composer, lesson: Lesson, step: Step) -> Mean:
    """The cross-entropy per choice. The terms are each kind of choice's part of it."""
    assert isinstance(model.prior, NotePrior)
    echo, first, second, kind, *fields = (own.sum() for own in model.prior.losses(lesson))
    count = sum(
        (own.answers != UNASKED).sum() for own in (*lesson.plan, lesson.kinds, *lesson.phrases.fields)
    )
    terms = {"form_loss": echo + kind, "chord_loss": first + second, "note_loss": sum(fields[:3])}
    for name, total in (terms | {"velocity_loss": fields[3]}).items():
        step.log(name, Mean(total, count))
    return Mean(sum(terms.values()) + _FIELD_WEIGHTS[3] * fields[3], count)


def prior_loss(model: Composer, slots: SlotBatch, step: Step) -> Mean:
    assert isinstance(model.prior, LatentPrior)
    states, kinds = model.prior.states(slots).flatten(0, 1), slots.kinds.flatten()
    of_kinds = F.cross_entropy(model.prior.kinds(states).float(), kinds, ignore_index=-1, reduction="sum")
    # Rounded up to few sizes, as the CPU's matrix library compiles a kernel for each.
    rows = F.pad(new := slots.new, (0, -len(new) % 64))
    of_latents = model.prior.head.losses(states[rows], slots.latents.flatten(0, 1)[rows])[: len(new)].sum()
    count = (kinds >= 0).sum()
    step.log("latent_loss", Mean(of_latents, count))
    step.log("kind_loss", Mean(of_kinds, count))
    return Mean(of_latents + _KIND_WEIGHT * of_kinds, count)
