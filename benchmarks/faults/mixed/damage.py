"""Choosing a file or an object of a run, and flipping a bit in it, cutting it short or deleting it."""

import contextlib
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.faults.mixed.store import BUCKET

CHECKPOINT, FROZEN, PIECE = "Damaged checkpoint file", "Damaged frozen weights", "Damaged piece of a shard"
OBJECT = "Damaged object in the bucket"


@dataclass(frozen=True)
class Target:
    kind: str
    place: str
    """A path or a URL."""
    weight: float = 1
    needs_restart: bool = False
    """It is the newest checkpoint, and later ones would rely on it."""


class Damage:
    """It always leaves a whole checkpoint, and one whole copy of what is stored twice."""

    def __init__(self, s3: Any, chance: random.Random) -> None:
        self._s3, self._chance = s3, chance
        self._left: dict[str, bytes | None] = {}

    def inflict(self, place: str) -> None:
        data = bytearray(self._read(place) or b"\0")
        how, at = self._chance.choice(["flip", "cut", "delete"]), self._chance.randrange(len(data))
        data[at] ^= 1 << self._chance.randrange(8)
        self._left[place] = left = {"flip": bytes(data), "cut": bytes(data[:at]), "delete": None}[how]
        if not (key := _key(place)):
            Path(place).unlink() if left is None else Path(place).write_bytes(left)
        elif left is None:
            self._s3.delete_object(Bucket=BUCKET, Key=key)
        else:
            self._s3.put_object(Bucket=BUCKET, Key=key, Body=left)

    def _read(self, place: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError, self._s3.exceptions.NoSuchKey):
            if key := _key(place):
                return self._s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()
            return Path(place).read_bytes()
        return None

    def _json(self, place: str) -> Any:
        with contextlib.suppress(ValueError):
            return json.loads(self._read(place) or b"") if self._is_whole(place) else None
        return None

    def _is_whole(self, place: str) -> bool:
        return place not in self._left or self._read(place) != self._left[place]

    def on_disk(self, machine: Path, relied_on: bool = False) -> list[Target]:
        pieces = machine.glob("cache/shard*/*")
        targets = [Target(PIECE, str(path), 4) for path in pieces if not path.suffix]
        return [*targets, *self._in_run(_files_on(machine), relied_on)]

    def has_progress(self, machine: Path, out: str) -> bool:
        """Whether a whole checkpoint holds any step, so that a start from nothing would lose it."""
        head = self._json(f"{out}/head.json") if _key(out) else None
        names = [*self._whole(_files_on(machine)), *self._whole(_files_in(out, head) if head else {})]
        return any(not name.endswith("-stage1-step0") for name in names)

    def in_bucket(self, url: str) -> list[Target]:
        if (head := self._json(f"{url}/head.json")) is None:
            return []
        files = _files_in(url, head)
        targets = [Target(OBJECT, t.place, t.weight, t.needs_restart) for t in self._in_run(files, False)]
        for path, place in files.items():
            if path.startswith(("model/", "samples/")) or path in ("run.json", "summary.json"):
                targets.append(Target(OBJECT, place, 2))
        if self._read(f"{url}/{head['contents']['upload']}/head.json"):
            targets.append(Target(OBJECT, f"{url}/head.json", 3))
        return [target for target in targets if self._is_whole(target.place)]

    def _whole(self, files: dict[str, str]) -> dict[str, tuple[Any, list[Any]]]:
        """Each whole checkpoint's state and places."""
        found = {}
        for name in sorted({path.split("/")[1] for path in files if path.startswith("checkpoints/")}):
            listed = files.get(f"checkpoints/{name}/state.json")
            if listed and (manifest := self._json(listed)) and "checksum" in manifest:
                places = [files.get(f"checkpoints/{name}/{file}") for file in manifest.get("files", ())]
                if all(place and self._is_whole(place) for place in places):
                    found[name] = manifest["state"], [listed, *places]
        return found

    def _in_run(self, files: dict[str, str], relied_on: bool) -> Iterator[Target]:
        """With `relied_on`, only the best checkpoint and the rollback targets, which are otherwise spared."""
        newest = max(whole := self._whole(files), default=None)
        for name in whole if len(whole) > 1 else ():
            users = {other for other, (state, _) in whole.items() if name in _relied_on(state)}
            if (newest in users and name != newest) if relied_on else users <= {name}:
                for place in whole[name][1]:
                    yield Target(CHECKPOINT, place, 2 if name == newest else 0.3, bool(users))
        frozen = [place for path, place in files.items() if path.startswith("frozen/")]
        if not relied_on and all(map(self._is_whole, frozen)):
            yield from (Target(FROZEN, place, 15) for place in frozen)


def _files_on(machine: Path) -> dict[str, str]:
    """The places of the checkpoints' and frozen weights' files, by their paths in a run folder."""
    runs = [machine / "run", *(run for run in machine.glob("cache/runs/*/[!.]*") if not run.parent.suffix)]
    found = ((run, run.glob(files)) for run in runs for files in ("checkpoints/*[0-9]/*", "frozen/[!.]*"))
    return {str(path.relative_to(run)): str(path) for run, paths in found for path in paths}


def _files_in(url: str, head: dict[str, Any]) -> dict[str, str]:
    return {path: f"{url}/{entry['key']}" for path, entry in head["contents"]["files"].items()}


def _relied_on(state: dict[str, Any]) -> set[str]:
    return {one["checkpoint"] for one in (state["selection"]["best"], *state["rollbacks"]["anchors"]) if one}


def _key(place: str) -> str:
    return place.partition(f"s3://{BUCKET}/")[2]
