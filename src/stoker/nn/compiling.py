"""torch.compile for batches whose shapes vary."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def compiled(function: Callable[Arguments, Result], **settings: Any) -> Callable[Arguments, Result]:
    """Compile with dynamic shapes at once: a recompilation would come at another step after a resume."""
    from torch.fx.experimental import _config as shapes

    graphs = torch.compile(function, dynamic=True, **settings)

    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        # With duck shapes, sizes that are equal by chance would have to stay equal.
        with shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return graphs(*arguments, **named)

    return call


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep shape-dependent code out of the graph. `torch.compiler.disable` would import the compiler."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined]
