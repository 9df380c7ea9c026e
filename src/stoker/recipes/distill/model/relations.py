"""MiniLMv2's loss (Wang et al. 2021): how far the student's Q·Qᵀ, K·Kᵀ and V·Vᵀ lie from the teacher's.

The relations of a batch take far more memory than its activations. So they are made a chunk at a time,
and each chunk gives its gradient at once and is dropped.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.nn.packing import Group, group_rows
from stoker.nn.transfers import to_device

# Pairs of a query and a key in one chunk. On a CPU, what its caches hold.
_CHUNK_PAIRS = {"cpu": 1 << 17}
_CHUNK_PAIRS_ELSEWHERE = 1 << 26
_LENGTH_MULTIPLE = 4
# How many times as much a pair costs here as in attention, which has fewer heads.
_PAIR_COST = 16
# Finite, so that two masked logits can be subtracted. It suffices, as a query's largest logit is >= 0.
_MASKED = -1e4


def relation_loss(
    student: Tensor, teacher: Tensor, lengths: Sequence[int], heads: int
) -> tuple[Tensor, Tensor]:
    """KL(teacher ‖ student), summed over the tokens, and averaged over the heads and the kinds; and that of
    each kind, which has no gradient.

    Both models' are [token, kind, width], with rows of `lengths` end to end. Their widths may differ.
    """
    with_gradient = student.requires_grad and torch.is_grad_enabled()
    with torch.autocast(student.device.type, enabled=False):
        return _Relations.apply(student, teacher, lengths, heads, with_gradient)


class _Relations(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        student: Tensor,
        teacher: Tensor,
        lengths: Sequence[int],
        heads: int,
        with_gradient: bool,
    ) -> tuple[Tensor, Tensor]:
        device, (tokens, kinds, width) = student.device, student.shape
        exact = torch.promote_types(student.dtype, torch.float32)
        bits, by_kind = student.new_zeros((), dtype=exact), student.new_zeros(kinds, dtype=exact)
        gradient = student.new_empty(tokens + 1, kinds * width, dtype=exact)  # the last is for padding
        for group in group_rows(np.array(lengths), device, _LENGTH_MULTIPLE, _PAIR_COST):
            length, real = group.mask.shape[1], to_device(torch.from_numpy(group.mask), device)
            indices = to_device(torch.from_numpy(group.indices), device)
            ours, theirs = (_by_head(side, indices, real.to(exact), heads) for side in (student, teacher))
            slopes, by_head = torch.empty_like(ours), ours.new_zeros(len(ours), 1, 1)
            parts = ours, theirs, _mask(group, kinds * heads, ours), by_head, slopes
            size = max(1, _CHUNK_PAIRS.get(device.type, _CHUNK_PAIRS_ELSEWHERE) // length**2)
            chunks = zip(*(part.split(size) for part in parts), strict=True)
            for number, (own, taught, mask, each, slope) in enumerate(chunks):
                mixed = number * size % heads + len(own) > heads  # it has heads of more than one kind
                summed = _divergence(
                    own, taught, mask, each if mixed else None, slope if with_gradient else None
                )
                bits += summed
                if not mixed:  # which saves a pass over the relations
                    each[0] = summed
            by_kind += by_head.view(-1, kinds, heads).sum(dim=(0, 2))
            if with_gradient:
                by_token = slopes.view(len(real), -1, length).mT.flatten(0, 1)
                gradient.index_copy_(0, indices.where(real, tokens).flatten(), by_token)
        nats = math.log(2) / (kinds * heads)
        if with_gradient:
            gradient = gradient[:tokens].view(student.shape)
            context.save_for_backward(gradient.mul_(-nats * _scale(width // heads)))
        context.mark_non_differentiable(by_kind.mul_(kinds * nats))
        return bits * nats, by_kind

    @staticmethod
    def backward(context: Any, outer: Tensor, _: Tensor) -> tuple[Tensor, None, None, None, None]:
        return context.saved_tensors[0] * outer, None, None, None, None


def _scale(head_width: int) -> float:
    """The factor on both queries and keys. Logits are in base 2, as exp2 takes a third of exp's time."""
    return math.sqrt(math.log2(math.e) / math.sqrt(head_width))


def _by_head(values: Tensor, indices: Tensor, real: Tensor, heads: int) -> Tensor:
    """[row and head, head's width, position], scaled, in the type of `real`, and 0 at padding.

    A query of zeros relates evenly to the real keys in both models, so it adds no loss and no gradient.
    """
    head_width, (rows, length) = values.shape[2] // heads, indices.shape
    padded = values.flatten(1).index_select(0, indices.flatten()).view(rows, length, -1)
    scaled = padded.mT.to(real.dtype, memory_format=torch.contiguous_format).contiguous()
    return scaled.mul_(real[:, None] * _scale(head_width)).view(-1, head_width, length)


def _mask(group: Group, heads: int, like: Tensor) -> Tensor:
    """[row and head, key, 1], for only those last keys that are padding in some row."""
    padding = ~group.mask[:, group.mask.sum(axis=1).min() :, None].repeat(heads, axis=0)
    return to_device(torch.from_numpy(padding), like.device).to(like.dtype) * _MASKED


def _shifted_logits(values: Tensor, mask: Tensor) -> Tensor:
    """The attention logits, [row and head, key, query], less each query's maximum."""
    logits = values.mT @ values
    count, length, _ = logits.shape
    logits[:, length - mask.shape[1] :] += mask
    # In two steps, as torch vectorises this only along an axis of 32 or more.
    folded = logits.view(count, -1, _LENGTH_MULTIPLE * length).amax(dim=1).view(count, -1, length).unbind(1)
    return logits.sub_(functools.reduce(torch.maximum, folded)[:, None])


def _divergence(
    student: Tensor, teacher: Tensor, mask: Tensor, each: Tensor | None, slope: Tensor | None
) -> Tensor:
    """The chunk's summed KL in bits.

    That of each head goes into `each`, and the negative gradient in `student`, unscaled, into `slope`.
    """
    ours, theirs = _shifted_logits(student, mask), _shifted_logits(teacher, mask)
    # Log-softmax is the logit less the log of the sum. The log of a softmax that has underflowed would
    # have no gradient where the student is most wrong.
    gaps = theirs - ours
    our_sums, their_sums = (logits.exp2_().sum(dim=1, keepdim=True) for logits in (ours, theirs))
    theirs *= their_sums.reciprocal()
    log_ratios = (our_sums / their_sums).log2_()
    bits = torch.dot(theirs.view(-1), gaps.view(-1)) + log_ratios.sum()
    if each is not None:
        flat = len(each), 1, -1
        torch.baddbmm(log_ratios.sum(dim=2, keepdim=True), theirs.view(flat), gaps.view(flat).mT, out=each)
    if slope is not None:
        surplus = theirs.addcmul_(ours, our_sums.reciprocal_(), value=-1)
        torch.bmm(student, surplus, out=slope).baddbmm_(student, surplus.mT)  # as a query, then as a key
    return bits
