"""From a file's bytes to lines of text."""

import codecs
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

from stoker.errors import InputError

LONGEST_LINE = 1 << 24
LARGEST_TEXT_BYTES = 1 << 24
_SAMPLE_BYTES = LARGEST_TEXT_BYTES
# What chardet gives to a BOM, to valid UTF-8 and to a page's own charset. A few accents fit many code pages.
_SURE = 0.8


def find_encoding(path: Path, name: str, given: str | None) -> tuple[str, bool]:
    """The file's encoding, and whether to tell the user of it. Unless it is sure or given, it is UTF-8."""
    try:
        b"a".decode(given or "utf-8", "ignore")
    except LookupError:
        raise InputError(f'There is no encoding "{given}" to read {name} in. Try cp1252 or utf-16.') from None
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    # Plain ASCII can pass for the two that are excluded.
    found = chardet.detect(
        sample, max_bytes=_SAMPLE_BYTES, prefer_superset=True, exclude_encodings=("utf-7", "hz")
    )
    sure = codecs.lookup(found["encoding"]).name if found["encoding"] and found["confidence"] >= _SURE else ""
    if sure.startswith("utf"):
        return sure.removesuffix("-sig"), False
    is_other = sure and not given and not sample.decode(sure, "ignore").isascii()
    return (sure, True) if is_other else (given or "utf-8", False)


def guess_note(name: str, encoding: str) -> str:
    return f"{name} is not UTF-8; read as {encoding} (--encoding overrides)"


def read_text(path: Path, name: str, given: str | None) -> tuple[str, str | None]:
    """A whole file with its own line ends and no BOM, and its encoding if the user should know it."""
    if path.stat().st_size > LARGEST_TEXT_BYTES:
        raise InputError(
            f"{name} is larger than the limit of {LARGEST_TEXT_BYTES >> 20} MiB. Cut it in parts."
        )
    encoding, guessed = find_encoding(path, name, given)
    data = path.read_bytes()
    try:
        return data.decode(encoding).removeprefix("\ufeff"), encoding if guessed else None
    except UnicodeDecodeError as error:
        raise _not_text(name, data.count(b"\n", 0, error.start) + 1, encoding) from None


def _not_text(name: str, line: int, encoding: str) -> InputError:
    return InputError(
        f"{name}, line {line}: this is not {encoding} text. Save the file as UTF-8, or name its code page "
        "with --encoding, such as cp1252 (Western), cp1250 (Central European) or cp1251 (Cyrillic)."
    )


def read_lines(path: Path, name: str, encoding: str, longest: int = LONGEST_LINE) -> Iterator[str]:
    """The lines, each ending in a bare newline whatever the file has."""
    number = 0
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            while line := file.readline(longest + 1):
                number += 1
                if len(line) > longest:
                    raise InputError(
                        f"{name}, line {number}: longer than the limit of {longest:,} characters. "
                        "Cut it in parts; of JSON, write one object a line."
                    )
                if not line.isascii():
                    line.encode()  # fails on the bytes that could not be decoded
                yield line.lstrip("\ufeff").rstrip("\x1a")
        except UnicodeError:
            raise _not_text(name, max(1, number), encoding) from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        encoding, _ = find_encoding(path, str(path), None)
        return tomllib.loads("".join(read_lines(path, str(path), encoding)))
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}).") from error
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Write each setting as key = value.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Write each setting as key = 1 or key = "text".'
        ) from None
