"""The student's first weights: static word vectors fitted to the teacher, which its layers pass through.

Such vectors give most of an embedding's quality, and a regression finds them in seconds. Training then
only has to learn what context adds.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stoker.nn.packing import Tokens

SPARE_DIMENSIONS = 3
"""Of a layer norm's input: two hold the constant, and one is lost with the mean."""
# A token of this frequency gets half the weight of a rare one (Arora, Liang and Ma 2017).
_HALF_WEIGHT_FREQUENCY = 2e-3
_RIDGE = 0.1
# A layer norm would erase a token's weight, which is its vector's length. Beside a constant so many times
# as long as a usual vector, the norm is nearly linear.
_CONSTANT = 4.0
# A layer norm follows the embeddings, so their scale only decides how fast they learn.
_EMBEDDING_SIZE = 0.05


def principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """[width, axis] and each one's mean square, the largest first; all, however few the rows."""
    squares, axes = torch.linalg.eigh(rows.double().T @ rows.double() / len(rows))
    return axes.flip(1).float(), squares.flip(0).float()


def target_axes(embeddings: Tensor, width: int) -> Tensor:
    """[teacher's width, axis]: the principal axes that a student of this width has room for.

    Those above the average are scaled down to it, so that a few do not drown out the rest.
    """
    axes, squares = principal_axes(F.normalize(embeddings))
    return (axes / (squares / squares.mean()).clamp(min=1).sqrt())[:, : width - SPARE_DIMENSIONS]


def token_weights(counts: NDArray[np.int64], ordinary: NDArray[np.int64]) -> Tensor:
    """[token]: low for common tokens, and 0 for the special ones."""
    weights = np.zeros(len(counts), np.float32)
    weights[ordinary] = _HALF_WEIGHT_FREQUENCY / (_HALF_WEIGHT_FREQUENCY + counts[ordinary] / counts.sum())
    return torch.from_numpy(weights)


def fitted_vectors(features: list[Tensor], weights: Tensor, texts: Tokens, targets: Tensor) -> Tensor:
    """[token, width]: the linear function of a token's features whose weighted sum best gives the targets.

    As all tokens share the function, it also serves those that are in none of the texts.
    """
    centred = [own - own[weights > 0].mean(dim=0) for own in features]
    table = torch.cat([own / own.norm(dim=1).mean() for own in centred], dim=1) * weights[:, None]
    starts = torch.tensor(np.cumsum([0, *texts.lengths[:-1]]))
    sums = F.normalize(F.embedding_bag(texts.ids, table, starts)).double()
    gram = sums.T @ sums
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-9)
    return table @ torch.linalg.solve(gram, sums.T @ targets.double()).float()


@torch.no_grad()
def start_as_static(albert: Any, vectors: Tensor) -> Tensor:
    """Make each token's last state about its row of `vectors`, as far as the embeddings have room.

    Returns the rotation from the vectors' axes to the states', [axis, width].
    """
    embeddings, mapping = albert.embeddings, albert.encoder.embedding_hidden_mapping_in
    inner, outer = _basis(mapping.in_features), _basis(mapping.out_features)
    kept = min(len(inner), vectors.shape[1])
    words = vectors[:, :kept] @ inner[:kept]
    embeddings.word_embeddings.weight.copy_(words * _EMBEDDING_SIZE / words.std().clamp(min=1e-12))
    embeddings.position_embeddings.weight.mul_(0.1)
    _make_linear(embeddings.LayerNorm, embeddings.token_type_embeddings.weight, _EMBEDDING_SIZE)
    mapping.weight.copy_(
        outer[:kept].T @ inner[:kept] * math.sqrt(mapping.out_features / mapping.in_features)
    )
    for layer in (layer for group in albert.encoder.albert_layer_groups for layer in group.albert_layers):
        attention = layer.attention
        for last, norm in (
            (attention.dense, attention.LayerNorm),
            (layer.ffn_output, layer.full_layer_layer_norm),
        ):
            last.weight.zero_()
            _make_linear(norm, last.bias, 1.0)
    return outer[: vectors.shape[1]]


def _basis(width: int) -> Tensor:
    """[axis, width]: random orthonormal rows that have a mean of 0, and are 0 where the constant is."""
    columns = torch.randn(width - 2, width - 2, generator=torch.Generator().manual_seed(width))
    columns[:, 0] = 1
    return F.pad(torch.linalg.qr(columns).Q[:, 1:].T, (2, 0))


def _make_linear(norm: Any, added: Tensor, input_size: float) -> None:
    """Put the constant into what is `added` before the norm, and have the norm's gain drop it again."""
    size = _CONSTANT * input_size * math.sqrt(len(norm.weight) / 2)
    added[..., 0], added[..., 1] = size, -size
    norm.weight.fill_(math.hypot(1, _CONSTANT))
    norm.weight[:2] = 0
