"""From a task's tables to cached splits. Memory holds only a sample, and a few numbers per row."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from stoker.decoding import decode
from stoker.errors import InputError, listing
from stoker.inputs.cache import Arrays, Ragged, Writer, streamed
from stoker.inputs.chunks import in_chunks
from stoker.kit.holdout import Keys
from stoker.kit.lineage import Lineage
from stoker.recipes.decide.data.batches import Rows
from stoker.recipes.decide.data.features import featurize, fit_schema
from stoker.recipes.decide.data.lexicon import Lexicon, impersonal
from stoker.recipes.decide.data.reading import Source, read_held_out, read_training
from stoker.recipes.decide.data.schema import Example, Schema, store, stored_examples
from stoker.recipes.decide.data.splits.identity import keys_of
from stoker.recipes.decide.data.splits.origin import Origin
from stoker.recipes.decide.data.splits.split import Part, Split
from stoker.recipes.decide.data.tasks import TaskSpec
from stoker.recipes.decide.data.teacher import Teacher, with_teacher
from stoker.recipes.decide.data.values import hash_of
from stoker.recipes.decide.evaluation.assessment import answerable, describe_unknown
from stoker.recipes.decide.evaluation.metrics import Ints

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
    trained: dict[str, Keys]
    """The keys of the training rows, by kind."""
    notes: list[str]

    def size(self, split: str) -> int:
        return len(self.splits[split]["any_of"]) if split in self.splits else 0

    def drawn(self, split: str) -> int:
        """How many items a sampler has to draw from: rows, or texts with all their questions."""
        return len(self.rows(split).dataset()) if split in self.splits else 0

    def rows(self, split: str) -> Rows:
        return Rows(self.splits[split], self.schema, self.fingerprints[split])

    def unknown(self, split: str) -> list[Example]:
        """The rows whose answer the model is not offered."""
        arrays = self.splits[split]
        return list(stored_examples(arrays, name="unknown")) if "unknown" in arrays else []


def prepare_all(
    specs: Mapping[str, TaskSpec], teachers: Mapping[str, Teacher | None], origins: Mapping[str, Origin]
) -> dict[str, Prepared]:
    schemas, splits = {}, {}
    for name, spec in specs.items():
        teacher, origin = teachers[name], origins[name]
        source, schema = read_training(spec, teacher, origin)
        paths = {split: path for split, path in spec.split_paths().items() if split != "train"}
        files = {split: read_held_out(path, spec, schema, source) for split, path in paths.items()}
        splits[name] = Split(spec, schema, source, files, origin, teacher.lineage if teacher else Lineage())
        splits[name].notes[:0] = [note for read in (source, *files.values()) for note in read.notes]
        schemas[name] = _salted(schema, splits[name], origin)
    for one, other in itertools.permutations(specs, 2):
        if not origins[one].format1:
            splits[one].keep_out_of(splits[other])
    return {
        name: _prepared(spec, schemas[name], splits[name], teachers[name]) for name, spec in specs.items()
    }


def sample_of(rows: Ints) -> Ints:
    """A sample large enough to fit a column's knots, a lexicon or a baseline."""
    return np.sort(np.random.default_rng(0).permutation(rows)[:_MOST_SAMPLED])


def _salted(schema: Schema, split: Split, origin: Origin) -> Schema:
    """Salt the hashes of values, so that they match only those of the --init model."""
    assert schema.roles is not None
    salt = origin.roles and origin.roles.salt
    salt = salt or hash_of(xxhash.xxh3_64_hexdigest(np.unique(split.records("train")).tobytes()), "salt")
    return dataclasses.replace(schema, roles=dataclasses.replace(schema.roles, salt=salt))


def _prepared(spec: TaskSpec, schema: Schema, split: Split, teacher: Teacher | None) -> Prepared:
    rows = {
        name: [p.source.key, xxhash.xxh3_64_hexdigest(p.rows.tobytes())] for name, p in split.parts.items()
    }
    key = [rows, schema.salt, teacher and spec.teacher_weight]
    entry = streamed("decide", key, lambda writer: _write(writer, spec, schema, split, teacher))
    facts, arrays = entry.facts, defaultdict[str, dict[str, np.ndarray]](dict)
    for name, array in entry.arrays.items():
        arrays[name.partition("-")[0]][name.partition("-")[2]] = array
    lexicon, fitted = Lexicon(**arrays.pop("lexicon")), decode(Schema, facts["schema"], "the cache")
    notes = split.notes + facts["notes"]
    return Prepared(spec, fitted, lexicon, dict(arrays), facts["fingerprints"], split.trained, notes)


def _write(
    writer: Writer, spec: TaskSpec, schema: Schema, split: Split, teacher: Teacher | None
) -> dict[str, Any]:
    parts, notes = split.parts, list[str]()
    train = parts["train"]
    schema, lexicon = _fitted(schema, train, split.records("train"))
    writer.add("lexicon-keys", lexicon.keys)
    writer.add("lexicon-idf", lexicon.idf)

    splits = _SplitWriter(writer, schema, lexicon, teacher)
    for name, part in reversed(parts.items()):  # training last, as the others may still hold an error
        if part.source is not train.source:
            notes += splits.add_file(name, part, split.records(name))
            continue
        # Validation measures against the true labels, so there the teacher labels only unlabelled rows.
        weight = spec.teacher_weight if name == "train" else 0
        splits.add(name, stored_examples(part.source.arrays, part.rows), weight)
        writer.add(f"{name}-records", split.records(name))
        splits.add_places(name, part.source, part.rows)
        if taught := int((~part.source.arrays["answered"][part.rows]).sum()):
            notes.append(f"{taught:,} {name} rows have only the teacher's answer")
    sizes = (f"{len(parts[name].rows):,} {name}" for name in ("train", "val", "test") if name in parts)
    choices = f"{len(schema.choices):,} choices" if schema.choices else "each with its own choices"
    notes.append(f"Rows: {', '.join(sizes)}; {choices}")
    return {"schema": dataclasses.asdict(schema), "fingerprints": splits.digests, "notes": notes}


def _fitted(schema: Schema, train: Part, records: Keys) -> tuple[Schema, Lexicon]:
    """Fit on deduplicated rows, so that oversampling cannot make a rare value or term look common."""
    arrays, rows = train.source.arrays, train.rows
    if schema.folds and (schema.text or len(schema.columns) > 1):  # else each category would come once
        rows = np.sort(rows[np.unique(records, return_index=True)[1]])
    sample = sample_of(rows)
    schema = fit_schema(schema, lambda: stored_examples(arrays, sample), stored_examples(arrays, rows))
    texts: Iterable[str] = (
        e.state_text(schema) for e in stored_examples(arrays, sample if schema.text else ())
    )
    texts = dict.fromkeys(texts) if schema.asks_apart else texts
    most_terms = min(_MOST_TERMS, _MOST_TERMS_BY_CHOICES // max(1, len(schema.choices)))
    return schema, Lexicon.fit(map(impersonal, texts) if schema.folds else texts, most_terms)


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
        digest = xxhash.xxh3_64(ascii([taught, self.schema.label_ids, self.schema.descriptions]).encode())
        for chunk in in_chunks(examples):
            digest.update(store(dataclasses.replace(e, taught=None) for e in chunk).values.data)
            self.writer.add(f"{name}-answered", np.array([example.is_answered for example in chunk]))
            chunk = [with_teacher(example, teacher_weight) for example in chunk]
            arrays = featurize(self.schema, self.lexicon, chunk) | store(chunk).as_arrays("examples")
            self.writer.add_all({f"{name}-{key}": array for key, array in arrays.items()})
        self.digests[name] = f"{self.writer.length(f'{name}-any_of')} rows, {digest.hexdigest()}"

    def add_places(self, name: str, source: Source, rows: Ints) -> None:
        """With a key of all cells, by which runs that read other columns know the same row."""
        for chunk in map(np.array, in_chunks(rows)):
            self.writer.add_ragged(f"{name}-places", Ragged.named(source.arrays, "places").take(chunk))
            self.writer.add(f"{name}-cells", keys_of(source.cells.keys[chunk]))

    def add_file(self, name: str, part: Part, records: Keys) -> list[str]:
        """Returns notes on the file."""
        schema, file, unknown, known = self.schema, part.source, list[Example](), list[int]()

        def examples() -> Iterable[Example]:
            for index, example in enumerate(stored_examples(file.arrays, part.rows)):
                for scored in answerable([example], schema, unknown):
                    known.append(index)
                    yield scored

        self.add(name, examples())
        if not known:
            choices = listing(schema.choices)
            raise InputError(f"{file.name} has no row with an answer seen in training ({choices}).")
        self.writer.add(f"{name}-records", records[known])
        self.add_places(name, file, part.rows[known])
        if not unknown:
            return []
        self.writer.add_ragged(f"{name}-unknown", store(unknown))
        return [f"{file.name}: {describe_unknown(unknown, schema)}"]
