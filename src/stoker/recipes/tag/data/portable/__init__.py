"""From a text to its spans, around an exported `tag` network. Stoker's own `predict` runs the same modules.

It needs NumPy, regex and tokenizers, and not Stoker.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from .cutting import HEADS, Cutter, heads_of
from .decoding import Floats, outside_bias
from .features import Tagged
from .scoring import Scorer, described, find
from .units import Ints, Normal, pairs


class Tagger:
    """Call it with a plain text of any length, for its spans."""

    def __init__(
        self, run: Callable[[dict[str, Ints]], Any], folder: Path = Path(__file__).parents[1]
    ) -> None:
        """`run` takes input_ids and attention_mask, and gives the network's probabilities."""
        self._run, self._setup = run, json.loads((folder / "tags.json").read_text(encoding="utf-8"))
        self._cutter = Cutter(Tokenizer.from_file(str(folder / "tokenizer.json")), self._setup["max_tokens"])
        self._scorer = Scorer.load(folder)

    def __call__(self, text: str) -> list[dict[str, Any]]:
        units, log_probs = self.log_probabilities(text)
        tagged = Tagged(text, units, np.arange(len(units)) == 0, log_probs)
        threshold = self._scorer.threshold if self._scorer else self._setup["threshold"]
        return described(tagged, *find(tagged, self._scorer, threshold), self._setup["labels"])

    def log_probabilities(self, text: str) -> tuple[Ints, Floats]:
        """[unit, (start, end)], and their log-probabilities, [unit, tag]."""
        setup, normal = self._setup, Normal.of(text, self._setup["form"])
        tokens = self._cutter.tokenizer.encode(normal.text, add_special_tokens=False)
        ids, offsets = np.array(tokens.ids, np.int64), pairs(tokens.offsets)
        cut = self._cutter.cut(normal.text, ids, offsets, normal.units(setup["units"]))
        return normal.to_given(cut.units), self.of_windows(cut.windows, cut.positions)

    def of_windows(self, windows: Iterable[Ints], positions: Iterable[Ints]) -> Floats:
        """The log-probabilities of the units at these positions in each window of token ids."""
        none = np.empty((0, len(self._setup["tags"])))
        logits = np.concatenate([none, *map(self._logits, windows, positions)])
        logits[:, 0] -= outside_bias(self._setup["threshold"])  # the network has it, and decoding adds it
        return (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).astype(np.float32)

    def _logits(self, window: Ints, positions: Ints) -> Any:
        ids = window[None].astype(np.int64)
        found = self._run({"input_ids": ids, "attention_mask": np.ones_like(ids)})
        probabilities = np.asarray(found, float).reshape(len(window), HEADS[self._setup["units"]], -1)
        logits = np.log(np.maximum(probabilities, np.finfo(np.float32).tiny))  # [token, head, tag]
        if self._setup["units"] == "words":
            return logits[positions, 0]
        return logits[positions[:, None], heads_of(positions)].sum(axis=1)
