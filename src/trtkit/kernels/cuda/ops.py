"""The decoder's operations for one batch: which kernel does each, and which neighbours it takes in."""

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
from trtkit.kernels.cuda.packed_batch import DeviceBatch
from trtkit.kernels.cuda.routing import route
from trtkit.kernels.cuda.state import DeviceState


@dataclass(frozen=True)
class _PendingNorm:
    """One token's RMS norm, which the product that reads it will compute."""

    residual: torch.Tensor
    norm: str


@dataclass(frozen=True)
class _PendingGemm:
    """A product not yet launched, since for one token it can add itself to the residual."""

    rows: torch.Tensor | _PendingNorm
    matrix: Matrix
    dtype: torch.dtype
    routing_weights: torch.Tensor | None = None


# A tensor is [parts, tokens, width] and stands for the sum of its parts, which the kernel that reads it adds up.
Rows = torch.Tensor | _PendingNorm | _PendingGemm


class CudaOps:
    def __init__(self, state: DeviceState, batch: DeviceBatch) -> None:
        self._state, self._batch, self._spec = state, batch, state.spec
        self._matrices, self._tensors, self._dtype = state.weights.matrices, state.weights.tensors, state.weights.dtype
        self._single = len(batch.tokens) == 1
        if experts := state.spec.experts:
            self._expert_counts = batch.tokens.new_zeros((state.spec.layers, -(-experts.count // 4) * 4))

    def embed(self) -> Rows:
        batch, tensors = self._batch, self._tensors
        return stream.embed(
            batch.tokens, self._state.drawn, batch.positions, tensors["embedding"], tensors.get("positions"),
            self._spec.embedding_scale,
        )  # fmt: skip

    def add_norm(self, residual: Rows, updates: Sequence[Rows], norm: str) -> tuple[Rows, Rows]:
        residual = self._run(residual)
        if self._single and self._spec.norm == "rms" and all(isinstance(update, _PendingGemm) for update in updates):
            for update in updates:
                assert isinstance(update, _PendingGemm)
                residual = self._gemv(
                    update.rows, update.matrix, torch.float32,
                    routing_weights=update.routing_weights, residual=residual, residual_scale=self._spec.residual_scale,
                )  # fmt: skip
            return residual, _PendingNorm(residual, norm)
        return self._add_norm(residual, updates, norm, self._spec.norm_eps)

    def norm(self, rows: Rows, norm: str, eps: float) -> Rows:
        return self._add_norm(self._run(rows), [], norm, eps)[1]

    def linear(self, rows: Rows, matrix: str) -> Rows:
        dtype = torch.float32 if matrix.endswith((".router", ".shared_gate")) else self._dtype
        return self._pending_gemm(rows, matrix, dtype)

    def attend(self, qkv: Rows, layer: int) -> Rows:
        norms = (self._tensors.get(f"layers.{layer}.{part}_norm") for part in ("query", "key"))
        queries = self._write_cache(self._run(qkv), None, layer, *norms)
        return self._attention(queries, None, layer).flatten(1)[None]

    def attend_mla(self, queries: Rows, compressed: Rows, layer: int) -> Rows:
        key_up, value_up, kv_norm = (
            self._tensors[f"layers.{layer}.{name}"] for name in ("key_up", "value_up", "kv_norm")
        )
        queries = _summed(self._run(queries)).to(self._dtype)
        rotated = self._write_cache(queries[None], self._run(compressed), layer, None, kv_norm)
        plain = queries.view(len(queries), self._spec.heads, -1)[..., : key_up.shape[2]]
        attended = self._attention(_by_head(plain, key_up), rotated, layer)
        return _by_head(attended, value_up).flatten(1)[None]

    def ffn(self, rows: Rows, name: str, gate: Rows | None = None) -> Rows:
        hidden = self._run(self.linear(rows, f"{name}.up"))
        routing_weights = None if gate is None else _summed(self._run(gate)).sigmoid()
        return self._pending_gemm(hidden, f"{name}.down", self._dtype, routing_weights)

    def experts(self, rows: Rows, router_logits: Rows, layer: int) -> Rows:
        prefix, experts = f"layers.{layer}", self._spec.experts
        assert experts
        up, down = self._matrices[f"{prefix}.experts.up"], self._matrices[f"{prefix}.experts.down"]
        choice_bias = self._tensors.get(f"{prefix}.router.choice_bias")
        routes = route(self._run(router_logits), choice_bias, experts, self._expert_counts[layer, : experts.count])
        rows = self._operand(rows, up)
        if self._single:
            hidden = self._gemv(rows, up, self._dtype, experts=routes.experts)
            return gemv(
                hidden[:, 0], down, torch.float32, routing_weights=routes.routing_weights, experts=routes.experts
            )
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
        if not self._single:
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
        return _PendingGemm(self._operand(rows, self._matrices[name]), self._matrices[name], dtype, routing_weights)

    def _operand(self, rows: Rows, matrix: Matrix) -> torch.Tensor | _PendingNorm:
        """A norm is put off only where its result need not be rounded to FP8."""
        return self._run(rows) if matrix.input_scale or isinstance(rows, _PendingGemm) else rows

    def _run(self, rows: Rows) -> torch.Tensor:
        if isinstance(rows, torch.Tensor):
            return rows
        if isinstance(rows, _PendingNorm):
            return self._add_norm(rows.residual, [], rows.norm, self._spec.norm_eps)[1]
        if isinstance(rows.rows, _PendingNorm) or rows.rows.shape[1] == 1:
            return self._gemv(rows.rows, rows.matrix, rows.dtype, routing_weights=rows.routing_weights)
        x = rows.rows[0]
        product = cublas_gemm if suits_cublas(rows.matrix, len(x)) else gemm
        return product(x, rows.matrix, rows.dtype, rows.routing_weights)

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
        weight, bias = self._tensors[norm], self._tensors.get(f"{norm}.bias")
        parts = [self._run(update) for update in updates]
        return stream.add_norm(residual, parts, self._spec.residual_scale, weight, bias, eps, self._dtype)

    def _write_cache(
        self, queries: torch.Tensor, compressed: torch.Tensor | None, layer: int,
        query_norm: torch.Tensor | None, key_norm: torch.Tensor | None,
    ) -> torch.Tensor:  # fmt: skip
        state, batch, rope = self._state, self._batch, self._spec.rope_of(layer)
        return write_cache(
            queries, compressed, state.pages[layer], batch.positions, batch.cache_slots,
            self._spec, rope, state.angles[rope] if rope else None, query_norm, key_norm, self._dtype,
        )  # fmt: skip

    def _attention(self, queries: torch.Tensor, rotated: torch.Tensor | None, layer: int) -> torch.Tensor:
        """In place, which leaves the rows of padding finite, and alike so that they all choose the same experts."""
        state, batch = self._state, self._batch
        for tiles, merges in ((batch.prefill_tiles, None), (batch.decode_tiles, batch.merges)):
            if len(tiles):
                attend(
                    queries, rotated, state.pages[layer], tiles, merges, batch.block_tables, state.slopes,
                    self._spec, self._spec.window(layer),
                )  # fmt: skip
        return queries


def _summed(parts: torch.Tensor) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)


def _by_head(heads: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, in] times each head's own [out, in] matrix."""
    out = heads.new_empty((*heads.shape[:2], matrices.shape[1]))
    torch.bmm(heads.transpose(0, 1), matrices.mT, out=out.transpose(0, 1))
    return out
