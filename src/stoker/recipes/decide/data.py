"""From the user's tables to checked, split and cached rows."""

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from stoker.decoding import decode
from stoker.errors import InputError, listing
from stoker.inputs.cache import Arrays, Entry, Ragged, cached
from stoker.inputs.tables import open_table
from stoker.inputs.unpacking import content_key
from stoker.recipes.decide.columns import column_kinds
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.features import featurize, fit_schema
from stoker.recipes.decide.lexicon import Lexicon
from stoker.recipes.decide.schema import CHOICES_COLUMN, MOST_CHOICES, Example, Schema, read_examples
from stoker.runs.files import digest_of

_MOST_HELD_OUT = 10_000
_MOST_COPIES = 5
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


def stored_examples(arrays: Arrays) -> list[Example]:
    stored = Ragged.named(arrays, "examples")
    return [Example(*json.loads(stored.text(row))) for row in range(len(stored))]


def prepare(data: Path, config: Config) -> Prepared:
    paths = {
        name: path for name, path in (("train", data), ("val", config.val), ("test", config.test)) if path
    }
    reading = "label question text numeric categorical ignore decimal encoding"
    settings = {name: getattr(config, name) for name in reading.split()}
    files = {name: content_key(path) for name, path in paths.items()}
    entry = cached("decide", [files, settings], lambda: _build(paths, config))
    facts, splits = entry.facts, defaultdict[str, dict[str, np.ndarray]](dict)
    for name, array in entry.arrays.items():
        splits[name.partition("-")[0]][name.partition("-")[2]] = array
    lexicon = Lexicon(**splits.pop("lexicon"))
    schema = decode(Schema, facts["schema"], "the cache")
    return Prepared(
        schema, lexicon, dict(splits), facts["fingerprints"], facts["notes"], facts["unknown_answers"]
    )


def _build(paths: dict[str, Path], config: Config) -> Entry:
    schema, train, notes = _read_training(paths["train"], config)
    splits = {"train": train}
    for name in [name for name in paths if name != "train"]:
        with open_table(paths[name], [schema.label, *schema.columns], config.encoding) as table:
            splits[name] = list(read_examples(table, table.rows, schema, config.decimal, labelled=True))
            notes += table.notes()
    if "val" not in splits:
        splits["train"], splits["val"] = hold_out(train)
        if not splits["val"]:
            raise InputError(
                f"{paths['train']} has too few distinct rows to hold any out. Add rows, or pass --val."
            )
    schema = fit_schema(schema, splits["train"])
    unknown_answers = {}
    seen = {_state(example) for example in splits["train"]}
    for name in [name for name in paths if name != "train"]:
        splits[name], unknown = answerable(splits[name], schema, new_choices=name == "test")
        unknown_answers[name] = len(unknown)
        if not splits[name]:
            raise InputError(
                f"{paths[name]} has no row with an answer seen in training ({listing(schema.choices)})."
            )
        if unknown:
            notes.append(f"{paths[name]}: {describe_unknown(unknown)}")
        if repeated := sum(_state(example) in seen for example in splits[name]):
            notes.append(f"{paths[name]}: {repeated:,} rows also occur in the training data")
    notes.append(
        ", ".join(f"{len(splits[name]):,} {name}" for name in ("train", "val", "test") if name in splits)
    )
    notes[-1] = f"Rows: {notes[-1]}; {len(schema.choices):,} choices"
    most_terms = min(_MOST_TERMS, _MOST_TERMS_BY_CHOICES // len(schema.choices))
    lexicon = Lexicon.fit((example.text for example in splits["train"]), most_terms)
    arrays: dict[str, np.ndarray] = {"lexicon-keys": lexicon.keys, "lexicon-idf": lexicon.idf}
    fingerprints = {}
    for name, examples in splits.items():
        stored = Ragged.of_texts(
            json.dumps([e.text, e.numbers, e.categories, e.offered, e.label]) for e in examples
        )
        features = featurize(schema, lexicon, examples) | stored.as_arrays("examples")
        arrays.update({f"{name}-{key}": array for key, array in features.items()})
        fingerprints[name] = f"{len(examples)} rows, {xxhash.xxh3_64_hexdigest(stored.values.data)}"
    facts = {"fingerprints": fingerprints, "notes": notes, "unknown_answers": unknown_answers}
    return Entry(arrays, {"schema": dataclasses.asdict(schema), **facts})


def _read_training(path: Path, config: Config) -> tuple[Schema, list[Example], list[str]]:
    with open_table(path, [config.label], config.encoding) as table:
        label = table.require(config.label, "Name the column of answers with --label.")
        rows = list(table.rows)
        labelled = [row for row in rows if row.cells[label]]
        if not labelled:
            raise InputError(f'{table.name} has no row with an answer in column "{config.label}".')
        offers = table.find(CHOICES_COLUMN)
        if CHOICES_COLUMN in map(str.lower, config.text + config.numeric + config.categorical):
            offers = None
        kinds = column_kinds(table, labelled, [label, offers], config)
        named = {kind: [table.columns[c] for c, v in kinds.items() if v.kind == kind] for kind in _SHOWN}
        schema = Schema(
            config.label,
            config.question or config.label,
            named["text"],
            named["numeric"],
            named["categorical"],
        )
        examples = list(read_examples(table, rows, schema, config.decimal, labelled=True))
    notes = [
        f"{_SHOWN[kind]}: "
        + listing(
            (
                table.columns[c] + f" ({v.reason})" * bool(v.reason)
                for c, v in kinds.items()
                if v.kind == kind
            ),
            12,
        )
        for kind in _SHOWN
        if named[kind]
    ]
    choices = _choices(examples, table.name, config.label)
    return (
        dataclasses.replace(schema, choices=choices),
        examples,
        notes + table.notes() + _near_twins(choices),
    )


_SHOWN = {
    "text": "Text columns",
    "numeric": "Numeric columns",
    "categorical": "Categorical columns",
    "ignore": "Columns left out",
}


def _choices(examples: Sequence[Example], name: str, label: str) -> list[str]:
    answers = {example.label for example in examples if example.label}
    choices = sorted(answers.union(*(example.offered or () for example in examples)))
    if len(answers) < 2:
        raise InputError(
            f'{name}: every answer in column "{label}" is "{min(answers)}". A decision needs two.'
        )
    if len(choices) > MOST_CHOICES:
        raise InputError(
            f"{name} has {len(choices):,} choices, past the limit of {MOST_CHOICES:,}. "
            f'Is "{label}" the answer?'
        )
    return choices


def _near_twins(choices: Iterable[str]) -> list[str]:
    spellings = defaultdict(list)
    for choice in choices:
        spellings[choice.casefold()].append(f'"{choice}"')
    twins = [" and ".join(group) for group in spellings.values() if len(group) > 1]
    return [f"These answers differ only in case, and count as different: {listing(twins)}"] if twins else []


def _state(example: Example) -> str:
    return digest_of([" ".join(example.text.casefold().split()), example.numbers, example.categories])


def hold_out(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """About a tenth for validation. Copies of a row stay together, and every answer stays in training.

    The split does not follow the run's seed, so that runs can be compared.
    """
    groups = defaultdict(list)
    states = [_state(example) for example in examples]
    for row, state in enumerate(states):
        groups[state].append(row)
    left = Counter(example.label for example in examples)
    wanted = min(max(1, len(examples) // 10), _MOST_HELD_OUT)
    held: set[int] = set()
    for row in np.random.default_rng(0).permutation(len(examples)):
        # A state that recurs this often is no copy. It will recur in use too, so both sides need it.
        common = len(groups[states[row]]) > max(_MOST_COPIES, wanted // 4 if examples[row].text else 0)
        group = [row] if common else groups.pop(states[row])
        answers = Counter(examples[member].label for member in group)
        if all(left[answer] > count for answer, count in answers.items()):
            held.update(group)
            left.subtract(answers)
        if len(held) >= wanted:
            break
    return [e for row, e in enumerate(examples) if row not in held], [examples[row] for row in sorted(held)]


def answerable(
    examples: Iterable[Example], schema: Schema, new_choices: bool
) -> tuple[list[Example], list[str]]:
    """The rows whose answer the model can give, and the answers of the others.

    With `new_choices`, a text model may be offered choices that it was not trained on.
    """
    known, kept, unknown = set(schema.choices), [], []
    for example in examples:
        if example.offered is not None and not (new_choices and schema.text):
            example = dataclasses.replace(
                example, offered=[name for name in example.offered if name in known]
            )
        if example.label in (known if example.offered is None else example.offered):
            kept.append(example)
        else:
            unknown.append(str(example.label))
    return kept, unknown


def describe_unknown(answers: Sequence[str]) -> str:
    named = listing(sorted(set(answers)))
    return f"{len(answers):,} rows have an answer never seen in training ({named}), and are not scored"
