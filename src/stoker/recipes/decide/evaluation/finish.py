"""After the last stage: fit each task's policy, score the test rows once, and save the model."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.engine.public import Device
from stoker.kit.summary import Summary, Verdict
from stoker.nn.encoders import PretrainedEncoder, load_encoder
from stoker.nn.inference import prepack_weights
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.examples import is_trained_question
from stoker.recipes.decide.data.prepare import Prepared
from stoker.recipes.decide.data.schema import Example, stored_examples
from stoker.recipes.decide.data.texts import encoded
from stoker.recipes.decide.evaluation import baselines, metrics
from stoker.recipes.decide.evaluation.assessment import (
    as_questions,
    assess,
    combined,
    counting_missed,
    measure,
    sets_with_missed,
    with_missed,
)
from stoker.recipes.decide.evaluation.importance import column_importance
from stoker.recipes.decide.evaluation.metrics import Answers, Floats
from stoker.recipes.decide.evaluation.pictures import pictures
from stoker.recipes.decide.evaluation.rows import missed, outcomes, scored_row, where_wrong
from stoker.recipes.decide.model.calibration import Logits, isotonic
from stoker.recipes.decide.model.network import Decider
from stoker.recipes.decide.model.policy import LEAST_ROWS, Decisions, Policy, fit_policy, with_evidence
from stoker.recipes.decide.model.stored import Setup, TaskSetup, save_fitted, save_setup
from stoker.recipes.decide.model.task_model import TaskModel
from stoker.recipes.decide.model.trees import Trees
from stoker.recipes.decide.model.unseen.encodings import Encodings, Pretrained
from stoker.recipes.decide.model.unseen.fitting import fit_matcher, suits_a_matcher
from stoker.runs.scored import ScoredRow

BaselineLogits = Mapping[str, Mapping[str, Floats]]
"""By baseline, then by split."""
_BLENDED = {"n-grams": "lexical", "trees": "trees"}


def finish(
    model: Decider,
    folder: Path,
    tasks: Mapping[str, Prepared],
    trees: Mapping[str, Trees | None],
    baseline_logits: Mapping[str, BaselineLogits],
    config: Config,
    device: Device,
) -> Summary:
    """Write the model's setup into `folder`, and evaluate it."""
    # With the prediction code, so that the metrics are those of the saved model.
    prepack_weights(model.to(device.where).eval())
    pretrained, setups, summaries, task_models = None, {}, {}, []
    if isinstance(model.encoder, PretrainedEncoder) and any(map(suits_a_matcher, tasks.values())):
        pretrained = Pretrained.of(model.encoder, load_encoder(config.encoder, config.max_tokens))
    encodings, frozen = Encodings(model, pretrained), config.freeze_encoder
    for name, data in tasks.items():
        matcher, remark = (
            fit_matcher(data, encodings, frozen) if pretrained and suits_a_matcher(data) else (None, "")
        )
        task_models.append(TaskModel(encodings, name, Policy(), device, trees[name], matcher))
        policy, summary = _calibrate_and_score(task_models[-1], data, baseline_logits[name], frozen)
        summaries[name] = dataclasses.replace(summary, remarks=[*summary.remarks, *filter(None, [remark])])
        setups[name] = TaskSetup(data.schema, policy, data.spec.weight, data.spec.state_encoder)
    save_setup(folder, model, Setup(setups, config.max_tokens))
    save_fitted(folder, task_models)
    return combined(summaries, {name: data.spec.weight for name, data in tasks.items()})


def _calibrate_and_score(
    task_model: TaskModel, data: Prepared, baseline_logits: BaselineLogits, frozen: bool
) -> tuple[Policy, Summary]:
    final = "test" if "test" in data.splits else "val"
    examples = {split: list(stored_examples(data.splits[split])) for split in {"val", final}}
    cached = frozen and data.schema.text
    outputs = {
        split: task_model.logits(rows, encoded(data.rows(split), task_model.model) if cached else None)
        for split, rows in examples.items()
    }
    asking_anew = sum(not is_trained_question(example.question, data.schema) for example in examples["val"])
    enough = asking_anew >= min(LEAST_ROWS, len(examples["val"]) / 2)
    task_model = dataclasses.replace(task_model, policy=Policy(validates_new_questions=enough))
    # The teacher's answers may set a temperature, but they say nothing of how often the model is wrong.
    labelled = data.splits["val"]["answered"]
    # Nor is a copy further evidence, or a row that the model would never answer.
    evidence = np.intersect1d(
        np.flatnonzero(labelled & np.array([*map(task_model.can_answer, examples["val"])])),
        np.unique(data.splits["val"]["records"], return_index=True)[1],
    )
    parts: list[tuple[Logits, Answers | None]] = [
        (outputs["val"][0].take(evidence), outputs["val"][1].take(evidence))
    ]
    if unanswerable := as_questions(data.unknown("val"), data.schema):
        parts.append((task_model.logits(unanswerable)[0], None))
    policy = with_evidence(fit_policy(*outputs["val"]), parts, data.spec.max_error)
    policy = dataclasses.replace(policy, coverage=data.spec.coverage, validates_new_questions=enough)
    task_model = dataclasses.replace(task_model, policy=policy)
    unknown, copies = data.unknown(final), metrics.copies_per_row(data.splits[final]["records"])
    summary = assess(task_model, examples[final], outputs[final], unknown, final, copies=copies)
    by_teacher = final == "val" and not labelled.all()
    logits, answers = outputs[final]
    decided_by = {}
    for name, by_split in baseline_logits.items():
        baseline = fit_policy(_in_layout_of(outputs["val"][0], by_split["val"]), outputs["val"][1])
        decided_by[baselines.NAMES[name]] = baseline.decide(_in_layout_of(logits, by_split[final]))
    decided = policy.decide(logits)
    comparisons = [
        _compare(decided, baseline, outputs[final], unknown, name, copies)
        for name, baseline in decided_by.items()
    ]
    calibration = policy.calibration if data.schema.choices else policy.unseen_calibration
    variants = {} if logits.multi_label else _variants(policy, outputs["val"], logits, answers)
    variants = {name: counting_missed(found, answers, len(unknown)) for name, found in variants.items()}
    for name, left_out in _BLENDED.items():
        if getattr(logits, left_out) is not None:
            without: dict[str, Any] = {left_out: None}
            tuning, alone = (dataclasses.replace(part, **without) for part in (outputs["val"][0], logits))
            variants[f"without {name}"] = measure(
                fit_policy(tuning, outputs["val"][1]).decide(alone), answers, data.schema, unknown
            )
    prefix = f"{task_model.task}: " if len(task_model.model.schemas) > 1 else ""
    found = outcomes(task_model, examples[final], decided, answers)
    wrong, by_class = where_wrong(prefix, found, data.schema)
    columns, importance, leaning = column_importance(prefix, task_model, examples["val"])

    def scored() -> Iterator[ScoredRow]:
        rows, keys = data.rows(final), data.splits[final]["cells"].tolist()
        for row, outcome in enumerate(found):
            yield scored_row(outcome, data.schema, task_model.task, rows.place(row), keys[row])
        for example in unknown:
            yield scored_row(missed(example, data.schema), data.schema, task_model.task, final, None)

    return policy, dataclasses.replace(
        summary,
        baselines={
            name: measure(baseline, answers, data.schema, unknown) for name, baseline in decided_by.items()
        },
        verdict=min(comparisons, key=lambda verdict: verdict.gain or 0),
        variants=variants,
        remarks=[
            *summary.remarks,
            *["These scores are of agreement with the teacher."] * by_teacher,
            *leaning,
        ],
        pictures=pictures(prefix, policy, logits, answers, decided_by) + columns + wrong,
        details={**summary.details, "calibration": dataclasses.asdict(calibration), **by_class, **importance},
        rows=scored,
    )


def _variants(
    policy: Policy, val: tuple[Logits, Answers], logits: Logits, answers: Answers
) -> dict[str, Any]:
    untempered = policy.untempered()
    before = untempered.probabilities(logits)
    return {
        "before temperature": metrics.score(before, answers),
        "isotonic instead": metrics.score(
            isotonic(untempered.probabilities(val[0]), val[1], before), answers
        ),
    }


def _in_layout_of(logits: Logits, baseline: Floats) -> Logits:
    """A baseline's logits in the model's layout. A choice that it never saw gets its lowest logit."""
    own = np.tile(baseline.min(axis=1, keepdims=True, initial=0), logits.own.shape[1])
    own[:, : baseline.shape[1]] = baseline
    return Logits(logits.schema, own, None, logits.offered, new_question=logits.new_question)


def _compare(
    ours: Decisions,
    theirs: Decisions,
    outputs: tuple[Logits, Answers],
    unknown: Sequence[Example],
    name: str,
    copies: float,
) -> Verdict:
    logits, answers = outputs
    if logits.multi_label:
        (picked, true), (baseline, _) = (
            sets_with_missed(own.picked, answers, unknown, logits.schema) for own in (ours, theirs)
        )
        return metrics.compare_sets(picked, baseline, true, name, copies)
    if (answers.soft_labels.max(axis=1) < 1)[~answers.any_of].any():
        losses = answers.log_losses
        return metrics.compare_losses(losses(ours.probabilities), losses(theirs.probabilities), name, copies)
    right, baseline = (with_missed(answers.right(own.top), unknown) for own in (ours, theirs))
    return metrics.compare(right, baseline, name, copies)
