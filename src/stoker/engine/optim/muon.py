"""Muon's orthogonalisation of an update."""

import torch
from torch import Tensor

_NEWTON_SCHULZ_STEPS = 5


def orthogonalize(matrix: Tensor) -> Tensor:
    """Bring the singular values near 1 by Muon's five Newton-Schulz steps (Jordan et al. 2024)."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix  # [short side, long side]
    x = x / x.norm().clamp(min=1e-7)
    # In bf16, rounding would give the Gram matrix negative eigenvalues, which the steps blow up.
    if x.dtype != torch.bfloat16 and x.shape[1] >= 2 * x.shape[0]:
        x = _steps_on_gram(x @ x.T) @ x
    else:
        for _ in range(_NEWTON_SCHULZ_STEPS):
            x = _step_factor(x @ x.T) @ x
    return x.T if tall else x


def _step_factor(gram: Tensor) -> Tensor:
    factor = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
    factor.diagonal().add_(3.4445)
    return factor


def _steps_on_gram(gram: Tensor) -> Tensor:
    """The product of all the steps' factors, which spares them the matrix's long side."""
    product = factor = _step_factor(gram)
    for _ in range(_NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        factor = _step_factor(gram)
        product = factor @ product
    return product
