"""Train PyTorch models in runs that resume bit for bit and survive faults."""

import importlib
from typing import TYPE_CHECKING

from stoker.errors import InputError, StokerError, StokerWarning, Stopped
from stoker.version import __version__

if TYPE_CHECKING:
    from stoker.cli.progress import Progress
    from stoker.engine.public import (
        Budget,
        Device,
        Guard,
        Mean,
        Optim,
        Recipe,
        Result,
        Runtime,
        Select,
        Shards,
        Stage,
        Step,
        Task,
    )
    from stoker.explain.auditing import audit
    from stoker.explain.replaying import replay
    from stoker.hf.task import hf_task
    from stoker.kit.registry import load
    from stoker.nn.packing import Tokens
    from stoker.nn.unpadded import token_states
    from stoker.report.fitting import fit
    from stoker.runs.model_folder import read_weights

__all__ = [
    "Budget",
    "Device",
    "Guard",
    "InputError",
    "Mean",
    "Optim",
    "Progress",
    "Recipe",
    "Result",
    "Runtime",
    "Select",
    "Shards",
    "Stage",
    "Step",
    "StokerError",
    "StokerWarning",
    "Stopped",
    "Task",
    "Tokens",
    "__version__",
    "audit",
    "fit",
    "hf_task",
    "load",
    "read_weights",
    "replay",
    "token_states",
]

_HOMES = {
    "Progress": "cli.progress",
    "Tokens": "nn.packing",
    "token_states": "nn.unpadded",
    "audit": "explain.auditing",
    "fit": "report.fitting",
    "hf_task": "hf.task",
    "load": "kit.registry",
    "replay": "explain.replaying",
    "read_weights": "runs.model_folder",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # On first use, so that `stoker --help` does not wait for torch.
        if name not in __all__:
            raise AttributeError(f"module 'stoker' has no attribute {name!r}")
        return getattr(importlib.import_module(f"stoker.{_HOMES.get(name, 'engine.public')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
