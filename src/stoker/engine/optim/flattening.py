"""An optimiser's nested state as JSON values and named tensors, so that nothing is pickled."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.errors import InputError

_SEQUENCES = {"list": list, "tuple": tuple, "size": torch.Size}


def flatten(value: object, tensors: dict[str, Tensor], path: str) -> Any:
    """Its tensors go into `tensors`. Each object of the result has one key, which names the type."""
    if isinstance(value, Tensor) and value.layout in (torch.strided, torch.sparse_coo):
        tensors[path] = value
        if value.is_sparse:
            tensors[path], tensors[f"{path}/indices"] = value._values(), value._indices()
            return {"sparse": [path, list(value.shape), value.is_coalesced()]}
        return {"host tensor" if value.is_cpu else "tensor": path}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tensors[path] = torch.from_numpy(np.array(value))
        return {"array": path}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, dict):
        return {
            "dict": [[flatten(k, {}, path), flatten(v, tensors, f"{path}/{k}")] for k, v in value.items()]
        }
    if isinstance(value, collections.deque):
        return {"deque": [flatten(list(value), tensors, path), value.maxlen]}
    for name, kind in _SEQUENCES.items():
        if type(value) is kind and isinstance(value, list | tuple):
            return {name: [flatten(item, tensors, f"{path}/{n}") for n, item in enumerate(value)]}
    raise InputError(
        f"The optimiser's {path} is a {type(value).__name__}, which a checkpoint cannot hold. Its state_dict "
        "may have tensors, numbers and strings, and lists, tuples and dicts of those."
    )


def unflatten(value: Any, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    """With copies of the tensors, as an optimiser changes them in place."""
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    match kind:
        case "tensor" | "host tensor":
            return tensors[content].to(device if kind == "tensor" else "cpu", copy=True)
        case "sparse":
            path, shape, coalesced = content
            indices, values = (tensors[name].to(device, copy=True) for name in (f"{path}/indices", path))
            return torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=coalesced, check_invariants=True
            )
        case "array":
            return tensors[content].numpy().copy()[()]
        case "float":
            return float(content)
        case "dtype":
            return getattr(torch, content)
        case "dict":
            return {unflatten(key, tensors, device): unflatten(own, tensors, device) for key, own in content}
        case "deque":
            return collections.deque(unflatten(content[0], tensors, device), content[1])
    return _SEQUENCES[kind]([unflatten(item, tensors, device) for item in content])
