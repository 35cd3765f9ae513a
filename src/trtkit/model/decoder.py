"""The forward pass of every family, written once against the operations that a backend supplies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar

from trtkit.errors import TrtkitError
from trtkit.model.spec import ModelSpec

Rows = TypeVar("Rows")


class Ops(Protocol[Rows]):
    """A backend's operations on one batch, which it lays out as it likes.

    `Rows` stands for a value with a row for each token. It may be an array, a node of a graph, or work put off so that
    the next operation can fuse it. No operation changes its arguments. Weights go by their names in
    `trtkit.model.weights.inventory`, and a weight's `.bias` is applied wherever the inventory has one.
    """

    def embed(self) -> Rows:
        """Token embeddings times `embedding_scale`, plus learned positions."""

    def add_norm(self, residual: Rows, updates: Sequence[Rows], norm: str) -> tuple[Rows, Rows]:
        """`residual + residual_scale * sum(updates)`, and its norm. There are at most three updates."""

    def norm(self, rows: Rows, norm: str, eps: float) -> Rows: ...

    def linear(self, rows: Rows, matrix: str) -> Rows: ...

    def attend(self, qkv: Rows, layer: int) -> Rows:
        """Query and key norms, RoPE, the write to the KV cache, and causal attention over the cache."""

    def attend_mla(self, queries: Rows, compressed: Rows, layer: int) -> Rows:
        """The same for latent attention: `kv_norm`, RoPE, the write, `key_up`, attention and `value_up`."""

    def ffn(self, rows: Rows, name: str, gate: Rows | None = None) -> Rows:
        """The whole FFN, times the sigmoid of `gate`'s one column."""

    def experts(self, rows: Rows, router_logits: Rows, layer: int) -> Rows:
        """The weighted sum of each token's routed experts."""

    def logits(self, rows: Rows) -> Rows:
        """The head, `logit_scale` and `logit_softcap`, for the rows whose logits the batch asks for."""


def forward(spec: ModelSpec, ops: Ops[Rows]) -> Rows:
    residual = ops.embed()
    updates: list[Rows] = []
    for layer, own in enumerate(spec.layer_specs):
        prefix = f"layers.{layer}"
        residual, normed = ops.add_norm(residual, updates, f"{prefix}.attention_norm")
        attended = _attention(spec, ops, normed, layer)
        match own.block:
            case "sequential":
                residual, normed = ops.add_norm(residual, [attended], f"{prefix}.ffn_norm")
                updates = _feed_forward(spec, ops, normed, layer)
            case "sandwich":
                attended = ops.norm(attended, f"{prefix}.attention_post_norm", spec.norm_eps)
                residual, normed = ops.add_norm(residual, [attended], f"{prefix}.ffn_norm")
                update, *shared = _feed_forward(spec, ops, normed, layer)
                if shared:
                    raise TrtkitError("trtkit's decoder has no norm after the sum of routed and shared experts.")
                updates = [ops.norm(update, f"{prefix}.ffn_post_norm", spec.norm_eps)]
            case "parallel":
                updates = [attended, *_feed_forward(spec, ops, normed, layer)]
            case "parallel_two_norms":
                normed = ops.norm(residual, f"{prefix}.ffn_norm", spec.norm_eps)
                updates = [attended, *_feed_forward(spec, ops, normed, layer)]
    _, normed = ops.add_norm(residual, updates, "final_norm")
    return ops.logits(normed)


def _attention(spec: ModelSpec, ops: Ops[Rows], normed: Rows, layer: int) -> Rows:
    prefix = f"layers.{layer}"
    if mla := spec.attention(layer).mla:
        source = normed
        if mla.q_lora_rank:
            source = ops.norm(ops.linear(normed, f"{prefix}.query_down"), f"{prefix}.query_norm", mla.norm_eps)
        heads = ops.attend_mla(ops.linear(source, f"{prefix}.query"), ops.linear(normed, f"{prefix}.kv_down"), layer)
    else:
        heads = ops.attend(ops.linear(normed, f"{prefix}.qkv"), layer)
    return ops.linear(heads, f"{prefix}.out")


def _feed_forward(spec: ModelSpec, ops: Ops[Rows], normed: Rows, layer: int) -> list[Rows]:
    prefix = f"layers.{layer}"
    experts = spec.ffn(layer).experts
    if experts is None:
        return [ops.ffn(normed, f"{prefix}.ffn")]
    updates = [ops.experts(normed, ops.linear(normed, f"{prefix}.router"), layer)]
    if experts.shared_width:
        gate = ops.linear(normed, f"{prefix}.shared_gate") if experts.shared_gate else None
        updates.append(ops.ffn(normed, f"{prefix}.shared", gate))
    return updates
