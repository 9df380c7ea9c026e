"""Boosted trees over a task's record, as plain tensors. Their logits are blended with the network's."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CODES = 256
MISSING = CODES - 1
DEPTH = 6


def codes_of(arrays: Mapping[str, Tensor], numbers: Tensor, categories: Tensor, questions: Tensor) -> Tensor:
    """[row, feature]: each category, the question and each number as a code below CODES.

    A number's code is its place on a fixed grid between the knots, so that no split is at a training cell.
    """
    places = (numbers * arrays["steps"]).round().nan_to_num(MISSING).long()
    named = arrays["category_codes"][categories], arrays["question_codes"][questions][:, None]
    return torch.cat([*named, places], dim=1)


class Trees(nn.Module):
    """The nodes of all trees are in one list. A leaf is its own child, so every walk takes DEPTH steps.

    Args:
        arrays: `features`, `splits`, `values` and `children` (right, left) by node; `goes_left`, which is
            [split, code]; `roots` and `choices` by tree; `base` and `fitted` by choice; those of `codes_of`.
    """

    def __init__(self, arrays: Mapping[str, Tensor], multi_label: bool) -> None:
        super().__init__()
        self.arrays, self._multi_label = dict(arrays), multi_label
        self._choice_of_tree = F.one_hot(arrays["choices"], len(arrays["base"])).float()

    def forward(self, numbers: Tensor, categories: Tensor, questions: Tensor, own: Tensor) -> Tensor:
        """The network's logits, `own`, with the trees' for the choices that those were fitted on."""
        arrays, codes = self.arrays, codes_of(self.arrays, numbers, categories, questions)
        nodes = arrays["roots"].expand(codes.shape[0], -1)  # [row, tree]
        goes_left, children = arrays["goes_left"].flatten(), arrays["children"].flatten()
        for _ in range(DEPTH):
            left = goes_left[arrays["splits"][nodes] * CODES + codes.gather(1, arrays["features"][nodes])]
            nodes = children[2 * nodes + left.long()]
        logits, fitted = arrays["values"][nodes] @ self._choice_of_tree + arrays["base"], arrays["fitted"]
        known = own[:, : len(fitted)]
        if not self._multi_label:  # together, these choices keep the probability that the network gave them
            ours, theirs = (x.masked_fill(~fitted, -1e9).logsumexp(1, keepdim=True) for x in (logits, known))
            logits = logits - ours + theirs
        return torch.cat([torch.where(fitted, logits, known), own[:, len(fitted) :]], dim=1)
