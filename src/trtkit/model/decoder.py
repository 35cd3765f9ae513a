"""The forward pass of every family, written once against the operations that a backend supplies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from trtkit.model.layers import GatedDeltaNet, Mamba2
from trtkit.model.spec import ModelSpec

Rows = TypeVar("Rows")
_OUTPUT_PROJECTIONS: dict[type, str] = {GatedDeltaNet: "delta.out", Mamba2: "mamba.out"}  # attention's is "out"


class Ops(Protocol[Rows]):
    """A backend's operations on one batch, which it lays out as it likes.

    `Rows` stands for a value with a row for each token. It may be an array, a node of a graph, or work put off so that
    the next operation can fuse it. No operation changes its arguments. Weights go by their names in
    `trtkit.model.weights.inventory`, and a weight's `.bias` is applied wherever the inventory has one.
    """

    def embed(self) -> Rows:
        """Token embeddings times `embedding_scale`, through `project_in` if there is one, plus learned positions."""

    def add_norm(self, residual: Rows, updates: Sequence[Rows], norm: str) -> tuple[Rows, Rows]:
        """`residual + residual_scale * sum(updates)`, and its norm. There are at most three updates."""

    def add(self, rows: Rows, updates: Sequence[Rows], scale: float = 1.0, scalar: str | None = None) -> Rows:
        """`rows + scale * sum(updates)`, times the one number in the weight `scalar`."""

    def norm(self, rows: Rows, norm: str, eps: float) -> Rows: ...

    def linear(self, rows: Rows, matrix: str) -> Rows: ...

    def attend(self, qkv: Rows, layer: int) -> Rows:
        """The heads' norms, RoPE, the write to the KV cache, causal attention over the cache, and the output gate."""

    def attend_mla(self, queries: Rows, compressed: Rows, layer: int) -> Rows:
        """The same for latent attention: `kv_norm`, RoPE, the write, `key_up`, attention and `value_up`."""

    def delta_net(self, qkvz: Rows, ba: Rows, layer: int) -> Rows:
        """The convolution, the gated delta rule and the gated norm, from each request's state, which it updates."""

    def mamba(self, projected: Rows, layer: int) -> Rows:
        """The same for Mamba-2."""

    def layer_embeddings(self, projected: Rows) -> Rows:
        """Every layer's, side by side: `(norm(projected / √hidden_size) + layer_embedding[token] * √size) / √2`."""

    def gate_embedding(self, gate: Rows, embeddings: Rows, layer: int) -> Rows:
        """The model's activation of `gate`, times this layer's part of `embeddings`."""

    def ffn(self, rows: Rows, name: str, gate: Rows | None = None) -> Rows:
        """The whole FFN, times the sigmoid of `gate`'s one column."""

    def experts(self, rows: Rows, router_logits: Rows, layer: int) -> Rows:
        """The weighted sum of each token's routed experts."""

    def keep_logit_rows(self, values: Sequence[Rows]) -> Sequence[Rows]:
        """Says that no cache or state is written from here on, and that only `values` are still needed.

        The backend may drop the rows whose logits the batch does not ask for, from these and from all later results.
        """

    def logits(self, rows: Rows) -> Rows:
        """The head, `logit_scale` and `logit_softcap`, for the rows whose logits the batch asks for."""


def forward(spec: ModelSpec, ops: Ops[Rows]) -> Rows:
    stream = _ResidualStream(spec, ops)
    for layer in range(spec.layers):
        _block(spec, ops, stream, layer)
        if stream.layer_embeddings is not None:
            prefix = f"layers.{layer}"
            gate = ops.linear(stream.summed(), f"{prefix}.embedding_gate")
            gated = ops.gate_embedding(gate, stream.layer_embeddings, layer)
            update = ops.linear(gated, f"{prefix}.embedding_out")
            stream.updates = [ops.norm(update, f"{prefix}.embedding_post_norm", spec.norm_eps)]
        if spec.layer_scalar:
            stream.summed(f"layers.{layer}.scalar")
    rows = stream.normed("final_norm") if spec.final_norm else stream.summed()
    return ops.logits(ops.linear(rows, "project_out") if spec.embedding_size else rows)


class _ResidualStream(Generic[Rows]):
    """Updates wait to be added until the residual is read, so that the sum and a norm are one operation."""

    def __init__(self, spec: ModelSpec, ops: Ops[Rows]) -> None:
        self._ops, self._scale = ops, spec.residual_scale
        writers = (layer for layer, own in enumerate(spec.layer_specs) if own.state or not own.cache.is_empty)
        self._last_writer = max(writers, default=None)
        self.residual = ops.embed()
        self.updates: list[Rows] = []
        self.layer_embeddings: Rows | None = None
        if spec.layer_embedding_size:
            self.layer_embeddings = ops.layer_embeddings(ops.linear(self.residual, "layer_embedding_in"))

    def normed(self, norm: str) -> Rows:
        self.residual, normed = self._ops.add_norm(self.residual, self.updates, norm)
        self.updates = []
        return normed

    def summed(self, scalar: str | None = None) -> Rows:
        if self.updates or scalar:
            self.residual, self.updates = self._ops.add(self.residual, self.updates, self._scale, scalar), []
        return self.residual

    def past_mixer(self, layer: int, *values: Rows) -> Sequence[Rows]:
        """`values`, and the stream itself, with fewer rows if no later layer keeps anything of a token."""
        if layer != self._last_writer:
            return values
        if self.layer_embeddings is None:
            self.residual, *kept = self._ops.keep_logit_rows([self.residual, *values])
        else:
            live = [self.residual, self.layer_embeddings, *values]
            self.residual, self.layer_embeddings, *kept = self._ops.keep_logit_rows(live)
        return kept


def _block(spec: ModelSpec, ops: Ops[Rows], stream: _ResidualStream[Rows], layer: int) -> None:
    own, prefix = spec.layer_specs[layer], f"layers.{layer}"
    out = f"{prefix}.{_OUTPUT_PROJECTIONS.get(type(own.mixer), 'out')}"
    if own.block in ("parallel", "parallel_two_norms"):
        normed = stream.normed(f"{prefix}.attention_norm")
        heads, normed = stream.past_mixer(layer, _mix(spec, ops, normed, layer), normed)
        mixed = ops.linear(heads, out)
        if own.block == "parallel_two_norms":
            normed = ops.norm(stream.residual, f"{prefix}.ffn_norm", spec.norm_eps)
        stream.updates = [mixed, *_feed_forward(spec, ops, normed, stream.residual, layer)]
        return
    for half in ["attention"] * bool(own.mixer) + ["ffn"] * bool(own.ffn):
        norm = f"{prefix}.{half}_norm"
        rows = stream.normed(norm) if own.block in ("sequential", "sandwich") else stream.summed()
        if half == "attention":
            (rows,) = stream.past_mixer(layer, _mix(spec, ops, rows, layer))
            stream.updates = [ops.linear(rows, out)]
        else:
            stream.updates = _feed_forward(spec, ops, rows, stream.residual, layer)
        if own.block in ("sandwich", "output_norms"):
            update, *others = stream.updates
            update = ops.add(update, others) if others else update
            stream.updates = [ops.norm(update, f"{prefix}.{half}_post_norm", spec.norm_eps)]
        elif own.block == "post_ln":
            stream.residual = stream.normed(norm)


def _mix(spec: ModelSpec, ops: Ops[Rows], rows: Rows, layer: int) -> Rows:
    """The mixer, up to its output projection."""
    prefix = f"layers.{layer}"
    match spec.layer_specs[layer].mixer:
        case GatedDeltaNet():
            qkvz, ba = ops.linear(rows, f"{prefix}.delta.qkvz"), ops.linear(rows, f"{prefix}.delta.ba")
            return ops.delta_net(qkvz, ba, layer)
        case Mamba2():
            return ops.mamba(ops.linear(rows, f"{prefix}.mamba.in"), layer)
    if mla := spec.attention(layer).mla:
        source = rows
        if mla.q_lora_rank:
            source = ops.norm(ops.linear(rows, f"{prefix}.query_down"), f"{prefix}.query_norm", mla.norm_eps)
        return ops.attend_mla(ops.linear(source, f"{prefix}.query"), ops.linear(rows, f"{prefix}.kv_down"), layer)
    return ops.attend(ops.linear(rows, f"{prefix}.qkv"), layer)


def _feed_forward(spec: ModelSpec, ops: Ops[Rows], rows: Rows, residual: Rows, layer: int) -> list[Rows]:
    prefix = f"layers.{layer}"
    experts = spec.ffn(layer).experts
    if experts is None:
        return [ops.ffn(rows, f"{prefix}.ffn")]

    def own_norm(name: str, of: Rows, otherwise: Rows) -> Rows:
        return ops.norm(of, f"{prefix}.{name}", spec.norm_eps) if experts.own_norms else otherwise

    router_logits = ops.linear(own_norm("router_norm", residual, rows), f"{prefix}.router")
    inputs = own_norm("experts_norm", residual, rows)
    if experts.latent_size:
        latent = ops.experts(ops.linear(inputs, f"{prefix}.to_latent"), router_logits, layer)
        routed = ops.linear(latent, f"{prefix}.from_latent")
    else:
        routed = ops.experts(inputs, router_logits, layer)
    updates = [own_norm("experts_post_norm", routed, routed)]
    if experts.shared_width:
        gate = ops.linear(rows, f"{prefix}.shared_gate") if experts.shared_gate else None
        shared = ops.ffn(rows, f"{prefix}.shared", gate)
        updates.append(own_norm("shared_post_norm", shared, shared))
    return updates
