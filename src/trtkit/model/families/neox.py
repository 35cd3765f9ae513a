"""GPT-NeoX and Pythia: attention and FFN side by side, layer norms, biases, and RoPE over part of each head."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family, Trtllm
from trtkit.model.families.llama import with_attention_bias
from trtkit.model.families.tensors import (
    grouped_qkv,
)
from trtkit.model.parallelism import Layout
from trtkit.model.spec import ModelSpec


def _gpt_neox(config: Config) -> ModelSpec:
    config.even_head_size(config.count("hidden_size"), config.count("num_attention_heads"))
    usual_names = config.respelled(
        rope_theta=config.number("rotary_emb_base", 10000.0),
        partial_rotary_factor=config.number("rotary_pct"),
        rms_norm_eps=config.number("layer_norm_eps", 1e-5),
    )
    return replace(
        with_attention_bias(usual_names),
        block="parallel_two_norms" if config.flag("use_parallel_residual", True) else "sequential",
        norm="layer",
        gated=False,
        ffn_bias=True,
    )


def _trtllm(spec: ModelSpec, config: Config) -> dict[str, Any]:
    assert spec.rope
    return {"rotary_pct": spec.rope.dims / spec.head_size, "rotary_emb_base": spec.rope.base}


def _loses_a_rotated_channel(spec: ModelSpec) -> bool:
    return spec.rope is not None and int(spec.rope.dims / spec.head_size * spec.head_size) != spec.rope.dims


GPT_NEOX = Family(
    "gpt_neox",
    "GPT-NeoX, Pythia",
    _gpt_neox,
    {
        "embedding": "embed_in",
        "attention_norm": "input_layernorm",
        "qkv": grouped_qkv("attention.query_key_value"),
        "out": "attention.dense",
        "ffn_norm": "post_attention_layernorm",
        "ffn.up": "mlp.dense_h_to_4h",
        "ffn.down": "mlp.dense_4h_to_h",
        "final_norm": "final_layer_norm",
        "head": ("embed_out", "lm_head"),
    },
    Trtllm(
        "GPTNeoXForCausalLM",
        _trtllm,
        Layout(hf_norm_names=True),
        pipelines=False,
        gaps={
            "an FFN that is not four times as wide as the model": lambda spec: spec.ffn_width != 4 * spec.hidden_size,
            "a rotary_pct that it would round down": _loses_a_rotated_channel,
        },
    ),
    holder="gpt_neox",
    defaults={"hidden_act": "gelu", "attention_bias": True, "rotary_pct": 0.25},
    inert=frozenset({"classifier_dropout"}),
    foreign=frozenset({"head_dim", "num_key_value_heads"}),
    partial_rope=True,
    ignored=lambda spec, config: ["layers.*.attention.bias", "layers.*.attention.masked_bias"],  # causal masks
)
