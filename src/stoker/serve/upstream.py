"""The hosted API behind a stand-in. This is the only code of the server that sends a request."""

import asyncio
from urllib.parse import urlsplit

import httpx2
from starlette.datastructures import Headers
from starlette.responses import Response

from stoker.serve.replies import Refusal
from stoker.serve.settings import Settings, is_loopback

UPSTREAM_SECONDS = 30
_MOST_REPLY_BYTES = 32 * 2**20
_PASSED_UP = ("accept", "content-type", "user-agent", "x-typesafe-")
_PASSED_DOWN = ("content-type", "retry-after", "retry-after-ms", "x-typesafe-")


class Upstream:
    def __init__(self, settings: Settings) -> None:
        assert settings.upstream is not None
        self._url, self._key = settings.upstream.rstrip("/"), settings.upstream_key()
        # With --key-env, the client's key is this server's own secret.
        self._passes_clients_key = self._key is None and settings.key_env is None
        self._client = httpx2.AsyncClient(
            follow_redirects=False,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100, keepalive_expiry=30),
            trust_env=not is_loopback(urlsplit(self._url).hostname or ""),  # a proxy could not reach it
        )

    @property
    def description(self) -> str:
        own = "the key of --upstream-key-env" if self._key else "no key (--upstream-key-env gives it one)"
        return (
            f"Forwarding to {self._url}, with {'''the client's key''' if self._passes_clients_key else own}"
        )

    async def ask(
        self, path: str, headers: Headers, body: bytes | None = None, seconds: float = UPSTREAM_SECONDS
    ) -> Response:
        """The upstream's reply, to be passed on; or a 502 or 504 of ours. Without a body it is a GET."""
        try:
            async with asyncio.timeout(seconds):
                return await self._ask(path, headers, body)
        except TimeoutError:
            return Refusal(504, f"The upstream did not answer within {seconds:g} seconds.").reply()
        except httpx2.HTTPError as error:  # its message may quote a header
            return Refusal(502, f"The upstream cannot be reached ({type(error).__name__}).").reply()

    async def _ask(self, path: str, headers: Headers, body: bytes | None) -> Response:
        names = (*_PASSED_UP, *["authorization"] * self._passes_clients_key)
        sent = [(name, value) for name, value in headers.raw if _is_among(name, names)]
        sent += [(b"authorization", f"Bearer {self._key}".encode())] if self._key else []
        # Not the client's own `request`, which would send one caller's cookies with the next one's key.
        request = httpx2.Request(
            "GET" if body is None else "POST", self._url + path, headers=sent, content=body
        )
        response, content = await self._client.send(request, stream=True), bytearray()
        try:
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > _MOST_REPLY_BYTES:
                    return Refusal(502, "The upstream's reply is too large.").reply()
        finally:
            await response.aclose()
        if 300 <= response.status_code < 400:
            return Refusal(502, "The upstream redirects, which is not followed. Fix --upstream.").reply()
        if self._key and not response.is_success:  # an error may quote the key, which the client must not see
            content = content.replace(self._key.encode(), b"[key]")
        reply = Response(bytes(content), response.status_code)
        reply.raw_headers += [(n.lower(), v) for n, v in response.headers.raw if _is_among(n, _PASSED_DOWN)]
        return reply

    async def close(self) -> None:
        await self._client.aclose()


def _is_among(header: bytes, names: tuple[str, ...]) -> bool:
    """A name that ends in a hyphen is a prefix."""
    own = header.decode("latin-1").lower()
    return any(own.startswith(name) if name.endswith("-") else own == name for name in names)
