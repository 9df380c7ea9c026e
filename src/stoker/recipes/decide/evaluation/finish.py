"""After the last stage: fit each task's policy, score the test rows once, and save the model."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.engine.public import Device
from stoker.nn.inference import fix_weights
from stoker.recipes.decide.config import Config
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
from stoker.recipes.decide.evaluation.metrics import Answers, Floats
from stoker.recipes.decide.evaluation.pictures import pictures
from stoker.recipes.decide.model.calibration import Logits, isotonic
from stoker.recipes.decide.model.network import Decider
from stoker.recipes.decide.model.policy import Decisions, Policy, fit_policy, with_evidence
from stoker.recipes.decide.model.stored import Setup, TaskSetup, save_setup
from stoker.recipes.decide.model.task_model import TaskModel
from stoker.report.pictures import Pictures

BaselineScores = Mapping[str, Mapping[str, Floats]]
"""By baseline, then by split."""


def finish(
    model: Decider,
    folder: Path,
    tasks: Mapping[str, Prepared],
    baseline_scores: Mapping[str, BaselineScores],
    config: Config,
    device: Device,
) -> dict[str, Any]:
    """Write the model's setup into `folder`, and return the summary's scores."""
    # By the code that will serve predictions, so that the scores are those of the saved model.
    fix_weights(model.to(device.where).eval())
    setups, summaries, drawn = {}, {}, Pictures()
    for name, data in tasks.items():
        judge = TaskModel(model, name, Policy(), device)
        policy, summaries[name] = _conclude(judge, data, baseline_scores[name], config.freeze_encoder)
        drawn += summaries[name].pop("pictures")
        setups[name] = TaskSetup(data.schema, policy, data.spec.weight, data.spec.state_encoder)
    save_setup(folder, model, Setup(setups, config.max_tokens))
    return combined(summaries, {name: data.spec.weight for name, data in tasks.items()}) | {"pictures": drawn}


def _conclude(
    judge: TaskModel, data: Prepared, baseline_scores: BaselineScores, frozen: bool
) -> tuple[Policy, dict[str, Any]]:
    final = "test" if "test" in data.splits else "val"
    examples = {split: list(stored_examples(data.splits[split])) for split in {"val", final}}
    if frozen and data.schema.text:
        scored = {
            split: judge.logits_of_encoded(encoded(data.rows(split), judge.model)) for split in examples
        }
    else:
        scored = {split: judge.logits(rows) for split, rows in examples.items()}
    # The teacher's answers may set a temperature, but they say nothing of how often the model is wrong.
    true = data.splits["val"]["answered"]
    # Nor is a copy further evidence.
    told = np.intersect1d(
        np.flatnonzero(true), np.unique(data.splits["val"]["records"], return_index=True)[1]
    )
    parts: list[tuple[Logits, Answers | None]] = [(scored["val"][0].take(told), scored["val"][1].take(told))]
    if strangers := as_questions(data.unknown("val"), data.schema):
        parts.append((judge.logits(strangers)[0], None))
    policy = with_evidence(fit_policy(*scored["val"]), parts, data.spec.max_error)
    judge = dataclasses.replace(judge, policy=policy)
    unknown, copies = data.unknown(final), metrics.copies_a_row(data.splits[final]["records"])
    summary = assess(judge, examples[final], scored[final], unknown, final, copies=copies)
    if final == "val" and not true.all():
        summary.setdefault("remarks", []).append("These scores are of agreement with the teacher.")
    scores, answers = scored[final]
    rivals = {}
    for name, logits in baseline_scores.items():
        rival = fit_policy(_in_place_of(scored["val"][0], logits["val"]), scored["val"][1])
        rivals[baselines.NAMES[name]] = rival.decide(_in_place_of(scores, logits[final]))
    decided = policy.decide(scores)
    comparisons = [
        _compare(decided, rival, scored[final], unknown, name, copies) for name, rival in rivals.items()
    ]
    closest = min(comparisons, key=lambda comparison: comparison.difference)
    calibration = policy.calibration if data.schema.choices else policy.unseen_calibration
    variants = {} if scores.multi_label else _variants(policy, scored["val"], scores, answers)
    variants = {name: counting_missed(found, answers, len(unknown)) for name, found in variants.items()}
    if scores.lexical is not None:
        tuning, alone = (dataclasses.replace(part, lexical=None) for part in (scored["val"][0], scores))
        variants["without n-grams"] = measure(
            fit_policy(tuning, scored["val"][1]).decide(alone), answers, data.schema, unknown
        )
    return policy, summary | {
        "calibration": dataclasses.asdict(calibration),
        "variants": variants,
        "baselines": {name: measure(rival, answers, data.schema, unknown) for name, rival in rivals.items()},
        "verdict": closest.verdict,
        "gain": closest.difference,
        "gain_interval": closest.interval,
        "pictures": pictures(
            f"{judge.task}: " * (len(judge.model.schemas) > 1), policy, scores, answers, rivals
        ),
    }


def _variants(
    policy: Policy, val: tuple[Logits, Answers], scores: Logits, answers: Answers
) -> dict[str, Any]:
    untempered = policy.untempered()
    before = untempered.probabilities(scores)
    return {
        "before temperature": metrics.score(before, answers),
        "isotonic instead": metrics.score(
            isotonic(untempered.probabilities(val[0]), val[1], before), answers
        ),
    }


def _in_place_of(scores: Logits, logits: Floats) -> Logits:
    """A baseline's scores in the model's layout. It gives a choice that it never saw its lowest score."""
    own = np.tile(logits.min(axis=1, keepdims=True, initial=0), scores.own.shape[1])
    own[:, : logits.shape[1]] = logits
    return dataclasses.replace(scores, own=own, lexical=None)


def _compare(
    ours: Decisions,
    theirs: Decisions,
    scored: tuple[Logits, Answers],
    unknown: Sequence[Example],
    name: str,
    copies: float,
) -> metrics.Comparison:
    scores, answers = scored
    if scores.multi_label:
        (picked, true), (rival, _) = (
            sets_with_missed(own.picked, answers, unknown, scores.schema) for own in (ours, theirs)
        )
        return metrics.compare_sets(picked, rival, true, name, copies)
    if (answers.soft_labels.max(axis=1) < 1)[~answers.any_of].any():
        losses = answers.log_losses
        return metrics.compare_losses(losses(ours.probabilities), losses(theirs.probabilities), name, copies)
    right, rival = (with_missed(answers.right(own.top), unknown) for own in (ours, theirs))
    return metrics.compare(right, rival, name, copies)
