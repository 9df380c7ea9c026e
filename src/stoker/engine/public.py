"""The engine's public interface: all that a recipe, or a user, builds on."""

from stoker.engine.data.shards.source import Shards
from stoker.engine.fit import Result, fit
from stoker.engine.hardware.devices import Device
from stoker.engine.settings import Budget, Guard, Optim, Recipe, Runtime, Select
from stoker.engine.task import Mean, Stage, Step, Task

__all__ = [
    "Budget",
    "Device",
    "Guard",
    "Mean",
    "Optim",
    "Recipe",
    "Result",
    "Runtime",
    "Select",
    "Shards",
    "Stage",
    "Step",
    "Task",
    "fit",
]
