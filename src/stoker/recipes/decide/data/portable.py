"""From rows to the inputs of an exported `decide` graph.

It needs NumPy, tokenizers and xxhash, and not Stoker.
"""

import datetime
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .lexicon import Lexicon
from .values import Vocabulary, category_value, is_word, text_value

Feed = dict[str, NDArray[Any]]
Row = Mapping[str, Any]

_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _question_key(question: str) -> str:
    return _plain(question.rstrip("?"))


def _padded(rows: Sequence[Any], dtype: type) -> NDArray[Any]:
    array: NDArray[Any] = np.zeros((len(rows), max(2, *map(len, rows))), dtype)
    for number, row in enumerate(rows):
        array[number, : len(row)] = row
    return array


class Builder:
    """Call it with rows: texts, or mappings from the task's columns to values, with None where missing.

    A row may have "choices", a subset of `choices`, and its own "question". A row that Stoker would
    refuse, or read differently, raises an error.
    """

    def __init__(self, name: str = "model", folder: Path = Path(__file__).parents[1]) -> None:
        """`name` is that of the graph's file."""
        self._setup = setup = json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))
        self.choices: list[str] = setup["choices"] + [setup["none"]] * bool(setup["none"])
        """In the order of the graph's probabilities."""
        self._lexicon = Lexicon(np.array(setup["terms"], np.int64), np.array(setup["idf"], np.float32))
        self._questions = Vocabulary(setup["questions"], setup["salt"])
        self._known = [Vocabulary(hashes, setup["salt"]) for hashes in setup["categories"]]
        if setup["text"] and not setup["max_bytes"]:
            from tokenizers import Tokenizer

            self._tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def __call__(self, rows: Sequence[Row | str]) -> Feed:
        setup, records = self._setup, list(map(self._record, rows))
        values = list(map(self._values, records))
        asked = list(map(self._question, records))
        feed = {"offered": np.array([self._offered(row) for row in records])}
        feed["questions"] = np.array([self._questions.index(_question_key(q)) for q in asked], np.int64)
        feed |= self._texts(values, asked) if setup["text"] else {}
        if setup["numeric"]:
            feed["numbers"] = np.array([self._numbers(row) for row in values], np.float32)
        if setup["categorical"]:
            feed["categories"] = np.array([self._categories(row) for row in values], np.int64)
        grids = [self._grid(row) if setup["grid"] else None for row in records]
        if grid := setup["grid"]:
            blank = np.zeros(grid["height"] * grid["width"])
            feed["grids"] = np.array([blank if cells is None else cells for cells in grids], np.float32)
        gaps = [{name for name, value in row.items() if value in ("", None)} for row in values]
        blanks = [
            len(own) == len(values[0]) and cells is None for own, cells in zip(gaps, grids, strict=True)
        ]
        lacking = [
            own & set(setup["never_blank"]) for own, blank in zip(gaps, blanks, strict=True) if not blank
        ]
        if len(lacking) > 1 and (names := set.intersection(*lacking)):
            raise ValueError(f"{sorted(names)} are blank in every row, and never were in training.")
        # Where the model abstains whatever its confidence.
        unread = [self._is_new(question) and not setup["takes_any_question"] for question in asked]
        feed["unanswerable"] = np.array(
            [
                blank or not own.isdisjoint(setup["never_blank"]) or question
                for blank, own, question in zip(blanks, gaps, unread, strict=True)
            ]
        )
        return feed

    def _record(self, row: Row | str) -> Row:
        setup = self._setup
        if not isinstance(row, Mapping):
            if len(setup["columns"]) > 1:
                raise ValueError(f"Each row must be a mapping with the columns {setup['columns']}.")
            return {setup["columns"][0]: row}
        for name in row.keys() - {"question", "choices", "task", *setup["columns"]}:
            if (key := str(name).strip().casefold()) in ("question", "choices", "task"):
                raise ValueError(f'Write "{name}" as "{key}".')
        if setup["task"] and self._text(row.get("task")) not in ("", setup["task"]):
            raise ValueError(f'This graph is that of the task "{setup["task"]}", and not "{row["task"]}".')
        return row

    def _text(self, value: Any) -> str:
        """As a CSV file would spell it."""
        value = float(str(value)) if isinstance(value, np.floating) else value
        value = value.item() if isinstance(value, np.integer | np.bool_) else value
        if not isinstance(value, str):
            if value is None or str(value) in ("nan", "NaN", "<NA>", "NaT"):
                return ""
            if not isinstance(value, Number | datetime.date):
                raise TypeError(f"A {type(value).__name__} is no text, number or date.")
            value = (
                int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e16 else value
            )
            value = json.dumps(value) if isinstance(value, bool) else str(value).removesuffix(" 00:00:00")
        text = unicodedata.normalize("NFC", value.strip().replace("\r\n", "\n").replace("\xa0", " "))
        return "" if text in self._setup["error_cells"] else text

    def _values(self, row: Row) -> dict[str, Any]:
        """By column, other than a grid's."""
        setup = self._setup
        as_text, as_category = (text_value, category_value) if setup["folds"] else (str, _plain)
        values: dict[str, Any] = {name: as_text(self._text(row[name])) for name in setup["text"]}
        values |= {name: self._number(row[name], name) for name in setup["numeric"]}
        for name, known in zip(setup["categorical"], self._known, strict=True):
            cell = self._text(row[name])
            values[name] = as_category(known.with_lost_zeros(cell) if isinstance(row[name], Number) else cell)
        return values

    def _number(self, value: Any, column: str) -> float | None:
        cell = self._text(value)
        if _NUMBER.fullmatch(cell) and np.isfinite(float(cell)):
            return float(cell)
        if cell.lower() in ("", "na", "n/a", "nan", "null", "none", "inf", "-inf"):
            return None
        if column in self._setup["worded"] and is_word(cell):
            return None
        raise ValueError(f'"{cell[:40]}" in "{column}" is not a plain number.')

    def _offered(self, row: Row) -> list[bool]:
        offered = row.get("choices") if self._setup["reads_offers"] else None
        offered = self.choices if offered is None else offered
        if not isinstance(offered, list | tuple) or not offered:
            raise ValueError('A row\'s "choices" must be a list of at least one.')
        if unknown := [choice for choice in offered if choice not in self.choices]:
            raise ValueError(f"An export has only the choices of training, and not {unknown}.")
        return [choice in offered or choice == self._setup["none"] for choice in self.choices]

    def _question(self, row: Row) -> str:
        setup = self._setup
        question = "" if setup["question_column"] == "unread" else self._text(row.get("question"))
        if setup["question_column"] == "required" and not question:
            raise ValueError('Every training row had a "question". Give each row its own.')
        if self._is_new(question) and not setup["text"]:
            raise ValueError(f'The question "{question[:80]}" was not seen in training.')
        return question

    def _is_new(self, question: str) -> bool:
        key, setup = _question_key(question), self._setup
        usual = not question or (key == _question_key(setup["question"]) and not setup["asks_apart"])
        return not (usual or self._questions.index(key))

    def _texts(self, rows: Sequence[Row], questions: Sequence[str]) -> Feed:
        setup, texts = self._setup, []
        for row, question in zip(rows, questions, strict=True):
            named = [(name, row[name]) for name in setup["text"]]
            text = "\n".join(cell if len(named) == 1 else f"{name}: {cell}" for name, cell in named if cell)
            texts.append(f"{question}\n{text}" if question and text and setup["joins_question"] else text)
        if setup["max_bytes"]:
            data = [text.lower().encode()[: setup["max_bytes"] - 1] for text in texts]
            feed = {"input_ids": _padded([[1, *(byte + 2 for byte in own)] for own in data], np.int64)}
        else:
            encoded = self._tokenizer.encode_batch(texts)
            # A tokenizer without special tokens makes nothing of a blank text. The model reads one pad.
            feed = {
                "input_ids": np.array(
                    [e.ids or [self._tokenizer.padding["pad_id"]] for e in encoded], np.int64
                )
            }
            feed["attention_mask"] = np.array([[1, *e.attention_mask[1:]] for e in encoded], np.int64)
        if len(self._lexicon.keys):
            indices, weights = zip(*map(self._lexicon.weigh, texts), strict=True)
            feed |= {"terms": _padded(indices, np.int64), "term_weights": _padded(weights, np.float32)}
        return feed

    def _numbers(self, row: Row) -> list[float]:
        """Each number's fractional position among its column's knots."""
        return [
            np.nan if row[name] is None else np.interp(row[name], knots, np.arange(len(knots)))
            for name, knots in zip(self._setup["numeric"], self._setup["knots"], strict=True)
        ]

    def _categories(self, row: Row) -> list[int]:
        """Each column has one index for its unknown values, followed by one for each known value."""
        found, first, setup = [], 0, self._setup
        for name, hashes, known in zip(setup["categorical"], setup["categories"], self._known, strict=True):
            found.append(first + known.category_index(row[name]))
            first += 1 + len(hashes)
        return found

    def _grid(self, row: Row) -> Any:
        """None if it is blank."""
        grid = self._setup["grid"]
        cells = [row[name] for name in grid["columns"]]
        if not any(isinstance(cell, list | tuple | np.ndarray) or self._text(cell) for cell in cells):
            return None
        if len(cells) == 1:
            lines = re.split(r"[/\n]", self._text(cells[0])) if isinstance(cells[0], str) else cells[0]
            if [len(line) for line in lines] != [grid["width"]] * grid["height"]:
                raise ValueError(f"A grid must be {grid['height']} rows of {grid['width']} cells.")
            cells = [cell for line in lines for cell in line]
        if symbols := grid["symbols"]:
            return [symbols.index(cell) + 1 if cell in symbols else 0 for cell in map(self._text, cells)]
        numbers = np.array([self._number(cell, "the grid") for cell in cells], float)
        return np.nan_to_num((numbers - grid["mean"]) / grid["deviation"]).clip(-1e4, 1e4)
