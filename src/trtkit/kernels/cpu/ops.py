"""The decoder's operations, which record kernel launches instead of computing."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from trtkit.kernels.cpu import elementwise, routing
from trtkit.kernels.cpu.attention.ops import AttentionOps
from trtkit.kernels.cpu.gemm.layout import RowGroups
from trtkit.kernels.cpu.gemm.ops import Addends, GemmOps
from trtkit.kernels.cpu.jit.language import LANES, Floats
from trtkit.kernels.cpu.jit.program import KernelCall, LateArray
from trtkit.kernels.cpu.logit_rows import gather_rows
from trtkit.kernels.cpu.memory import reserve, rounded_up
from trtkit.kernels.cpu.precision import Precision
from trtkit.kernels.cpu.recorder import Recorder, RowBuffer
from trtkit.kernels.cpu.records import Columns
from trtkit.model.cache_spec import CacheGroup
from trtkit.model.layers import Experts

if TYPE_CHECKING:
    from trtkit.kernels.cpu.recurrent.ops import RecurrentOps


class CpuOps:
    """Implements `Ops`. `pools` has the number of KV blocks of each cache group."""

    def __init__(
        self,
        recorder: Recorder,
        pools: Mapping[CacheGroup, int],
        precision: Precision,
        recurrent: RecurrentOps | None = None,
        addends: Addends | None = None,
    ) -> None:
        self._recorder, self._spec, self._recurrent = recorder, recorder.spec, recurrent
        self._gemm = GemmOps(recorder, precision.gemms, addends)
        self._attention = AttentionOps(recorder, self._gemm, pools, precision.caches)
        self._by_token = self._gemm.group_rows(self._gemm.reserve_groups(), recorder.batch.token_count)
        self._routing_memory: dict[Experts, tuple[RowGroups, Floats]] = {}

        self._is_narrow = False

        self.batches = self._attention.batches  # for each cache group
        self.logits_target = LateArray()
        self.router_logits: RowBuffer | None = None  # of the last expert layer; held, so that its memory is not reused
        self.router_logits_are_narrow = False  # they have a row for each row of logits, rather than for each token

    def embed(self) -> RowBuffer:
        result = self._look_up("embedding", self._spec.embedding_scale)
        if self._spec.embedding_size:
            result = self.linear(result, "project_in")
        return self._look_up("positions", onto=result) if self._spec.positions == "learned" else result

    def add_norm(self, residual: RowBuffer, updates: Sequence[RowBuffer], norm: str) -> tuple[RowBuffer, RowBuffer]:
        return self._add_norm(residual, updates, norm, self._spec.norm_eps)

    def add(
        self, rows: RowBuffer, updates: Sequence[RowBuffer], scale: float = 1.0, scalar: str | None = None
    ) -> RowBuffer:
        factor = self._recorder.vector(scalar) if scalar else None
        return self._add(rows, _updates(updates, scale), 1.0 if factor is None else factor.item())

    def norm(self, rows: RowBuffer, norm: str, eps: float) -> RowBuffer:
        return self._add_norm(rows, [], norm, eps)[1]

    def linear(self, rows: RowBuffer, matrix: str) -> RowBuffer:
        return self._gemm.multiply(rows, matrix, self._by_token)

    def attend(self, qkv: RowBuffer, layer: int) -> RowBuffer:
        return self._attention.attend(qkv, layer)

    def attend_mla(self, queries: RowBuffer, compressed: RowBuffer, layer: int) -> RowBuffer:
        return self._attention.attend_mla(queries, compressed, layer)

    def delta_net(self, qkvz: RowBuffer, ba: RowBuffer, layer: int) -> RowBuffer:
        assert self._recurrent
        return self._recurrent.delta_net(qkvz, ba, layer)

    def mamba(self, projected: RowBuffer, layer: int) -> RowBuffer:
        assert self._recurrent
        return self._recurrent.mamba(projected, layer)

    def layer_embeddings(self, projected: RowBuffer) -> RowBuffer:
        recorder, spec, size = self._recorder, self._spec, self._spec.layer_embedding_size
        normed = recorder.rows(projected.width)
        call = KernelCall(
            elementwise.norm_columns,
            normed=normed.values,
            source=Columns(projected.values, size),
            width=size,
            # An RMS norm feels its input's scale only through epsilon.
            norm=recorder.norm_params("layer_embedding_norm", spec.norm_eps * spec.hidden_size),
        )
        recorder.for_each_token(call, spec.layers)
        looked_up = self._look_up("layer_embedding", math.sqrt(size))
        return self._add(normed, _updates([looked_up], 1), math.sqrt(0.5))

    def gate_embedding(self, gate: RowBuffer, embeddings: RowBuffer, layer: int) -> RowBuffer:
        result = self._recorder.rows(gate.width)
        call = KernelCall(
            elementwise.apply_gate,
            target=result.values,
            values=embeddings.columns(layer * gate.width),
            gates=gate.columns(),
            activation=elementwise.ACTIVATIONS[self._spec.activation],
            width=gate.width,
        )
        self._recorder.for_each_token(call)
        return result

    def ffn(self, rows: RowBuffer, name: str, gate: RowBuffer | None = None) -> RowBuffer:
        result = self._ffn(rows, name, self._by_token)
        return self._weighted_sum(result, gate, by_sigmoid=True) if gate else result

    def experts(self, rows: RowBuffer, router_logits: RowBuffer, layer: int) -> RowBuffer:
        recorder, experts = self._recorder, self._spec.ffn(layer).experts
        assert experts
        self.router_logits, self.router_logits_are_narrow = router_logits, self._is_narrow
        router = routing.RouterParams(
            choice_bias=recorder.vector(f"layers.{layer}.router.choice_bias"),
            expert_scales=recorder.vector(f"layers.{layer}.router.expert_scales"),
            experts=experts.count,
            top_k=experts.top_k,
            groups=experts.groups,
            top_groups=experts.top_groups,
            by_sigmoid=experts.scoring == "sigmoid",
            normalize=experts.normalize,
            logit_scale=float(experts.logit_scale),
            scale=float(experts.scale),
            scratch_stride=rounded_up(3 * experts.count, LANES),
        )
        if experts not in self._routing_memory:
            scratch = reserve(recorder.threads * router.scratch_stride)
            self._routing_memory[experts] = self._gemm.reserve_groups(experts.top_k), scratch
        by_expert, scratch = self._routing_memory[experts]

        routing_weights, choices = recorder.rows(experts.top_k), recorder.rows(experts.top_k)
        expert_ids = choices.values.view(np.int32)
        call = KernelCall(
            routing.route,
            expert_ids=expert_ids,
            routing_weights=routing_weights.values,
            logits=router_logits.values,
            router=router,
            scratch=scratch,
        )
        recorder.for_each_token(call)
        self._gemm.group_rows(by_expert, recorder.batch.token_count, experts.count, expert_ids)
        outputs = self._ffn(rows, f"layers.{layer}.experts", by_expert, copies=experts.top_k)
        return self._weighted_sum(outputs, routing_weights)

    def keep_logit_rows(self, values: Sequence[RowBuffer]) -> Sequence[RowBuffer]:
        recorder, picks = self._recorder, self._recorder.batch.logit_rows
        recorder.narrow()
        self._attention.follow_narrowing()
        self._by_token = self._gemm.group_rows(self._gemm.reserve_groups(), recorder.batch.token_count)
        self._is_narrow = True
        kept = [recorder.rows(rows.width) for rows in values]
        for target, source in zip(kept, values, strict=True):
            call = KernelCall(gather_rows, target=target.values, source=source.values, picks=picks, width=source.width)
            recorder.for_each_token(call)
        return kept

    def logits(self, rows: RowBuffer) -> RowBuffer:
        spec, batch = self._spec, self._recorder.batch
        return self._gemm.multiply(
            rows,
            "head",
            self._gemm.group_rows(self._gemm.reserve_groups(), batch.logit_count),
            picks=batch.logit_rows,
            result=RowBuffer(self.logits_target, spec.vocab_size),
            factor=spec.logit_scale,
            softcap=spec.logit_softcap,
        )

    def _look_up(self, table: str, scale: float = 1, onto: RowBuffer | None = None) -> RowBuffer:
        """Each token's row of a table, or else its position's, added to `onto` in place."""
        recorder = self._recorder
        result = onto or recorder.rows(recorder.inventory[table].shape[1])
        call = KernelCall(
            elementwise.embed,
            target=result.values,
            table=recorder.weights[table].values,
            batch=recorder.batch,
            by_position=onto is not None,
            scale=float(scale),
            width=result.width,
        )
        recorder.for_each_token(call)
        return result

    def _add(self, rows: RowBuffer, updates: elementwise.Updates, factor: float) -> RowBuffer:
        total = self._recorder.rows(rows.width)
        call = KernelCall(
            elementwise.add, total=total.values, residual=rows.values, updates=updates, factor=factor, width=rows.width
        )
        self._recorder.for_each_token(call)
        return total

    def _add_norm(
        self, residual: RowBuffer, updates: Sequence[RowBuffer], norm: str, eps: float
    ) -> tuple[RowBuffer, RowBuffer]:
        recorder = self._recorder
        total = recorder.rows(residual.width) if updates else residual
        normed = recorder.rows(residual.width)
        call = KernelCall(
            elementwise.add_norm,
            normed=normed.values,
            total=total.values,
            residual=residual.values,
            updates=_updates(updates, self._spec.residual_scale),
            width=residual.width,
            norm=recorder.norm_params(norm, eps),
        )
        recorder.for_each_token(call)
        return total, normed

    def _ffn(self, rows: RowBuffer, name: str, groups: RowGroups, copies: int = 1) -> RowBuffer:
        layer = self._recorder.inventory[f"{name}.up"].layer
        assert layer is not None
        ffn = self._spec.ffn(layer)
        activated, up = (f"{name}.gate", f"{name}.up") if ffn.gated else (f"{name}.up", None)
        hidden = self._gemm.multiply(rows, activated, groups, copies=copies, activation=ffn.activation, up=up)
        return self._gemm.multiply(hidden, f"{name}.down", groups)

    def _weighted_sum(self, rows: RowBuffer, weights: RowBuffer, by_sigmoid: bool = False) -> RowBuffer:
        result = self._recorder.rows(rows.width)
        call = KernelCall(
            elementwise.weighted_sum,
            target=result.values,
            source=rows.values,
            weights=weights.values,
            count=weights.width,
            by_sigmoid=by_sigmoid,
            width=rows.width,
        )
        self._recorder.for_each_token(call)
        return result


def _updates(updates: Sequence[RowBuffer], scale: float) -> elementwise.Updates:
    first, second, third = [update.values for update in updates] + [None] * (3 - len(updates))
    return elementwise.Updates(first, second, third, float(scale))
