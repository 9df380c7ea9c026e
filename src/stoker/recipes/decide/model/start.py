"""The initial weights of a new run."""

import math
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.errors import InputError, Say, listing
from stoker.nn.inference import prepacked
from stoker.recipes.decide.data.prepare import Prepared
from stoker.recipes.decide.data.schema import choice_text, stored_examples
from stoker.recipes.decide.model.network import Decider, Vectors, Words, key

_EXAMPLES_FOR_CHOICES = 1024
# Where answers overlap, the full scale would start the model overconfident.
_SCALE_FOR_OVERLAP = 10.0


@torch.no_grad()
def initialize(
    model: Decider,
    tasks: Mapping[str, Prepared],
    stored: Mapping[str, Tensor] | None,
    say: Say,
) -> None:
    if stored is not None:
        left = model.load_matching(stored)
        if len(left) == len(list(model.parameters())):
            raise InputError("No weight of the --init run fits this model. Is it a decide run?")
        if left:
            say(f"The --init run has nothing that fits {listing(left)}, which start afresh")
    model.eval()
    for name, data in tasks.items():
        if data.schema.text and model.encoder is not None and model.encoder.pretrained:
            with prepacked(model):
                _start_from_text(model, model.vectors(name), data)
        if (biases := model.vectors(name).biases) is not None:
            odds = _log_odds(data).to(biases.weight.device)
            biases.weight.copy_(odds[:, None])
            words = dict(model.words).get(key(name))
            if isinstance(words, Words) and len(words.bias) >= len(odds):
                words.bias[: len(odds)] = odds
    if stored is not None:
        model.load_matching(stored)  # only the new choices keep their initial values


def _log_odds(data: Prepared) -> Tensor:
    train, count = data.splits["train"], len(data.schema.outputs)
    true = np.bincount(*data.rows("train").positives()[1:], count)[:count]
    offered = (
        np.bincount(train["questions"], minlength=count)
        if data.schema.asks_apart
        else np.bincount(train["offered"], minlength=count)[:count]
        + (np.diff(train["offered_starts"]) == 0).sum()
    )
    return torch.from_numpy(np.log((true + 1) / (offered - true + 1))).float()


def _start_from_text(model: Decider, vectors: Vectors, data: Prepared) -> None:
    """Start a choice's embedding between those of its name and a few examples, as a name may be just "3"."""
    schema, train = data.schema, data.splits["train"]
    vectors.questions.weight.copy_(
        questions := model.encode([choice_text(schema.question), *schema.questions])
    )
    independent = vectors.biases is not None
    if independent or schema.kind == "score" or np.any(train["shares"] < 1):
        vectors.log_scale.fill_(math.log(_SCALE_FOR_OVERLAP))
    if not schema.choices:
        return
    each = int(np.clip(_EXAMPLES_FOR_CHOICES // len(schema.outputs), 1, 16))
    choices, states = questions if schema.asks_apart else model.encode(schema.choice_texts), {}
    for choice, rows in enumerate(data.rows("train").examples_of_each(each)):
        if texts := [example.state_text(schema) for example in stored_examples(train, rows)]:
            states[choice] = model.encode(texts)
            choices[choice] += F.normalize(states[choice].mean(dim=0), dim=0)
    choices = F.normalize(choices, dim=-1)
    if independent and states:
        # Without a softmax to cancel it, what all texts share would switch every choice on.
        common = F.normalize(torch.cat(list(states.values())).mean(dim=0), dim=0)
        choices = F.normalize(choices - torch.outer(choices @ common, common), dim=-1)
    vectors.choices.weight.copy_(choices)
    if vectors.none is not None and states and len(choices) > 1:
        # Halfway between the nearest choice and the next.
        vectors.none.fill_((torch.cat(list(states.values())) @ choices.T).topk(2).values.mean())
