"""Models on the Hugging Face hub. Nothing here runs unless a flag or a hub's name asks for it."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from stoker.errors import InputError, StokerError

_NAME = re.compile(r"(hf://)?(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
_PUSHED = ".stoker-files.json"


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
    text = name.as_posix() if isinstance(name, PurePath) else os.fspath(name)  # Windows turns the slashes
    text = text.replace("hf:/", "hf://").replace("hf:///", "hf://")  # a Path drops one
    found = _NAME.fullmatch(text)
    if found is None or (not text.startswith("hf://") and _is_local(found["owner"])):
        return Path(name)
    repo = found["repo"]
    advice = "Check the name and the connection. A private model needs: hf auth login"
    with _asking(InputError, f"{text} does not exist here, and cannot be had from the hub", advice):
        from huggingface_hub import snapshot_download

        path = Path(snapshot_download(repo, revision=found["revision"], allow_patterns=["model/*"]))
    if not (path / "model" / "stoker.json").exists():
        raise InputError(f"{repo} on the hub holds no model of Stoker's. Push one with --push-to-hub.")
    return path


def _is_local(folder: str) -> bool:
    return folder == "runs" or Path(folder).exists()


def require_repo_name(repo: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo, re.ASCII):
        raise InputError(f'--push-to-hub takes a name such as OWNER/MODEL, not "{repo}".')


def push(repo: str, files: Mapping[str, Path], public: bool) -> bool:
    """Upload the files in one commit, in place of those of the push before. Returns whether it is private."""
    advice = "Check the connection, and log in with a token that may write: hf auth login"
    with _asking(StokerError, f"The push to {repo} failed", advice):
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

        api = HfApi()
        api.create_repo(repo, private=not public, exist_ok=True)
        about = api.model_info(repo)
        if not public and not about.private:
            raise InputError(f"{repo} is public, so nothing was pushed. If that is meant, pass --public.")
        there = {file.rfilename for file in about.siblings or ()}
        earlier = json.loads(Path(api.hf_hub_download(repo, _PUSHED)).read_text()) if _PUSHED in there else []
        added: dict[str, Path | bytes] = {**files, _PUSHED: json.dumps(sorted(files)).encode()}
        changes: list[Any] = [CommitOperationDelete(name) for name in there.intersection(earlier) - {*files}]
        changes += [CommitOperationAdd(name, content) for name, content in added.items()]
        api.create_commit(repo, changes, commit_message="Upload the model")
        return bool(about.private)
