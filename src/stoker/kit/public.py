"""What a recipe in a package of its own builds on, beside the names of `stoker`."""

from stoker.inputs.cache import key_of
from stoker.inputs.numbers import NumberReader
from stoker.inputs.tables import open_table
from stoker.kit.config import Reading, TrainConfig
from stoker.kit.holdout import hold_out
from stoker.kit.launch import Launch
from stoker.kit.outputs import written
from stoker.kit.spec import Demo, Evaluate, Predict, RecipeSpec
from stoker.kit.stored import read_setup, rebuilt, write_setup

__all__ = [
    "Demo",
    "Evaluate",
    "Launch",
    "NumberReader",
    "Predict",
    "Reading",
    "RecipeSpec",
    "TrainConfig",
    "hold_out",
    "key_of",
    "open_table",
    "read_setup",
    "rebuilt",
    "write_setup",
    "written",
]
