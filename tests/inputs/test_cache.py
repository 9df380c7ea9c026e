import numpy as np
from support.toy import flip_a_bit

from stoker.inputs.cache import Entry, cache_folder, cached


def test_an_entry_is_built_once_mapped_and_built_again_if_damaged():
    builds = []

    def values(key):
        build = lambda: builds.append(key) or Entry({"values": np.arange(1000)}, {})  # noqa: E731
        return cached("kind", key, build).arrays["values"]

    assert isinstance(values("a").base, np.memmap)
    values("a")
    flip_a_bit(next(cache_folder().glob("*/values.npy")))
    assert np.array_equal(values("a"), np.arange(1000))
    values("b")
    assert builds == ["a", "a", "b"]
