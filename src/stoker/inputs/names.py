"""Normalising a label, category, tag or ticker, so that its variant spellings compare equal."""

import re
import unicodedata


def folded(name: str) -> str:
    """Without case, outer spaces or a number's final .0. 007 and 7 stay apart."""
    name = unicodedata.normalize("NFC", name.strip().casefold())
    return whole[1] if (whole := re.fullmatch(r"([+-]?\d+)\.0+", name)) else name
