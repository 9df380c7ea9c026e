"""Undoing what a forward pass does to a model's buffers, such as BatchNorm's statistics."""

import torch
from torch import Tensor, nn


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        # By owner and name, as a module may replace a buffer instead of writing into it.
        self._owners = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        self._copies: list[Tensor] = []
        # A mask may hold infinities on purpose.
        self._watched = [
            number
            for number, buffer in enumerate(self.current())
            if buffer.is_floating_point() and buffer.numel() and bool(buffer.isfinite().all())
        ]

    def current(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._owners]

    def remember(self) -> None:
        self._copies = [buffer.detach().clone() for buffer in self.current()]

    @torch.no_grad()
    def restore(self) -> None:
        for (module, name), copy in zip(self._owners, self._copies, strict=True):
            buffer = getattr(module, name)
            if buffer.shape == copy.shape and buffer.grad_fn is None:
                buffer.copy_(copy)
            else:
                setattr(module, name, copy.clone())

    def largest(self) -> Tensor | float:
        """The largest magnitude in the buffers that should be finite."""
        if not self._watched:
            return 0.0
        current = self.current()
        watched = [current[number].detach() for number in self._watched]
        return torch.nn.utils.get_total_norm(watched, float("inf"))
