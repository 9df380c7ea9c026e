"""Gradient clipping: to a fixed norm, and adaptively (ZClip, Kumar et al. 2025)."""

import math

from stoker.engine.parts import NormHistory
from stoker.engine.settings import Optim

_WARMUP_STEPS = 25
_THRESHOLD = 2.5
_DECAY = 0.99


def clipped_norm(norm: float, optim: Optim, history: NormHistory) -> float:
    """The norm to scale the gradient to. With ZClip, this also updates `history`."""
    if not math.isfinite(norm):
        return norm
    ceiling = math.inf if optim.clip is None else optim.clip
    if not optim.zclip:
        return min(norm, ceiling)
    history.count += 1
    if history.count <= _WARMUP_STEPS:
        before = history.mean
        history.mean += (norm - before) / history.count
        history.variance += ((norm - before) * (norm - history.mean) - history.variance) / history.count
        return min(norm, ceiling)
    deviation = math.sqrt(history.variance) + 1e-12
    z = (norm - history.mean) / deviation
    clipped = min(history.mean + _THRESHOLD**2 * deviation / z if z > _THRESHOLD else norm, ceiling)
    history.mean = _DECAY * history.mean + (1 - _DECAY) * clipped
    history.variance = _DECAY * history.variance + (1 - _DECAY) * (clipped - history.mean) ** 2
    return clipped
