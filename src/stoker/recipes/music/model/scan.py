"""Mamba's selective scan (Gu and Dao 2023), in chunks and with its own gradient.

    state[t] = exp(step[t] * rates) * state[t - 1] + into[t] * step[t] * inputs[t]
    output[t] = out_of[t] . state[t]

In the paper, `inputs` is x, `steps` Δ, `rates` A, `into` B and `out_of` C. Only the state before each chunk
is saved, and the backward pass recomputes the chunk.
"""

from typing import Any

import torch
from torch import Tensor

from stoker.nn.compiling import uncompiled

# Values of state in one chunk: what a CPU's cache holds, and what keeps a GPU busy.
_CHUNK_VALUES = {"cpu": 1 << 19}
_CHUNK_VALUES_ELSEWHERE = 1 << 25
_SHORTEST_CHUNK = 8


@uncompiled
def selective_scan(
    inputs: Tensor, steps: Tensor, rates: Tensor, into: Tensor, out_of: Tensor, parallel: bool | None = None
) -> Tensor:
    """`inputs` and `steps` are [time, row, channel], `rates` [state, channel], the others [time, row, state].

    Within a chunk, a `parallel` scan takes log2 of its length in rounds. It is the default except on a CPU.
    """
    parallel = not inputs.is_cpu if parallel is None else parallel
    with torch.autocast(inputs.device.type, enabled=False):
        dtype = torch.promote_types(inputs.dtype, torch.float32)
        inputs, steps, rates, into, out_of = (
            x.to(dtype).contiguous() for x in (inputs, steps, rates, into, out_of)
        )
        return _Scan.apply(inputs * steps, steps, rates, into, out_of, parallel)


def scan_step(
    state: Tensor, inputs: Tensor, steps: Tensor, rates: Tensor, into: Tensor, out_of: Tensor
) -> tuple[Tensor, Tensor]:
    """One time step: the output, and the new state, [row, state, channel]."""
    state = (steps[:, None] * rates).exp() * state + into[..., None] * (inputs * steps)[:, None]
    return (out_of[:, None] @ state)[:, 0], state


def _accumulate(values: Tensor, decays: Tensor, backward: bool, parallel: bool) -> None:
    """In place, add to each value its neighbour's total, decayed. `decays[t]` lies between t and t + 1."""
    if not parallel:
        slices, factors = values.unbind(), decays.unbind()
        for t in reversed(range(len(factors))) if backward else range(len(factors)):
            slices[t + (not backward)].addcmul_(factors[t], slices[t + backward])
        return
    reach = 1
    while reach < len(values):
        earlier, later = values[:-reach], values[reach:]
        (earlier if backward else later).add_(decays * (later if backward else earlier))
        decays, reach = decays[:-reach] * decays[reach:], 2 * reach


def _chunk(
    first: Tensor, drives: Tensor, steps: Tensor, rates: Tensor, into: Tensor, parallel: bool, room: Tensor
) -> tuple[Tensor, Tensor]:
    """The states with the one before them, [1 + time, row, state, channel], and the decays between them.

    Both are views of `room`, which all chunks reuse, as allocating costs more than the arithmetic.
    """
    states, decays = room[0, : len(steps) + 1], room[1, : len(steps)]
    torch.mul(steps[:, :, None], rates, out=decays).exp_()
    states[0] = first
    torch.mul(into[..., None], drives[:, :, None], out=states[1:])
    _accumulate(states, decays, False, parallel)
    return states, decays


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        drives: Tensor,
        steps: Tensor,
        rates: Tensor,
        into: Tensor,
        out_of: Tensor,
        parallel: bool,
    ) -> Tensor:
        state, outputs = drives.new_zeros(drives.shape[1], *rates.shape), torch.empty_like(drives)
        length = max(
            _SHORTEST_CHUNK, _CHUNK_VALUES.get(drives.device.type, _CHUNK_VALUES_ELSEWHERE) // state.numel()
        )
        context.chunks, context.parallel = [], parallel
        context.size = (min(length, len(drives)) + 1, *state.shape)
        room = drives.new_empty(2, *context.size)
        for at in (slice(start, start + length) for start in range(0, len(drives), length)):
            context.chunks.append((at, state))
            states, _ = _chunk(state, drives[at], steps[at], rates, into[at], parallel, room)
            outputs[at] = (out_of[at, :, None] @ states[1:])[:, :, 0]
            state = states[-1].clone()
        context.save_for_backward(drives, steps, rates, into, out_of)
        return outputs

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        drives, steps, rates, into, out_of = context.saved_tensors
        of_drives, of_steps, of_rates, of_into, of_out = (torch.zeros_like(x) for x in context.saved_tensors)
        upstream, carried, room = upstream.contiguous(), None, drives.new_empty(3, *context.size)
        for at, first in reversed(context.chunks):
            states, decays = _chunk(first, drives[at], steps[at], rates, into[at], context.parallel, room)
            of_out[at] = (upstream[at, :, None] @ states[1:].mT)[:, :, 0]
            of_states = torch.mul(out_of[at, ..., None], upstream[at, :, None], out=room[2, : len(decays)])
            if carried is not None:
                of_states[-1] += carried
            _accumulate(of_states, decays[1:], True, context.parallel)
            of_drives[at] = (into[at, :, None] @ of_states)[:, :, 0]
            of_into[at] = (drives[at, :, None] @ of_states.mT)[:, :, 0]
            carried = of_states.mul_(decays)[0].clone()
            of_exponents = of_states.mul_(states[:-1])
            of_steps[at] = torch.mul(of_exponents, rates, out=decays).sum(dim=2)
            of_rates += of_exponents.mul_(steps[at, :, None]).sum(dim=(0, 1))
        return of_drives, of_steps, of_rates, of_into, of_out, None
