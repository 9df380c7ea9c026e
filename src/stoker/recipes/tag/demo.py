"""The demo's data: the Markdown READMEs of the installed Python packages, with their authors' links."""

import importlib.metadata
from pathlib import Path
from typing import Any

from stoker.runs.files import write_text

SETTINGS = {"encoder": "fresh", "max_tokens": 128, "steps": 400}


def write_demo(folder: Path) -> tuple[Path, dict[str, Any], Path]:
    """Write the demo's files, and return its training data, its settings and a file to try."""
    readmes = {
        package.metadata["Name"]: str(package.metadata.json.get("description", ""))
        for package in importlib.metadata.distributions()
        if "markdown" in str(package.metadata.json.get("description_content_type"))
    }
    for name, text in readmes.items():
        write_text(folder / f"{name}.md", text)
    return folder, SETTINGS, folder / "torch.md"
