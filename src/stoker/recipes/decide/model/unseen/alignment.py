"""New yes-or-no questions, and new choices among several: how well a text has the words that they name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.inputs.chunks import in_chunks
from stoker.recipes.decide.data.examples import question_key
from stoker.recipes.decide.data.schema import Example, Schema
from stoker.recipes.decide.evaluation.metrics import Floats
from stoker.recipes.decide.model.unseen.encodings import TEXTS_AT_ONCE, Encoded, Encodings

_NEGATION = re.compile(
    r"n['’]t\b|\b(no|not|non|none|never|nothing|nobody|neither|nor|cannot|without|except|false|untrue"
    r"|unrelated|irrelevant|(other|rather) than|(apart|aside) from|instead of|besides"
    r"|(some|any|every)thing (else|but)|(is|are|was|were|do|does|did|has|have|ca|wo)nt)\b"
)


@dataclass(frozen=True)
class Alignment:
    """Late interaction, as in ColBERT: each token of a query, which is a question or a choice, finds the
    most similar token of the text. A token counts for less, the more of the trained queries have it."""

    text_mean: Tensor
    query_mean: Tensor
    """This and the last are means of token states."""
    shared: Tensor
    """By token id, how many trained queries have it. It is 0 for a token that only one has."""
    queries: Tensor
    """How many were trained."""
    centre: Tensor
    least_likeness: Tensor
    """The lowest cosine between a trained query and the centre of the others."""
    weights: Tensor
    """The slope and the intercept of the logit."""

    @classmethod
    def of(cls, texts: Sequence[Encoded], queries: Sequence[Encoded]) -> "Alignment":
        """From some texts and all the trained queries. No weights yet."""
        text_mean, query_mean = (torch.cat([own.states for own in part]).mean(0) for part in (texts, queries))
        counts = torch.bincount(torch.cat([own.ids.unique() for own in queries]))
        vectors = torch.stack([own.vector for own in queries])
        least = F.cosine_similarity(vectors, vectors.sum(dim=0) - vectors).min()
        shared, centre = F.pad(counts * (counts > 1), (0, 1)).int(), F.normalize(vectors.sum(dim=0), dim=0)
        return cls(text_mean, query_mean, shared, torch.tensor(len(queries)), centre, least, torch.zeros(2))

    def scores(
        self, texts: Sequence[str], queries: Sequence[Encoded], encodings: Encodings, trained: bool = False
    ) -> Tensor:
        """[text, query]. `trained` queries are scored as new ones: none counts for its own tokens."""
        ids, lengths = (
            torch.cat([own.ids for own in queries]),
            torch.tensor([len(own.ids) for own in queries]),
        )
        shared = self.shared[ids.clamp(max=len(self.shared) - 1)] - int(trained)
        weights = ((self.queries + 1 - int(trained)) / (shared * (shared > 1) + 1)).log().square() + 1e-6
        tokens = F.normalize(torch.cat([own.states for own in queries]) - self.query_mean)
        owners = torch.repeat_interleave(lengths)
        totals, found = torch.zeros(len(queries)).index_add(0, owners, weights), []
        for chunk in in_chunks(texts, TEXTS_AT_ONCE):
            for text in encodings.pretrained_tokens(chunk):
                best = (F.normalize(text.states - self.text_mean) @ tokens.T).amax(dim=0)
                found.append(torch.zeros(len(queries)).index_add(0, owners, weights * best) / totals)
        return torch.stack(found)

    def can_answer(self, question: str, encodings: Encodings) -> bool:
        """Whether it is as like the trained questions as they are like each other, and is not negated.

        A negated question names the same words as the plain one, and would get its answer.
        """
        if _NEGATION.search(key := question_key(question)):
            return False
        [encoded] = encodings.pretrained_tokens([key])
        return bool(encoded.vector @ self.centre >= self.least_likeness)

    def predict(self, schema: Schema, examples: Sequence[Example], encodings: Encodings) -> Floats:
        """[row, new choice]: the logits. For a new question there is one, that of yes."""
        rows_of = defaultdict[tuple[str, ...], list[int]](list)
        for row, example in enumerate(examples):
            asked = [question_key(example.question)] if schema.asks_apart else example.texts(schema)[1:]
            rows_of[tuple(asked)].append(row)
        (slope, intercept), found = self.weights.tolist(), np.zeros((len(examples), max(map(len, rows_of))))
        for queries, rows in rows_of.items():
            texts = [examples[row].state_text(schema) for row in rows]
            scores = self.scores(texts, encodings.pretrained_tokens(queries), encodings)
            found[rows, : len(queries)] = slope * scores.double().numpy() + intercept
        return found
