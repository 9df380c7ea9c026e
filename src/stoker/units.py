"""Durations, as people write and read them."""

import math
import re

from stoker.errors import InputError

_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(sec|min|[smhd])\s*"


def parse_seconds(duration: float | str, name: str) -> float:
    """Read 90, "90", "10m" or "1h30m" as seconds. `name` is the setting, for the error."""
    text = str(duration).strip().lower()
    if re.fullmatch(f"(?:{_PART})+", text):
        seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_PART, text))
    else:
        try:
            seconds = float(text)
        except ValueError:
            seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InputError(f'{name}: "{duration}" is not a duration. Write it like 90s, 10m or 1h30m.')
    return seconds


def format_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
