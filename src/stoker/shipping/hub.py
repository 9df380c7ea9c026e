"""Models on the Hugging Face hub. Nothing here runs unless a flag or a hub's name asks for it."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from stoker.errors import InputError, StokerError

_NAME = re.compile(r"(hf://)?(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)


@contextlib.contextmanager
def _asking(kind: type[StokerError], failure: str, advice: str) -> Iterator[None]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        yield
    except StokerError:
        raise
    except Exception as error:  # the client passes on whatever the network raises
        lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
        raise kind(f"{failure}: {' '.join(lines[:2])}\n{advice}") from error


def located(name: str | os.PathLike[str]) -> Path:
    """The path itself; or for OWNER/MODEL where there is no folder OWNER, a download of that model."""
    text = os.fspath(name).replace("hf:/", "hf://").replace("hf:///", "hf://")  # a Path drops one slash
    found = _NAME.fullmatch(text)
    if found is None or (not text.startswith("hf://") and Path(found["owner"]).exists()):
        return Path(name)
    repo = found["repo"]
    advice = "Check the name and the connection. A private model needs: hf auth login"
    with _asking(InputError, f"{text} does not exist here, and cannot be had from the hub", advice):
        from huggingface_hub import snapshot_download

        path = Path(snapshot_download(repo, revision=found["revision"], allow_patterns=["model/*"]))
    if not (path / "model" / "stoker.json").exists():
        raise InputError(f"{repo} on the hub holds no model of Stoker's. Push one with --push-to-hub.")
    return path


def require_repo_name(repo: str) -> None:
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repo, re.ASCII):
        raise InputError(f'--push-to-hub takes a name such as OWNER/MODEL, not "{repo}".')


def push(repo: str, files: Mapping[str, Path], public: bool) -> str:
    """Upload the files in one commit, and return the repository's whole name."""
    advice = "Check the connection, and log in with a token that may write: hf auth login"
    with _asking(StokerError, f"The push to {repo} failed", advice):
        from huggingface_hub import CommitOperationAdd, HfApi

        api = HfApi()
        repo = api.create_repo(repo, private=not public, exist_ok=True).repo_id
        if not public and not api.model_info(repo).private:
            raise InputError(
                f"{repo} exists and is public, so nothing was pushed. If that is meant, pass --public."
            )
        added = [CommitOperationAdd(name, path) for name, path in files.items()]
        api.create_commit(repo, added, commit_message="Upload the model")
    return repo
