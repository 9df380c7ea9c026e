import gc
import os

# Before torch loads. Tests run two at a time, and their models are too small to gain from threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def cache_of_shared_fixtures(tmp_path_factory):
    os.environ["STOKER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def s3(monkeypatch):
    from support.s3 import use

    return use(monkeypatch)


@pytest.fixture
def move_to(tmp_path, monkeypatch):
    """`move_to("name")`: from now on, be on that machine, which is empty the first time."""
    return lambda name: monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "machines" / name))


def pytest_collection_finish():
    """A full collection would walk through all of torch and transformers, in half a second each time."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no cuda device")
