"""Mamba's scan, forward and backward at 512 positions, against a step-by-step loop."""

import argparse
import time

import torch

from benchmarks.reporting import print_table, spread
from stoker.recipes.music.config import Config
from stoker.recipes.music.model.mamba import EXPANSION, STATE
from stoker.recipes.music.model.scan import scan_step, selective_scan

POSITIONS, ROWS, ROUNDS = 512, 4, 7


def loop(inputs, steps, rates, into, out_of):
    state, outputs = inputs.new_zeros(inputs.shape[1], *rates.shape), []
    for x, step, b, c in zip(inputs.unbind(), steps.unbind(), into.unbind(), out_of.unbind(), strict=True):
        output, state = scan_step(state, x, step, rates, b, c)
        outputs.append(output)
    return torch.stack(outputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device, channels = parser.parse_args().device, EXPANSION * Config.prior_width
    inputs, steps = (torch.rand(POSITIONS, ROWS, channels, device=device) / 10 for _ in range(2))
    into, out_of = (torch.randn(POSITIONS, ROWS, STATE, device=device) for _ in range(2))
    rates = -torch.arange(1.0, STATE + 1, device=device)[:, None].repeat(1, channels)
    given = [tensor.requires_grad_() for tensor in (inputs, steps, rates, into, out_of)]
    times = {loop: [], selective_scan: []}
    for _ in range(1 + ROUNDS):
        for scan, own in times.items():
            started = time.perf_counter()
            torch.autograd.grad(scan(*given).square().sum(), given)[2].sum().item()
            own.append(1000 * (time.perf_counter() - started))
    slow, fast = (own[1:] for own in times.values())
    ratios = [a / b for a, b in zip(slow, fast, strict=True)]
    print_table(
        ["Loop, ms", "Scan, ms", "Ratio"], [[spread(slow), spread(fast), spread(ratios, ".1f")]], device
    )


if __name__ == "__main__":
    main()
