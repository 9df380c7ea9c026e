"""From a file's bytes to lines of text."""

import codecs
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

from stoker.errors import InputError

LONGEST_LINE = 1 << 24
LARGEST_TEXT_BYTES = 1 << 24
_SAMPLE_BYTES = LARGEST_TEXT_BYTES
_DECLARES = re.compile(rb"(?i)<(meta|\?xml)[^>]*(charset|encoding)\s*=")


def find_encoding(path: Path, name: str, given: str | None) -> tuple[str, bool]:
    """The file's encoding, and whether to tell the user of it. `given` is for files that are not Unicode."""
    try:
        b"a".decode(given or "utf-8", "ignore")
    except LookupError:
        raise InputError(f'There is no encoding "{given}" to read {name} in. Try cp1252 or utf-16.') from None
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    # A page may declare any charset. Other files are in one of today's, and old ones would only mislead.
    era = chardet.EncodingEra.ALL if _DECLARES.search(sample, 0, 4096) else chardet.EncodingEra.MODERN_WEB
    # Plain ASCII can pass for the two that are excluded.
    options: dict[str, Any] = {"prefer_superset": True, "exclude_encodings": ("utf-7", "hz")}
    found = chardet.detect(sample, encoding_era=era, max_bytes=_SAMPLE_BYTES, **options)["encoding"]
    if (found := found and codecs.lookup(found).name) and found.startswith("utf"):
        return found.removesuffix("-sig"), False
    if given or not found or sample.decode(found, "ignore").isascii() or _is_damaged_utf8(sample):
        return given or "utf-8", False
    return found, True


def _is_damaged_utf8(sample: bytes) -> bool:
    """It has more letters beyond ASCII than stray bytes. That is an error at their line, not a code page."""
    text = sample.decode("utf-8", "ignore")
    return len(text) - len(text.encode("ascii", "ignore")) > len(sample) - len(text.encode())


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
