"""For the exports of text models: a tokenizer that pads, and sample texts to check them on."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

TOKEN_AXES = {"input_ids": "token", "attention_mask": "token"}
TEXTS = (
    "The parcel from Anna Berg in Oslo has not arrived, and I would like my money back.",
    "thanks",
    "Is 3,50 € the price of a café near São Paulo? 好",
    "where is my card",
)


def save_tokenizer(tokenizer: Any, pad_id: int | None, max_tokens: int, path: Path) -> Any:
    """Save and return a copy that truncates and pads a batch, as the graph needs."""
    copy = type(tokenizer).from_str(tokenizer.to_str())
    copy.enable_truncation(max_tokens)
    copy.enable_padding(pad_id=pad_id or 0, pad_token=copy.id_to_token(pad_id or 0) or "")
    copy.save(str(path))
    return copy


def token_feed(encodings: list[Any]) -> dict[str, NDArray[np.int64]]:
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
    }
