"""`Shards`: the rows of many files, as a task takes them."""

import contextlib
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stoker.engine.data.shards.files import Pattern, list_files
from stoker.engine.data.shards.formats import Format, Row
from stoker.engine.data.shards.index import Index, ShardIndex, index_shards
from stoker.engine.data.shards.order import BLOCKS_A_WINDOW
from stoker.engine.data.shards.reader import Reader
from stoker.engine.settings import require_count, require_within
from stoker.errors import InputError, listing

Place = str | os.PathLike[str]
INDEX_KEY = "shard_index"
"""In a run's plan. It says where rows lie, so it is no part of what a resume compares."""


class Shards:
    """Rows from Parquet, JSON Lines, text or WebDataset tar files, here or in a bucket. A row is a dict.

    Args:
        pattern: such as "corpus/*.parquet" or "s3://bucket/train-{000..127}.tar", or a list of such.
        lanes: how many parts of the data each batch draws on. Ranks divide them, so make it a multiple of
            the most ranks that the run may get.
        window_mb: how much of the data is shuffled together, and in the memory of each data worker.
        round_mb: how much of compressed files and large row groups is unpacked into the cache and mixed at a
            time; by default up to 16 GB. Less starts sooner, and suits files that are already shuffled.
    """

    def __init__(
        self,
        pattern: Place | Sequence[Place],
        *,
        lanes: int = 16,
        window_mb: float = 128,
        round_mb: float | None = None,
    ) -> None:
        require_count("lanes", lanes)
        require_within("window_mb", window_mb, 0.001, 1 << 18)
        require_within("round_mb", window_mb if round_mb is None else round_mb, window_mb)
        self.round_mb = round_mb and float(round_mb)
        self._given = [pattern] if isinstance(pattern, str | os.PathLike) else list(pattern)
        if not self._given:
            raise InputError("Shards got an empty list. Give it files or patterns.")
        self._patterns = [each for given in self._given for each in Pattern.all_of(given)]
        self.lanes, self.window_mb = lanes, float(window_mb)
        self._block_bytes = int(window_mb * 2**20 / BLOCKS_A_WINDOW)
        self._index: Index | None = None
        self._reader: Reader | None = None
        self.files = list_files(self._patterns)
        for file in self.files.values():
            Format.of(file)

    def __repr__(self) -> str:
        return f"Shards({listing(map(os.fspath, self._given), 3)})"

    def __len__(self) -> int:
        return self.index.rows

    def __bool__(self) -> bool:
        return True  # without indexing

    def __getitem__(self, index: int) -> Row:
        """Quick for neighbouring rows. A row far from the last may unpack a whole file."""
        block, row = self.reader.locate(range(len(self))[operator.index(index)])
        return block[row]

    def __iter__(self) -> Iterator[Row]:
        """In the order of the files."""
        for index in range(len(self)):
            block, row = self.reader.locate(index, ahead=True)
            yield block[row]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None}

    def place(self, index: int) -> str:
        """Where a row is, such as "a.jsonl, line 7"."""
        block, row = self.reader.locate(index)
        return block.place(row)

    def file_by_file(self) -> Iterator[tuple[str, Iterator[tuple[str, Row]]]]:
        """Each file's place, and its rows after their places. A file is indexed only once it is reached."""
        for name, file in self.files.items():
            index = Index(index_shards({name: file}, self._block_bytes, {}))
            with contextlib.closing(Reader(self.files, index, self._block_bytes)) as reader:
                located = (reader.locate(row, ahead=True) for row in range(index.rows))
                yield file.place, ((block.place(row), block[row]) for block, row in located)

    @property
    def index(self) -> Index:
        """Made on first use, so that a resume can take it from the run instead."""
        return self._index or self.use(index_shards(self.files, self._block_bytes, {}))

    def use(self, shards: Mapping[str, ShardIndex]) -> Index:
        """Take an index, which another rank may have made."""
        if self._index is not None and self._index.shards == shards:
            return self._index
        if missing := shards.keys() - self.files.keys():
            raise InputError(f"{self!r} lacks {listing(sorted(missing))} on this machine. Copy all shards.")
        if not (index := Index(shards)).rows:
            raise InputError(f"{self!r} holds no row.")
        self.close()
        self._index = index
        return index

    def describe(self, before: Mapping[str, Any]) -> dict[str, Any]:
        """For a run's plan: the shards as they are now, in the blocks that they had `before`."""
        self.close()
        self.files = files = list_files(self._patterns)
        own = self._index.shards if self._index else {}
        earlier = {name: own[name] for name in own.keys() & files if own[name].stamp == files[name].stamp}
        earlier |= {name: ShardIndex.from_json(stored) for name, stored in before.get(INDEX_KEY, {}).items()}
        shards = self.use(index_shards(files, self._block_bytes, earlier)).shards
        return {
            "shards": {name: {"rows": one.rows, "content": one.content} for name, one in shards.items()},
            "count": len(self),
            "lanes": self.lanes,
            "window_mb": self.window_mb,
            "round_mb": self.round_mb,
            INDEX_KEY: {name: one.as_json() for name, one in shards.items()},
        }

    @property
    def reader(self) -> Reader:
        """A forked worker makes its own, as it inherits no threads."""
        if self._reader is None or self._reader.process != os.getpid():
            index = self.index
            self._reader = Reader(self.files, index, self._block_bytes)
        return self._reader

    def close(self) -> None:
        """Stop fetching ahead and free the blocks. The rows can still be read."""
        if self._reader is not None and self._reader.process == os.getpid():
            self._reader.close()
        self._reader = None
