"""Records attention. Layers may differ in anything, and those that are alike share their scratch and their tiles."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from trtkit.kernels.cpu import elementwise
from trtkit.kernels.cpu.attention import kernel, kv_write, tiling
from trtkit.kernels.cpu.attention.formats import PageFormat
from trtkit.kernels.cpu.attention.kv_memory import reserve_pool, reserve_scratch
from trtkit.kernels.cpu.attention.layout import (
    PARTITION,
    QUERY_ROWS,
    AttentionParams,
    AttentionScratch,
    HeadNorms,
    KeySmoothing,
    PagedKv,
    QkvColumns,
    QueryTiles,
    RopeParams,
)
from trtkit.kernels.cpu.gemm.layout import RowGroups
from trtkit.kernels.cpu.gemm.ops import GemmOps
from trtkit.kernels.cpu.jit.language import Floats
from trtkit.kernels.cpu.jit.program import KernelCall
from trtkit.kernels.cpu.memory import reserve
from trtkit.kernels.cpu.recorder import Recorder, RowBuffer
from trtkit.kernels.cpu.records import Columns, NormParams
from trtkit.model.cache_spec import CacheGroup
from trtkit.model.layers import Rope
from trtkit.model.positions import alibi_slopes, query_scales, rope_table

MAX_SPLIT_TOKENS = 64  # steps up to this size may split their attention by partition
TASKS_PER_THREAD = 8  # fewer than this cannot be spread evenly
LOG2_E = math.log2(math.e)


class AttentionOps:
    def __init__(
        self, recorder: Recorder, gemm: GemmOps, pools: Mapping[CacheGroup, int], formats: Sequence[PageFormat]
    ) -> None:
        self._recorder, self._gemm, self._formats = recorder, gemm, list(formats)
        self._spec = spec = recorder.spec
        self.batches = [recorder.paged_batch() for _ in pools]
        self._batch_of = {
            layer: batch for group, batch in zip(pools, self.batches, strict=True) for layer in group.layers
        }
        self._caches: dict[int, PagedKv] = {}
        for group, blocks in pools.items():
            self._caches |= reserve_pool(formats, group.layers, blocks)
        for layer, attention in spec.attentions.items():
            if (source := attention.kv_source) is not None:
                self._caches[layer], self._batch_of[layer] = self._caches[source], self._batch_of[source]
                self._formats[layer] = formats[source]

        ropes = {attention.rope for attention in spec.attentions.values()}
        self._ropes = {rope: _rope_params(rope, recorder.limits.max_seq_len) for rope in ropes}
        self._query_scales = {rope: _query_scales(rope, recorder.limits.max_seq_len) for rope in ropes}
        head_sizes = {(cache.key_size, cache.value_size) for cache in self._caches.values()}
        self._scratches = {sizes: reserve_scratch(*sizes, recorder.threads) for sizes in head_sizes}
        self._split_states = self._reserve_split_states()
        # A launch fills each of these in every step, before the first layer that reads it.
        self._tiles: dict[tuple[int, int, int], QueryTiles] = {}
        self._rows_by_head: dict[int, RowGroups] = {}

    def attend(self, qkv: RowBuffer, layer: int) -> RowBuffer:
        attention = self._spec.attention(layer)
        result = self._paged_attention(self._write_kv(qkv, layer), layer)
        result.width *= attention.heads
        if attention.output_gate:
            call = KernelCall(
                elementwise.apply_gate,
                target=result.values,
                values=result.columns(),
                gates=qkv.columns(qkv.width - result.width),
                activation=elementwise.SIGMOID,
                width=result.width,
            )
            self._recorder.for_each_token(call)
        return result

    def attend_mla(self, queries: RowBuffer, compressed: RowBuffer, layer: int) -> RowBuffer:
        """In the absorbed form: `key_up` takes queries to the cache's space, and `value_up` brings the result back."""
        recorder, attention, prefix = self._recorder, self._spec.attention(layer), f"layers.{layer}"
        assert attention.mla
        by_head = self._by_head(attention.heads)
        absorbed = recorder.rows(self._caches[layer].key_size, attention.heads)
        query_heads = RowBuffer(queries.values, attention.head_size)
        self._gemm.multiply(query_heads, f"{prefix}.key_up", by_head, result=absorbed)
        key_quant, value_quant = self._formats[layer].key_and_value_quant()
        call = KernelCall(
            kv_write.write_mla,
            absorbed=absorbed.values,
            queries=queries.values,
            compressed=compressed.values,
            heads=attention.heads,
            head_size=attention.head_size,
            norm=recorder.norm_params(f"{prefix}.kv_norm", attention.mla.norm_eps),
            rope=self._ropes[attention.rope],
            cache=self._caches[layer],
            key_quant=key_quant,
            value_quant=value_quant,
            batch=self._batch_of[layer],
            scratch=self._scratch_of(layer),
        )
        recorder.for_each_token(call)
        result = self._gemm.multiply(self._paged_attention(absorbed, layer), f"{prefix}.value_up", by_head)
        result.width *= attention.heads
        return result

    def follow_narrowing(self) -> None:
        """After `Recorder.narrow`. Only layers that read another's cache are left, so no slots are needed."""
        narrow = self._recorder.batch
        self._batch_of = {layer: narrow._replace(block_tables=x.block_tables) for layer, x in self._batch_of.items()}
        self._tiles.clear()

    def _write_kv(self, qkv: RowBuffer, layer: int) -> RowBuffer:
        """Returns the queries, normed and rotated, in a row for each head."""
        recorder, attention, page_format = self._recorder, self._spec.attention(layer), self._formats[layer]
        size, eps = attention.head_size, self._spec.norm_eps
        key_start, value_start = accumulate(heads * size for heads in attention.qkv_heads[:2])
        columns = QkvColumns(qkv.columns(), Columns(None, 0), Columns(None, 0))
        if attention.kv_source is None:
            values = qkv.columns(key_start if attention.keys_as_values else value_start)
            columns = columns._replace(keys=qkv.columns(key_start), values=values)
        norms = HeadNorms(
            query=recorder.norm_params(f"layers.{layer}.query_norm", eps),
            key=recorder.norm_params(f"layers.{layer}.key_norm", eps),
            value=NormParams(np.ones(size, np.float32) if attention.value_norm else None, None, float(eps)),
        )
        if attention.qk_norm and attention.wide_qk_norm:  # over more heads than a task of `write_kv` reads
            wide_queries, wide_keys = self._normed(columns.queries, norms.query), self._normed(columns.keys, norms.key)
            columns = columns._replace(queries=wide_queries.columns(), keys=wide_keys.columns())
            norms = norms._replace(query=norms.query._replace(weight=None))

        queries = recorder.rows(size, attention.heads)
        key_quant, value_quant = page_format.key_and_value_quant()
        call = KernelCall(
            kv_write.write_kv,
            queries=queries.values,
            qkv=columns,
            group=attention.heads // attention.kv_heads,
            norms=norms,
            smoothing=KeySmoothing(page_format.held.key_factors, page_format.held.key_bias),
            rope=self._ropes[attention.rope],
            cache=self._caches[layer],
            key_quant=key_quant,
            value_quant=value_quant,
            batch=self._batch_of[layer],
            scratch=self._scratch_of(layer),
        )
        recorder.for_each_token(call, attention.kv_heads)
        return queries

    def _normed(self, source: Columns, norm: NormParams) -> RowBuffer:
        result = self._recorder.rows(len(norm.weight))
        call = KernelCall(elementwise.norm_columns, normed=result.values, source=source, width=result.width, norm=norm)
        self._recorder.for_each_token(call)
        return result

    def _paged_attention(self, queries: RowBuffer, layer: int) -> RowBuffer:
        """Takes and returns a row for each query head."""
        recorder, attention, page_format = self._recorder, self._spec.attention(layer), self._formats[layer]
        cache, scratch = self._caches[layer], self._scratch_of(layer)
        window = attention.window or recorder.limits.max_seq_len
        tiles = self._query_tiles(attention.heads, attention.heads // cache.heads, window)
        with_keys, with_values = page_format.gemm_modes()
        sinks = recorder.vector(f"layers.{layer}.sinks")
        params = AttentionParams(
            scale=attention.scale * LOG2_E,
            softcap=attention.softcap * LOG2_E,
            alibi_slopes=alibi_slopes(attention) * np.float32(LOG2_E) if attention.alibi else None,
            sinks=None if sinks is None else sinks * np.float32(LOG2_E),
            query_scales=self._query_scales[attention.rope],
            microkernel=with_keys.microkernel,
            unit=with_keys.microkernel.unit,
            query_quant=with_keys.input_quant,
            probability_quant=with_values.input_quant,
        )
        result = recorder.rows(cache.value_size, attention.heads)
        call = KernelCall(
            kernel.attend,
            target=result.values,
            queries=queries.values,
            params=params,
            bias=page_format.rotated_bias(self._ropes[attention.rope]),
            cache=cache,
            tiles=tiles,
            batch=self._batch_of[layer],
            scratch=scratch._replace(
                queries=scratch.queries.view(with_keys.input_dtype),
                probabilities=scratch.probabilities.view(with_values.input_dtype),
            ),
            split_states=self._split_states,
        )
        recorder.program.add(call, tiles.task_count)
        call = KernelCall(
            kernel.merge_splits,
            target=result.values,
            value_size=cache.value_size,
            sinks=params.sinks,
            tiles=tiles,
            split_states=self._split_states,
            state_size=scratch.state_size,
        )
        recorder.program.add(call, tiles.merge_count)
        return result

    def _scratch_of(self, layer: int) -> AttentionScratch:
        return self._scratches[self._caches[layer].key_size, self._caches[layer].value_size]

    def _reserve_split_states(self) -> Floats:
        """Enough for the layer that needs most."""
        partitions = self._recorder.limits.max_seq_len // PARTITION + 1
        sizes = (self._spec.attention(layer).heads * self._scratch_of(layer).state_size for layer in self._caches)
        return reserve(MAX_SPLIT_TOKENS * partitions * max(sizes, default=0))

    def _by_head(self, heads: int) -> RowGroups:
        if heads not in self._rows_by_head:
            groups = self._gemm.reserve_groups(heads)
            self._rows_by_head[heads] = self._gemm.group_rows(groups, self._recorder.batch.token_count, heads)
        return self._rows_by_head[heads]

    def _query_tiles(self, heads: int, group: int, window: int) -> QueryTiles:
        if known := self._tiles.get((heads, group, window)):
            return known
        recorder, program = self._recorder, self._recorder.program
        most_tiles = recorder.limits.max_num_tokens * group // QUERY_ROWS + recorder.limits.max_batch_size + 1
        tiles = self._tiles[heads, group, window] = QueryTiles(
            requests=reserve(most_tiles, np.int32),
            starts=reserve(most_tiles, np.int32),
            splits=program.counter(),
            partitions_per_task=program.counter(),
            task_count=program.counter(),
            merge_count=program.counter(),
            heads=heads,
            group=group,
            window=window,
        )
        call = KernelCall(
            tiling.plan_tiles,
            tiles=tiles,
            batch=recorder.batch,
            enough_tasks=TASKS_PER_THREAD * recorder.threads if recorder.threads > 1 else 0,
            max_split_tokens=MAX_SPLIT_TOKENS,
        )
        recorder.once(call)
        return tiles


def _query_scales(rope: Rope | None, max_seq_len: int) -> Floats:
    return query_scales(rope, max_seq_len) if rope and rope.query_scaling_beta else None


def _rope_params(rope: Rope | None, max_seq_len: int) -> RopeParams:
    return (
        RopeParams(rope_table(rope, max_seq_len), rope.dims, rope.interleaved) if rope else RopeParams(None, 0, False)
    )
