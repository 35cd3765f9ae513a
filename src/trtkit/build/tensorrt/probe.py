"""Runs a short prompt through the graph on the CPU, to find a model whose activations FP16 cannot hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper

from trtkit.kernels.batch import Batch, Paging
from trtkit.kernels.onnx.graph import scope_of
from trtkit.kernels.onnx.passes import Size, attention_scope, kv_width, passes, pool_names
from trtkit.kernels.onnx.support import overflow
from trtkit.model.limits import BLOCK_SIZE
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import inventory
from trtkit.progress import counted

# The largest activations of real models come at the first token, and at the first delimiters.
_TEXT = 'The river rose by 3.5 m in 1926.\n\n"Why?" she asked.\ndef area(r):\n    return 3.14 * r ** 2  # Größe, 面积\n'
_SPREAD = 16  # further tokens, from all over the vocabulary

Arrays = Mapping[str, NDArray[Any]]


def largest_activation(
    model: ModelProto, folder: Path, spec: ModelSpec, tokenizer: Path, max_seq_len: int
) -> tuple[float, str]:
    """The largest FP16 value, and where it is. One layer is in memory at a time. `folder` holds the weights."""
    values = dict(_inputs(spec, _tokens(spec, tokenizer)[:max_seq_len]))
    parts, amax = list(_layers(spec, model.graph.node)), (0.0, "")
    for index, nodes in enumerate(counted(parts, "Checking that the model fits FP16", len(parts))):
        for name, found in _run(model, nodes, values, folder).items():
            values[name], place = found, scope_of(name)
            if found.dtype.kind != "f" or place == "positions":  # the mask is large on purpose
                continue
            largest = float(np.abs(found.astype(np.float32, copy=False)).max())
            if not np.isfinite(largest):
                raise overflow(f"on a short prompt, a value in {place} passes 65,504")
            if found.dtype == np.float16 and largest > amax[0]:
                amax = (largest, place)
        wanted = {name for later in parts[index + 1 :] for node in later for name in node.input}
        values = {name: found for name, found in values.items() if name in wanted}
    return amax


def _tokens(spec: ModelSpec, tokenizer: Path) -> list[int]:
    tokens = []
    if tokenizer.exists():
        from tokenizers import Tokenizer

        tokens = [token for token in Tokenizer.from_file(str(tokenizer)).encode(_TEXT).ids if token < spec.vocab_size]
    return [*tokens, *np.linspace(0, spec.vocab_size - 1, _SPREAD, dtype=int).tolist()]


def _inputs(spec: ModelSpec, tokens: list[int]) -> Arrays:
    count, rows = len(tokens), np.arange(len(tokens), dtype=np.int32)
    ends, table = np.array([0, count], np.int32), np.zeros((1, 1), np.int32)
    [whole] = passes(
        spec, Batch(np.array(tokens, np.int32), rows, ends, ends[1:], rows, (Paging(rows, table),)), [Size(1, count, 1)]
    )
    return whole.inputs | dict.fromkeys(pool_names(spec), np.zeros((1, BLOCK_SIZE, kv_width(spec)), np.float16))


def _layers(spec: ModelSpec, nodes: Sequence[NodeProto]) -> Iterator[list[NodeProto]]:
    """The nodes before the layers, those of each layer, and those after."""
    layer_of = {name: info.layer for name, info in inventory(spec).items()}
    layer_of |= {attention_scope(layer): layer for layer in range(spec.layers)}
    return (list(run) for _, run in groupby(nodes, lambda node: layer_of.get(scope_of(node.name))))


def _run(model: ModelProto, nodes: list[NodeProto], values: Arrays, folder: Path) -> Arrays:
    """Every value that `nodes` compute from the prompt, in order."""
    read = {name for node in nodes for name in node.input}
    given = {name: found for name, found in values.items() if name in read}
    results: list[str] = []
    for node in nodes:
        if any(name in given or name in results for name in node.input):
            results += node.output
    graph = helper.make_graph(
        nodes,
        "part",
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in given.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [tensor for tensor in model.graph.initializer if tensor.name in read],
    )
    part = helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    session = onnxruntime.InferenceSession(part.SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(zip(results, session.run(results, given), strict=True))
