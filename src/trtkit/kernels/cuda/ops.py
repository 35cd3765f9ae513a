"""The decoder's operations for one batch: which kernel does each, and which neighbours are fused into it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trtkit.kernels.cuda import residual as stream
from trtkit.kernels.cuda.attention.kernel import attend
from trtkit.kernels.cuda.attention.kv_write import write_cache
from trtkit.kernels.cuda.gemm.cublas import cublas_gemm, suits_cublas
from trtkit.kernels.cuda.gemm.gemv import gemv
from trtkit.kernels.cuda.gemm.kernel import gemm
from trtkit.kernels.cuda.gemm.matrix import Matrix
from trtkit.kernels.cuda.launch import ceil_div
from trtkit.kernels.cuda.packed_batch import DeviceBatch
from trtkit.kernels.cuda.routing import route
from trtkit.kernels.cuda.state import DeviceState
from trtkit.kernels.declined import DeclinedOps
from trtkit.model.weights import weight_name


@dataclass(frozen=True)
class _PendingNorm:
    """One token's RMS norm, which the GEMV that reads it will compute."""

    residual: torch.Tensor
    norm: str


@dataclass(frozen=True)
class _PendingGemm:
    """A GEMM not yet launched, since for one token it becomes a GEMV that can add itself to the residual."""

    rows: torch.Tensor | _PendingNorm
    matrix: Matrix
    dtype: torch.dtype
    routing_weights: torch.Tensor | None = None


# A tensor is [parts, tokens, width] and stands for the sum of its parts, which the kernel that reads it adds up.
# Split-K leaves a part for each split, and experts leave one for each of a token's choices.
Rows = torch.Tensor | _PendingNorm | _PendingGemm


class CudaOps(DeclinedOps):
    def __init__(self, state: DeviceState, batch: DeviceBatch) -> None:
        self._state, self._batch, self._spec = state, batch, state.spec
        self._weights, self._dtype = state.weights, state.weights.dtype
        self._matrices, self._tensors = state.weights.matrices, state.weights.tensors
        self._one_token = len(batch.tokens) == 1
        if state.most_experts:
            # Zeroed once for all layers. Each row starts at a multiple of 16 bytes, which Triton compiles for.
            self._expert_counts = batch.tokens.new_zeros((state.spec.layers, ceil_div(state.most_experts, 4) * 4))

    def embed(self) -> Rows:
        return stream.embed(
            self._batch.tokens,
            self._state.sampled_tokens,
            self._batch.positions,
            self._tensors["embedding"],
            self._tensors.get("positions"),
            self._spec.embedding_scale,
        )

    def add_norm(self, residual: Rows, updates: Sequence[Rows], norm: str) -> tuple[Rows, Rows]:
        residual = self._run(residual)
        pending = [update for update in updates if isinstance(update, _PendingGemm)]
        is_rms = norm not in self._weights.norm_biases
        if not (self._one_token and is_rms and len(pending) == len(updates)):
            return self._add_norm(residual, updates, norm, self._spec.norm_eps)
        # No kernel of its own: the GEMVs before do the add, and those after do the norm.
        for update in pending:
            residual = self._gemv(
                update.rows,
                update.matrix,
                torch.float32,
                routing_weights=update.routing_weights,
                residual=residual,
                residual_scale=self._spec.residual_scale,
            )
        return residual, _PendingNorm(residual, norm)

    def norm(self, rows: Rows, norm: str, eps: float) -> Rows:
        return self._add_norm(self._run(rows), [], norm, eps)[1]

    def linear(self, rows: Rows, matrix: str) -> Rows:
        # Rounding a router's logits would change which experts are chosen.
        dtype = torch.float32 if self._weights.infos[matrix].role == "router" else self._dtype
        return self._pending_gemm(rows, matrix, dtype)

    def attend(self, qkv: Rows, layer: int) -> Rows:
        query_norm, key_norm = (self._tensors.get(weight_name(kind, layer)) for kind in ("query_norm", "key_norm"))
        queries = self._write_cache(self._run(qkv), None, layer, query_norm, key_norm)
        return self._attention(queries, None, layer).flatten(1)[None]

    def attend_mla(self, queries: Rows, compressed: Rows, layer: int) -> Rows:
        """With the expansions absorbed: queries move into the cache's space, and results move back out of it."""
        key_up, value_up, kv_norm = (
            self._tensors[weight_name(kind, layer)] for kind in ("key_up", "value_up", "kv_norm")
        )
        heads, _, nope_dims = key_up.shape
        queries = _summed(self._run(queries)).to(self._dtype)
        rope_queries = self._write_cache(queries[None], self._run(compressed), layer, None, kv_norm)
        nope_queries = queries.view(len(queries), heads, -1)[..., :nope_dims]
        attended = self._attention(_by_head(nope_queries, key_up), rope_queries, layer)
        return _by_head(attended, value_up).flatten(1)[None]

    def ffn(self, rows: Rows, name: str, gate: Rows | None = None) -> Rows:
        hidden = self._run(self.linear(rows, f"{name}.up"))
        routing_weights = None if gate is None else _summed(self._run(gate)).sigmoid()
        return self._pending_gemm(hidden, f"{name}.down", self._dtype, routing_weights)

    def experts(self, rows: Rows, router_logits: Rows, layer: int) -> Rows:
        experts = self._spec.ffn(layer).experts
        assert experts
        up, down = (self._matrices[weight_name(kind, layer)] for kind in ("experts.up", "experts.down"))
        choice_bias = self._tensors.get(weight_name("router.choice_bias", layer))
        routes = route(self._run(router_logits), choice_bias, experts, self._expert_counts[layer, : experts.count])
        rows = self._operand(rows, up)
        if self._one_token:
            hidden = self._gemv(rows, up, self._dtype, experts=routes.experts)[:, 0]
            return gemv(hidden, down, torch.float32, routing_weights=routes.routing_weights, experts=routes.experts)
        hidden = gemm(self._run(rows)[0], up, self._dtype, routes=routes)
        return gemm(hidden.flatten(0, 1), down, self._dtype, routes.routing_weights, routes)

    def logits(self, rows: Rows) -> Rows:
        """Left to `head`, so that a CUDA graph holds no logits, and serves however many rows are wanted."""
        return rows

    def head(self, rows: Rows, first: int, end: int) -> torch.Tensor:
        """The logits of the batch's `logit_rows[first:end]`, from the result of the forward pass."""
        spec = self._spec
        if first == end:
            return self._batch.tokens.new_empty((0, spec.vocab_size), dtype=torch.float32)
        if not self._one_token:
            rows = self._run(rows).index_select(1, self._batch.logit_rows[first:end])
        logits = _summed(self._run(self._pending_gemm(rows, "head", torch.float32)))
        if spec.logit_scale != 1 or spec.logit_softcap:
            logits *= spec.logit_scale / (spec.logit_softcap or 1)
        if spec.logit_softcap:
            logits.tanh_().mul_(spec.logit_softcap)
        return logits

    def _pending_gemm(
        self, rows: Rows, name: str, dtype: torch.dtype, routing_weights: torch.Tensor | None = None
    ) -> _PendingGemm:
        matrix = self._matrices[name]
        return _PendingGemm(self._operand(rows, matrix), matrix, dtype, routing_weights)

    def _operand(self, rows: Rows, matrix: Matrix) -> torch.Tensor | _PendingNorm:
        """A norm stays pending only where its result need not be quantized."""
        return self._run(rows) if matrix.format.quantizes_activations or isinstance(rows, _PendingGemm) else rows

    def _run(self, rows: Rows) -> torch.Tensor:
        """Launches whatever is pending."""
        if isinstance(rows, torch.Tensor):
            return rows
        if isinstance(rows, _PendingNorm):
            return self._add_norm(rows.residual, [], rows.norm, self._spec.norm_eps)[1]
        if isinstance(rows.rows, _PendingNorm) or rows.rows.shape[1] == 1:
            return self._gemv(rows.rows, rows.matrix, rows.dtype, routing_weights=rows.routing_weights)
        x = rows.rows[0]
        multiply = cublas_gemm if suits_cublas(rows.matrix, len(x)) else gemm
        return multiply(x, rows.matrix, rows.dtype, rows.routing_weights)

    def _gemv(
        self, rows: torch.Tensor | _PendingNorm, matrix: Matrix, dtype: torch.dtype, **options: Any
    ) -> torch.Tensor:
        if isinstance(rows, _PendingNorm):
            options |= {"norm": self._tensors[rows.norm], "norm_eps": self._spec.norm_eps}
            rows = rows.residual
        return gemv(rows[0], matrix, dtype, **options)

    def _add_norm(
        self, residual: torch.Tensor, updates: Sequence[Rows], norm: str, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        weight, bias = self._tensors[norm], self._weights.norm_biases.get(norm)
        parts = [self._run(update) for update in updates]
        return stream.add_norm(residual, parts, self._spec.residual_scale, weight, bias, eps, self._dtype)

    def _write_cache(
        self,
        queries: torch.Tensor,
        compressed: torch.Tensor | None,
        layer: int,
        query_norm: torch.Tensor | None,
        key_norm: torch.Tensor | None,
    ) -> torch.Tensor:
        state, attention = self._state, self._spec.attention(layer)
        return write_cache(
            queries,
            compressed,
            state.pages[layer],
            self._batch.positions,
            self._batch.cache_slots,
            attention,
            angles=state.angles[attention.rope] if attention.rope else None,
            query_norm=query_norm,
            key_norm=key_norm,
            norm_eps=attention.mla.norm_eps if attention.mla else self._spec.norm_eps,
            dtype=self._dtype,
        )

    def _attention(self, queries: torch.Tensor, rope_queries: torch.Tensor | None, layer: int) -> torch.Tensor:
        """In place. Rows of padding keep their queries, so they stay finite and all choose the same experts."""
        state, batch, attention = self._state, self._batch, self._spec.attention(layer)
        plan = batch.plans[state.plan_of_layer[layer]]
        slopes = state.slopes[attention] if attention.alibi else None
        for tiles, merges in ((plan.prefill, None), (plan.decode, plan.merges)):
            if len(tiles):
                attend(queries, rope_queries, state.pages[layer], tiles, merges, batch.block_tables, slopes, attention)
        return queries


def _summed(parts: torch.Tensor) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)


def _by_head(heads: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, in] times each head's own [out, in] matrix."""
    out = heads.new_empty((*heads.shape[:2], matrices.shape[1]))
    torch.bmm(heads.transpose(0, 1), matrices.mT, out=out.transpose(0, 1))
    return out
