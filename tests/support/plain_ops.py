"""The decoder's operations in plain float64 NumPy, over one whole sequence: what every kernel must compute."""

import math

import numpy as np

from trtkit.model.decoder import forward
from trtkit.model.kv_format import AUTO_KV, LARGEST_CODE
from trtkit.model.positions import alibi_slopes, query_scales, rope_table
from trtkit.model.weights import inventory


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def silu(x):
    return x * sigmoid(x)


def rms_normed(x, eps):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps)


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
    "silu": silu,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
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
        self.stored, self.keys_and_values = weights, {}

    def embed(self):
        rows = self.weights["embedding"][self.tokens] * self.spec.embedding_scale
        rows = self.linear(rows, "project_in") if self.spec.embedding_size else rows
        return rows + self.weights["positions"][: len(rows)] if self.spec.positions == "learned" else rows

    def add_norm(self, residual, updates, norm):
        residual = self.add(residual, updates, self.spec.residual_scale)
        return residual, self.norm(residual, norm, self.spec.norm_eps)

    def add(self, rows, updates, scale=1.0, scalar=None):
        return (rows + scale * sum(updates)) * (self.weights[scalar] if scalar else 1)

    def norm(self, rows, norm, eps):
        if self.inventory[norm].centered:
            rows = rows - rows.mean(-1, keepdims=True)
        return rms_normed(rows, eps) * self.weights[norm] + self.weights.get(f"{norm}.bias", 0)

    def linear(self, rows, matrix, expert=...):
        rows, bias = rounded_inputs(rows, self.stored[matrix], expert), self.weights.get(f"{matrix}.bias")
        return rows @ self.weights[matrix][expert].T + (0 if bias is None else bias[expert])

    def attend(self, qkv, layer):
        own = self.spec.attention(layer)
        heads = qkv.reshape(len(qkv), -1, own.head_size)
        queries, keys, values, gates = np.split(heads, np.cumsum(own.qkv_heads[:3]), axis=1)
        if own.kv_source is None:
            values = keys if own.keys_as_values else values
            values = rms_normed(values, self.spec.norm_eps) if own.value_norm else values
            keys = self._rotated(self._head_norm(keys, "key_norm", layer), layer)
            self.keys_and_values[layer] = self._cached(keys, layer), self._cached(values, layer)
        cached = self.keys_and_values[layer if own.kv_source is None else own.kv_source]
        keys, values = (np.repeat(x, own.heads // own.kv_heads, axis=1) for x in cached)
        queries = self._rotated(self._head_norm(queries, "query_norm", layer), layer)
        result = self._attention(queries, keys, values, layer)
        return result * sigmoid(gates.reshape(result.shape)) if own.output_gate else result

    def _head_norm(self, heads, kind, layer):
        own = self.spec.attention(layer)
        if not own.qk_norm:
            return heads
        rows = heads.reshape(len(heads), -1) if own.wide_qk_norm else heads
        return self.norm(rows, f"layers.{layer}.{kind}", self.spec.norm_eps).reshape(heads.shape)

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
        if own.rope and own.rope.query_scaling_beta:
            queries = queries * query_scales(own.rope, count)[:, None, None]
        scores = capped(np.einsum("qhd,khd->hqk", queries, keys) * own.scale, own.softcap)
        distance = np.subtract.outer(np.arange(count), np.arange(count))
        if own.alibi:
            scores = scores - alibi_slopes(own)[:, None, None] * distance
        visible = (distance >= 0) & (distance < (own.window or count))
        sinks = self.weights[f"layers.{layer}.sinks"] if own.sinks else np.full(own.heads, -np.inf)
        scores = np.concatenate([np.where(visible, scores, -np.inf), np.tile(sinks[:, None, None], (count, 1))], -1)
        return np.einsum("hqk,khd->qhd", softmax(scores)[..., :-1], values).reshape(count, -1)

    def delta_net(self, qkvz, ba, layer):
        net, count = self.spec.layer_specs[layer].mixer, len(qkvz)
        a_log, dt_bias, norm = (self.weights[f"layers.{layer}.delta.{x}"] for x in ("a_log", "dt_bias", "norm"))
        mixed = self._convolved(qkvz[:, : net.conv_width], f"layers.{layer}.delta.conv")
        both = mixed[:, : -net.value_width].reshape(count, 2, net.key_heads, net.key_size)
        both = both / np.sqrt((both**2).sum(-1, keepdims=True) + 1e-6)
        queries, keys = np.repeat(both, net.value_heads // net.key_heads, axis=2).swapaxes(0, 1)
        values = mixed[:, -net.value_width :].reshape(count, net.value_heads, -1)
        b, a = np.split(ba, 2, axis=1)
        decays, rates = np.exp(-np.exp(a_log) * np.logaddexp(0, a + dt_bias)), sigmoid(b)

        state, outputs = np.zeros((net.value_heads, net.key_size, net.value_size)), np.empty_like(values)
        for t in range(count):
            state *= decays[t, :, None, None]
            error = values[t] - np.einsum("hk,hkv->hv", keys[t], state)
            state += np.einsum("h,hk,hv->hkv", rates[t], keys[t], error)
            outputs[t] = np.einsum("hk,hkv->hv", queries[t], state) / math.sqrt(net.key_size)
        return (rms_normed(outputs, self.spec.norm_eps) * norm).reshape(count, -1) * silu(qkvz[:, net.conv_width :])

    def mamba(self, projected, layer):
        own, count = self.spec.layer_specs[layer].mixer, len(projected)
        a_log, dt_bias, d, norm = (self.weights[f"layers.{layer}.mamba.{x}"] for x in ("a_log", "dt_bias", "d", "norm"))
        gates, mixed, steps = np.split(projected, [own.value_width, own.value_width + own.conv_width], axis=1)
        mixed = self._convolved(mixed, f"layers.{layer}.mamba.conv")
        x = mixed[:, : own.value_width].reshape(count, own.heads, -1)
        both = mixed[:, own.value_width :].reshape(count, 2, own.groups, -1)
        b, c = np.repeat(both, own.heads // own.groups, axis=2).swapaxes(0, 1)
        steps = np.clip(np.logaddexp(0, steps + dt_bias), own.min_step, own.max_step or np.inf)

        state, outputs = np.zeros((own.heads, own.head_size, own.state_size)), x * d[:, None]
        for t in range(count):
            state *= np.exp(-np.exp(a_log) * steps[t])[:, None, None]
            state += np.einsum("h,hp,hn->hpn", steps[t], x[t], b[t])
            outputs[t] += np.einsum("hpn,hn->hp", state, c[t])
        gated = (outputs.reshape(count, -1) * silu(gates)).reshape(count, own.norm_groups, -1)
        return rms_normed(gated, self.spec.norm_eps).reshape(count, -1) * norm

    def _convolved(self, rows, conv):
        """Each channel alone, and then SiLU. The last tap multiplies a token's own value."""
        taps = self.weights[conv].T
        padded = np.pad(rows, ((len(taps) - 1, 0), (0, 0)))
        total = sum(tap * padded[at : at + len(rows)] for at, tap in enumerate(taps))
        return silu(total + self.weights.get(f"{conv}.bias", 0))

    def layer_embeddings(self, projected):
        spec, size = self.spec, self.spec.layer_embedding_size
        by_layer = projected.reshape(len(projected), -1, size) / math.sqrt(spec.hidden_size)
        looked_up = self.weights["layer_embedding"][self.tokens].reshape(by_layer.shape) * math.sqrt(size)
        return (self.norm(by_layer, "layer_embedding_norm", spec.norm_eps) + looked_up) / math.sqrt(2)

    def gate_embedding(self, gate, embeddings, layer):
        return ACTIVATIONS[self.spec.activation](gate) * embeddings[:, layer]

    def ffn(self, rows, name, gate=None, expert=...):
        own, up = self.spec.ffn(self.inventory[f"{name}.up"].layer), self.linear(rows, f"{name}.up", expert)
        if own.activation == "clamped_swiglu":
            clamped = np.minimum(self.linear(rows, f"{name}.gate", expert), own.swiglu_limit)
            hidden = clamped * sigmoid(own.swiglu_alpha * clamped) * (up.clip(-own.swiglu_limit, own.swiglu_limit) + 1)
        else:
            activate = ACTIVATIONS[own.activation]
            hidden = activate(self.linear(rows, f"{name}.gate", expert)) * up if own.gated else activate(up)
        return self.linear(hidden, f"{name}.down", expert) * (1 if gate is None else sigmoid(gate))

    def experts(self, rows, router_logits, layer):
        experts, prefix = self.spec.ffn(layer).experts, f"layers.{layer}"
        by_sigmoid = experts.scoring == "sigmoid"
        result, router_logits = np.zeros_like(rows), router_logits * experts.logit_scale
        for row, scores in enumerate(sigmoid(router_logits) if by_sigmoid else softmax(router_logits)):
            grouped = (scores + self.weights.get(f"{prefix}.router.choice_bias", 0)).reshape(experts.groups, -1)
            group_scores = np.sort(grouped)[:, -2 if by_sigmoid else -1 :].sum(-1)
            grouped[np.argsort(-group_scores)[experts.top_groups :]] = -np.inf
            chosen = np.argsort(-grouped.ravel())[: experts.top_k]
            routing_weights = scores[chosen] * experts.scale / (scores[chosen].sum() if experts.normalize else 1)
            if experts.learned_scales:
                routing_weights = routing_weights * self.weights[f"{prefix}.router.expert_scales"][chosen]
            for expert, routing_weight in zip(chosen, routing_weights, strict=True):
                result[row] += routing_weight * self.ffn(rows[row], f"{prefix}.experts", expert=expert)
        return result

    def keep_logit_rows(self, values):
        return values

    def logits(self, rows):
        return capped(self.linear(rows, "head") * self.spec.logit_scale, self.spec.logit_softcap)
