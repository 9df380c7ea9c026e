"""Writing files so that a crash leaves the old one or the new one, and checking them later."""

import contextlib
import errno
import functools
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import xxhash
from safetensors import SafetensorError

from stoker.errors import InputError, StokerError
from stoker.runs.buckets import refuse_url

FORMAT = 2


class Damaged(StokerError):
    """A stored file is missing, or is not what was written."""


class MissingKey(Damaged, KeyError):
    """A stored JSON object lacks a key that Stoker wrote."""

    __str__ = Damaged.__str__  # a KeyError would put the message in quotes


class _Stored(dict[str, Any]):
    """A JSON object that names its file where it lacks a key."""

    path: Path

    def __missing__(self, key: str) -> NoReturn:
        raise MissingKey(f'{self.path} lacks the key "{key}". Restore the file from a copy.')


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stoker"
    refuse_url(folder := os.environ.get("STOKER_CACHE") or usual)
    return Path(folder)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into an error that says what to do."""
    refuse_url(path)
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StokerError(
            f"{path}: cannot write ({cause}). What was saved before is whole. "
            "Free some space or make the folder writable, then run the same command again."
        ) from error


def to_json(value: object, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN: a number that is not finite becomes null."""
    try:
        return _encoder(indent).encode(value)
    except ValueError:
        return json.dumps(_finite(value), indent=indent, default=_plain)


def _plain(value: Any) -> object:
    """NumPy's and torch's numbers, and paths."""
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)


@functools.cache
def _encoder(indent: int | None) -> json.JSONEncoder:
    return json.JSONEncoder(indent=indent, allow_nan=False, default=_plain)


def _finite(value: object) -> object:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    with replacing(path, durable=True) as partial:
        partial.write_text(to_json(value, indent) + "\n", encoding="utf-8")


def write_text(path: Path, text: str) -> Path:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace", newline="")
    return path


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """A temporary file to write, which is then renamed to `path`, so that no reader sees a part.

    A `durable` file is synced to the disk and has one writer, who reuses what a killed one left behind.
    Any other may be written by several processes at once.
    """
    partial = path.with_name(f".{path.name}.partial" if durable else f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        try:
            yield partial
            if durable:
                sync(partial)
            partial.replace(path)
        except BaseException:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise
        if durable:
            sync(path.parent)


def read_json(path: Path) -> dict[str, Any]:
    def stored(pairs: list[tuple[str, Any]]) -> _Stored:
        (found := _Stored(pairs)).path = path
        return found

    try:
        value = json.loads(path.read_bytes(), object_pairs_hook=stored)
    except (OSError, ValueError, RecursionError) as error:
        raise Damaged(f"{path} cannot be read ({getattr(error, 'strerror', None) or error})") from error
    if not isinstance(value, dict):
        raise Damaged(f"{path} is not a JSON object")
    return value


def sync(path: Path) -> None:
    """fsync a file or a folder."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts cannot
            raise
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def digest_of(value: object) -> str:
    """A short fingerprint of anything that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=_plain).encode())


def write_manifest(path: Path, facts: Mapping[str, object], files: Mapping[str, str]) -> None:
    """Write `facts` and the files' checksums, under a checksum of their own."""
    body = json.loads(to_json({"format": FORMAT, **facts, "files": files}))
    write_json(path, {**body, "checksum": digest_of(body)})


def read_manifest(path: Path) -> dict[str, Any]:
    body = read_json(path)
    if body.pop("checksum", None) != digest_of(body):
        raise Damaged(f"{path} does not match its checksum")
    check_format(body, path)
    return body


def verify(path: Path) -> dict[str, Any]:
    """Read a manifest, having checked every file that it lists."""
    manifest = read_manifest(path)
    for name, expected in manifest["files"].items():
        file = path.parent / name
        try:
            found = checksum(file)
        except OSError as error:
            raise Damaged(f"{file} cannot be read ({error.strerror})") from error
        if found != expected:
            raise Damaged(f"{file} does not match its checksum")
    return manifest


def check_format(record: Mapping[str, Any], path: Path | str) -> None:
    if record["format"] > FORMAT:
        raise InputError(
            f"{path} has format {record['format']}, and this Stoker reads up to {FORMAT}. Upgrade Stoker."
        )
