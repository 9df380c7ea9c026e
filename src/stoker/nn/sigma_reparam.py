"""σReparam (Zhai et al. 2023): a linear layer whose largest singular value is one learned number."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.runs.tensors import gathered


class SigmaLinear(nn.Linear):
    """Applies W·γ/σ(W), where σ(W) is W's spectral norm as estimated by power iteration.

    The estimate moves in `after_update`, which `fit` calls once a step, and never in a forward pass: so
    any split of a batch sees the same layer. Another training loop has to call it too.
    """

    left: Tensor
    right: Tensor

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias)
        self.gamma = nn.Parameter(torch.ones(1))
        self.register_buffer("left", F.normalize(torch.randn(out_features), dim=0))
        self.register_buffer("right", torch.zeros(in_features))
        for _ in range(15):  # from a random vector, the first estimates are far too low
            self.after_update()

    @torch.no_grad()
    def after_update(self) -> None:
        """One power iteration, in fp32."""
        with torch.autocast(self.left.device.type, enabled=False):
            weight = gathered(self.weight).float()
            self.right.copy_(F.normalize(weight.T @ self.left.float(), dim=0))
            self.left.copy_(F.normalize(weight @ self.right.float(), dim=0))

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            sigma = self.left.float() @ self.weight.float() @ self.right.float()
            scale = self.gamma / sigma.clamp(min=1e-12)
        return F.linear(input, self.weight * scale.to(self.weight.dtype), self.bias)
