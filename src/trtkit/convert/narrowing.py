"""Chooses the 16-bit type for a float32 model: float16, which rounds less, unless the activations would outgrow it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from trtkit.model.decoder import forward
from trtkit.model.families import Description
from trtkit.model.layers import Activation
from trtkit.model.weights import Weight, inventory, weight_name
from trtkit.progress import progress

Rows = NDArray[np.float32]
ReadRows = Callable[[str, range, int], Weight]

_TOKENS = 32
_SAFE_AMAX = float(np.finfo(np.float16).max) / 4  # other tokens and positions may go somewhat higher
_SIGMOID_SLOPES = {"silu": 1.0, "gelu": 1.702, "gelu_tanh": 1.702}  # each is about x * sigmoid(slope * x)


def narrow_dtype(description: Description, read: ReadRows) -> str:
    if description.family.outgrows_float16 or _was_bfloat16(description, read):
        return "bfloat16"
    return "float16" if activation_amax(description, read) <= _SAFE_AMAX else "bfloat16"


def _was_bfloat16(description: Description, read: ReadRows) -> bool:
    """Whether the weights were only upcast from bfloat16, which then holds them better than float16 could."""
    first = next(x for x in inventory(description.spec).values() if x.row_parallel and len(x.shape) == 2)
    sample = read(first.name, range(min(description.spec.hidden_size, 256)), 0).dequantized()
    with np.errstate(over="ignore"):
        return not (sample.view(np.uint32) & 0xFFFF).any() and bool((sample.astype(np.float16) != sample).any())


def activation_amax(description: Description, read: ReadRows) -> float:
    """About the largest value, weights included, in runs of one token each. A text's first token has the largest."""
    with progress("Checking that float16 holds the activations", description.spec.layers) as advance:
        ops = _FirstTokenOps(description, read, advance)
        with np.errstate(all="ignore"):
            forward(description.spec, ops)
    return ops.amax


class _FirstTokenOps:
    """The decoder's operations for tokens that each begin a text. Such a token attends only to itself."""

    def __init__(self, description: Description, read: ReadRows, advance: Callable[[float], None]) -> None:
        self._spec, self._read_rows, self._advance = description.spec, read, advance
        self._weights = inventory(self._spec)
        self._tokens = np.linspace(0, self._spec.vocab_size - 1, _TOKENS, dtype=int).tolist()
        if (first := description.config.get("bos_token_id")) in range(self._spec.vocab_size):
            self._tokens.append(int(first))
        self._values: dict[int, Rows] = {}
        self.amax = 0.0

    def embed(self) -> Rows:
        rows = self._looked_up("embedding") * np.float32(self._spec.embedding_scale)
        rows = self.linear(rows, "project_in") if self._spec.embedding_size else rows
        return self._noted(rows + self._read("positions", range(1)) if "positions" in self._weights else rows)

    def add_norm(self, residual: Rows, updates: Sequence[Rows], norm: str) -> tuple[Rows, Rows]:
        residual = self.add(residual, updates, self._spec.residual_scale)
        return residual, self.norm(residual, norm, self._spec.norm_eps)

    def add(self, rows: Rows, updates: Sequence[Rows], scale: float = 1.0, scalar: str | None = None) -> Rows:
        rows = self._noted(rows + np.float32(scale) * sum(updates))
        return self._noted(rows * self._read(scalar, range(1))) if scalar else rows

    def norm(self, rows: Rows, norm: str, eps: float) -> Rows:
        if self._weights[norm].centered:
            rows = rows - rows.mean(-1, keepdims=True)
        rows = rows / np.sqrt(np.square(rows).mean(-1, keepdims=True) + eps)
        return self._biased(rows * self._read(norm, range(rows.shape[-1])), norm)

    def linear(self, rows: Rows, matrix: str, index: int = 0) -> Rows:
        outputs = [rows @ self._read(matrix, run, index).T for run in self._weights[matrix].row_runs()]
        return self._biased(np.concatenate(outputs, axis=1), matrix, index)

    def attend(self, qkv: Rows, layer: int) -> Rows:
        self._advance(1)
        attention = self._spec.attention(layer)
        if attention.kv_source is None:
            end = sum(attention.qkv_heads[:3])
            values = qkv.reshape(len(qkv), -1, attention.head_size)[:, end - attention.kv_heads : end]
            if attention.value_norm:
                values = values / np.sqrt(np.square(values).mean(-1, keepdims=True) + self._spec.norm_eps)
            self._values[layer] = values
        values = self._values[layer if attention.kv_source is None else attention.kv_source]
        return values.repeat(attention.heads // attention.kv_heads, axis=1).reshape(len(qkv), -1)

    def attend_mla(self, queries: Rows, compressed: Rows, layer: int) -> Rows:
        self._advance(1)
        attention = self._spec.attention(layer)
        mla, value_up = attention.mla, weight_name("value_up", layer)
        assert mla
        cached = self.norm(compressed[:, : mla.kv_lora_rank], weight_name("kv_norm", layer), mla.norm_eps)
        return np.concatenate([self.linear(cached, value_up, head) for head in range(attention.heads)], axis=1)

    def delta_net(self, qkvz: Rows, ba: Rows, layer: int) -> Rows:
        """The norm takes the state's size away, so its weight and the gate decide the result's."""
        self._advance(1)
        width, norm = self._weights[weight_name("delta.out", layer)].shape[1], weight_name("delta.norm", layer)
        weight = self._read(norm, range(self._weights[norm].shape[0]))
        return self._noted(_activated(qkvz[:, -width:], "silu") * np.tile(weight, width // len(weight)))

    def mamba(self, projected: Rows, layer: int) -> Rows:
        """The norm comes last, so its weight decides the result's size."""
        self._advance(1)
        norm = weight_name("mamba.norm", layer)
        return self.norm(projected[:, : self._weights[norm].shape[0]], norm, self._spec.norm_eps)

    def layer_embeddings(self, projected: Rows) -> Rows:
        spec, size = self._spec, self._spec.layer_embedding_size
        normed = self.norm(projected.reshape(-1, size), "layer_embedding_norm", spec.norm_eps * spec.hidden_size)
        total = normed.reshape(projected.shape) + self._looked_up("layer_embedding") * np.float32(size**0.5)
        return self._noted(total * np.float32(0.5**0.5))

    def gate_embedding(self, gate: Rows, embeddings: Rows, layer: int) -> Rows:
        own = embeddings.reshape(len(gate), self._spec.layers, -1)[:, layer]
        return self._noted(_activated(gate, self._spec.activation) * own)

    def ffn(self, rows: Rows, name: str, gate: Rows | None = None, index: int = 0) -> Rows:
        up = self._weights[f"{name}.up"]
        assert up.layer is not None
        ffn, hidden = self._spec.ffn(up.layer), self.linear(rows, up.name, index)
        if ffn.activation == "clamped_swiglu":
            clamped = np.minimum(self.linear(rows, f"{name}.gate", index), ffn.swiglu_limit)
            hidden = (hidden.clip(-ffn.swiglu_limit, ffn.swiglu_limit) + 1) * _activated(clamped, "gelu")
        elif ffn.gated:
            hidden = self._noted(hidden * _activated(self.linear(rows, f"{name}.gate", index), ffn.activation))
        else:
            hidden = self._noted(_activated(hidden, ffn.activation))
        result = self.linear(hidden, f"{name}.down", index)
        return result if gate is None else result * _sigmoid(gate)

    def experts(self, rows: Rows, router_logits: Rows, layer: int) -> Rows:
        """Routed by a plain softmax, which is near enough for the sizes."""
        experts = self._spec.ffn(layer).experts
        assert experts
        scores = np.exp(router_logits - router_logits.max(-1, keepdims=True))
        chosen = scores * (scores >= np.sort(scores)[:, -experts.top_k, None])
        chosen *= experts.scale / (chosen if experts.normalize else scores).sum(-1, keepdims=True)
        result = np.zeros_like(rows)
        for expert in np.flatnonzero(chosen.any(0)).tolist():
            routed = chosen[:, expert] > 0
            outputs = self.ffn(rows[routed], weight_name("experts", layer), index=expert)
            result[routed] += chosen[routed, expert, None] * outputs
        return self._noted(result)

    def keep_logit_rows(self, values: Sequence[Rows]) -> Sequence[Rows]:
        return values

    def logits(self, rows: Rows) -> Rows:
        return rows  # they are float32 on every backend

    def _looked_up(self, table: str) -> Rows:
        return np.concatenate([self._read(table, range(token, token + 1)) for token in self._tokens])

    def _biased(self, rows: Rows, name: str, index: int = 0) -> Rows:
        bias = f"{name}.bias"
        if bias in self._weights and self._weights[bias].routed:
            return self._noted(rows + self._read(bias, range(index, index + 1)))
        return self._noted(rows + self._read(bias, range(rows.shape[-1])) if bias in self._weights else rows)

    def _read(self, name: str, rows: range, index: int = 0) -> Rows:
        return self._noted(self._read_rows(name, rows, index).dequantized())

    def _noted(self, values: Rows) -> Rows:
        amax = float(max(values.max(), -values.min()))
        self.amax = max(self.amax, math.inf if math.isnan(amax) else amax)
        return values


def _activated(rows: Rows, activation: Activation) -> Rows:
    if activation in ("relu", "relu2"):
        positive: Rows = np.maximum(rows, 0)
        return positive * rows if activation == "relu2" else positive
    return rows * _sigmoid(np.float32(_SIGMOID_SLOPES[activation]) * rows)


def _sigmoid(values: Rows) -> Rows:
    result: Rows = 1 / (1 + np.exp(-values))
    return result
