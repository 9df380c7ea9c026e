"""From rows to the inputs of an exported `decide` graph.

It needs NumPy, tokenizers and xxhash, and not Stoker.
"""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .lexicon import Lexicon

Feed = dict[str, NDArray[Any]]
Row = Mapping[str, Any]


def _text(value: object) -> str:
    if value is None or value != value:
        return ""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    return unicodedata.normalize("NFC", text.strip().replace("\r\n", "\n").replace("\xa0", " "))


def _plain(value: object) -> str:
    return " ".join(_text(value).casefold().split())


def _padded(rows: Sequence[Any], dtype: type) -> NDArray[Any]:
    array: NDArray[Any] = np.zeros((len(rows), max(2, *map(len, rows))), dtype)
    for number, row in enumerate(rows):
        array[number, : len(row)] = row
    return array


class Builder:
    """Call it with rows: texts, or mappings from the task's columns to values, with None for a gap.

    A row may have "choices", a list of some of `choices`, and its own "question".
    """

    def __init__(self, name: str = "model", folder: Path = Path(__file__).parents[1]) -> None:
        """`name` is that of the graph's file."""
        self._setup = setup = json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))
        self.choices: list[str] = setup["choices"] + [setup["none"]] * bool(setup["none"])
        """In the order of the graph's probabilities."""
        self._lexicon = Lexicon(np.array(setup["terms"], np.int64), np.array(setup["idf"], np.float32))
        if setup["text"] and not setup["max_bytes"]:
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def __call__(self, rows: Sequence[Row | str]) -> Feed:
        setup = self._setup
        records = [row if isinstance(row, Mapping) else {setup["columns"][0]: row} for row in rows]
        asked = [_text(row.get("question")) * (setup["question_column"] != "unread") for row in records]
        feed = {"offered": np.array([self._offered(row) for row in records])}
        feed["questions"] = np.array(list(map(self._question, asked)), np.int64)
        feed |= self._texts(records, asked) if setup["text"] else {}
        if setup["numeric"]:
            feed["numbers"] = np.array([self._numbers(row) for row in records], np.float32)
        if setup["categorical"]:
            feed["categories"] = np.array([self._categories(row) for row in records], np.int64)
        if setup["grid"]:
            feed["grids"] = np.array([self._grid(row) for row in records], np.float32)
        return feed

    def _offered(self, row: Row) -> list[bool]:
        offered = (row.get("choices") if self._setup["reads_offers"] else None) or self.choices
        if unknown := [choice for choice in offered if choice not in self.choices]:
            raise ValueError(f"An export has only the choices of training, and not {unknown}.")
        return [choice in offered or choice == self._setup["none"] for choice in self.choices]

    def _question(self, question: str) -> int:
        key, known = _plain(question.rstrip("?")), self._setup["questions"]
        return known.index(key) + 1 if key in known else 0

    def _texts(self, rows: Sequence[Row], questions: Sequence[str]) -> Feed:
        setup, texts = self._setup, []
        for row, question in zip(rows, questions, strict=True):
            named = [(name, _text(row[name])) for name in setup["text"]]
            text = "\n".join(cell if len(named) == 1 else f"{name}: {cell}" for name, cell in named if cell)
            usual = (
                _plain(question.rstrip("?")) == _plain(setup["question"].rstrip("?"))
                and not setup["rows_ask"]
            )
            texts.append(f"{question}\n{text}" if question and text and not usual else text)
        if setup["max_bytes"]:
            data = [text.lower().encode()[: setup["max_bytes"] - 1] for text in texts]
            feed = {"input_ids": _padded([[1, *(byte + 2 for byte in own)] for own in data], np.int64)}
        else:
            encoded = self._tokenizer.encode_batch(texts)
            feed = {"input_ids": np.array([e.ids for e in encoded], np.int64)}
            feed["attention_mask"] = np.array([e.attention_mask for e in encoded], np.int64)
        if len(self._lexicon.keys):
            places, weights = zip(*map(self._lexicon.weigh, texts), strict=True)
            feed |= {"terms": _padded(places, np.int64), "term_weights": _padded(weights, np.float32)}
        return feed

    def _numbers(self, row: Row) -> list[float]:
        """Each one's place among its column's knots."""
        values = np.array(
            [row[name] if _text(row[name]) else np.nan for name in self._setup["numeric"]], float
        )
        return [
            np.interp(value, knots, np.arange(len(knots))) if np.isfinite(value) else np.nan
            for value, knots in zip(values, self._setup["knots"], strict=True)
        ]

    def _categories(self, row: Row) -> list[int]:
        """Each column has one number for its rare values, and then one for each of the others."""
        found, first = [], 0
        for name, values in zip(self._setup["categorical"], self._setup["categories"], strict=True):
            value = _plain(row[name])
            found.append(first + (values.index(value) + 1 if value in values else 0))
            first += 1 + len(values)
        return found

    def _grid(self, row: Row) -> Any:
        grid = self._setup["grid"]
        cells: Any = [row[name] for name in grid["columns"]]
        if len(cells) == 1:
            lines = re.split(r"[/\n]", cells[0].strip()) if isinstance(cells[0], str) else cells[0]
            cells = [cell for line in lines for cell in line]
        if symbols := grid["symbols"]:
            return [symbols.index(cell) + 1 if cell in symbols else 0 for cell in map(_text, cells)]
        return np.nan_to_num((np.array(cells, float) - grid["mean"]) / grid["deviation"]).clip(-1e4, 1e4)
