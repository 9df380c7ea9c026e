"""A second set of modules over the same weights, which can be changed while the user's model is not."""

import copy
from typing import Any

from torch import nn


def twin_of(network: Any) -> Any:
    """It shares parameters, buffers and hooks with a Hugging Face network, and has its own config.

    Changing the network itself for one forward pass would not do: gradient checkpointing calls its layers
    again in the backward pass.
    """
    shared, config = network.config, copy.copy(network.config)

    def twin(module: nn.Module) -> nn.Module:
        other = object.__new__(type(module))  # FSDP2's classes construct the class that they wrap
        children = {name: None if child is None else twin(child) for name, child in module._modules.items()}
        vars(other).update(vars(module), _modules=children)
        if vars(module).get("config") is shared:
            vars(other)["config"] = config
        return other

    return twin(network)
