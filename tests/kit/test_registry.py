"""A package whose recipe is broken spoils nothing else."""

from pathlib import Path

import pytest
from support.commands import command

from stoker.kit import registry

STORED = Path(__file__).parents[1] / "stored" / "format-1"
BROKEN = {
    "missing": ("no_such_module:SPEC", "ModuleNotFoundError: No module named 'no_such_module'"),
    "failing": ("failing_recipe:SPEC", "ZeroDivisionError"),
    "misnamed": ("json:SPEC", "AttributeError"),
    "mistyped": ("json:loads", "has to name a RecipeSpec"),
}


@pytest.fixture(autouse=True)
def broken_package(tmp_path, monkeypatch):
    """It has no summary, and also claims the name of a built-in recipe."""
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1\n")
    entries = [f"{name} = {target}" for name, (target, _) in BROKEN.items()]
    (info / "entry_points.txt").write_text("\n".join(["[stoker.recipes]", *entries, "forecast = json:SPEC"]))
    (tmp_path / "failing_recipe.py").write_text("1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    registry.recipes.cache_clear()
    yield
    registry.recipes.cache_clear()


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"]])
def test_help_lists_every_recipe(words):
    listed = {line.split()[0] for line in command(*words).out.splitlines() if line.strip()}
    assert listed >= {*registry.BUILT_IN, *BROKEN}


def test_the_other_recipes_work():
    assert command("predict", STORED / "forecast-model", STORED / "forecast.jsonl").lines


@pytest.mark.parametrize("name", BROKEN)
def test_using_it_names_the_recipe_and_the_cause(name):
    error = command("train", name, "data.csv", "--out", "run", code=2).err
    assert f'"{name}"' in error and BROKEN[name][1] in error and "Traceback" not in error
