"""The decoder's operations as ONNX nodes, on values of [requests, tokens, width].

GEMMs and attention are in FP16. The residual and the norms are in FP32, where real models keep their outliers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto

from trtkit.kernels.declined import DeclinedOps
from trtkit.kernels.onnx.attention import PagedAttention
from trtkit.kernels.onnx.graph import Graph
from trtkit.kernels.onnx.passes import DATA_FILE, GRAPH_FILE, LOGITS, attention_scope, padded_vocabulary
from trtkit.kernels.onnx.support import check_graph_support
from trtkit.kernels.onnx.weights import GraphWeights
from trtkit.model.decoder import forward
from trtkit.model.layers import Activation
from trtkit.model.weights import WeightInfo, weight_name
from trtkit.progress import progress
from trtkit.storage.checkpoint import DecoderWeights


def write_graph(checkpoint: DecoderWeights, folder: Path, max_seq_len: int) -> ModelProto:
    check_graph_support(checkpoint.spec, checkpoint.manifest.recipe)
    values = sum(math.prod(info.shape) for info in checkpoint.inventory.values())
    with (folder / DATA_FILE).open("wb") as data, progress("Writing the graph", values) as advance:
        graph = Graph(data)
        ops = GraphOps(graph, checkpoint, max_seq_len, advance)
        logits = forward(checkpoint.spec, ops)
        graph.output(LOGITS, logits.name, TensorProto.FLOAT, ["logit_rows", checkpoint.spec.vocab_size])
        ops.attention.output_new_kv()
        ops.weights.check_all_placed()
    (folder / GRAPH_FILE).write_bytes(graph.model.SerializeToString())
    return graph.model


class GraphValue(NamedTuple):
    name: str
    is_half: bool  # FP16, or else FP32


class GraphOps(DeclinedOps):
    def __init__(
        self, graph: Graph, checkpoint: DecoderWeights, max_seq_len: int, advance: Callable[[float], None]
    ) -> None:
        self.graph, self.spec, self._inventory = graph, checkpoint.spec, checkpoint.inventory
        self.weights = GraphWeights(graph, checkpoint, advance)
        self._halves: dict[str, str] = {}  # FP32 values that have been cast, so that each is cast once
        self._tokens, positions = (
            graph.input(name, TensorProto.INT32, ["requests", "tokens"]) for name in ("tokens", "positions")
        )
        self._logit_rows = graph.input("logit_rows", TensorProto.INT32, ["logit_rows"])
        graph.scope = "positions"
        # Padding may run past the end of a table.
        self._table_rows = graph.op("Min", positions, graph.constant(max_seq_len - 1, np.int32))
        self.attention = PagedAttention(graph, self.spec, positions, self._table_rows, max_seq_len)

    def embed(self) -> GraphValue:
        graph = self.graph
        graph.scope = "embedding"
        rows = graph.single(graph.op("Gather", self.weights.matrix("embedding"), self._tokens))
        rows = self._scaled(rows, self.spec.embedding_scale)
        if self.spec.positions == "learned":
            learned = graph.op("Gather", self.weights.matrix("positions"), self._table_rows)
            rows = graph.op("Add", rows, graph.single(learned))
        return GraphValue(rows, is_half=False)

    def add_norm(self, residual: GraphValue, updates: Sequence[GraphValue], norm: str) -> tuple[GraphValue, GraphValue]:
        self.graph.scope = norm
        for update in updates:
            scaled = self._scaled(self._single(update), self.spec.residual_scale)
            residual = GraphValue(self.graph.op("Add", residual.name, scaled), is_half=False)
        return residual, self.norm(residual, norm, self.spec.norm_eps)

    def norm(self, rows: GraphValue, norm: str, eps: float) -> GraphValue:
        self.graph.scope = norm
        gain = self.weights.vector(norm, TensorProto.FLOAT)
        if bias := self.weights.bias_of(norm, TensorProto.FLOAT):
            return GraphValue(
                self.graph.op("LayerNormalization", self._single(rows), gain, bias, epsilon=eps), is_half=False
            )
        return GraphValue(self.graph.op("RMSNormalization", self._single(rows), gain, epsilon=eps), is_half=False)

    def linear(self, rows: GraphValue, matrix: str) -> GraphValue:
        graph, source, info = self.graph, self._half(rows), self._inventory[matrix]
        graph.scope = matrix
        result = self._product(source, self.weights.matrix(matrix))
        if offsets := self.weights.group_offsets.get(matrix):
            # Added in FP16, or TensorRT would fuse this with the GEMM instead of the dequantization.
            result = graph.op(
                "Add", result, self._product(self._group_means(source, info, offsets.groups), offsets.matrix)
            )
        bias = self.weights.bias_of(matrix, TensorProto.FLOAT16)
        return GraphValue(graph.op("Add", result, bias) if bias else result, is_half=True)

    def attend(self, qkv: GraphValue, layer: int) -> GraphValue:
        graph, attention = self.graph, self.spec.attention(layer)
        graph.scope = attention_scope(layer)
        edges = list(accumulate([attention.heads, attention.kv_heads, attention.kv_heads], initial=0))
        heads = graph.reshape(qkv.name, 0, 0, edges[-1], attention.head_size)
        queries, keys, values = (graph.slice(heads, 2, start, stop) for start, stop in pairwise(edges))
        if attention.qk_norm:
            queries = self._normed_heads(queries, weight_name("query_norm", layer))
            keys = self._normed_heads(keys, weight_name("key_norm", layer))
        graph.scope = attention_scope(layer)
        return GraphValue(self.attention.attend(queries, keys, values, layer), is_half=True)

    def attend_mla(self, queries: GraphValue, compressed: GraphValue, layer: int) -> GraphValue:
        raise AssertionError("MLA is refused before a graph is begun")

    def ffn(self, rows: GraphValue, name: str, gate: GraphValue | None = None) -> GraphValue:
        assert gate is None  # it comes only with experts
        layer = self._inventory[f"{name}.up"].layer
        assert layer is not None
        ffn = self.spec.ffn(layer)
        hidden = self.linear(rows, f"{name}.up").name
        if ffn.gated:
            hidden = self.graph.op(
                "Mul", self._activated(self.linear(rows, f"{name}.gate").name, ffn.activation), hidden
            )
        else:
            hidden = self._activated(hidden, ffn.activation)
        return self.linear(GraphValue(hidden, is_half=True), f"{name}.down")

    def experts(self, rows: GraphValue, router_logits: GraphValue, layer: int) -> GraphValue:
        raise AssertionError("experts are refused before a graph is begun")

    def logits(self, rows: GraphValue) -> GraphValue:
        spec, graph = self.spec, self.graph
        chosen = graph.op("Gather", graph.reshape(self._half(rows), -1, spec.hidden_size), self._logit_rows)
        logits = self._single(self.linear(GraphValue(chosen, is_half=True), "head"))
        if padded_vocabulary(spec) > spec.vocab_size:
            logits = graph.slice(logits, 1, 0, spec.vocab_size)
        logits = self._scaled(logits, spec.logit_scale)
        if spec.logit_softcap:
            logits = self._scaled(graph.op("Tanh", self._scaled(logits, 1 / spec.logit_softcap)), spec.logit_softcap)
        return GraphValue(logits, is_half=False)

    def _product(self, source: str, matrix: str) -> str:
        graph = self.graph
        weight = graph.op("Transpose", matrix, perm=[1, 0])
        # TensorRT reads these three casts as a request to sum in FP32, and keeps the operands as they are.
        return graph.half(graph.op("MatMul", graph.single(source), graph.single(weight)))

    def _group_means(self, source: str, matrix: WeightInfo, groups: int) -> str:
        graph, leading = self.graph, (0,) if matrix.role == "head" else (0, 0)  # the head's rows are in no rectangle
        grouped = graph.reshape(graph.single(source), *leading, groups, matrix.shape[1] // groups)
        return graph.half(graph.op("ReduceMean", grouped, graph.constant([-1], np.int64), keepdims=0))

    def _normed_heads(self, heads: str, norm: str) -> str:
        return self._half(self.norm(GraphValue(heads, is_half=True), norm, self.spec.norm_eps))

    def _activated(self, value: str, activation: Activation) -> str:
        match activation:
            case "silu":
                return self.graph.op("Mul", value, self.graph.op("Sigmoid", value))
            case "relu":  # in FP16, TensorRT would fuse it into the GEMM instead of the dequantization
                return self.graph.half(self.graph.op("Relu", self.graph.single(value)))
            case "gelu":
                return self.graph.op("Gelu", value)
            case "gelu_tanh":  # it cubes its input, which overflows FP16 from 41 on
                return self.graph.half(self.graph.op("Gelu", self.graph.single(value), approximate="tanh"))
        raise ValueError(f"the graph has no {activation}")

    def _scaled(self, value: str, factor: float) -> str:
        return value if factor == 1 else self.graph.op("Mul", value, self.graph.constant(factor, np.float32))

    def _single(self, rows: GraphValue) -> str:
        return self.graph.single(rows.name) if rows.is_half else rows.name

    def _half(self, rows: GraphValue) -> str:
        if rows.is_half:
            return rows.name
        if rows.name not in self._halves:
            self._halves[rows.name] = self.graph.half(rows.name)
        return self._halves[rows.name]
