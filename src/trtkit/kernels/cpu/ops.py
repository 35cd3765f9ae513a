"""The decoder's operations, which add stages to a program instead of computing."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.cpu.attention.kv_memory import reserve_pool, reserve_workspace
from trtkit.kernels.cpu.jit.routines import Tile
from trtkit.kernels.cpu.jit.threads import Call, Program
from trtkit.kernels.cpu.precision import Precision
from trtkit.kernels.cpu.records import (
    ACTIVATIONS,
    GROUP_ROWS,
    LANES,
    QUERY_ROWS,
    ROW_STRIDE,
    SPAN,
    STRETCH,
    Cache,
    Floats,
    Groups,
    Ints,
    Longs,
    Matrix,
    Norm,
    QueryTiles,
    Rotation,
    Router,
    Smoothing,
    Staged,
    Step,
    Workspace,
    reserve,
    rounded_up,
)
from trtkit.kernels.panels import PANEL
from trtkit.model.cache_spec import CacheGroup
from trtkit.model.formats import to_float32
from trtkit.model.layers import Experts, Rope
from trtkit.model.limits import Limits
from trtkit.model.positions import alibi_slopes, rope_table
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, inventory

SPLIT_TOKENS = 64  # steps up to this size may split their attention by span
TASKS_PER_THREAD = 8  # fewer than this cannot be shared out evenly
LOG2_E = math.log2(math.e)  # attention's softmax works in powers of two
NO_INTS = np.empty(0, np.int32)


class Rows:
    """Memory for a step's values, which later stages reuse once nothing refers to this object."""

    def __init__(self, values: NDArray[np.float32], width: int) -> None:
        self.values, self.width = values, width


class CpuOps:
    """Implements `Ops`. The last stage that it adds writes the logits to the address in its first argument."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Weight],
        limits: Limits,
        pools: Mapping[CacheGroup, int],
        threads: int,
        precision: Precision,
    ) -> None:
        self.spec, self.weights, self.limits, self.threads = spec, weights, limits, threads
        self.shapes = {name: info.shape for name, info in inventory(spec).items()}
        self.program = program = Program()
        self.capacity = tokens = limits.max_num_tokens
        sizes = [tokens] * 3 + [limits.max_batch_size + 1, limits.max_batch_size * limits.blocks_per_request, tokens]
        self.step = Step(*(reserve(size, np.int32) for size in sizes), *(program.counter() for _ in range(4)))
        self.steps = [
            self.step._replace(cache_slots=reserve(tokens, np.int32), block_tables=reserve(sizes[4], np.int32))
            for _ in pools
        ]
        self.router_logits: Rows | None = None  # of the last expert layer; held, so that its memory is not reused

        self._spare: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)
        self._tiles_by_window: dict[int, QueryTiles] = {}
        ropes = {spec.rope_of(layer) for layer in range(spec.layers)}
        self._rotations = {rope: _rotation(rope, limits.max_seq_len) for rope in ropes}
        self._sums = reserve(threads * 2 * GROUP_ROWS * PANEL)
        self._zeros = reserve(GROUP_ROWS * PANEL)
        self._precision = precision
        self._steps = {layer: step for group, step in zip(pools, self.steps, strict=True) for layer in group.layers}
        self._caches: dict[int, Cache] = {}
        for group, blocks in pools.items():
            self._caches |= reserve_pool(precision.caches, group.layers, blocks)
        self._slopes = alibi_slopes(spec.attention(0)) * np.float32(LOG2_E) if spec.positions == "alibi" else None
        self._by_token = self._sort(self._groups(), self.step.token_count)

    def embed(self) -> Rows:
        result = self._rows(self.spec.hidden_size)
        for name, scale in ("embedding", self.spec.embedding_scale), ("positions", 1):
            if name in self.shapes:
                self._each_token(
                    "elementwise.embed", target=result.values, table=self.weights[name].values, step=self.step,
                    by_position=name == "positions", scale=float(scale), width=result.width,
                )  # fmt: skip
        return result

    def add_norm(self, residual: Rows, updates: Sequence[Rows], norm: str) -> tuple[Rows, Rows]:
        return self._add_norm(residual, updates, self._norm(norm, self.spec.norm_eps))

    def norm(self, rows: Rows, norm: str, eps: float) -> Rows:
        return self._add_norm(rows, [], self._norm(norm, eps))[1]

    def linear(self, rows: Rows, matrix: str) -> Rows:
        return self._product(rows, matrix, self._by_token)

    def attend(self, qkv: Rows, layer: int) -> Rows:
        spec = self.spec
        queries, held = self._rows(spec.head_size, spec.heads), self._precision.caches[layer].held
        call = Call(
            "attention.kv_write.cache_heads", queries=queries.values, qkv=qkv.values, group=spec.heads // spec.kv_heads,
            query_norm=self._norm(f"layers.{layer}.query_norm", spec.norm_eps),
            key_norm=self._norm(f"layers.{layer}.key_norm", spec.norm_eps),
            smoothing=Smoothing(held.key_factors, held.key_bias), rotation=self._rotations[spec.rope_of(layer)],
            **self._caching(layer),
        )  # fmt: skip
        self.program.add(call, self.step.token_count, spec.kv_heads)
        result = self._attention(queries, layer)
        result.width *= spec.heads
        return result

    def attend_mla(self, queries: Rows, compressed: Rows, layer: int) -> Rows:
        spec, prefix = self.spec, f"layers.{layer}"
        assert spec.mla
        by_head = self._by_head
        absorbed = self._rows(self._caches[layer].key_dims, spec.heads)
        self._product(Rows(queries.values, spec.head_size), f"{prefix}.key_up", by_head, result=absorbed)
        self._each_token(
            "attention.kv_write.cache_mla", absorbed=absorbed.values, queries=queries.values,
            compressed=compressed.values,
            heads=spec.heads, head_size=spec.head_size, norm=self._norm(f"{prefix}.kv_norm", spec.mla.norm_eps),
            rotation=self._rotations[spec.rope_of(layer)], **self._caching(layer),
        )  # fmt: skip
        result = self._product(self._attention(absorbed, layer), f"{prefix}.value_up", by_head)
        result.width *= spec.heads
        return result

    def ffn(self, rows: Rows, name: str, gate: Rows | None = None) -> Rows:
        result = self._ffn(rows, name, self._by_token)
        return self._mix(result, gate, gated=True) if gate else result

    def experts(self, rows: Rows, router_logits: Rows, layer: int) -> Rows:
        experts = self.spec.experts
        assert experts
        self.router_logits = router_logits
        router = Router(
            self._vector(f"layers.{layer}.router.choice_bias"), experts.count, experts.top_k, experts.groups,
            experts.top_groups, experts.scoring == "sigmoid", experts.normalize, float(experts.scale),
            _routing_floats(experts),
        )  # fmt: skip
        groups, scratch = self._expert_memory
        shares, choices = self._rows(experts.top_k), self._rows(experts.top_k)
        self._each_token(
            "routing.route", choices=choices.values.view(np.int32), shares=shares.values, logits=router_logits.values,
            router=router, scratch=scratch,
        )  # fmt: skip
        self._sort(groups, self.step.token_count, experts.count, choices.values.view(np.int32))
        return self._mix(self._ffn(rows, f"layers.{layer}.experts", groups, copies=experts.top_k), shares)

    def logits(self, rows: Rows) -> Rows:
        spec = self.spec
        return self._product(
            rows, "head", self._sort(self._groups(), self.step.logit_count), picks=self.step.logit_rows,
            result=Rows(np.empty(0, np.float32), spec.vocab_size), factor=spec.logit_scale, cap=spec.logit_softcap,
        )  # fmt: skip

    def _rows(self, width: int, each: int = 1) -> Rows:
        """Room for `each` rows a token."""
        spare = self._spare[width * each]
        rows = Rows(spare.pop() if spare else reserve(self.capacity * width * each), width)
        weakref.finalize(rows, spare.append, rows.values)
        return rows

    def _each_token(self, kernel: str, **arguments: Any) -> None:
        self.program.add(Call(kernel, **arguments), self.step.token_count)

    def _vector(self, name: str) -> NDArray[np.float32] | None:
        return to_float32(self.weights[name].values) if name in self.shapes else None

    def _norm(self, name: str, eps: float) -> Norm:
        return Norm(self._vector(name), self._vector(f"{name}.bias"), float(eps))

    def _add_norm(self, residual: Rows, updates: Sequence[Rows], norm: Norm) -> tuple[Rows, Rows]:
        total, normed = self._rows(residual.width) if updates else residual, self._rows(residual.width)
        first, second, third = [update.values for update in updates] + [None] * (3 - len(updates))
        self._each_token(
            "elementwise.add_norm", normed=normed.values, total=total.values, residual=residual.values, first=first,
            second=second, third=third, scale=float(self.spec.residual_scale), width=residual.width, norm=norm,
        )  # fmt: skip
        return total, normed

    def _mix(self, rows: Rows, shares: Rows, gated: bool = False) -> Rows:
        result = self._rows(rows.width)
        self._each_token(
            "elementwise.mix", target=result.values, source=rows.values, shares=shares.values, count=shares.width,
            gated=gated, width=rows.width,
        )  # fmt: skip
        return result

    def _groups(self, each: int = 1) -> Groups:
        order, owners, starts, matrices = (reserve(self.capacity * each + 1, np.int32) for _ in range(4))
        return Groups(order, owners, starts, matrices, self.program.counter(), self.program.counter(), each)

    def _sort(self, groups: Groups, tokens: Longs, kinds: int = 1, choices: Ints = NO_INTS) -> Groups:
        places = np.zeros(kinds, np.int32)
        call = Call("gemm.kernel.group_rows", groups=groups, choices=choices, kinds=kinds, places=places, tokens=tokens)
        self.program.add(call, self.program.once)
        return groups

    @cached_property
    def _by_head(self) -> Groups:
        return self._sort(self._groups(self.spec.heads), self.step.token_count, self.spec.heads)

    @cached_property
    def _workspace(self) -> Workspace:
        return reserve_workspace(self._caches[0], self.threads)

    @cached_property
    def _partials(self) -> Floats:
        spans = self.limits.max_seq_len // SPAN + 1
        return reserve(SPLIT_TOKENS * self.spec.heads * spans * self._workspace.state_size)

    @cached_property
    def _expert_memory(self) -> tuple[Groups, Floats]:
        assert self.spec.experts
        return self._groups(self.spec.experts.top_k), reserve(self.threads * _routing_floats(self.spec.experts))

    def _ffn(self, rows: Rows, name: str, groups: Groups, copies: int = 1) -> Rows:
        first, up = (f"{name}.gate", f"{name}.up") if self.spec.gated else (f"{name}.up", None)
        hidden = self._product(rows, first, groups, copies=copies, activation=self.spec.activation, up=up)
        return self._product(hidden, f"{name}.down", groups)

    def _matrix(self, name: str, tile: Tile, factor: float) -> Matrix:
        weight, (*stack, outputs, inputs) = self.weights[name], self.shapes[name]
        values, scales, rounders = weight.values, weight.scales, None
        if tile.needs_rounders:
            panels = math.prod(values.shape[:-3])
            rounders, scales = np.empty(panels * PANEL, np.float32), np.empty((*stack, outputs), np.float32)
            call = Call(
                "gemm.quantize.survey",
                rounders=rounders,
                scales=scales,
                weights=values,
                outputs=outputs,
                pairs=-(-inputs // 2),
            )
            self.program.add(call, self.program.at_start, panels)
        bias = self._vector(f"{name}.bias")
        return Matrix(values.view(np.uint8), scales, float(factor * tile.unit), bias, values.itemsize, tile, rounders)

    def _product(
        self,
        rows: Rows,
        name: str,
        groups: Groups,
        *,
        result: Rows | None = None,
        picks: Ints = NO_INTS,
        copies: int = 1,
        factor: float = 1,
        activation: str = "none",
        up: str | None = None,
        cap: float = 0,
    ) -> Rows:
        """Adds `stage_row` and `multiply`, which explain the options."""
        outputs, inputs = self.shapes[name][-2:]
        arithmetic = self._precision.products[name]
        memory = self._rows(-(-inputs // STRETCH) * ROW_STRIDE, groups.each)
        staged = Staged(memory.values.view(arithmetic.input_dtype), inputs)
        call = Call(
            "gemm.kernel.stage_row", staged=staged, coding=arithmetic.coding, groups=groups, source=rows.values,
            stride=rows.width, picks=picks, copies=copies,
        )  # fmt: skip
        self.program.add(call, groups.row_count)

        result = result or self._rows(outputs, groups.each)
        matrix = self._matrix(name, arithmetic.tile, factor)
        second = (
            self._matrix(up, replace(arithmetic.tile, dtype=self.weights[up].values.dtype.name), factor)
            if up
            else matrix
        )
        call = Call(
            "gemm.kernel.multiply", target=result.values, stride=result.width, outputs=outputs, groups=groups,
            staged=staged, matrix=matrix, activation=ACTIVATIONS.index(activation), up=second, gated=bool(up),
            cap=float(cap), scratch=self._sums, zeros=self._zeros,
        )  # fmt: skip
        self.program.add(call, groups.group_count, -(-outputs // PANEL))
        return result

    def _step_of(self, layer: int) -> Step:
        return self._steps[layer]

    def _caching(self, layer: int) -> dict[str, Any]:
        """The arguments with which a kernel writes to a layer's cache."""
        keys, values = self._precision.caches[layer].codings()
        return {
            "cache": self._caches[layer], "key_coding": keys, "value_coding": values, "step": self._step_of(layer),
            "workspace": self._workspace,
        }  # fmt: skip

    def _query_tiles(self, window: int) -> QueryTiles:
        if window not in self._tiles_by_window:
            group, counter = self.spec.heads // self._caches[0].heads, self.program.counter
            most = self.capacity * group // QUERY_ROWS + self.limits.max_batch_size + 1
            self._tiles_by_window[window] = tiles = QueryTiles(
                requests=reserve(most, np.int32), starts=reserve(most, np.int32), splits=counter(),
                reach=counter(), task_count=counter(), merge_count=counter(), heads=self.spec.heads, group=group,
                window=window,
            )  # fmt: skip
            enough = TASKS_PER_THREAD * self.threads if self.threads > 1 else 0
            call = Call(
                "attention.kernel.plan", tiles=tiles, step=self.step, enough_tasks=enough, split_tokens=SPLIT_TOKENS
            )
            self.program.add(call, self.program.once)
        return self._tiles_by_window[window]

    def _attention(self, queries: Rows, layer: int) -> Rows:
        spec, cache = self.spec, self._caches[layer]
        tiles = self._query_tiles(spec.window(layer) or self.limits.max_seq_len)
        cache_format = self._precision.caches[layer]
        scoring, weighing = cache_format.arithmetic()
        result, tile = self._rows(cache.value_dims, spec.heads), scoring.tile
        staged = {name: getattr(self._workspace, name).view(scoring.input_dtype) for name in ("queries", "shares")}
        bias = cache_format.turning_bias(self._rotations[spec.rope_of(layer)])
        call = Call(
            "attention.kernel.attend", target=result.values, queries=queries.values,
            scale=spec.attention_scale * LOG2_E,
            cap=spec.attention_softcap * LOG2_E, slopes=self._slopes, bias=bias, cache=cache, tile_code=tile,
            unit=tile.unit, query_coding=scoring.coding, share_coding=weighing.coding, tiles=tiles,
            step=self._step_of(layer), workspace=self._workspace._replace(**staged), partials=self._partials,
        )  # fmt: skip
        self.program.add(call, tiles.task_count)
        call = Call(
            "attention.kernel.merge", target=result.values, dims=cache.value_dims, tiles=tiles,
            workspace=self._workspace,
            partials=self._partials,
        )  # fmt: skip
        self.program.add(call, tiles.merge_count)
        return result


def _rotation(rope: Rope | None, max_seq_len: int) -> Rotation:
    return Rotation(rope_table(rope, max_seq_len), rope.dims, rope.interleaved) if rope else Rotation(None, 0, False)


def _routing_floats(experts: Experts) -> int:
    """A thread's scratch: scores, ranks and the groups' ranks."""
    return rounded_up(3 * experts.count, LANES)
