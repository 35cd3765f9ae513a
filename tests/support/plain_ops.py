"""The decoder's operations in plain float64 NumPy, over one whole sequence: what every kernel must compute."""

import math

import numpy as np

from trtkit.model.decoder import forward
from trtkit.model.kv_format import AUTO_KV, LARGEST_CODE
from trtkit.model.positions import alibi_slopes, rope_table
from trtkit.model.weights import inventory


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def capped(x, cap):
    return cap * np.tanh(x / cap) if cap else x


def nearest_fp8(x):
    x = np.clip(x, -448, 448)
    step = 2 ** (np.floor(np.log2(np.maximum(np.abs(x), 2**-6))) - 3)
    return np.rint(x / step) * step


def nearest_fp4(x):
    """Among 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with ties to an even code."""
    x = np.clip(x, -6, 6)
    step = 2 ** (np.floor(np.log2(np.maximum(np.abs(x), 1))) - 1)
    return np.rint(x / step) * step


def nearest_nvfp4(rows, input_scale):
    """Each 16 values get an e4m3 scale that takes their amax to 6. Where that rounds to zero, so do they."""
    groups = rows.reshape(*rows.shape[:-1], -1, 16)
    scales = nearest_fp8(np.abs(groups).max(-1, keepdims=True) / (6 * input_scale)) * input_scale
    return (nearest_fp4(groups / np.where(scales, scales, 1)) * scales).reshape(rows.shape)


def rounded_inputs(rows, weight, expert=...):
    """What multiplies `weight.dequantized()`, once its format has rounded the activations."""
    if not (scale := weight.input_scale):
        return rows
    factors = 1 if weight.input_factors is None else weight.input_factors[expert]
    if weight.format.activations == "nvfp4":
        return nearest_nvfp4(rows * factors, scale) / factors
    return nearest_fp8(rows * factors / scale) * scale / factors


ACTIVATIONS = {
    "silu": lambda x: x * sigmoid(x),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


def plain_logits(spec, weights, tokens, max_seq_len=None, kv_format=AUTO_KV):
    """[positions, vocabulary], from a mapping of names to `Weight`s."""
    return forward(spec, PlainOps(spec, weights, tokens, max_seq_len or len(tokens), kv_format))


class PlainOps:
    def __init__(self, spec, weights, tokens, max_seq_len, kv_format=AUTO_KV):
        self.kv_format, self.inventory = kv_format, inventory(spec)
        self.spec, self.tokens, self.max_seq_len = spec, np.asarray(tokens), max_seq_len
        self.weights = {name: weight.dequantized().astype(np.float64) for name, weight in weights.items()}
        self.stored = weights

    def embed(self):
        rows = self.weights["embedding"][self.tokens] * self.spec.embedding_scale
        return rows + self.weights["positions"][: len(rows)] if self.spec.positions == "learned" else rows

    def add_norm(self, residual, updates, norm):
        residual = residual + self.spec.residual_scale * sum(updates)
        return residual, self.norm(residual, norm, self.spec.norm_eps)

    def norm(self, rows, norm, eps):
        if f"{norm}.bias" in self.weights:
            rows = rows - rows.mean(-1, keepdims=True)
        rows = rows / np.sqrt((rows**2).mean(-1, keepdims=True) + eps)
        return rows * self.weights[norm] + self.weights.get(f"{norm}.bias", 0)

    def linear(self, rows, matrix, expert=...):
        rows = rounded_inputs(rows, self.stored[matrix], expert)
        return rows @ self.weights[matrix][expert].T + self.weights.get(f"{matrix}.bias", 0)

    def attend(self, qkv, layer):
        spec, own = self.spec, self.spec.attention(layer)
        heads = qkv.reshape(len(qkv), -1, own.head_size)
        queries, keys, values = np.split(heads, [own.heads, own.heads + own.kv_heads], axis=1)
        if own.qk_norm:
            queries = self.norm(queries, f"layers.{layer}.query_norm", spec.norm_eps)
            keys = self.norm(keys, f"layers.{layer}.key_norm", spec.norm_eps)
        keys, values = self._cached(self._rotated(keys, layer), layer), self._cached(values, layer)
        keys, values = (np.repeat(x, own.heads // own.kv_heads, axis=1) for x in (keys, values))
        return self._attention(self._rotated(queries, layer), keys, values, layer)

    def attend_mla(self, queries, compressed, layer):
        own, prefix = self.spec.attention(layer), f"layers.{layer}"
        mla = own.mla
        queries = queries.reshape(len(queries), own.heads, -1).copy()
        queries[..., mla.qk_nope_head_dim :] = self._rotated(queries[..., mla.qk_nope_head_dim :], layer)
        shared = self.norm(compressed[:, : mla.kv_lora_rank], f"{prefix}.kv_norm", mla.norm_eps)
        rotated = self._rotated(compressed[:, None, mla.kv_lora_rank :], layer)
        shared, rotated = self._cached(shared, layer), np.repeat(self._cached(rotated, layer), own.heads, axis=1)
        keys = np.concatenate([np.einsum("tr,hrd->thd", shared, self.weights[f"{prefix}.key_up"]), rotated], axis=-1)
        values = np.einsum("tr,hdr->thd", shared, self.weights[f"{prefix}.value_up"])
        return self._attention(queries, keys, values, layer)

    def _cached(self, values, layer):
        """What comes back from the KV cache. Without a calibrated scale, the last axis shares one."""
        if not self.kv_format.quantized:
            return values
        amax = np.maximum(np.abs(values).max(-1, keepdims=True), 1e-25)
        scale = self.kv_format.scale_of(layer) or amax / LARGEST_CODE[self.kv_format.dtype]
        if self.kv_format.dtype == "fp8":
            return nearest_fp8(values / scale) * scale
        return np.clip(np.rint(values / scale), -127, 127) * scale

    def _rotated(self, heads, layer):
        rope = self.spec.attention(layer).rope
        if rope is None:
            return heads
        cos, sin = np.split(rope_table(rope, self.max_seq_len)[: len(heads), None], 2, axis=-1)
        pairs = np.arange(rope.dims // 2)
        first, second = (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, pairs + len(pairs))
        rotated = heads.copy()
        rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
        rotated[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return rotated

    def _attention(self, queries, keys, values, layer):
        own, count = self.spec.attention(layer), len(queries)
        scores = capped(np.einsum("qhd,khd->hqk", queries, keys) * own.scale, own.softcap)
        distance = np.subtract.outer(np.arange(count), np.arange(count))
        if own.alibi:
            scores = scores - alibi_slopes(own)[:, None, None] * distance
        visible = (distance >= 0) & (distance < (own.window or count))
        return np.einsum("hqk,khd->qhd", softmax(np.where(visible, scores, -np.inf)), values).reshape(count, -1)

    def ffn(self, rows, name, gate=None, expert=...):
        own = self.spec.ffn(self.inventory[f"{name}.up"].layer)
        activate, up = ACTIVATIONS[own.activation], self.linear(rows, f"{name}.up", expert)
        hidden = activate(self.linear(rows, f"{name}.gate", expert)) * up if own.gated else activate(up)
        return self.linear(hidden, f"{name}.down", expert) * (1 if gate is None else sigmoid(gate))

    def experts(self, rows, router_logits, layer):
        experts, prefix = self.spec.ffn(layer).experts, f"layers.{layer}"
        by_sigmoid = experts.scoring == "sigmoid"
        result = np.zeros_like(rows)
        for row, scores in enumerate(sigmoid(router_logits) if by_sigmoid else softmax(router_logits)):
            grouped = (scores + self.weights.get(f"{prefix}.router.choice_bias", 0)).reshape(experts.groups, -1)
            group_scores = np.sort(grouped)[:, -2 if by_sigmoid else -1 :].sum(-1)
            grouped[np.argsort(-group_scores)[experts.top_groups :]] = -np.inf
            chosen = np.argsort(-grouped.ravel())[: experts.top_k]
            routing_weights = scores[chosen] * experts.scale / (scores[chosen].sum() if experts.normalize else 1)
            for expert, routing_weight in zip(chosen, routing_weights, strict=True):
                result[row] += routing_weight * self.ffn(rows[row], f"{prefix}.experts", expert=expert)
        return result

    def logits(self, rows):
        return capped(self.linear(rows, "head") * self.spec.logit_scale, self.spec.logit_softcap)
