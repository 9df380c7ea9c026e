"""Writing an ONNX graph, and checking what other programs make of an export."""

import contextlib
import importlib.util
import logging
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from stoker.errors import InputError, Say, StokerError
from stoker.nn.inference import drop_prepacked

Feed = Mapping[str, NDArray[Any]]
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Quantizable:
    """A graph that --int8 may quantise."""

    graph: Path
    typical: Feed
    """One row, to time."""
    scores: Callable[[Mapping[str, Any], Path | None, Say], dict[str, dict[str, float]]]
    """`scores(sessions, test, say)` gives each session's, and raises if one strays too far from "fp32"."""


@dataclass(frozen=True)
class Exported:
    usage: str
    """For the model card, in Markdown."""
    difference: float
    """The largest difference between the export's outputs and the model's own."""
    quantizable: Sequence[Quantizable] = ()


def require_onnx() -> None:
    for name in ("onnx", "onnxruntime", "onnxscript"):
        if importlib.util.find_spec(name) is None:
            raise InputError(f'--to onnx needs the module {name}. Run: pip install "stoker[onnx]"')


class _Named(nn.Module):
    def __init__(self, graph: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.inner, self._names = graph, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.inner(**dict(zip(self._names, inputs, strict=True))).values())


def write_graph(
    graph: nn.Module, example: Feed, axes: Mapping[str, str], path: Path
) -> Callable[[Feed], dict[str, NDArray[Any]]]:
    """`graph` takes and gives tensors by name. Returns the file's graph, as onnxruntime runs it.

    Every input's first axis is dynamic. `axes` names the second where that is dynamic too. In `example`,
    these axes are longer than 1.
    """
    import onnxruntime

    drop_prepacked(graph.modules())
    tensors = {name: torch.tensor(array) for name, array in example.items()}
    free = tuple({0: "row"} | ({1: axes[name]} if name in axes else {}) for name in tensors)
    with torch.no_grad(), quiet_exporter():
        outputs = list(graph.eval()(**tensors))
        try:
            program = torch.onnx.export(
                _Named(graph, list(tensors)).eval(),
                tuple(tensors.values()),
                input_names=list(tensors),
                output_names=outputs,
                dynamic_shapes=(free,),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise StokerError(f"torch cannot write this model as ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
        for value in node.outputs:
            # An inner value is named after its operation, which may clash with an input's or output's name.
            if value.name in (*tensors, *outputs) and not value.is_graph_output():
                value.name = f"inner_{value.name}"
    program.save(path)

    def run(feed: Feed) -> dict[str, NDArray[Any]]:
        try:
            session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            return dict(zip(outputs, session.run(None, dict(feed)), strict=True))
        except Exception as error:  # its errors share no other base
            raise StokerError(f"onnxruntime cannot run the export, so it was not written: {error}") from error

    return run


@contextlib.contextmanager
def quiet_exporter() -> Iterator[None]:
    """Silence the exporter's logs about its internals. The result is checked anyway."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def difference(exported: ArrayLike, own: ArrayLike) -> float:
    """The largest difference, relative for values above 1. Raises if it is more than rounding."""
    theirs, ours = np.asarray(exported, float), np.asarray(own, float)
    found = (
        (np.abs(theirs - ours) / np.maximum(1, np.abs(ours))).max() if theirs.shape == ours.shape else np.inf
    )
    if not found <= _TOLERANCE:
        raise StokerError(
            f"The export's outputs differ from the model's by {found:.2g}, so it was not written. "
            "This architecture cannot be exported in that form; use the model through stoker.load."
        )
    return float(found)


def copy_inputs_package(folder: Path, main: ModuleType, *others: ModuleType) -> None:
    """The package `inputs`, from modules that import nothing of Stoker's but each other."""
    (folder / "inputs").mkdir()
    for module in (main, *others):
        source = Path(str(module.__file__))
        shutil.copyfile(source, folder / "inputs" / ("__init__.py" if module is main else source.name))
