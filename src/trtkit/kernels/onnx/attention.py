"""Attention over a paged cache, from standard ONNX operators.

The pools are only read, because TensorRT would copy a whole pool to write into it. Causality, lengths, windows and
ALiBi are all in one additive mask, because TensorRT-RTX ignores the operator's own lengths.
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from trtkit.kernels.onnx.graph import Graph
from trtkit.kernels.onnx.passes import NEW_KV, NOWHERE, kv_width, pool_names, table_names, windows_of
from trtkit.model.layers import AttentionSpec, Rope
from trtkit.model.limits import BLOCK_SIZE
from trtkit.model.positions import alibi_slopes, rope_table
from trtkit.model.spec import ModelSpec

_MASKED = -30000.0  # low enough to hide any key, and a score added to it still fits FP16
_HEADS_FIRST = [0, 2, 1, 3]


class PagedAttention:
    def __init__(self, graph: Graph, spec: ModelSpec, positions: str, table_rows: str, max_seq_len: int) -> None:
        self._graph, self._spec = graph, spec
        attentions = list(spec.attentions.values())
        self._masks: dict[AttentionSpec, str] = {}
        for window in windows_of(spec):
            self._add_masks(positions, window, [attention for attention in attentions if attention.window == window])
        self._pools = [
            graph.input(name, TensorProto.FLOAT16, ["blocks", BLOCK_SIZE, kv_width(spec)]) for name in pool_names(spec)
        ]
        ropes = dict.fromkeys(attention.rope for attention in attentions if attention.rope)
        self._angles = {
            rope: self._rope_angles(rope, index, table_rows, max_seq_len) for index, rope in enumerate(ropes)
        }
        self._new: list[str] = []  # each layer's keys, then its values

    def attend(self, queries: str, keys: str, values: str, layer: int) -> str:
        """From [requests, tokens, heads, head size] to [requests, tokens, width]."""
        graph, attention = self._graph, self._spec.attention(layer)
        if rope := attention.rope:
            queries, keys = (self._rotated(heads, rope, attention.head_size) for heads in (queries, keys))
        self._new += [keys, values]
        operands = [queries]
        for pool, new in zip(self._pools[2 * layer : 2 * layer + 2], (keys, values), strict=True):
            pages = graph.op("Gather", pool, table_names(attention.window)[0])
            cached = graph.reshape(pages, 0, -1, attention.kv_heads, attention.head_size)
            operands.append(graph.op("Concat", cached, new, axis=1))
        operands = [graph.op("Transpose", operand, perm=_HEADS_FIRST) for operand in operands]
        heads = graph.op("Attention", *operands, self._masks[attention], scale=attention.scale)
        return graph.reshape(
            graph.op("Transpose", heads, perm=_HEADS_FIRST), 0, 0, attention.heads * attention.head_size
        )

    def output_new_kv(self) -> None:
        graph, width = self._graph, kv_width(self._spec)
        graph.scope = NEW_KV
        stack = graph.op("Concat", *(graph.unsqueeze(graph.reshape(new, 0, 0, width), 0) for new in self._new), axis=0)
        graph.output(NEW_KV, stack, TensorProto.FLOAT16, [len(self._new), "requests", "tokens", width])

    def _add_masks(self, positions: str, window: int, attentions: list[AttentionSpec]) -> None:
        """[requests, 1 or heads, tokens, cached and new tokens]. One serves a window, unless ALiBi's slopes differ."""
        graph = self._graph
        offsets, visible = self._key_offsets(positions, window)
        masked, zero = graph.constant(_MASKED, np.float32), graph.constant(0, np.float32)
        by_slopes: dict[str | None, str] = {}  # equal constants have one name
        for attention in attentions:
            slopes = graph.constant(alibi_slopes(attention)[:, None, None], np.float32) if attention.alibi else None
            if slopes not in by_slopes:
                bias = graph.op("Max", graph.op("Mul", graph.single(offsets), slopes), masked) if slopes else zero
                by_slopes[slopes] = graph.half(graph.op("Where", visible, bias, masked))
            self._masks[attention] = by_slopes[slopes]

    def _key_offsets(self, positions: str, window: int) -> tuple[str, str]:
        """Each key's position minus each query's, and whether the query sees that key."""
        graph = self._graph

        def int32(values: object) -> str:
            return graph.constant(np.array(values), np.int32)

        pages, page_starts = table_names(window)
        for name in (pages, page_starts):
            graph.input(name, TensorProto.INT32, ["requests", pages])
        cached = graph.reshape(graph.op("Add", graph.unsqueeze(page_starts, 2), int32(range(BLOCK_SIZE))), 0, -1)
        # The last page's slots from the first new token on are not written yet.
        cached = graph.op("Where", graph.op("Less", cached, graph.slice(positions, 1, 0, 1)), cached, int32(NOWHERE))
        keys = graph.unsqueeze(graph.op("Concat", cached, positions, axis=1), 1, 2)
        offsets = graph.op("Sub", keys, graph.unsqueeze(positions, 1, 3))
        visible = graph.op("Less", offsets, int32(1))
        if window:
            visible = graph.op("And", visible, graph.op("Greater", offsets, int32(-window)))
        return offsets, visible

    def _rope_angles(self, rope: Rope, index: int, table_rows: str, max_seq_len: int) -> tuple[str, str]:
        """Cosines and sines of [requests, tokens, 1, pairs]."""
        graph, table, pairs = self._graph, rope_table(rope, max_seq_len), rope.dims // 2
        stored = graph.stored(f"rope.{index}", TensorProto.FLOAT16, table.shape, [table.astype(np.float16)])
        rows = graph.unsqueeze(graph.op("Gather", stored, table_rows), 2)
        return graph.slice(rows, 3, 0, pairs), graph.slice(rows, 3, pairs, rope.dims)

    def _rotated(self, heads: str, rope: Rope, head_size: int) -> str:
        """Spelt out, so that nothing rests on how a parser reads the attributes of RotaryEmbedding."""
        graph, pairs = self._graph, rope.dims // 2
        cos, sin = self._angles[rope]
        if rope.interleaved:
            first, second = (graph.slice(heads, 3, start, rope.dims, 2) for start in (0, 1))
        else:
            first, second = graph.slice(heads, 3, 0, pairs), graph.slice(heads, 3, pairs, rope.dims)
        # Queries and keys come out with their channels in the same new order, which leaves their dot products the same.
        parts = [
            graph.op("Sub", graph.op("Mul", first, cos), graph.op("Mul", second, sin)),
            graph.op("Add", graph.op("Mul", second, cos), graph.op("Mul", first, sin)),
        ]
        if rope.dims < head_size:
            parts.append(graph.slice(heads, 3, rope.dims, head_size))
        return graph.op("Concat", *parts, axis=3)
