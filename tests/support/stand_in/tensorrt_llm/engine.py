"""What an engine computes, from nothing but its ranks' tensors and configs. Activations are not rounded to FP8."""

import json
import math
from types import SimpleNamespace

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn import functional

from tensorrt_llm.models import unshuffle
from tensorrt_llm.nibbles import fp4_values, int4_values
from tensorrt_llm.rope import rope_angles

_ACTIVATIONS = {"silu": functional.silu, "swiglu": functional.silu, "relu": functional.relu, "gelu": functional.gelu}


def engine_model(folder, windows=None):
    """A function from tokens to logits, padding included. An engine knows no windows of its own."""
    config = json.loads((folder / "config.json").read_text())["pretrained_config"]
    tp, world = config["mapping"]["tp_size"], config["mapping"]["world_size"]
    ranks = [_Rank(folder / f"rank{rank}.engine", rank % tp) for rank in range(world)]
    stages, windows = [ranks[first : first + tp] for first in range(0, world, tp)], windows or [math.inf]

    def logits(tokens):
        x, layer = _embed(stages[0], torch.tensor(tokens)), 0
        for stage in stages:
            for local in range(sum(name.endswith("qkv.weight") for name in stage[0].tensors)):
                x = _layer(stage, f"transformer.layers.{local}", x, layer, windows[layer % len(windows)])
                layer += 1
        x = torch.cat([rank.linear("lm_head", rank.norm("transformer.ln_f", x)) for rank in stages[-1]], -1)
        return _capped(x * config.get("output_multiplier_scale", 1), config.get("final_logit_softcapping")).numpy()

    return logits


class _Rank:
    def __init__(self, path, tp_rank):
        with safe_open(path, "pt") as file:
            self.config, self.epsilons = (json.loads(file.metadata()[key]) for key in ("config", "epsilons"))
        self.tensors, self.tp_rank = load_file(path), tp_rank

    def get(self, name, default=None):
        return self.tensors[name].float() if name in self.tensors else default

    def matrix(self, module):
        weight = self.tensors[f"{module}.weight"]
        if weight.dtype == torch.int8:
            return unshuffle(weight).mT * self.get(f"{module}.per_channel_scale")[..., None]
        if weight.dtype == torch.uint8:
            codes, scales = fp4_values(weight), self.get(f"{module}.weights_block_scaling_factor_interleaved").flip(-1)
            scales = scales[..., : codes.shape[-2], : codes.shape[-1] // 16].repeat_interleave(16, -1)
            outer = self.get(f"{module}.alpha") / self.get(f"{module}.activation_global_scaling_factor")
            return codes * scales * outer.reshape(*codes.shape[:-2], 1, 1)
        if self.is_int4(module):
            codes = int4_values(unshuffle(weight.view(torch.int8)), -1)
            scales, zeros = self.get(f"{module}.weights_scaling_factor"), self.get(f"{module}.zero")
            size = codes.shape[-2] // scales.shape[-2]
            values = codes * scales.repeat_interleave(size, -2)
            values = values if zeros is None else values + zeros.repeat_interleave(size, -2)
            return values.mT * self.get(f"{module}.prequant_scaling_factor", 1)
        return weight.float() * self.get(f"{module}.weights_scaling_factor", torch.ones(1))[..., None]

    def is_int4(self, module):
        return f"{module}.weights_scaling_factor" in self.tensors and self.tensors[f"{module}.weight"].itemsize == 2

    def linear(self, module, x):
        return x @ self.matrix(module).T + self.get(f"{module}.bias", 0)

    def norm(self, module, x):
        weight, bias, eps = self.get(f"{module}.weight"), self.get(f"{module}.bias"), self.epsilons[module]
        if bias is None:
            return functional.rms_norm(x, weight.shape, weight, eps)
        return functional.layer_norm(x, weight.shape, weight, bias, eps)


def _embed(ranks, tokens):
    config, tables = ranks[0].config, [rank.get("transformer.vocab_embedding.weight") for rank in ranks]
    is_gemma = config["architecture"].startswith("Gemma")
    x = (torch.cat(tables) if is_gemma else tables[0])[tokens]
    x = x * (config["hidden_size"] ** 0.5 if is_gemma else config.get("embedding_multiplier", 1))
    return x + ranks[0].get("transformer.position_embedding.weight", torch.zeros(len(x), 1))[: len(x)]


def _layer(ranks, at, x, layer, window):
    first = ranks[0]
    is_parallel = first.config.get("parallel_attention")

    def norm(name, value):
        return first.norm(f"{at}.{name}", value)

    def reduced(module, parts):
        """Only a parallel block and the INT4 GEMM add each rank's own bias, before the all-reduce."""
        adding = ranks if is_parallel or first.is_int4(f"{at}.{module}") else ranks[:1]
        biases = [rank.get(f"{at}.{module}.bias", 0) for rank in adding]
        return (sum(parts) + sum(biases)) * first.config.get("residual_multiplier", 1)

    def ffn(value):
        return reduced("mlp.proj", (_ffn(rank, f"{at}.mlp", value) for rank in ranks))

    normed = norm("input_layernorm", x)
    attended = reduced("attention.dense", (_attend(r, f"{at}.attention", normed, layer, window) for r in ranks))
    if is_parallel:
        return x + attended + ffn(norm("mlp_layernorm", x) if f"{at}.mlp_layernorm" in first.epsilons else normed)
    if f"{at}.pre_feedforward_layernorm" in first.epsilons:
        x = x + norm("post_layernorm", attended)
        return x + norm("post_feedforward_layernorm", ffn(norm("pre_feedforward_layernorm", x)))
    return x + attended + ffn(norm("post_layernorm", x + attended))


def _attend(rank, at, x, layer, window):
    config, size = rank.config, rank.config["head_size"]
    heads = config["num_attention_heads"] // config["mapping"]["tp_size"]
    qkv = rank.linear(f"{at}.qkv", x).unflatten(1, (-1, size)).transpose(0, 1)
    q, (k, v) = qkv[:heads], qkv[heads:].chunk(2)
    if f"{at}.q_layernorm" in rank.epsilons:
        q, k = rank.norm(f"{at}.q_layernorm", q), rank.norm(f"{at}.k_layernorm", k)
    if "rope" in config["position_embedding_type"]:
        q, k = (_rotated(part, config, layer) for part in (q, k))
    k, v = (part.repeat_interleave(heads // len(part), 0) for part in (k, v))

    scale = config.get("query_pre_attn_scalar", size) ** -0.5 * config.get("attention_multiplier", 1)
    scores = _capped(q @ k.mT * scale / config.get("q_scaling", 1), config.get("attn_logit_softcapping"))
    distance = torch.arange(len(x))[:, None] - torch.arange(len(x))
    if config["position_embedding_type"] == "alibi_with_scale":  # for a power of two of heads
        slopes = 2 ** (-8 * (torch.arange(heads) + 1 + rank.tp_rank * heads) / config["num_attention_heads"])
        scores = scores - slopes[:, None, None] * distance * scale
    probabilities = scores.masked_fill((distance < 0) | (distance >= window), -math.inf).softmax(-1)
    return (probabilities @ v).transpose(0, 1).flatten(1) @ rank.matrix(f"{at}.dense").T


def _rotated(x, config, layer):
    dims = int(config["head_size"] * config.get("rotary_pct", 1))
    if "rope_local_base_freq" in config and (layer + 1) % config["_sliding_window_pattern"]:
        config = {"rotary_base": config["rope_local_base_freq"]}
    angles, magnitude = rope_angles(config, dims, x.shape[1])
    is_interleaved = config.get("position_embedding_type") == "rope_gptj"
    a, b = (x[..., 0:dims:2], x[..., 1:dims:2]) if is_interleaved else x[..., :dims].chunk(2, -1)
    cos, sin = angles.cos() * magnitude, angles.sin() * magnitude
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., dims:]], -1)


def _ffn(rank, at, x):
    """This rank's part of the sum, without the last bias."""
    if f"{at}.router.weight" in rank.tensors:
        return _experts(rank, at, x)
    hidden, kind = rank.linear(f"{at}.fc", x), rank.config["hidden_act"]
    activation = _ACTIVATIONS.get(kind, lambda value: functional.gelu(value, approximate="tanh"))
    if f"{at}.gate.weight" in rank.tensors:
        hidden = activation(hidden) * rank.linear(f"{at}.gate", x)
    else:
        hidden = _swiglu(hidden) if kind == "swiglu" else activation(hidden)
    return hidden @ rank.matrix(f"{at}.proj").T


def _experts(rank, at, x):
    moe, fc, proj = SimpleNamespace(**rank.config["moe"]), rank.matrix(f"{at}.fc"), rank.matrix(f"{at}.proj")
    shares, chosen = rank.linear(f"{at}.router", x).softmax(-1).topk(moe.top_k)
    if moe.normalization_mode:
        shares = shares / shares.sum(-1, keepdim=True)
    own = torch.arange(len(fc)) + rank.tp_rank % rank.config["mapping"]["moe_ep_size"] * len(fc)
    total = (_swiglu(x @ fc.mT) @ proj.mT * (shares * (chosen == own[:, None, None])).sum(-1, keepdim=True)).sum(0)
    if f"{at}.shared_expert.fc.weight" not in rank.tensors:
        return total
    has_gate = f"{at}.shared_expert_gate.weight" in rank.tensors
    gate = rank.linear(f"{at}.shared_expert_gate", x).sigmoid() if has_gate else 1
    return total + gate * _ffn(rank, f"{at}.shared_expert", x)


def _swiglu(x):
    up, gate = x.chunk(2, -1)
    return up * functional.silu(gate)


def _capped(x, cap):
    return cap * (x / cap).tanh() if cap else x
