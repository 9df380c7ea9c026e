"""The example that packs documents into windows."""

import itertools
import json
import random
import runpy
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import toy

from stoker import Runtime, Step, Stopped

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/packed_documents.py")))


def documents(count, longest):
    chance = random.Random(0)
    return [{"text": "é" + "abc" * int(longest ** chance.random() / 3)} for _ in range(count)]


def test_every_token_is_a_target_once_and_little_is_padding():
    rows = [*documents(64, 2000), {"text": ""}, {"text": "x" * (example.WINDOW - 1)}]
    ids, targets, _ = example.pack(rows)
    real = targets != example.PADDING
    tokens = [example.tokenize(row["text"]) for row in rows]
    expected = Counter(pair for own in tokens for pair in itertools.pairwise(own))
    assert Counter(zip(ids[real].tolist(), targets[real].tolist(), strict=True)) == expected
    assert ids.shape[1] == example.WINDOW and real.float().mean() > 0.97


@pytest.mark.parametrize("training", [True, False])
def test_a_documents_loss_does_not_depend_on_its_neighbours(training):
    rows, model = documents(6, 400), example.LanguageModel().train(training)
    with torch.set_grad_enabled(training):
        together = example.loss(model, example.pack(rows), Step(0, 1))
        alone = [example.loss(model, example.pack([row]), Step(0, 1)) for row in rows]
    assert len(example.pack(rows)[0]) < len(rows) and together.weight == sum(mean.weight for mean in alone)
    torch.testing.assert_close(together.total, sum(mean.total for mean in alone))


def test_it_learns_and_resumes_on_the_same_bits(tmp_path):
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, documents(40, 60))))
    assert example.train(path, path, tmp_path / "whole", 4).metrics["loss"] < 3.5  # guessing scores 5.5
    runtime = {"micro_tokens": 64 * example.WINDOW}
    with pytest.raises(Stopped):
        example.train(path, path, tmp_path / "run", 4, Runtime(stop_after="4 steps", **runtime))
    example.train(path, path, tmp_path / "run", 4)
    toy.assert_identical(tmp_path / "run", tmp_path / "whole")
