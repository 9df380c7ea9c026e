"""What a recipe in a package of its own builds on, beside the names of `stoker`."""

from stoker.inputs.cache import key_of
from stoker.inputs.tables import open_table
from stoker.kit.bootstrap import bootstrap
from stoker.kit.config import Reading, TrainConfig
from stoker.kit.launch import Launch
from stoker.kit.lineage import lineage_of
from stoker.kit.numeric import NumberReading, numeric_columns, read_numbers
from stoker.kit.outputs import written
from stoker.kit.spec import Evaluate, Predict, RecipeSpec, Service
from stoker.kit.splits import split_by_keys
from stoker.kit.stored import read_setup, rebuilt, write_setup
from stoker.kit.summary import ScoredOn, Summary, Verdict
from stoker.runs.files import digest_of

__all__ = [
    "Evaluate",
    "Launch",
    "NumberReading",
    "Predict",
    "Reading",
    "RecipeSpec",
    "ScoredOn",
    "Service",
    "Summary",
    "TrainConfig",
    "Verdict",
    "bootstrap",
    "digest_of",
    "key_of",
    "lineage_of",
    "numeric_columns",
    "open_table",
    "read_numbers",
    "read_setup",
    "rebuilt",
    "split_by_keys",
    "write_setup",
    "written",
]
