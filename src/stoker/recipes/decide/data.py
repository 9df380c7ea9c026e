"""From the user's tables to split and cached rows. Memory holds a sample, and a few numbers a row."""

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
from stoker.inputs.cache import Arrays, Writer, key_of, streamed
from stoker.inputs.tables import open_table
from stoker.inputs.unpacking import content_key
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.features import featurize, fit_schema
from stoker.recipes.decide.lexicon import Lexicon
from stoker.recipes.decide.metrics import Ints
from stoker.recipes.decide.reading import (
    in_chunks,
    read_training,
    reading_settings,
    state_key,
    store,
    stored_examples,
)
from stoker.recipes.decide.schema import Example, Schema, read_examples

_MOST_HELD_OUT = 5000
_MOST_COPIES = 5
_MOST_SAMPLED = 50_000
_MOST_TERMS = 100_000
_MOST_TERMS_BY_CHOICES = 8_000_000


@dataclass(frozen=True)
class Prepared:
    schema: Schema
    lexicon: Lexicon
    splits: dict[str, Arrays]
    """The arrays of "train", "val" and perhaps "test"."""
    fingerprints: dict[str, str]
    """Of each split's content, however its file was saved."""
    notes: list[str]
    unknown_answers: dict[str, int]
    """How many rows of each split were left out, as the model could not give their answer."""

    def size(self, split: str) -> int:
        return len(self.splits[split]["labels"]) if split in self.splits else 0


def prepare(data: Path, config: Config) -> Prepared:
    paths = config.split_paths(data)
    key = [{name: content_key(path) for name, path in paths.items()}, reading_settings(config)]
    entry = streamed("decide", key, lambda writer: _write(writer, paths, config))
    facts, splits = entry.facts, defaultdict[str, dict[str, np.ndarray]](dict)
    for name, array in entry.arrays.items():
        splits[name.partition("-")[0]][name.partition("-")[2]] = array
    lexicon = Lexicon(**splits.pop("lexicon"))
    schema = decode(Schema, facts["schema"], "the cache")
    return Prepared(
        schema, lexicon, dict(splits), facts["fingerprints"], facts["notes"], facts["unknown_answers"]
    )


def sample_of(rows: Ints) -> Ints:
    """As many as it takes to settle a column's range, a lexicon or a baseline."""
    return np.sort(np.random.default_rng(0).permutation(rows)[:_MOST_SAMPLED])


def _write(writer: Writer, paths: dict[str, Path], config: Config) -> dict[str, Any]:
    source = read_training(paths["train"], config)
    schema, notes = decode(Schema, source.facts["schema"], "the cache"), list(source.facts["notes"])
    held = np.zeros(len(source.arrays["states"]), bool)
    if "val" not in paths and not (held := hold_out(source.arrays, has_text=bool(schema.text))).any():
        raise InputError(
            f"{paths['train']} has too few distinct rows to hold any out. Add rows, or pass --val."
        )
    own = {"train": np.flatnonzero(~held)} | ({"val": np.flatnonzero(held)} if held.any() else {})
    sample = sample_of(own["train"])
    if schema.has_record:
        schema = fit_schema(
            schema, stored_examples(source.arrays, sample), stored_examples(source.arrays, own["train"])
        )
    most_terms = min(_MOST_TERMS, _MOST_TERMS_BY_CHOICES // len(schema.choices))
    texts = (example.text for example in stored_examples(source.arrays, sample if schema.text else ()))
    lexicon = Lexicon.fit(texts, most_terms)
    writer.add("lexicon-keys", lexicon.keys)
    writer.add("lexicon-idf", lexicon.idf)

    fingerprints, unknown_answers = {}, {}
    for name in sorted(paths.keys() - {"train"}, reverse=True):  # first, as these may still hold an error
        unknown, states = Counter[str](), list[int]()
        with open_table(paths[name], [schema.label, *schema.columns], config.encoding) as table:
            examples = read_examples(table, table.rows, schema, config.decimal, labelled=True)
            kept = answerable(examples, schema, unknown, new_choices=name == "test")
            fingerprints[name] = _write_split(writer, name, kept, schema, lexicon, states)
        if not states:
            raise InputError(
                f"{paths[name]} has no row with an answer seen in training ({listing(schema.choices)})."
            )
        notes += table.notes() + [f"{paths[name]}: {describe_unknown(unknown)}"] * bool(unknown)
        if repeated := int(np.isin(states, source.arrays["states"][own["train"]]).sum()):
            notes.append(f"{paths[name]}: {repeated:,} rows also occur in the training data")
        unknown_answers[name] = unknown.total()
    for name, rows in own.items():
        fingerprints[name] = _write_split(writer, name, stored_examples(source.arrays, rows), schema, lexicon)
    sizes = (f"{writer.length(f'{n}-labels'):,} {n}" for n in ("train", "val", "test") if n in fingerprints)
    notes.append(f"Rows: {', '.join(sizes)}; {len(schema.choices):,} choices")
    facts = {"fingerprints": fingerprints, "notes": notes, "unknown_answers": unknown_answers}
    return {"schema": dataclasses.asdict(schema), **facts}


def _write_split(
    writer: Writer,
    name: str,
    examples: Iterable[Example],
    schema: Schema,
    lexicon: Lexicon,
    states: list[int] | None = None,
) -> str:
    """Returns the split's fingerprint, and adds its rows' keys to `states`."""
    digest = xxhash.xxh3_64()
    for chunk in in_chunks(examples):
        stored = store(chunk)
        digest.update(stored.values.data)
        texts = np.array([key_of(example.text) for example in chunk])
        arrays = featurize(schema, lexicon, chunk) | stored.as_arrays("examples") | {"texts": texts}
        writer.add_all({f"{name}-{key}": array for key, array in arrays.items()})
        if states is not None:
            states += map(state_key, chunk)
    return f"{writer.length(f'{name}-labels')} rows, {digest.hexdigest()}"


def hold_out(arrays: Arrays, has_text: bool) -> NDArray[np.bool_]:
    """About a tenth for validation. Copies of a row stay together, and every answer stays in training.

    The split does not follow the run's seed, so that runs can be compared.
    """
    states, answers = arrays["states"], arrays["answers"]
    order = np.argsort(states, kind="stable")
    ordered = states[order]
    left = Counter(
        dict(zip(*(part.tolist() for part in np.unique(answers, return_counts=True)), strict=True))
    )
    wanted = min(max(1, len(states) // 10), _MOST_HELD_OUT)
    held = np.zeros(len(states), bool)
    # A state that recurs more often is no copy. It will recur in use too, so both sides need it.
    most_copies = max(_MOST_COPIES, wanted // 4 if has_text else 0)
    for row in np.random.default_rng(0).permutation(len(states)):
        group = order[ordered.searchsorted(states[row]) : ordered.searchsorted(states[row], "right")]
        group = group if len(group) <= most_copies else np.array([row])
        taken = Counter(answers[group].tolist())
        if not held[row] and all(left[answer] > count for answer, count in taken.items()):
            held[group] = True
            left.subtract(taken)
            if (wanted := wanted - len(group)) <= 0:
                break
    return held


def answerable(
    examples: Iterable[Example], schema: Schema, unknown: Counter[str], new_choices: bool
) -> Iterator[Example]:
    """The rows whose answer the model can give. The answers of the others are counted in `unknown`.

    With `new_choices`, a text model may be offered choices that it was not trained on.
    """
    known = set(schema.choices)
    for example in examples:
        if example.offered is not None and not (new_choices and schema.text):
            example = dataclasses.replace(
                example, offered=[name for name in example.offered if name in known]
            )
        if example.label in (known if example.offered is None else example.offered):
            yield example
        else:
            unknown[str(example.label)] += 1


def describe_unknown(answers: Counter[str]) -> str:
    named = listing(sorted(answers))
    return f"{answers.total():,} rows have an answer never seen in training ({named}), and are not scored"
