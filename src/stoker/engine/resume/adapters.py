"""Writing a peft model's adapter as `PeftModel.from_pretrained` reads it."""

import shutil
import sys
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import nn


def write_adapters(model: nn.Module, folder: Path) -> list[str]:
    """Returns the names of the peft models in `model`. If there are several, each gets a sub-folder."""
    peft = sys.modules.get("peft")  # without it there is no such model, and importing it takes seconds
    found = {name: own for name, own in model.named_modules() if peft and isinstance(own, peft.PeftModel)}
    for name, module in found.items():
        _write(module, folder / name if len(found) > 1 else folder)
    return list(found)


def _write(model: Any, folder: Path) -> None:
    model.save_pretrained(str(folder))
    (folder / "README.md").unlink(missing_ok=True)  # a blank form
    # peft leaves out weights of the base that the user unfroze, but loads them if they are there.
    unfrozen = {
        name: parameter.detach().cpu().contiguous()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and model.peft_config.keys().isdisjoint(name.split("."))
    }
    for path in folder.rglob("adapter_model.safetensors"):
        if unfrozen:
            save_file(load_file(path) | unfrozen, path, metadata={"format": "pt"})
        shutil.copymode(path.with_name("adapter_config.json"), path)  # safetensors makes its files private
