"""The settings of the server, which are the flags of `stoker serve`."""

import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from stoker.engine.settings import require_count, require_within
from stoker.errors import InputError


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    """The address to listen on. Any but a loopback address needs --key-env."""
    port: int = 8000
    """With 0, any free port."""
    key_env: str | None = None
    """The environment variable with the key that clients must send as: Authorization: Bearer KEY"""
    max_error: float | None = None
    """For decide: abstain, or with --upstream forward, to keep the error rate below this, such as 0.02."""
    upstream: str | None = None
    """The base URL of a Jev API, which gets the questions that the model does not answer."""
    upstream_key_env: str | None = None
    """The environment variable with the key to send upstream. Without --key-env, by default the client's."""
    log: Path | None = None
    """Append the upstream's answers to this file, which stoker train decide reads."""
    spot_check: float = 0.02
    """The share of requests that go to the upstream anyway, to measure the model's disagreement with it."""
    max_body_mb: float = 8
    """The limit on a request's body, packed and unpacked, in MiB."""
    max_rows: int | None = None
    """The limit on a request's inputs or questions. By default 1,024, or 100,000 for forecast."""
    max_queue: int = 256
    """The limit on requests in progress."""

    def __post_init__(self) -> None:
        require_within("port", self.port, 0, 65535)
        require_within("spot_check", self.spot_check, 0, 1)
        require_within("max_body_mb", self.max_body_mb, 0.001, 1024)
        require_count("max_rows", self.max_rows)
        require_count("max_queue", self.max_queue)
        if self.max_error is not None and not 0 < self.max_error < 1:
            raise InputError("--max-error is a fraction above 0 and below 1, such as 0.02 for 2%.")
        if self.key_env is None and not is_loopback(self.host):
            raise InputError(
                f"--host {self.host} lets other machines in, so it needs a key. Put one in an environment "
                "variable, and name that with --key-env."
            )
        if self.upstream is None and (self.log or self.upstream_key_env):
            raise InputError(f"--{'log' if self.log else 'upstream-key-env'} needs --upstream URL.")
        if self.upstream is not None and not _is_base_url(self.upstream):
            raise InputError(  # without the URL, which may hold a password
                "--upstream must be a base URL such as https://api.example.com, which ends before /v1 and "
                "has no user name or query. Give its key with --upstream-key-env."
            )
        self.key(), self.upstream_key()

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)

    def key(self) -> str | None:
        return _key_in(self.key_env, "--key-env")

    def upstream_key(self) -> str | None:
        return _key_in(self.upstream_key_env, "--upstream-key-env")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_base_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    plain = not re.search(r"[@?#\s]|/v1(/systemone)?/?$", url)
    return parts.scheme in ("http", "https") and has_address and plain


def _key_in(variable: str | None, flag: str) -> str | None:
    if variable is None:
        return None
    if not re.fullmatch(r"[!-~]+", key := os.environ.get(variable, "").strip()):
        raise InputError(  # without the name, in case it is the key itself
            f"{flag} takes the name of an environment variable, and that one is not set to a key of "
            "printable ASCII without spaces. Export it first."
        )
    return key
