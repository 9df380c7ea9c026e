"""The log of an upstream's answers: JSON Lines, which `serve` appends to and `train decide` reads."""

import contextlib
import datetime
import gzip
import json
import os
import stat
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from stoker.errors import InputError, Say
from stoker.kit.jev import Probabilities, Request, read_answer, read_request, written_answer

_MARK = "stoker_log"
_PRIVATE = 0o600
_DAMAGED = (OSError, EOFError, zlib.error)


@dataclass(frozen=True)
class Entry:
    line: int
    request: Request
    answers: dict[str, Probabilities]
    unsure: list[str]
    """The questions that were forwarded because the model was unsure. They are no random sample."""


def _opened(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def is_log(path: Path) -> bool:
    with contextlib.suppress(*_DAMAGED):  # the reader of tables says what is wrong
        if path.is_file():
            with _opened(path) as file:
                return f'{{"{_MARK}":'.encode() in file.read(64)
    return False


def read_log(path: Path, say: Say) -> Iterator[Entry]:
    """The whole lines. A kill or a full disk tears one, and the server may have gone on after it."""
    torn = []
    try:
        with _opened(path) as file:
            for number, line in enumerate(file, 1):
                try:
                    yield _entry(number, json.loads(line))
                except (ValueError, LookupError, TypeError, RecursionError, InputError):
                    torn += [number] * bool(line.strip())
    except _DAMAGED as error:
        raise InputError(f"{path} cannot be read ({error}). Copy it again.") from None
    if torn:
        say(f"{path}: {len(torn):,} lines are incomplete and were left out, the first being line {torn[0]}")


def _entry(number: int, record: Any) -> Entry:
    request, given = read_request(record["request"]), record["answers"]
    found = {name: read_answer(request.questions[name], given[name]) for name in given}
    return Entry(number, request, {name: p for name, p in found.items() if p}, list(record["unsure"]))


class Log:
    """A line is with the operating system once `add` returns, so it outlives a kill."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not (path.is_file() and (not path.stat().st_size or is_log(path))):
            raise InputError(f"--log {path} exists, and is not such a log. Choose another file.")
        if path.suffix == ".gz":
            raise InputError(f"--log {path}: the log is written uncompressed. End its name in .jsonl.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._file = open(path, "a+b", 0, opener=lambda name, flags: os.open(name, flags, _PRIVATE))  # noqa: SIM115
        if stat.S_IMODE(path.stat().st_mode) != _PRIVATE:
            path.chmod(_PRIVATE)

    def add(
        self, body: Any, request: Request, answers: Mapping[str, Probabilities], unsure: Collection[str]
    ) -> None:
        """`body` is the request as it came. No header and nothing else of the reply is kept."""
        record = {
            _MARK: 1,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "request": body,
            "answers": {name: written_answer(request.questions[name], p) for name, p in answers.items()},
            "unsure": list(unsure),
        }
        line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        if self._file.seek(0, os.SEEK_END):
            self._file.seek(-1, os.SEEK_END)
            line = line if self._file.read(1) == b"\n" else b"\n" + line
        while line:
            line = line[self._file.write(line) :]

    def close(self) -> None:
        self._file.close()
