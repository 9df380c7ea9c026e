"""The weights that are evaluated and kept, where those are not the ones that train."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from stoker.engine.optim.external import ExternalOptimizer
from stoker.engine.parts import Part, Values
from stoker.runs.tensors import local, local_rows


class Average(Part):
    """An exponential moving average of some parameters, and the average that a schedule-free optimiser has.

    A checkpoint holds both under the model's own names, so that they can be read without the optimiser.
    """

    def __init__(
        self, model: nn.Module, averaged: Sequence[nn.Parameter], schedule_free: Sequence[ExternalOptimizer]
    ) -> None:
        self._named, self._schedule_free = dict(model.named_parameters(remove_duplicate=False)), schedule_free
        # In fp32 at least, or the small steps of an average would be rounded away.
        self._averages = {
            p: p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True) for p in averaged
        }

    @torch.no_grad()
    def update(self, parameters: Sequence[nn.Parameter], decay: float) -> None:
        averages = [local(self._averages[parameter]) for parameter in parameters]
        weights = [local(p).to(own.dtype) for p, own in zip(parameters, averages, strict=True)]
        torch._foreach_lerp_(averages, weights, 1 - decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the averages into the model, and afterwards the same bits as before."""
        with contextlib.ExitStack() as stack:
            for optimizer in self._schedule_free:
                stack.enter_context(optimizer.evaluating())
            stack.callback(_copy_into, {p: p.detach().clone() for p in self._averages})
            _copy_into(self._averages)
            yield

    @torch.no_grad()
    def keep(self, stored: Mapping[str, Tensor] | None) -> None:
        """Leave in the model, for good, a checkpoint's averages or else the present ones."""
        for name, average in (self.tensors() if stored is None else stored).items():
            weight = self._named[name]
            local(weight).copy_(local(average) if stored is None else local_rows(average, weight))

    def tensors(self) -> Mapping[str, Tensor]:
        averages: dict[nn.Parameter, Tensor] = {}
        for optimizer in self._schedule_free:
            with optimizer.evaluating():
                averages |= {parameter: parameter.detach().clone() for parameter in optimizer.parameters}
        averages |= self._averages
        return {name: averages[parameter] for name, parameter in self._named.items() if parameter in averages}

    @torch.no_grad()
    def load(self, values: Values, tensors: Mapping[str, Tensor]) -> None:
        for name, parameter in self._named.items():
            if parameter in self._averages:
                local(self._averages[parameter]).copy_(local_rows(tensors[name], parameter))


@torch.no_grad()
def _copy_into(sources: Mapping[nn.Parameter, Tensor]) -> None:
    for parameter, source in sources.items():
        local(parameter).copy_(local(source))
