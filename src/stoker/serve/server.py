"""The listening socket, and uvicorn on it."""

import asyncio
import socket
import sys

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stoker.errors import InputError
from stoker.serve.app import App
from stoker.serve.settings import Settings

# Longer than clients keep a connection for reuse, or they would send a request just as it closes.
IDLE_SECONDS = 75
_SHUTDOWN_SECONDS = 60
_MOST_HEADER_BYTES = 64 * 1024


def bound(settings: Settings) -> socket.socket:
    """It does not listen yet, so that no client waits on it while the model loads."""
    try:
        # With its protocol named, without which asyncio leaves Nagle's delay on.
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM),
            key=lambda found: found[0],
        )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
        try:
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except OSError as error:
        place = f"{settings.host}, port {settings.port}"
        raise InputError(f"Cannot listen on {place} ({error.strerror}). Change --host or --port.") from None
    return listener


class Server:
    def __init__(self, app: App, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app.asgi,
            http=_Connection,
            ws="none",
            lifespan="on",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        self.app, self._listener, self._uvicorn = app, listener, uvicorn.Server(config)
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run(self) -> None:
        """On SIGTERM or SIGINT it finishes the requests in flight, and then raises the signal again."""
        self._uvicorn.run([self._listener])

    def stop(self) -> None:
        """The same from another thread."""
        self._uvicorn.should_exit = True


class _Connection(HttpToolsProtocol):
    """uvicorn limits neither the size of headers, nor how long a client takes to send them or to read."""

    _deadline: asyncio.TimerHandle | None = None
    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait_for_client(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._wait_for_client(False)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MOST_HEADER_BYTES:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._wait_for_client(False)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._wait_for_client(True)
        super().on_response_complete()

    def _wait_for_client(self, waiting: bool) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(IDLE_SECONDS, self.transport.abort) if waiting else None
