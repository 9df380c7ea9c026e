"""Randomness is derived from where the run is, and never carried from step to step."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
import xxhash


def derive(*key: int | str) -> int:
    """A 64-bit seed for a key, such as (seed, stage, step, position)."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, key)).encode())


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed Python, NumPy and torch, on the host and on `device`."""
    random.seed(seed)
    # NumPy and torch run the same algorithm on 32 bits: each gets its own half, or they would agree.
    np.random.seed(seed >> 32)
    # Not torch.manual_seed, which visits every backend and takes 200 times as long.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Give the caller's generators back as they were."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
