"""One process's way to the blocks: straight from a plain local file, and else through the cache."""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from stoker.engine.data.permutation import Indices
from stoker.engine.data.shards.files import Cancel, File
from stoker.engine.data.shards.formats import Block, Format, Row
from stoker.engine.data.shards.index import THREADS, Index, check_of, scan
from stoker.engine.data.shards.order import Lanes, Window
from stoker.errors import InputError
from stoker.inputs.cache_pieces import Piece, cached_bytes
from stoker.inputs.eviction import PIECE

_RECENT_BLOCKS, _BLOCKS_AHEAD = 4, 16
# A piece of this many blocks is too dear to unpack twice, so it is kept from eviction while it is in use.
_LARGE_PIECE = 32


@dataclass
class _Feed:
    """What a process holds of one task's training rows, or of rows that it reads in order."""

    windows: list[Window] = field(default_factory=list)
    blocks: dict[int, Block] = field(default_factory=dict)
    pinned: dict[int, BinaryIO] = field(default_factory=dict)


class Reader:
    def __init__(self, files: Mapping[str, File], index: Index, block_bytes: int) -> None:
        self.process = os.getpid()
        self._files, self._index, self._block_bytes = files, index, block_bytes
        self._formats = {name: Format.of(files[name]) for name in index.names}
        self._pool, self._cancel = ThreadPoolExecutor(THREADS), Cancel()
        self._feeds: weakref.WeakKeyDictionary[Lanes, _Feed] = weakref.WeakKeyDictionary()
        self._recent = _Feed()

    def close(self) -> None:
        """Threads end at their next read."""
        self._cancel.set()
        self._pool.shutdown(wait=False, cancel_futures=True)
        for feed in (self._recent, *self._feeds.values()):
            self._keep_only(feed, set())

    def locate(self, row: int, ahead: bool = False) -> tuple[Block, int]:
        """A row's block and its number there, for rows that are read in the order of the files."""
        block = int(self._index.starts.searchsorted(row, "right")) - 1
        if block not in (held := self._recent).blocks:
            piece = int(self._index.piece_of[block])
            if ahead:
                near = self._index.piece_of[block : block + _BLOCKS_AHEAD]
                self._fetch_ahead(near[near > piece])
            self._keep_only(held, {*[*held.blocks, block][-_RECENT_BLOCKS:]})
            held.blocks[block] = self._load(block, held.pinned)
        return held.blocks[block], row - int(self._index.starts[block])

    def neighbouring_rows(self, rows: Indices) -> list[Row]:
        return [block[row] for block, row in (self.locate(index, ahead=True) for index in rows.tolist())]

    def training_rows(self, lanes: Lanes, epoch: int, batch: int, rows: Indices, ours: range) -> list[Row]:
        """Some `rows` of a batch. It fetches ahead in the lanes that are `ours`."""
        feed = self._feeds.get(lanes) or self._feeds.setdefault(lanes, _Feed())
        blocks = self._index.starts.searchsorted(rows, "right") - 1
        if (windows := lanes.windows(epoch, batch)) != feed.windows:
            new = [window for window in windows if window not in feed.windows and window.lane in ours]
            self._keep_only(feed, {block for window in windows for block in window.blocks.tolist()})
            coming = [*new, *(later for window in new for later in lanes.after(window))]
            self._fetch_ahead(self._index.piece_of[np.concatenate([blocks, *(w.blocks for w in coming)])])
            feed.windows = windows
        numbers, held = blocks.tolist(), feed.blocks
        for block in sorted({*numbers}.difference(held)):
            held[block] = self._load(block, feed.pinned)
        within = (rows - self._index.starts[blocks]).tolist()
        return [held[block][row] for block, row in zip(numbers, within, strict=True)]

    def _keep_only(self, feed: _Feed, blocks: set[int]) -> None:
        feed.blocks = {number: block for number, block in feed.blocks.items() if number in blocks}
        for piece in feed.pinned.keys() - {int(self._index.piece_of[block]) for block in blocks}:
            feed.pinned.pop(piece).close()

    def _fetch_ahead(self, pieces: Iterable[int]) -> None:
        for piece in dict.fromkeys(map(int, pieces)):
            if (cached := self._cached(piece)) is not None and not cached.path.exists():
                self._pool.submit(cached.prepare)

    def _load(self, block: int, pinned: dict[int, BinaryIO]) -> Block:
        name, number = self._index.shard_of(block)
        file, form, before = self._files[name], self._formats[name], self._index.shards[name].blocks[:number]
        piece = int(self._index.piece_of[block])
        if (cached := self._cached(piece)) is None:
            [data] = self._unpack(name, number, number + 1)
        else:
            data, opened = cached.read(block - int(self._index.piece_starts[piece]))
            if cached.blocks < _LARGE_PIECE or pinned.setdefault(piece, opened) is not opened:
                opened.close()
        if form.kind == "parquet":
            from stoker.engine.data.shards.parquet import Records

            return Records(file, data, int(before["rows"].sum()))
        return form.block(file, data, int(before["lines"].sum()))

    def _cached(self, piece: int) -> Piece | None:
        """None for a piece that is read where it lies."""
        start, stop = self._index.piece_starts[piece : piece + 2].tolist()
        name, first = self._index.shard_of(start)
        shard, form, last = self._index.shards[name], self._formats[name], first + stop - start
        if not (self._files[name].is_remote or form.codec or form.kind == "parquet"):
            return None
        layout = [int(shard.blocks["rows"][:first].sum()), check_of(shard.blocks[first:last].tobytes())]
        unpack = functools.partial(self._unpack, name, first, last)
        return Piece(PIECE, [shard.digest, shard.proof, layout], stop - start, unpack)

    def _unpack(self, name: str, first: int, last: int) -> Iterator[Any]:
        """Some blocks of a shard, as they were when it was indexed."""
        file, form, blocks = self._files[name], self._formats[name], self._index.shards[name].blocks
        if form.kind == "parquet":
            yield from self._unpack_parquet(name, first, last)
            return
        start = int(blocks["bytes"][:first].sum())
        with contextlib.ExitStack() as stack:
            stack.enter_context(_blaming_changes(file))
            stream = stack.enter_context(form.opened(file, self._cancel)) if form.codec else None
            for size, check in blocks[first:last][["bytes", "check"]].tolist():
                data = stream.read(size) if stream else file.read(start, start := start + size, self._cancel)
                if check_of(data) != check:
                    raise file.changed()
                yield data

    def _unpack_parquet(self, name: str, first: int, last: int) -> Iterator[Any]:
        from stoker.engine.data.shards import parquet

        file, shard, cancel = self._files[name], self._index.shards[name], self._cancel

        def require_unchanged() -> File:
            now = file.now()
            if now.stamp != shard.stamp and not scan(now, self._block_bytes, cancel).has_content_of(shard):
                raise file.changed()
            return now

        with _blaming_changes(file):
            read = functools.partial(parquet.read_footer, now := require_unchanged(), cancel)
            footer = cached_bytes(PIECE, [now.place, now.stamp], read) if file.is_remote else read()
            rows = shard.blocks["rows"]
            yield from parquet.unpack(now, footer, int(rows[:first].sum()), rows[first:last].tolist(), cancel)
            require_unchanged()


@contextlib.contextmanager
def _blaming_changes(file: File) -> Iterator[None]:
    """What was whole when it was indexed and now cannot be read has most likely been written to."""
    try:
        yield
    except InputError as error:
        if file.now() != file:
            raise file.changed() from error
        raise
