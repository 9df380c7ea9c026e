"""From a file's bytes to lines of text."""

import codecs
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.errors import InputError

LONGEST_LINE = 1 << 24
LARGEST_TEXT_BYTES = 1 << 24
_SAMPLE_BYTES = 1 << 20
# What spreadsheets and Windows editors write.
_ENCODINGS = ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp932", "cp949", "big5", "gb18030"]
_ENCODINGS += ["cp1250", "cp1252", "cp1254", "cp1257", "cp1258"]
_OTHER_ALPHABETS = ["cp874", "cp1251", "cp1253", "cp1255", "cp1256"]


def find_encoding(path: Path, name: str, given: str | None) -> tuple[str, bool]:
    """The file's encoding, and whether that is a guess."""
    if given is not None:
        try:
            b"a".decode(given, "ignore")
        except LookupError:
            raise InputError(f'There is no encoding "{given}". Try utf-8, cp1252 or utf-16.') from None
    sample = _sample_unless_utf8(path)
    if sample is None:
        return "utf-8", False
    if given is not None and not sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return given, False
    if (guess := _guess(sample)) is None:
        raise InputError(f"{name} is not text in a known encoding. Save it as UTF-8, or pass --encoding.")
    return guess, not guess.startswith("utf")


def guess_note(name: str, encoding: str) -> str:
    return f"{name} is not UTF-8; read as {encoding} (--encoding overrides)"


def _guess(sample: bytes) -> str | None:
    import chardet

    if b"\0" not in sample:  # plain lines would only drown the evidence
        sample = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    # A word in another alphabet is a run of high bytes. Lone ones are accents.
    candidates = _ENCODINGS + _OTHER_ALPHABETS * bool(re.search(rb"[\x80-\xff]{3}", sample))
    found = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=candidates, empty_input_encoding="cp1252"
    )
    fits = {codecs.lookup(name).name: one["confidence"] for one in found if (name := one["encoding"])}
    # A few accents fit many code pages about as well, and the Western one is by far the most common.
    return max(fits, key=lambda name: fits[name] * (1.3 if name == "cp1252" else 1), default=None)


def _sample_unless_utf8(path: Path) -> bytes | None:
    decoder = codecs.getincrementaldecoder("utf-8")()
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
        if head.count(0) > len(head) // 8 or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            # UTF-16, which has to end on a whole character.
            return head if len(head) < _SAMPLE_BYTES else head[: max(head.rfind(b"\n"), 4) // 4 * 4]
        if head.startswith(codecs.BOM_UTF8):
            return None
        file.seek(0)
        while block := file.read(_SAMPLE_BYTES) + file.readline(LONGEST_LINE):
            try:
                decoder.decode(block, final=not file.peek(1))
            except UnicodeDecodeError:
                # Real UTF-8 with a damaged spot is an error at that line, not another encoding.
                text = block.decode("utf-8", "replace")
                beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
                return None if text.count("\ufffd") < beyond_ascii / 4 else block
    return None


def read_text(path: Path, name: str, given: str | None) -> tuple[str, str | None]:
    """A whole file with its own line ends and no BOM, and its encoding if that is a guess."""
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
    # --encoding is only for files that are not UTF-8 on the whole.
    other_way = "save the file again" if encoding == "utf-8" else "pass --encoding"
    return InputError(f"{name}, line {line}: this is not {encoding} text. Mend the line, or {other_way}.")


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
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Write each setting as key = 1 or key = "text".'
        ) from None
