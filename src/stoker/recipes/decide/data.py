"""From a task's tables to split and cached rows. Memory holds a sample, and a few numbers a row."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from stoker.decoding import decode
from stoker.errors import InputError, listing
from stoker.inputs.cache import Arrays, Ragged, Writer, streamed
from stoker.inputs.chunks import in_chunks
from stoker.inputs.tables import open_table
from stoker.inputs.unpacking import content_key
from stoker.recipes.decide.assessment import answerable, describe_unknown
from stoker.recipes.decide.batches import Rows
from stoker.recipes.decide.examples import answered_examples, wanted_columns
from stoker.recipes.decide.features import featurize, fit_schema
from stoker.recipes.decide.lexicon import Lexicon
from stoker.recipes.decide.metrics import Ints
from stoker.recipes.decide.reading import read_training, reading_key, state_key
from stoker.recipes.decide.schema import Example, Schema, store, stored_examples
from stoker.recipes.decide.tasks import TaskSpec
from stoker.recipes.decide.teacher import Teacher, with_teacher

_MOST_HELD_OUT = 5000
_MOST_COPIES = 5
_LEAST_ANSWERED = 20
_MOST_SAMPLED = 50_000
_MOST_TERMS = 100_000
_MOST_TERMS_BY_CHOICES = 8_000_000


@dataclass(frozen=True)
class Prepared:
    spec: TaskSpec
    schema: Schema
    lexicon: Lexicon
    splits: dict[str, Arrays]
    """The arrays of "train", "val" and perhaps "test"."""
    fingerprints: dict[str, str]
    """Of each split's content, however its file was saved."""
    notes: list[str]

    def size(self, split: str) -> int:
        return len(self.splits[split]["any_of"]) if split in self.splits else 0

    def rows(self, split: str) -> Rows:
        return Rows(self.splits[split], self.schema, self.fingerprints[split])

    def unknown(self, split: str) -> list[Example]:
        """The rows that were left out, as the model is not offered their answer."""
        arrays = self.splits[split]
        return list(stored_examples(arrays, name="unknown")) if "unknown" in arrays else []


def prepare(spec: TaskSpec, teacher: Teacher | None = None) -> Prepared:
    held_out = [path and content_key(path) for path in (spec.val, spec.test)]
    key = [reading_key(spec, teacher), held_out, teacher and spec.teacher_weight]
    entry = streamed("decide", key, lambda writer: _write(writer, spec, teacher))
    facts, splits = entry.facts, defaultdict[str, dict[str, np.ndarray]](dict)
    for name, array in entry.arrays.items():
        splits[name.partition("-")[0]][name.partition("-")[2]] = array
    lexicon, schema = Lexicon(**splits.pop("lexicon")), decode(Schema, facts["schema"], "the cache")
    return Prepared(spec, schema, lexicon, dict(splits), facts["fingerprints"], facts["notes"])


def sample_of(rows: Ints) -> Ints:
    """As many as it takes to settle a column's range, a lexicon or a baseline."""
    return np.sort(np.random.default_rng(0).permutation(rows)[:_MOST_SAMPLED])


def _write(writer: Writer, spec: TaskSpec, teacher: Teacher | None) -> dict[str, Any]:
    source, schema = read_training(spec, teacher)
    arrays, notes = source.arrays, list(source.facts["notes"])
    own = _own_splits(arrays, spec, has_text=bool(schema.text))
    sample = sample_of(own["train"])
    schema = fit_schema(
        schema, lambda: stored_examples(arrays, sample), stored_examples(arrays, own["train"])
    )
    most_terms = min(_MOST_TERMS, _MOST_TERMS_BY_CHOICES // max(1, len(schema.choices)))
    lexicon = Lexicon.fit(
        (e.text for e in stored_examples(arrays, sample if schema.text else ())), most_terms
    )
    writer.add("lexicon-keys", lexicon.keys)
    writer.add("lexicon-idf", lexicon.idf)

    splits = _SplitWriter(writer, schema, lexicon, teacher)
    for name, path in (("val", spec.val), ("test", spec.test)):  # first, as these may still hold an error
        if path is not None:
            notes += splits.add_file(name, path, spec, arrays["states"][own["train"]])
    for name, rows in own.items():
        # Validation asks how often the model is right, so there the teacher only fills gaps.
        splits.add(name, stored_examples(arrays, rows), spec.teacher_weight if name == "train" else 0)
    for chunk in in_chunks(own["train"]):
        writer.add_ragged("train-places", Ragged.named(arrays, "places").take(np.array(chunk)))
    sizes = (f"{writer.length(f'{n}-any_of'):,} {n}" for n in ("train", "val", "test") if n in splits.digests)
    choices = f"{len(schema.choices):,} choices" if schema.choices else "each with its own choices"
    notes.append(f"Rows: {', '.join(sizes)}; {choices}")
    for name, rows in own.items():
        if taught := int((~arrays["answered"][rows]).sum()):
            notes.append(f"{taught:,} {name} rows have only the teacher's answer")
    states = arrays["states"]
    if spec.group and "val" in own and (copies := np.isin(states[own["val"]], states[own["train"]]).sum()):
        notes.append(f"{copies:,} val rows have a copy in a group of the training rows")
    return {"schema": dataclasses.asdict(schema), "fingerprints": splits.digests, "notes": notes}


def _own_splits(arrays: Arrays, spec: TaskSpec, has_text: bool) -> dict[str, Ints]:
    every, answered = np.arange(len(arrays["states"])), arrays["answered"]
    if spec.val is not None:
        return {"train": every}
    # Among the answered rows alone, so that the split is the one that a teacher had of the same file.
    pool = every[answered] if answered.sum() >= _LEAST_ANSWERED else every
    keys = np.where(arrays["groups"] == 0, arrays["states"], arrays["groups"])
    held = np.zeros(len(every), bool)
    held[pool] = hold_out(keys[pool], arrays["answers"][pool], has_text, whole=spec.group is not None)
    if not held.any():
        units = "groups" if spec.group else "distinct rows"
        raise InputError(f"{spec.data} has too few {units} to hold any out. Add rows, or pass --val.")
    copies = ~answered & np.isin(keys, keys[held & answered])
    return {"train": every[~held & ~copies], "val": every[held]}


@dataclass
class _SplitWriter:
    writer: Writer
    schema: Schema
    lexicon: Lexicon
    teacher: Teacher | None
    digests: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, name: str, examples: Iterable[Example], teacher_weight: float = 0) -> None:
        # A teacher counts by its files: on another machine, its probabilities differ in their last bits.
        taught = self.teacher and name != "test" and [self.teacher.digest, teacher_weight]
        digest = xxhash.xxh3_64(ascii([taught, self.schema.places, self.schema.descriptions]).encode())
        for chunk in in_chunks(examples):
            digest.update(store(dataclasses.replace(e, taught=None) for e in chunk).values.data)
            self.writer.add(f"{name}-answered", np.array([example.is_answered for example in chunk]))
            chunk = [with_teacher(example, teacher_weight) for example in chunk]
            arrays = featurize(self.schema, self.lexicon, chunk) | store(chunk).as_arrays("examples")
            self.writer.add_all({f"{name}-{key}": array for key, array in arrays.items()})
        self.digests[name] = f"{self.writer.length(f'{name}-any_of')} rows, {digest.hexdigest()}"

    def add_file(self, name: str, path: Path, spec: TaskSpec, trained: Ints) -> list[str]:
        """Returns notes on the file. `trained` holds the keys of the training rows' states."""
        schema, unknown, states = self.schema, list[Example](), list[int]()

        def noted(examples: Iterable[Example]) -> Iterator[Example]:
            for example in examples:
                states.append(state_key(example))
                yield example

        with open_table(path, wanted_columns(schema, labelled=True), spec.encoding) as table:
            self.add(name, noted(answerable(answered_examples(table, schema, spec.decimal), schema, unknown)))
        if not states:
            raise InputError(
                f"{path} has no row with an answer seen in training ({listing(schema.choices)})."
            )
        notes = table.notes()
        if unknown:
            self.writer.add_ragged(f"{name}-unknown", store(unknown))
            notes.append(f"{path}: {describe_unknown(unknown, schema)}")
        if repeated := int(np.isin(states, trained).sum()):
            notes.append(f"{path}: {repeated:,} rows also occur in the training data")
        return notes


def hold_out(states: Ints, answers: Ints, has_text: bool, whole: bool) -> NDArray[np.bool_]:
    """About a tenth for validation. Copies of a row stay together, and every answer stays in training.

    With `whole`, rows with one key stay together however many they are. The split does not follow the
    run's seed, so that runs can be compared.
    """
    order = np.argsort(states, kind="stable")
    ordered = states[order]
    left = Counter(
        dict(zip(*(part.tolist() for part in np.unique(answers, return_counts=True)), strict=True))
    )
    wanted = min(max(1, len(states) // 10), _MOST_HELD_OUT)
    held, tried = np.zeros(len(states), bool), np.zeros(len(states), bool)
    # A state that recurs more often is no copy. It will recur in use too, so both sides need it.
    most_copies = len(states) if whole else max(_MOST_COPIES, wanted // 4 if has_text else 0)
    for row in np.random.default_rng(0).permutation(len(states)):
        if tried[row]:
            continue
        group = order[ordered.searchsorted(states[row]) : ordered.searchsorted(states[row], "right")]
        group = group if len(group) <= most_copies else np.array([row])
        tried[group], taken = True, Counter(answers[group].tolist())
        if len(group) <= len(states) / 2 and all(left[answer] > count for answer, count in taken.items()):
            held[group] = True
            left.subtract(taken)
            if (wanted := wanted - len(group)) <= 0:
                break
    return held
