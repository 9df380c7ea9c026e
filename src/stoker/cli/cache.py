"""The command that shows and clears the cache of prepared datasets."""

import time
from dataclasses import dataclass

import tyro

from stoker.errors import printable
from stoker.inputs.cache_versions import KINDS
from stoker.inputs.eviction import Stored, cap_bytes, stored_entries
from stoker.report.scores import format_table
from stoker.runs.mirror.local import local_copies


@dataclass(frozen=True)
class _Cache:
    """Show the cache of prepared datasets. STOKER_CACHE sets its folder, and STOKER_CACHE_GB its cap."""

    clear: bool = False
    """Remove every entry that no running process uses. Runs, models and all that is not uploaded stay."""


def cache(arguments: list[str]) -> None:
    parsed = tyro.cli(_Cache, args=arguments, prog="stoker cache")
    from stoker.inputs.cache import cache_folder

    folder, cap = cache_folder(), cap_bytes()
    if parsed.clear:
        removed = [entry for entry in stored_entries(folder, KINDS) if entry.remove()]
        print(f"Freed {_size(removed)}.")
    _runs_in_buckets(parsed.clear)
    entries = stored_entries(folder, KINDS)
    print(printable(f"{folder} holds {_size(entries)}, and its cap is {cap / 1e9:g} GB."))
    if not entries:
        return
    if parsed.clear:
        print("These stay, as a process is using them or they cannot be locked for removal:")
    rows = [["kind", "entries", "size", "last used"]]
    for kind in dict.fromkeys(entry.kind for entry in reversed(entries)):
        own = [entry for entry in entries if entry.kind == kind]
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(own[-1].used_at))
        rows.append([kind, f"{len(own):,}", _size(own), used])
    print(format_table(rows))


def _runs_in_buckets(clear: bool) -> None:
    """Their local copies, which the cap does not cover."""
    from rich.filesize import decimal

    for copy in local_copies():
        what = f"{copy.note().url} in {copy.home} ({decimal(copy.size_bytes())})"
        if clear and copy.remove():
            print(printable(f"Removed the copy of {what}."))
        else:
            unsent = "It holds steps or a model that are NOT uploaded." * copy.has_unsent()
            print(
                printable(
                    f"There is a copy of {what}. {'It is in use.' if copy.in_use() else unsent}".strip()
                )
            )


def _size(entries: list[Stored]) -> str:
    from rich.filesize import decimal

    return decimal(sum(entry.size_bytes for entry in entries))
