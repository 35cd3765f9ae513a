"""Attention over a paged cache, from standard ONNX operators.

The pools are only read, because TensorRT would copy a whole pool to write into it. Causality, lengths, windows and
ALiBi are all in one additive mask, because TensorRT-RTX ignores the operator's own lengths.
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from trtkit.kernels.onnx.graph import Graph
from trtkit.kernels.onnx.passes import NEW_KV, NOWHERE, kv_width, pool_names, table_names, windows_of
from trtkit.model.layers import Rope
from trtkit.model.limits import BLOCK_SIZE
from trtkit.model.positions import alibi_slopes, rope_table
from trtkit.model.spec import ModelSpec

_HIDDEN = -30000.0  # a score can be added to this within FP16
_HEADS_FIRST = [0, 2, 1, 3]


class PagedAttention:
    def __init__(self, graph: Graph, spec: ModelSpec, positions: str, table_rows: str, max_seq_len: int) -> None:
        self._graph, self._spec = graph, spec
        self._masks = {window: self._mask(positions, window) for window in windows_of(spec)}
        self._pools = [
            graph.input(name, TensorProto.FLOAT16, ["blocks", BLOCK_SIZE, kv_width(spec)]) for name in pool_names(spec)
        ]
        ropes = dict.fromkeys(filter(None, map(spec.rope_of, range(spec.layers))))
        self._angles = {rope: self._look_up(rope, index, table_rows, max_seq_len) for index, rope in enumerate(ropes)}
        self._new: list[str] = []

    def attend(self, queries: str, keys: str, values: str, layer: int) -> str:
        """From [requests, tokens, heads, head size] to [requests, tokens, width]."""
        graph, spec, window = self._graph, self._spec, self._spec.window(layer)
        if rope := spec.rope_of(layer):
            queries, keys = self._rotated(queries, rope), self._rotated(keys, rope)
        self._new += [keys, values]
        operands = [queries]
        for pool, new in zip(self._pools[2 * layer : 2 * layer + 2], (keys, values), strict=True):
            cached = graph.reshape(
                graph.op("Gather", pool, table_names(window)[0]), 0, -1, spec.kv_heads, spec.head_size
            )
            operands.append(graph.op("Concat", cached, new, axis=1))
        operands = [graph.op("Transpose", operand, perm=_HEADS_FIRST) for operand in operands]
        heads = graph.op("Attention", *operands, self._masks[window], scale=spec.attention_scale)
        return graph.reshape(graph.op("Transpose", heads, perm=_HEADS_FIRST), 0, 0, spec.heads * spec.head_size)

    def output_new_kv(self) -> None:
        graph, width = self._graph, kv_width(self._spec)
        graph.scope = NEW_KV
        stack = graph.op("Concat", *(graph.unsqueeze(graph.reshape(new, 0, 0, width), 0) for new in self._new), axis=0)
        graph.output(NEW_KV, stack, TensorProto.FLOAT16, [len(self._new), "requests", "tokens", width])

    def _mask(self, positions: str, window: int) -> str:
        """[requests, 1 or heads, tokens, cached and new tokens]"""
        graph = self._graph

        def whole(values: object) -> str:
            return graph.constant(np.array(values), np.int32)

        pages, page_starts = table_names(window)
        for name in (pages, page_starts):
            graph.input(name, TensorProto.INT32, ["requests", pages])
        cached = graph.reshape(graph.op("Add", graph.unsqueeze(page_starts, 2), whole(range(BLOCK_SIZE))), 0, -1)
        # The last page's slots from the first new token on are not written yet.
        cached = graph.op("Where", graph.op("Less", cached, graph.slice(positions, 1, 0, 1)), cached, whole(NOWHERE))
        keys = graph.unsqueeze(graph.op("Concat", cached, positions, axis=1), 1, 2)
        offsets = graph.op("Sub", keys, graph.unsqueeze(positions, 1, 3))
        visible = graph.op("Less", offsets, whole(1))
        if window:
            visible = graph.op("And", visible, graph.op("Greater", offsets, whole(-window)))
        hidden, bias = graph.constant(_HIDDEN, np.float32), graph.constant(0, np.float32)
        if self._spec.positions == "alibi":
            slopes = graph.constant(alibi_slopes(self._spec)[:, None, None], np.float32)
            bias = graph.op("Max", graph.op("Mul", graph.single(offsets), slopes), hidden)
        return graph.half(graph.op("Where", visible, bias, hidden))

    def _look_up(self, rope: Rope, index: int, table_rows: str, max_seq_len: int) -> tuple[str, str]:
        """Cosines and sines of [requests, tokens, 1, pairs]."""
        graph, table, pairs = self._graph, rope_table(rope, max_seq_len), rope.dims // 2
        stored = graph.stored(f"rope.{index}", TensorProto.FLOAT16, table.shape, [table.astype(np.float16)])
        rows = graph.unsqueeze(graph.op("Gather", stored, table_rows), 2)
        return graph.slice(rows, 3, 0, pairs), graph.slice(rows, 3, pairs, rope.dims)

    def _rotated(self, heads: str, rope: Rope) -> str:
        """Spelt out, so that nothing rests on how a parser reads the attributes of RotaryEmbedding."""
        graph, pairs, size = self._graph, rope.dims // 2, self._spec.head_size
        cos, sin = self._angles[rope]
        if rope.interleaved:
            first, second = (graph.slice(heads, 3, start, rope.dims, 2) for start in (0, 1))
        else:
            first, second = graph.slice(heads, 3, 0, pairs), graph.slice(heads, 3, pairs, rope.dims)
        # Queries and keys come out with their channels in the same new order, which no score can tell.
        parts = [
            graph.op("Sub", graph.op("Mul", first, cos), graph.op("Mul", second, sin)),
            graph.op("Add", graph.op("Mul", second, cos), graph.op("Mul", first, sin)),
        ]
        if rope.dims < size:
            parts.append(graph.slice(heads, 3, rope.dims, size))
        return graph.op("Concat", *parts, axis=3)
