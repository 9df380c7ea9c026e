"""New choices of a task with one answer. A name suggests a prototype, the mean of a choice's rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.recipes.decide.data.schema import Example, Schema
from stoker.recipes.decide.evaluation.metrics import Floats
from stoker.recipes.decide.model.unseen.encodings import Encodings

_RIDGE = 0.3


@dataclass(frozen=True)
class Prototypes:
    """Embeddings are compared after whitening, which shrinks the ways in which one choice's rows differ."""

    mean: Tensor
    whitening: Tensor
    known: Tensor
    """[choice, width]: the prototypes, whitened and of unit length."""
    name_mean: Tensor
    from_name: Tensor
    """A linear map from a name's centred embedding to its whitened prototype."""
    weights: Tensor
    """For the logits: the scales of known and of new choices, a bias for new ones, and "none of these"."""

    @classmethod
    def of(cls, vectors: Tensor, labels: Tensor, names: Tensor) -> "Prototypes":
        """From some rows' embeddings and choices, and the embedding of each choice's name. No weights yet."""
        counts = torch.bincount(labels, minlength=len(names))[:, None]
        means, has_rows = torch.zeros_like(names).index_add(0, labels, vectors) / counts, counts[:, 0] > 0
        residuals = vectors - means[labels]
        variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(residuals))
        whitening = axes * (variances + variances.mean() + 1e-6).rsqrt()
        mean, name_mean = means[has_rows].mean(dim=0), names[has_rows].mean(dim=0)
        # Ridge regression, which shrinks towards the best multiple of the name's own embedding.
        x, y = names[has_rows] - name_mean, means[has_rows] - mean
        multiple = (x * y).sum() / x.square().sum().clamp(min=1e-9)
        rest = x.T @ torch.linalg.solve(x @ x.T + _RIDGE * torch.eye(len(x)), y - multiple * x)
        from_name = (multiple * torch.eye(len(rest)) + rest) @ whitening
        known = torch.where(has_rows[:, None], (means - mean) @ whitening, (names - name_mean) @ from_name)
        return cls(mean, whitening, F.normalize(known), name_mean, from_name, torch.zeros(4))

    def cosines(self, vectors: Tensor, names: Tensor) -> tuple[Floats, Floats]:
        """Of each row to the known prototypes, and to those that the names suggest."""
        states = F.normalize((vectors - self.mean) @ self.whitening)
        suggested = F.normalize((names - self.name_mean) @ self.from_name)
        return (states @ self.known.T).double().numpy(), (states @ suggested.T).double().numpy()

    def predict(self, schema: Schema, examples: Sequence[Example], encodings: Encodings) -> Floats:
        """[row, new choice]: the probabilities, among all that the row offers. Each row has a new choice."""
        texts = [example.texts(schema) for example in examples]
        names = {name: at for at, name in enumerate(dict.fromkeys(name for own in texts for name in own[1:]))}
        vectors = encodings.pretrained_vectors([*(own[0] for own in texts), *names])
        known, new = self.cosines(vectors[: len(texts)], vectors[len(texts) :])
        known_scale, new_scale, bias, none = self.weights.tolist()
        columns = {name: at for at, name in enumerate(schema.choices)}
        found = np.zeros((len(texts), max(map(len, texts)) - 1))
        for row, (example, own) in enumerate(zip(examples, texts, strict=True)):
            offered = [columns[name] for name in example.offered or () if name in columns]
            others = [*known_scale * known[row, offered], *[none] * bool(schema.none)]
            logits = new_scale * new[row, [names[name] for name in own[1:]]] + bias
            found[row, : len(logits)] = np.exp(logits - np.logaddexp.reduce([*logits, *others]))
        return found
