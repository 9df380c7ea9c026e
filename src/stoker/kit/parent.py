"""The run or model that --init names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from stoker.errors import InputError
from stoker.kit.lineage import run_of
from stoker.runs.mirror.reader import fetched_run
from stoker.runs.model_folder import MANIFEST, ModelFolder, open_model, read_weights


@dataclass(frozen=True)
class Parent:
    path: Path
    """A run or its URL, one of its checkpoints, or a model folder."""
    recipe: str
    """That of the new run. The parent may be of another."""

    def weights(self) -> dict[str, Tensor]:
        return read_weights(self.path)

    def load_into(self, model: nn.Module, flags: str) -> None:
        """Load all weights, or refuse. `flags` names the settings that decide their shapes."""
        weights = self.weights()
        if {k: v.shape for k, v in weights.items()} != {k: v.shape for k, v in model.state_dict().items()}:
            raise InputError(f"{self.path} is no {self.recipe} model of this {flags}.")
        model.load_state_dict(weights)

    def record(self) -> dict[str, Any]:
        """Its run.json. Empty if it is of another recipe, or a model folder without its run."""
        record = run_of(self.path).read_record()
        return record if record and record.get("recipe") == self.recipe else {}

    def model(self) -> ModelFolder | None:
        """None if it is of another recipe, a checkpoint, or an unfinished run."""
        run = fetched_run(self.path, "model")
        if not any((folder / MANIFEST).exists() for folder in (run.path, run.model)):
            return None
        return folder if (folder := open_model(run.path)).recipe == self.recipe else None

    def require_model(self, advice: str = "Leave out --init.") -> ModelFolder:
        if (folder := open_model(self.path)).recipe != self.recipe:
            raise InputError(f"--init {self.path} is no {self.recipe} model. {advice}")
        return folder
