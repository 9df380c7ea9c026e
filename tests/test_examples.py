import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["own_model.py", "two_stages.py"])
def test_an_example_learns(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    metrics = runpy.run_path(str(EXAMPLES / name))["result"].metrics
    assert metrics["loss"] < 0.6  # guessing among ten digits scores 2.3
