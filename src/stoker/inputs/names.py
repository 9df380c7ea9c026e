"""When two spellings are one label, category, tag or ticker."""

import re
import unicodedata

_WHOLE = re.compile(r"([+-]?\d+)\.0+")


def folded(name: str) -> str:
    """Without case, outer spaces or a number's final .0. 007 and 7 stay apart."""
    name = unicodedata.normalize("NFC", name.strip().casefold())
    return whole[1] if (whole := _WHOLE.fullmatch(name)) else name
