"""Quantising an exported graph to int8, and measuring what that gains and loses."""

import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from stoker.errors import Say, StokerError
from stoker.shipping.graphs import Feed, Quantizable, quiet_exporter

_TIMINGS = 200
# Fewer save nothing, and a table such as that of the token types would put its error into every token.
_LEAST_ROWS = 32


def quantize(export: Quantizable, test: Path | None, say: Say) -> dict[str, dict[str, float]]:
    """Replace the graph. Returns the size, the latency and the scores of both, as "fp32" and "int8"."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    path, sessions = export.graph, {"fp32": _session(export.graph)}
    table = {"fp32": {"megabytes": _megabytes(path)}}
    model = onnx.load(path)
    del model.graph.value_info[:]  # the quantiser transposes weights, and would find their old shapes here
    _fold_transposes(model.graph)
    _quantize_embeddings(model.graph)
    try:
        with quiet_exporter():
            # Seven bits for the matrices: x86 processors without VNNI overflow on eight.
            quantize_dynamic(model, path, ["MatMul"], per_channel=True, reduce_range=True)
        sessions["int8"] = _session(path)
    except Exception as error:  # its errors share no other base
        raise StokerError(f"onnxruntime cannot quantise this model: {error}. Leave out --int8.") from error
    _weights_beside(path).unlink(missing_ok=True)
    table["int8"] = {"megabytes": _megabytes(path)}
    latencies, scores = _latencies_ms(sessions, export.typical), export.scores(sessions, test, say)
    return {name: row | {"latency_ms": latencies[name]} | scores[name] for name, row in table.items()}


def _fold_transposes(graph: Any) -> None:
    """torch leaves those of a weight that several layers share, and the quantiser then passes over it."""
    from onnx import numpy_helper

    weights = {own.name: own for own in graph.initializer if len(own.dims) == 2}
    for node in graph.node:
        if node.op_type != "Transpose" or any(own.ints != [1, 0] for own in node.attribute):
            for name in node.input:
                weights.pop(name, None)
    for name, weight in weights.items():
        weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).T, name))
    folded = [node for node in graph.node if weights.keys() & set(node.input)]
    renamed = {node.output[0]: node.input[0] for node in folded}
    for node in folded:
        graph.node.remove(node)
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]


def _quantize_embeddings(graph: Any) -> None:
    """With a scale for each row. onnxruntime has one for the table, which rounds short vectors to nothing."""
    from onnx import TensorProto, helper, numpy_helper

    tables = {
        own.name: own
        for own in graph.initializer
        if own.data_type == TensorProto.FLOAT and len(own.dims) == 2
    }
    tables = {name: own for name, own in tables.items() if own.dims[0] >= _LEAST_ROWS}
    for node in graph.node:
        # By torch's name for it, as other tables, such as the thresholds of trees, have to stay exact.
        embeds = node.op_type == "Gather" and node.name.startswith("node_embedding")
        for name in node.input[embeds:]:
            tables.pop(name, None)
    for name, table in tables.items():
        values = numpy_helper.to_array(table)
        scales = np.abs(values).max(axis=1, keepdims=True).clip(min=1e-30) / np.float32(127)
        table.CopyFrom(numpy_helper.from_array(np.rint(values / scales).astype(np.int8), name))
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}_scales"))
    nodes = []
    for node in graph.node:
        if node.op_type != "Gather" or node.input[0] not in tables:
            nodes.append(node)
            continue
        (name, indices), [out] = node.input, node.output
        nodes += [
            helper.make_node("Gather", [name, indices], [f"{out}_int8"]),
            helper.make_node("Cast", [f"{out}_int8"], [f"{out}_unscaled"], to=TensorProto.FLOAT),
            helper.make_node("Gather", [f"{name}_scales", indices], [f"{out}_scales"]),
            helper.make_node("Mul", [f"{out}_unscaled", f"{out}_scales"], [out]),
        ]
    del graph.node[:]
    graph.node.extend(nodes)


def _session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _weights_beside(graph: Path) -> Path:
    """Where torch puts those of a large model."""
    return graph.with_name(f"{graph.name}.data")


def _megabytes(graph: Path) -> float:
    return sum(file.stat().st_size for file in (graph, _weights_beside(graph)) if file.exists()) / 1e6


def _latencies_ms(sessions: dict[str, Any], feed: Feed) -> dict[str, float]:
    """In turns, so that other programs slow both alike."""
    seconds = {name: list[float]() for name in sessions}
    for _ in range(_TIMINGS):
        for name, session in sessions.items():
            started = time.perf_counter()
            session.run(None, dict(feed))
            seconds[name].append(time.perf_counter() - started)
    return {name: 1000 * statistics.median(own) for name, own in seconds.items()}
