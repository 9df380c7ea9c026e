"""How much each column matters: what the held-out scores lose once it is shuffled among the rows."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stoker.inputs.cache import Ragged
from stoker.recipes.decide.data.batches import Rows
from stoker.recipes.decide.data.schema import Example, Schema
from stoker.recipes.decide.evaluation.metrics import Ints, binary_log_losses
from stoker.recipes.decide.model.task_model import TaskModel
from stoker.report.pictures import Listing, Pictures

_MOST_ROWS, _MOST_TEXTS, _LEAST_ROWS, _MOST_CELLS = 1000, 256, 20, 20_000_000
_STANDS_OUT = 0.9


def column_importance(
    prefix: str, task_model: TaskModel, examples: Sequence[Example]
) -> tuple[Pictures, dict[str, Any], list[str]]:
    """For the report, for summary.json, and a remark if one column among several is nearly all."""
    schema = task_model.schema
    kinds = _kinds(schema)
    count = min(len(examples), _MOST_TEXTS if schema.text else _MOST_ROWS, _MOST_CELLS // len(kinds) ** 2)
    found: dict[str, dict[str, Any]] = {name: {"kind": kind} for name, kind in kinds.items()}
    if len(kinds) > 1 and count >= _LEAST_ROWS:
        order = np.random.default_rng(0).permutation(len(examples))[:count]
        sample = [examples[row] for row in order.tolist()]
        loss, accuracy = _scores(task_model, sample, rows := task_model.rows(sample))
        # The sample is in a random order, so each row takes the next one's cell.
        for name, shuffled in _shuffled(task_model, sample, rows, np.roll(np.arange(count), 1)):
            now = _scores(task_model, sample, shuffled)
            found[name] |= {"nll_rise": now[0] - loss, "accuracy_fall": accuracy - now[1]}
        found = dict(sorted(found.items(), key=lambda item: -item[1]["nll_rise"]))
    roles = schema.roles
    unused = (
        [name for name, kind in (roles.inferred | roles.named).items() if kind == "ignore"] if roles else []
    )
    found |= {name: {"kind": "not used"} for name in unused if name not in schema.answers.names}
    header = ["column", "read as", "fall in accuracy when shuffled", "rise in NLL"]
    lines = [
        [name, own["kind"], own.get("accuracy_fall"), own.get("nll_rise")] for name, own in found.items()
    ]
    listing = Listing(f"{prefix}Columns, by how much they matter", header, lines, bars=3)
    return Pictures(listings=[listing] * (len(found) > 1)), {"columns": found}, list(_remarks(found))


def _kinds(schema: Schema) -> dict[str, str]:
    grid = schema.grid.columns if schema.grid else []
    return {
        **dict.fromkeys(schema.text, "text"),
        **dict.fromkeys(schema.numeric, "number"),
        **dict.fromkeys(schema.categorical, "category"),
        **dict.fromkeys([" to ".join(dict.fromkeys([grid[0], grid[-1]]))] if grid else [], "grid"),
        **dict.fromkeys(filter(None, [schema.state]), "by your encoder"),
    }


def _scores(task_model: TaskModel, examples: Sequence[Example], rows: Rows) -> tuple[float, float]:
    logits, answers = task_model.logits(examples, rows)
    decided = task_model.policy.decide(logits)
    if logits.multi_label:
        losses = binary_log_losses(decided.probabilities, answers.soft_labels)[decided.offered]
    else:
        losses = answers.log_losses(decided.probabilities)
    return float(losses.mean()), float(decided.right(answers, logits.multi_label).mean())


def _shuffled(
    task_model: TaskModel, examples: Sequence[Example], rows: Rows, donors: Ints
) -> Iterator[tuple[str, Rows]]:
    schema, arrays = task_model.schema, rows.arrays

    def changed(**own: Any) -> Rows:
        return dataclasses.replace(rows, arrays={**arrays, **own})

    cells = [_text_cells(example, schema) for example in examples] if schema.text else []
    for name in schema.text:
        mixed = [own | {name: cells[donor].get(name, "")} for own, donor in zip(cells, donors, strict=True)]
        yield (
            name,
            task_model.rows([_with_text(e, own, schema) for e, own in zip(examples, mixed, strict=True)]),
        )
    for part, names in (("numbers", schema.numeric), ("categories", schema.categorical)):
        for column, name in enumerate(names):
            values = arrays[part].copy()
            values[:, column] = values[donors, column]
            yield name, changed(**{part: values})
    for name, kind in _kinds(schema).items():
        if kind == "grid":
            yield name, changed(grids=arrays["grids"][donors])
        elif name == schema.state:
            yield name, changed(**Ragged.named(arrays, "states").take(donors).as_arrays("states"))


def _text_cells(example: Example, schema: Schema) -> dict[str, str]:
    """An example keeps its text columns as one text, with a line that begins "name: " for each."""
    text = example.text[len(example.question) + 1 :] if example.question else example.text
    if len(schema.text) == 1:
        return {schema.text[0]: text}
    parts = re.split(f"(?:^|\n)({'|'.join(map(re.escape, schema.text))}): ", text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def _with_text(example: Example, cells: dict[str, str], schema: Schema) -> Example:
    filled = [(name, cells[name]) for name in schema.text if cells.get(name)]
    text = "\n".join(cell if len(schema.text) == 1 else f"{name}: {cell}" for name, cell in filled)
    return dataclasses.replace(
        example, text=f"{example.question}\n{text}" if example.question and text else text
    )


def _remarks(found: dict[str, dict[str, Any]]) -> Iterator[str]:
    """A text is expected to carry a model, so it is not remarked on."""
    rises = {name: max(0, own["nll_rise"]) for name, own in found.items() if "nll_rise" in own}
    for name in list(rises)[:1]:
        own = found[name]
        if own["kind"] in ("number", "category") and rises[name] > _STANDS_OUT * sum(rises.values()) > 0.1:
            yield (
                f'The model leans on "{name}" almost alone: shuffled, it costs '
                f"{100 * own['accuracy_fall']:.0f} "
                "points of accuracy. If it is not known before the answer is, train again and --ignore it."
            )
