"""Gemma: GeGLU, a scaled embedding and norms stored less one. 2 and 3 add norms and alternate sliding windows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family, Trtllm
from trtkit.model.families.llama import TENSORS, trtllm_biases, with_attention_bias
from trtkit.model.families.rope import read_rope
from trtkit.model.layers import Rope
from trtkit.model.parallelism import Layout
from trtkit.model.spec import ModelSpec

_DEFAULTS = {"head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": True}
# A multimodal folder's text_config leaves out every key that has its default value.
_LATER_DEFAULTS = _DEFAULTS | {
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "query_pre_attn_scalar": 256, "sliding_window": 4096,
}  # fmt: skip
SANDWICH_TENSORS = TENSORS | {
    "attention_post_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_CAUSAL = {"use_bidirectional_attention": False}
_LAYOUT = Layout(split_embedding=True)


def _gemma(config: Config) -> ModelSpec:
    spec = with_attention_bias(config)
    # The first release says "gelu", and was trained with the tanh form.
    usual = "gelu_pytorch_tanh" if config.get("hidden_act", "gelu") == "gelu" else config.get("hidden_act")
    activation = config.activation("hidden_activation", usual)
    return replace(spec, activation=activation, embedding_scale=spec.hidden_size**0.5)


def _gemma2(config: Config, period: int = 2) -> ModelSpec:
    return replace(
        _gemma(config),
        block="sandwich",
        attention_scale=config.number("query_pre_attn_scalar") ** -0.5,
        attention_softcap=config.number("attn_logit_softcapping", 0.0),
        logit_softcap=config.number("final_logit_softcapping", 0.0),
    ).with_windows(config.windows(config.layers(), lambda layer: (layer + 1) % period != 0))


def _gemma3(config: Config) -> ModelSpec:
    spec = replace(_gemma2(config, config.count("sliding_window_pattern", 6)), qk_norm=True)
    windowed = (layer for layer, cache in enumerate(spec.caches) if cache.window)
    return spec.overriding(windowed, rope=local_rope(spec, config))


def local_rope(spec: ModelSpec, config: Config) -> Rope:
    """Of Gemma 3's layers that have a window."""
    local = {
        "rope_theta": config.number("rope_local_base_freq", 10000.0),
        "rope_parameters": config.section("rope_parameters").get("sliding_attention"),
        "max_position_embeddings": spec.max_positions,
    }
    return read_rope(Config(local, config.owner), spec.head_size)


def _window_period(spec: ModelSpec) -> int:
    """Every layer whose number, counted from 1, is a multiple of this sees everything."""
    return next((layer + 1 for layer in range(spec.layers) if not spec.attention(layer).window), spec.layers + 1)


def _irregular_windows(spec: ModelSpec) -> bool:
    period = _window_period(spec)
    return any(bool(spec.attention(layer).window) != bool((layer + 1) % period) for layer in range(spec.layers))


def _trtllm(spec: ModelSpec, config: Config) -> dict[str, Any]:
    keys = trtllm_biases(spec, config)
    if spec.block == "sandwich":
        keys["query_pre_attn_scalar"] = config.get("query_pre_attn_scalar")
        keys["final_logit_softcapping"] = spec.logit_softcap or None
        keys["attn_logit_softcapping"] = spec.attention_softcap or None
    if spec.qk_norm:
        keys["rope_local_base_freq"] = local_rope(spec, config).base
        keys["sliding_window"] = config.get("sliding_window")
        keys["_sliding_window_pattern"] = _window_period(spec)
    return keys


GEMMA = Family(
    "gemma",
    "Gemma",
    _gemma,
    TENSORS,
    Trtllm("GemmaForCausalLM", _trtllm, _LAYOUT),
    defaults=_DEFAULTS,
    foreign=frozenset({"hidden_activation"}),
    requires=_CAUSAL,
    norm_offset=1.0,
)

GEMMA2 = Family(
    "gemma2",
    "Gemma 2",
    _gemma2,
    SANDWICH_TENSORS,
    Trtllm("Gemma2ForCausalLM", _trtllm, _LAYOUT),
    defaults=_LATER_DEFAULTS | {"vocab_size": 256000, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    foreign=frozenset({"hidden_act"}),
    outgrows_float16=True,
    requires=_CAUSAL,
    norm_offset=1.0,
)

GEMMA3 = Family(
    "gemma3_text",
    "Gemma 3",
    _gemma3,
    SANDWICH_TENSORS,
    Trtllm(
        "Gemma3ForCausalLM",
        _trtllm,
        _LAYOUT,
        gaps={
            "as many KV heads as query heads": lambda spec: spec.heads == spec.kv_heads,
            "an irregular pattern of windows": _irregular_windows,
        },
    ),
    defaults=_LATER_DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6},
    requires=_CAUSAL | {"attn_logit_softcapping": None},
    norm_offset=1.0,
    inert=frozenset({"_sliding_window_pattern"}),
    foreign=frozenset({"hidden_act"}),
    outgrows_float16=True,
)
