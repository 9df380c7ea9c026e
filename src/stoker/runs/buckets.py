"""Objects in S3, Google Cloud Storage or Azure, through obstore, which finds credentials by itself."""

import functools
import importlib.util
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from stoker.errors import InputError, StokerError
from stoker.runs import unforked

T = TypeVar("T")

_STORES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME"),
}
# `Path` turns the two slashes into one. A scheme of one letter is a drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):[/\\]+(.*)", re.DOTALL)
_SECRET = re.compile(r"(?<=:/)(/?)(?:[^/\s]*:\S*|[^/\s]*)@|\?[^\s=]+=\S*")
_PART_BYTES = 8 << 20
_MOST_PARTS = 9_000  # S3 takes 10,000
_PARTS_AT_ONCE = 4


class Unreachable(StokerError):
    """The store did not answer, or not in time. Trying again may help."""


class Refused(InputError):
    """Wrong credentials, or no such bucket. Trying again will not help."""


class NoSuchObject(InputError):
    """The bucket is there, and the object is not."""


class Changed(StokerError):
    """A conditional read or write found another version of the object."""


@dataclass(frozen=True)
class Version:
    """Which write of an object. S3 and Azure go by the ETag, and Google by the generation."""

    etag: str
    generation: str | None = None
    written_at: float = field(default=0, compare=False)
    """By the store's clock. Only a read tells it."""


@dataclass(frozen=True)
class Listed:
    key: str
    size: int
    etag: str


def is_url(place: object) -> bool:
    """Whether it has any scheme, also after `Path` has been at it."""
    return isinstance(place, str | os.PathLike) and bool(_URL.fullmatch(os.fspath(place)))


def shown(place: str | os.PathLike[str]) -> str:
    """A path as it is, or a URL without any password or signature."""
    found = _URL.fullmatch(text := os.fspath(place))
    return _without_secrets(f"{found[1]}://{found[2]}") if found else text


def refuse_url(place: str | os.PathLike[str]) -> None:
    if is_url(place):
        raise InputError(f"{shown(place)} is a URL, and only a path on this machine will do here.")


def _without_secrets(text: str) -> str:
    return _SECRET.sub(lambda found: found[1] or "", text)


class Bucket:
    """The objects under a URL, by keys relative to it. The key "" is the URL's own object.

    It holds no connection, so it may be pickled, and used from any thread or forked worker. Each request is
    tried a few times in about a second, and then raises one of this module's errors.
    """

    def __init__(self, url: str | os.PathLike[str]) -> None:
        found = _URL.fullmatch(os.fspath(url))
        if not found or found[1].lower() not in _STORES:
            raise InputError(f"{shown(url)}: a bucket's URL begins with s3://, gs:// or az://.")
        if shown(url) != f"{found[1]}://{found[2]}":
            raise InputError(
                f"{shown(url)}: the URL holds a password or a signature, which would end up in logs. "
                "Put credentials in the environment."
            )
        parts = [part for part in re.split(r"[/\\]", found[2]) if part]
        if not parts or not re.fullmatch(r"[\w.-]+", parts[0], re.ASCII) or {".", ".."} & set(parts):
            raise InputError(f"{shown(url)}: write the URL as {found[1]}://BUCKET/FOLDER.")
        if importlib.util.find_spec("obstore") is None:
            raise InputError(f'{shown(url)} needs an extra. Run: pip install "stoker[buckets]"')
        self.scheme, self.name, self.prefix = found[1].lower(), parts[0], "/".join(parts[1:])
        self.url = f"{self.scheme}://{'/'.join(parts)}"

    @property
    def endpoint(self) -> str:
        """Which server the environment names; "" for the cloud's own. With `url`, it identifies the place."""
        return _without_secrets(next(filter(None, map(os.environ.get, _ENDPOINTS[self.scheme])), ""))

    def list(self, folder: str = "") -> Sequence[Listed]:
        """All objects below `folder`, at any depth, sorted by key."""
        start = len(self.prefix) + 1 if self.prefix else 0
        found = self._ask(_list, folder)
        return [Listed(path[start:], size, etag) for path, size, etag in sorted(found) if path[start:]]

    def stat(self, key: str) -> Listed:
        return Listed(key, *self._ask(_stat, key))

    def read(self, key: str, span: tuple[int, int] | None = None, etag: str | None = None) -> bytes:
        """The object, or its bytes from `span[0]` up to `span[1]`. `Changed` unless it still has `etag`."""
        return self._ask(_read, key, span, etag)[0]

    def read_versioned(self, key: str) -> tuple[bytes, Version]:
        return self._ask(_read, key, None, None)

    def download(self, key: str, path: Path, etag: str | None = None) -> None:
        """Stream the object into a file, which a failure leaves partly written."""
        self._ask(_download, key, path.absolute(), etag)

    def upload(self, key: str, path: Path) -> None:
        """A large file goes in parts, of which only a few are in memory. The object appears when whole."""
        self._ask(_upload, key, path.absolute())

    def write(self, key: str, data: bytes) -> None:
        self._ask(_write, key, data, "overwrite")

    def replace(self, key: str, data: bytes, version: Version | None) -> Version:
        """Write only if the object is still at `version`, or for None is absent. Else `Changed`.

        After any error, even that one, the write may have taken place: its answer may have been lost.
        """
        if version is None:
            return self._ask(_write, key, data, "create")
        generation = {"version": version.generation} if version.generation else {}
        return self._ask(_write, key, data, {"e_tag": version.etag, **generation})

    def delete(self, key: str) -> None:
        self._ask(_delete, key)

    def _ask(self, request: Callable[..., T], key: str, *arguments: object) -> T:
        path = "/".join(filter(None, (self.prefix, key)))
        return unforked.call(_answer, self, request, path, *arguments)


def _answer(bucket: Bucket, request: Callable[..., T], path: str, *arguments: object) -> T:
    from obstore.exceptions import BaseError

    settings = frozenset(
        item for item in os.environ.items() if item[0].startswith(("AWS", "GOOGLE", "AZURE"))
    )
    place = f"{bucket.scheme}://{bucket.name}/{path}"
    try:
        store = _store(bucket.scheme, bucket.name, bucket.endpoint, request is _upload, settings)
    except (BaseError, ValueError) as error:
        raise Refused(f"{place}: the environment's settings cannot be used ({_cause(error)}).") from None
    try:
        return request(store, path, *arguments)
    except (BaseError, FileNotFoundError) as error:
        if getattr(error, "errno", None):  # a local file's
            raise
        raise _explained(error, place) from None  # the library's text may hold a signature


@functools.cache
def _store(scheme: str, name: str, endpoint: str, uploading: bool, settings: object) -> Any:
    """`settings` only keys the cache: obstore reads the environment when a store is made."""
    import obstore.store

    # A download may take any time while bytes arrive. The wait for an upload's answer includes sending it.
    limits = {"timeout": "10m"} if uploading else {"timeout": "1day", "read_timeout": "20s"}
    return getattr(obstore.store, _STORES[scheme])(
        name,
        client_options={**limits, **({"allow_http": True} if endpoint.startswith("http://") else {})},
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=60 if uploading else 15)},
    )


def _explained(error: Exception, place: str) -> StokerError:
    text, kind, cause = str(error), type(error).__name__, _cause(error)
    status = int(found[1]) if (found := re.search(r"status code: (\d{3})", text)) else 0
    if re.search("NoSuchBucket|ContainerNotFound|bucket does not exist", text):
        return Refused(f"{place}: there is no such bucket. Create it, or check the name and the endpoint.")
    if kind in ("PreconditionError", "AlreadyExistsError"):
        return Changed(f"{place} has changed since it was last read.")
    if isinstance(error, FileNotFoundError):
        return NoSuchObject(f"{place} does not exist.")
    if kind in ("PermissionDeniedError", "UnauthenticatedError") or status in (401, 403):
        return Refused(f"{place}: access is denied ({cause}). Check the credentials in the environment.")
    if status == 416:
        return Changed(f"{place} is shorter than it was.")
    if re.search("latest/api/token|computeMetadata|metadata/identity", text):
        return Refused(f"{place}: there are no credentials. Set them in the environment.")
    passing = status in (0, 408, 409, 429) or (status >= 500 and status != 501) or "RequestTimeout" in text
    if kind == "GenericError" and passing and "redirect" not in text:
        return Unreachable(f"{place}: the store does not answer ({cause}).")
    return Refused(f"{place}: the store refuses the request ({cause}). Check the region and the endpoint.")


def _cause(error: Exception) -> str:
    if code := re.search(r"<Code>(\w+)</Code>", str(error)):
        return code[1]
    return _without_secrets(str(error).partition("\n")[0].rpartition(" - ")[2]).strip(": ")[:200]


def _list(store: Any, path: str) -> list[tuple[str, int, str]]:
    return [(found["path"], found["size"], found["e_tag"]) for found in store.list(path or None).collect()]


def _stat(store: Any, path: str) -> tuple[int, str]:
    found = store.head(path)
    return found["size"], found["e_tag"]


def _get(store: Any, path: str, span: tuple[int, int] | None, etag: str | None) -> Any:
    return store.get(path, options={k: v for k, v in (("range", span), ("if_match", etag)) if v})


def _read(store: Any, path: str, span: tuple[int, int] | None, etag: str | None) -> tuple[bytes, Version]:
    answer = _get(store, path, span, etag)
    version = Version(answer.meta["e_tag"], answer.meta["version"], answer.meta["last_modified"].timestamp())
    return bytes(answer.bytes()), version


def _download(store: Any, path: str, file: Path, etag: str | None) -> None:
    answer = _get(store, path, None, etag)
    with file.open("wb") as out:
        for chunk in answer.stream(min_chunk_size=_PART_BYTES):
            out.write(chunk)


def _upload(store: Any, path: str, file: Path) -> None:
    part_bytes = max(_PART_BYTES, file.stat().st_size // _MOST_PARTS)
    store.put(path, file, chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)


def _write(store: Any, path: str, data: bytes, mode: object) -> Version:
    answer = store.put(path, data, mode=mode, use_multipart=False)
    return Version(answer["e_tag"], answer["version"])


def _delete(store: Any, path: str) -> None:
    try:
        store.delete(path)
    except FileNotFoundError:  # only some stores say so
        return
