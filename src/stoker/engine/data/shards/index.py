"""Where a shard's rows are, block by block. It is found once, and kept in the cache and in run.json.

A block is about half a megabyte of whole rows. A piece is a run of blocks that can be read only from its
start: a compressed file, a Parquet row group, or a single block of a plain file.
"""

import base64
import dataclasses
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from stoker.engine.data.shards.files import Cancel, File
from stoker.engine.data.shards.formats import Format, damaged, require_utf8
from stoker.inputs.cache_pieces import cached_bytes
from stoker.inputs.eviction import INDEX
from stoker.runs.files import digest_of

THREADS = 8
# The layout alone decides the order of the rows, so a run keeps it when rows are mended. `weight` is the
# size in usual blocks, and `opens` marks a piece's first block.
_LAYOUT = ["rows", "weight", "opens"]
_FIELDS = [*_LAYOUT, "bytes", "lines", "check"]
_BLOCK = np.dtype([(name, "<u4") for name in _FIELDS])


def check_of(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) & 0xFFFFFFFF


@dataclass(frozen=True, eq=False)
class ShardIndex:
    blocks: NDArray[Any]
    stamp: str
    """Of the file that was read."""
    digest: str
    """Of all its bytes, decompressed. Of Parquet, of the footer."""
    scope: str = ""
    proof: str = ""
    """Of Parquet: the file's checksum, or its ETag, which spares a download. Only proofs of one `scope`
    can be compared."""
    known_as: str = ""
    """The `content` of the copy that the run began with."""

    @property
    def content(self) -> str:
        return self.known_as or digest_of([self.digest, self.proof])

    @property
    def rows(self) -> int:
        return int(self.blocks["rows"].sum())

    def has_content_of(self, other: "ShardIndex") -> bool:
        return self.digest == other.digest and (self.scope != other.scope or self.proof == other.proof)

    def as_json(self) -> dict[str, str]:
        columns = np.stack([self.blocks[name] for name in _FIELDS])
        packed = base64.b64encode(zlib.compress(columns.tobytes())).decode()
        return {name: value for name, value in (vars(self) | {"blocks": packed}).items() if value}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ShardIndex":
        columns = np.frombuffer(zlib.decompress(base64.b64decode(stored["blocks"])), "<u4")
        blocks = columns.reshape(len(_FIELDS), -1).T.copy().view(_BLOCK).ravel()
        return cls(**{**stored, "blocks": blocks})


def index_shards(
    files: Mapping[str, File], block_bytes: int, before: Mapping[str, ShardIndex]
) -> dict[str, ShardIndex]:
    """A file that nobody has written to since `before` is not read."""
    cancel = Cancel()

    def one(name: str) -> ShardIndex:
        file, earlier = files[name], before.get(name)
        if earlier is not None and earlier.stamp == file.stamp:
            return earlier
        found = scan(file, block_bytes, cancel)
        return found if earlier is None else _in_layout_of(earlier, found, file, block_bytes, cancel)

    with ThreadPoolExecutor(THREADS) as pool:
        try:
            return dict(zip(files, pool.map(one, files), strict=True))
        finally:
            cancel.set()


def _in_layout_of(
    earlier: ShardIndex, found: ShardIndex, file: File, block_bytes: int, cancel: Cancel
) -> ShardIndex:
    """Rows that were mended keep their blocks, so that an epoch still sees each of them once."""
    if found.has_content_of(earlier):
        return dataclasses.replace(found, blocks=earlier.blocks, known_as=earlier.content)
    if found.rows != earlier.rows:
        return found
    if Format.of(file).kind == "parquet":
        return dataclasses.replace(found, blocks=earlier.blocks)
    blocks = _scan_stream(file, block_bytes, cancel, earlier.blocks["rows"].tolist()).blocks
    if not np.array_equal(blocks["rows"], earlier.blocks["rows"]):
        raise damaged(file, "its lines now end in a bare carriage return")
    blocks[_LAYOUT] = earlier.blocks[_LAYOUT]
    return dataclasses.replace(found, blocks=blocks)


def scan(file: File, block_bytes: int, cancel: Cancel) -> ShardIndex:
    """Read the file, unless a process with the same cache has."""

    def build() -> bytes:
        if not file.size:
            raise damaged(file, "it is empty")
        read = _scan_parquet if Format.of(file).kind == "parquet" else _scan_stream
        found = read(file, block_bytes, cancel)
        if file.now() != file:
            raise file.changed()
        return json.dumps(found.as_json()).encode()

    key = [file.place, file.size, file.stamp, block_bytes]
    return ShardIndex.from_json(json.loads(cached_bytes(INDEX, key, build)))


def _weight(size: float, block_bytes: int) -> int:
    return max(1, round(size / block_bytes))


def _scan_stream(file: File, block_bytes: int, cancel: Cancel, counts: Iterable[int] = ()) -> ShardIndex:
    form, digest = Format.of(file), xxhash.xxh3_64()
    blocks: list[tuple[int, ...]] = []
    lines_before = 0
    with form.opened(file, cancel) as stream:
        for data, rows, lines in form.cut(file, stream, block_bytes, iter(counts)):
            if form.kind != "tar":
                require_utf8(file, data, lines_before)
            if not blocks:
                form.block(file, data, 0)[0]  # a file of another kind fails here
            opens = not (blocks and form.codec)
            blocks.append((rows, _weight(len(data), block_bytes), opens, len(data), lines, check_of(data)))
            digest.update(data)
            lines_before += lines
    if blocks:
        form.block(file, data, lines_before - lines)[rows - 1]  # and a truncated one here
    return ShardIndex(np.array(blocks, _BLOCK), file.stamp, digest.hexdigest())


def _scan_parquet(file: File, block_bytes: int, cancel: Cancel) -> ShardIndex:
    from stoker.engine.data.shards import parquet

    footer = parquet.read_footer(file, cancel)
    blocks = [
        block
        for rows, size in parquet.pieces(file, footer, block_bytes)
        for block in _even_blocks(rows, size, block_bytes)
    ]
    scope, proof = (digest_of(file.place), file.stamp) if file.is_remote else ("", _checksum(file, cancel))
    return ShardIndex(np.array(blocks, _BLOCK), file.stamp, xxhash.xxh3_64_hexdigest(footer), scope, proof)


def _checksum(file: File, cancel: Cancel) -> str:
    digest, step = xxhash.xxh3_64(), 1 << 22
    for start in range(0, file.size, step):
        digest.update(file.read(start, start + step, cancel))
    return digest.hexdigest()


def _even_blocks(rows: int, size: int, block_bytes: int) -> Iterator[tuple[int, ...]]:
    count = min(rows, _weight(size, block_bytes))
    for n in range(count):
        yield (n + 1) * rows // count - n * rows // count, _weight(size / count, block_bytes), n == 0, 0, 0, 0


class Index:
    """The blocks of all shards, numbered in the order of the files."""

    def __init__(self, shards: Mapping[str, ShardIndex]) -> None:
        self.shards, self.names = dict(shards), list(shards)
        self.blocks = np.concatenate([shard.blocks for shard in shards.values()])
        self.first_blocks = _starts(np.array([len(shard.blocks) for shard in shards.values()]))
        """Of each shard, and then their number."""
        self.starts = _starts(self.blocks["rows"])
        """Each block's first row, and then the number of rows."""
        self.piece_starts = np.append(np.flatnonzero(self.blocks["opens"]), len(self.blocks))
        """Each piece's first block, and then the number of blocks."""
        self.piece_of = np.cumsum(self.blocks["opens"], dtype=np.int64) - 1

    @property
    def rows(self) -> int:
        return int(self.starts[-1])

    def shard_of(self, block: int) -> tuple[str, int]:
        """Its shard's name, and its number in that shard."""
        shard = int(self.first_blocks.searchsorted(block, "right")) - 1
        return self.names[shard], block - int(self.first_blocks[shard])


def _starts(counts: NDArray[Any]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
