"""From a run's training files to their rows, ranked by the probability that the label is wrong."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.errors import InputError
from stoker.inputs.tables import open_table
from stoker.kit.jev_log import is_log
from stoker.kit.kept import beside, keeper
from stoker.kit.launch import Launch
from stoker.kit.outputs import Line
from stoker.nn.encoders import load_encoder
from stoker.recipes.decide.audit import votes
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.examples import shown_columns, wanted_columns
from stoker.recipes.decide.data.prepare import Prepared, prepare_all
from stoker.recipes.decide.data.schema import stored_examples
from stoker.recipes.decide.data.splits.origin import origins
from stoker.recipes.decide.data.tasks import read_tasks
from stoker.recipes.decide.data.teacher import Teacher
from stoker.recipes.decide.data.texts import encoded
from stoker.recipes.decide.evaluation.baselines import quick_classifiers
from stoker.recipes.decide.evaluation.metrics import Bools, Floats, Ints
from stoker.recipes.decide.model.network import Decider
from stoker.recipes.decide.predict import Predictor
from stoker.runs.folder import RunFolder

_MOST_CELLS = 50_000_000
# The voters give way to the model if they have twice its errors, and this many more.
_FAR_WORSE = 0.1


@dataclass(frozen=True)
class _Doubt:
    line: int
    label: Any
    suggested: Any
    score: float


def audit(config: Config, launch: Launch, keep: Sequence[str], model: Callable[[], Predictor]) -> list[Line]:
    """It reads the files as they are now, so that it can be repeated while their labels are being mended."""
    if is_log(launch.data):
        raise InputError(
            f"The labels in {launch.data} are another model's probabilities, so there are none to mend."
        )
    device, specs = launch.scoring_device(), read_tasks(launch.data, config)
    # With the test file, the rows are split as in training, and a frozen encoder's embeddings are cached.
    specs = {
        name: dataclasses.replace(
            own, teacher_weight=0, test=own.test if own.test and own.test.exists() else None
        )
        for name, own in specs.items()
    }
    teachers = {name: Teacher(s.teacher, name, device) if s.teacher else None for name, s in specs.items()}
    tasks, lines = prepare_all(specs, teachers, origins(launch, config, specs)), list[Line]()
    cells = {name: _cells_by_line(data, keep) for name, data in tasks.items()}
    reads_text = any(data.schema.text for data in tasks.values())
    encoder = load_encoder(config.encoder, config.max_tokens) if reads_text else None
    reader = Decider({}, encoder, {}, {}).to(device.where).eval() if encoder and encoder.pretrained else None
    for name, data in tasks.items():
        rows = _Labelled(data)
        doubts, accuracy = list[_Doubt](), -1.0
        if not (rows.has_own_choices or data.schema.state):
            doubts, accuracy = _by_the_others(rows, rows.voters(reader, launch))
        if not doubts or 1 - accuracy > _FAR_WORSE + 2 * (1 - _models_accuracy(launch, name)):
            launch.say(
                f"{data.spec.data}: quick classifiers do not suit these rows, so the model judges them"
            )
            doubts = list(_by_the_model(rows, model(), name))
        for doubt in doubts:
            line = {"file": str(data.spec.data), **vars(doubt), **({"task": name} if len(tasks) > 1 else {})}
            lines.append(line | beside(cells[name].get(doubt.line, {}), line))
    likely = sum(line["score"] > 0.5 for line in lines)
    launch.say(f"Of {len(lines):,} labelled rows, {likely:,} are more likely wrong than right")
    return sorted(lines, key=lambda line: -line["score"])


def _cells_by_line(data: Prepared, keep: Sequence[str]) -> dict[int, Line]:
    spec, schema = data.spec, data.schema
    assert spec.data is not None
    with open_table(
        spec.data, wanted_columns(schema, labelled=True), spec.encoding, sheet=spec.sheet
    ) as table:
        kept = keeper(table, [*keep, *shown_columns(schema, table)])
        return {row.line: kept(row) for row in table.rows}


class _Labelled:
    """The labelled rows of the training file, with those that were held out of it for validation."""

    def __init__(self, data: Prepared) -> None:
        self.data, self.schema = data, data.schema
        splits = ["train"] if data.spec.val else ["train", "val"]
        self.parts = {split: np.flatnonzero(data.splits[split]["answered"]) for split in splits}
        self.parts = {split: rows for split, rows in self.parts.items() if len(rows)}
        if not (count := sum(map(len, self.parts.values()))):
            raise InputError(f"{data.spec.data} has no labels of its own to audit.")
        if count * (choices := len(data.schema.label_ids)) > _MOST_CELLS:
            raise InputError(
                f"{data.spec.data} has {count:,} rows and {choices:,} choices, and an audit takes "
                f"{_MOST_CELLS:,} pairs of them. Train on a part of the file, and audit that."
            )
        self.has_own_choices = any(data.rows(split).most_new_choices for split in self.parts)
        places = (data.rows(split).place(row) for split, rows in self.parts.items() for row in rows.tolist())
        self.lines = [int(place.rpartition(" ")[2]) for place in places]

    def joined(self, of_split: Callable[[str, Ints], Any]) -> Any:
        from scipy import sparse

        parts = [of_split(split, rows) for split, rows in self.parts.items()]
        return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)

    def array(self, name: str) -> Any:
        return self.joined(lambda split, rows: self.data.splits[split][name][rows])

    def voters(self, reader: Decider | None, launch: Launch) -> list[votes.Voter]:
        data, is_one_of_many = self.data, self.schema.kind == "several" or len(self.schema.questions) > 1
        voters = [
            votes.Voter(estimator_for, self.joined(lambda split, rows: inputs(data.splits[split], rows)))  # noqa: B023
            for estimator_for, inputs in quick_classifiers(data)
        ]
        if reader is not None and self.schema.text:

            def vectors(split: str, rows: Ints) -> Any:
                with torch.no_grad():
                    own = encoded(data.rows(split), reader, launch.say)
                assert own.vectors is not None and own.vector_rows is not None
                return own.vectors[own.vector_rows[rows]]

            voters += votes.on_embeddings(self.joined(vectors), is_one_of_many)
        return voters


def _by_the_others(rows: _Labelled, voters: Sequence[votes.Voter]) -> tuple[list[_Doubt], float]:
    """With the voters' own accuracy. Each recurring question is a problem of its own."""
    data, schema = rows.data, rows.schema
    offered: Bools = rows.joined(lambda split, own: data.rows(split).offered(own))
    soft_labels: Floats = rows.joined(lambda split, own: data.rows(split).answers(own).soft_labels)
    acceptable: Bools = rows.joined(lambda split, own: data.rows(split).answers(own).acceptable)
    # Copies of a row share a fold, or a wrong label would vouch for itself.
    _, copies = np.unique(rows.array("records"), return_inverse=True)
    folds = np.random.default_rng(0).permutation(copies.max() + 1)[copies] % votes.FOLDS

    def judged(some: Ints, labels: Ints, mask: Bools) -> Floats:
        logits = [votes.held_out_logits(own, some, labels, mask.shape[1], folds[some]) for own in voters]
        voted = votes.blended(logits, labels, mask)
        agrees[some] &= voted.argmax(axis=1) == labels
        return votes.true_classes(voted, labels)

    p, agrees = np.zeros(offered.shape), np.ones(len(offered), bool)
    questions, several = rows.array("questions"), schema.kind == "several"
    for asked in (np.flatnonzero(questions == question) for question in np.unique(questions)):
        for column in np.flatnonzero(offered[asked].any(axis=0)) if several else ():
            some = asked[offered[asked, column]]
            labels = (soft_labels[some, column] >= 0.5).astype(int)
            p[some, column] = judged(some, labels, np.ones((len(some), 2), bool))[:, 1]
        if not several:
            p[asked] = judged(asked, soft_labels[asked].argmax(axis=1), offered[asked])
    names, lines = list(schema.label_ids), enumerate(rows.lines)
    doubts = [_doubt(line, names, p[row], soft_labels[row], acceptable[row], several) for row, line in lines]
    return doubts, float(agrees.mean())


def _models_accuracy(launch: Launch, task: str) -> float:
    """On held-out rows; 0 if the run is not finished."""
    summary = RunFolder(launch.out).read_summary() or {}
    scores = summary.get("tasks", {}).get(task, summary) if summary.get("status") == "finished" else {}
    return float(scores.get("metrics", {}).get("accuracy") or 0)


def _by_the_model(rows: _Labelled, model: Predictor, task: str) -> Iterator[_Doubt]:
    task_model = model._task_models[task]
    if task_model.schema.columns != rows.schema.columns:
        raise InputError(f"{rows.data.spec.data} has other columns now than the model. Train it again first.")
    examples = [e for split, own in rows.parts.items() for e in stored_examples(rows.data.splits[split], own)]
    known = [all(name in task_model.names(example) for name in example.answers) for example in examples]
    examples, lines = list(itertools.compress(examples, known)), itertools.compress(rows.lines, known)
    logits, answers = task_model.logits(examples)
    p = task_model.policy.probabilities(logits)
    for row, line in enumerate(lines):
        names, own = task_model.names(examples[row]), answers.take(row)
        yield _doubt(line, names, p[row], own.soft_labels, own.acceptable, logits.multi_label)


def _doubt(
    line: int, names: list[str], p: Floats, soft_labels: Floats, acceptable: Bools, several: bool
) -> _Doubt:
    """With several answers, the score is that of the most doubtful choice, and the suggestion changes it."""
    if several:
        given = soft_labels >= 0.5
        wrong = np.where(given, 1 - p, p)
        changed = (wrong > 0.5) | (np.arange(len(p)) == wrong.argmax())
        label, suggested = ([names[at] for at in np.flatnonzero(own)] for own in (given, given ^ changed))
        return _Doubt(line, label, suggested, float(wrong.max()))
    others = np.where(acceptable, -1, p)[: len(names)]
    suggestion = names[others.argmax()] if others.max() >= 0 else None
    return _Doubt(line, names[soft_labels.argmax()], suggestion, float(min(1, p[~acceptable].sum())))
