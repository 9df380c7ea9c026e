"""Who may call, and how much they may send."""

import asyncio
import contextlib
import hashlib
import hmac
import re
import sys
import zlib
from collections.abc import AsyncIterator
from typing import Any

import orjson
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request

from stoker.inputs.literals import DEEPEST, is_too_deep
from stoker.serve.replies import Refusal, Unprocessable
from stoker.serve.settings import Settings, is_loopback

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BODY_SECONDS = 10
_FULL_BODIES_AT_ONCE = 16
_ZSTD_WINDOW_BITS = 23


class Admission:
    def __init__(self, settings: Settings) -> None:
        key = settings.key()
        self._key_digest = key and hashlib.sha256(key.encode()).digest()
        self._max_bytes, self._max_queue = settings.max_body_bytes, settings.max_queue
        self.in_progress, self._held_bytes = 0, 0

    def require_access(self, headers: Headers) -> None:
        if self._key_digest:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            # Digests, so that the time does not tell the key's length either.
            digest = hashlib.sha256(key.strip().encode()).digest()
            if not (hmac.compare_digest(digest, self._key_digest) and scheme.lower() == "bearer"):
                raise Refusal(401, "Send this server's key in the header Authorization: Bearer KEY")
            return
        # Any web page can send requests to loopback, and can read the replies if its own name leads there.
        host = re.sub(r":\d*$", "", headers.get("host", "")).strip("[]").lower()
        if "origin" in headers or not is_loopback(host):
            raise Refusal(
                403,
                "Without a key, this server answers no web page, and only under the name localhost or a "
                "loopback address. Start it with --key-env.",
            )

    @contextlib.asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytes]:
        """The unpacked body. The request takes its place in the queue only once that has arrived."""
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "zstd"):
            raise Refusal(415, "A body may be compressed once, with gzip or zstd.")
        self._require_size(int(request.headers.get("content-length", 0)))
        self._require_room()
        chunks, size = [], 0
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    chunks.append(chunk)
                    size, self._held_bytes = size + len(chunk), self._held_bytes + len(chunk)
                    self._require_size(size)
                    self._require_room()
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
        finally:
            self._held_bytes -= size
        body = self._unpacked(b"".join(chunks), encoding)
        del chunks
        self.in_progress, self._held_bytes = self.in_progress + 1, self._held_bytes + len(body)
        try:
            yield body
        finally:
            self.in_progress, self._held_bytes = self.in_progress - 1, self._held_bytes - len(body)

    def _require_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise Refusal(413, f"The body is over the limit of {self._max_bytes:,} bytes (--max-body-mb).")

    def _require_room(self) -> None:
        if self.in_progress >= self._max_queue or self._held_bytes > _FULL_BODIES_AT_ONCE * self._max_bytes:
            raise Refusal(429, "The server is busy. Try again in a second.")

    def _unpacked(self, body: bytes, encoding: str) -> bytes:
        if encoding == "identity":
            return body
        window: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS}
        unpacker = zlib.decompressobj(31) if encoding == "gzip" else zstd.ZstdDecompressor(options=window)
        with contextlib.suppress(zlib.error, zstd.ZstdError):
            self._require_size(len(plain := unpacker.decompress(body, self._max_bytes + 1)))
            if unpacker.eof and not unpacker.unused_data:
                return plain
        raise Refusal(400, f"The body is not one whole {encoding} stream, with a window of at most 8 MiB.")


def media_type(headers: Headers) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()


def parsed(body: bytes, headers: Headers) -> Any:
    """Strict JSON: UTF-8 without NaN, infinite numbers or lone surrogates."""
    if media_type(headers) != "application/json":
        raise Refusal(415, "Send JSON, with the header Content-Type: application/json")
    too_deep = Unprocessable([((), f"The JSON is nested too deeply. The limit is {DEEPEST} levels.")])
    try:
        value = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg:
            raise too_deep from None
        raise Refusal(400, f"The body is not valid JSON: {error}.") from None
    if isinstance(value, list | dict) and is_too_deep(value, body.decode()):
        raise too_deep
    return value
