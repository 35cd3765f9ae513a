"""Qwen2 has a QKV bias, and Qwen3 norms its queries and keys instead. Each also comes with experts."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family, Trtllm
from trtkit.model.families.llama import TENSORS, like_llama, trtllm_biases, with_attention_bias
from trtkit.model.families.tensors import experts, ffn
from trtkit.model.layers import Experts
from trtkit.model.spec import ModelSpec

MOE_TENSORS = TENSORS | experts("mlp") | ffn("shared", "mlp.shared_expert") | {"shared_gate": "mlp.shared_expert_gate"}
_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_WINDOWS = frozenset({"sliding_window", "max_window_layers", "layer_types"})  # which use_sliding_window switches on
_QWEN3_GAPS: dict[str, Callable[[ModelSpec], bool]] = {
    "as many KV heads as query heads": lambda spec: spec.heads == spec.kv_heads,
    "attention biases": lambda spec: spec.out_bias,
}


def _windows(config: Config, is_windowed: Callable[[int, int], bool] = operator.ge) -> tuple[int, ...]:
    if not config.flag("use_sliding_window"):
        return ()
    boundary = config.count("max_window_layers", least=0)
    return config.windows(config.layers(), lambda layer: is_windowed(layer, boundary))


def with_experts(spec: ModelSpec, config: Config, shared_width: int = 0) -> ModelSpec:
    experts = Experts(
        config.count("num_local_experts" if config.get("num_local_experts") else "num_experts"),
        config.count("num_experts_per_tok"),
        config.count("moe_intermediate_size"),
        normalize=config.flag("norm_topk_prob"),
        shared_width=shared_width,
        shared_gate=bool(shared_width),
    )
    listed, step = config.get("mlp_only_layers", []), config.count("decoder_sparse_step", 1)
    if not isinstance(listed, list) or not all(type(layer) is int for layer in listed):
        raise config.error("mlp_only_layers must be a list of layer numbers")
    dense = [layer for layer in range(spec.layers) if layer in listed or (layer + 1) % step]
    return replace(spec, experts=experts).overriding(dense, experts=None)


def _qwen2(config: Config) -> ModelSpec:
    return replace(like_llama(config), qkv_bias=True).with_windows(_windows(config))


def _qwen3(config: Config) -> ModelSpec:
    return replace(with_attention_bias(config), qk_norm=True).with_windows(_windows(config))


def _qwen2_moe(config: Config) -> ModelSpec:
    spec = replace(like_llama(config), qkv_bias=config.flag("qkv_bias", True))
    spec = spec.with_windows(_windows(config, lambda layer, boundary: layer % 2 == 0 and layer < boundary))
    return with_experts(spec, config, config.count("shared_expert_intermediate_size"))


def _qwen3_moe(config: Config) -> ModelSpec:
    return with_experts(_qwen3(config).with_windows(_windows(config, lambda layer, boundary: True)), config)


def _trtllm(spec: ModelSpec, config: Config) -> dict[str, Any]:
    keys = trtllm_biases(spec, config) | {"qwen_type": spec.family, "seq_length": 8192}
    if moe := spec.experts:
        keys |= {"moe_intermediate_size": moe.width, "moe_shared_expert_intermediate_size": moe.shared_width}
    return keys


QWEN2 = Family(
    "qwen2",
    "Qwen1.5, Qwen2, Qwen2.5",
    _qwen2,
    TENSORS,
    Trtllm("Qwen2ForCausalLM", _trtllm),
    defaults=_DEFAULTS,
    inert=_WINDOWS,
)

QWEN3 = Family(
    "qwen3",
    "Qwen3",
    _qwen3,
    TENSORS,
    Trtllm("Qwen3ForCausalLM", _trtllm, gaps=_QWEN3_GAPS),
    defaults=_DEFAULTS | {"head_dim": 128},
    inert=_WINDOWS,
)

QWEN2_MOE = Family(
    "qwen2_moe",
    "Qwen2-MoE",
    _qwen2_moe,
    MOE_TENSORS,
    Trtllm("Qwen2MoeForCausalLM", _trtllm),
    defaults=_DEFAULTS,
    inert=_WINDOWS,
)

QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3-MoE",
    _qwen3_moe,
    TENSORS | experts("mlp"),
    Trtllm("Qwen3MoeForCausalLM", _trtllm, gaps=_QWEN3_GAPS),
    defaults=_DEFAULTS,
    foreign=frozenset({"layer_types"}),
    inert=_WINDOWS,
)
