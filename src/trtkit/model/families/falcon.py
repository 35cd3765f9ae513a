"""Falcon: multi-query (7B), grouped (40B and later), or sequential with ALiBi (RW)."""

from __future__ import annotations

from typing import Any

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family, Trtllm
from trtkit.model.families.rope import read_rope
from trtkit.model.families.tensors import grouped_qkv
from trtkit.model.layers import Block
from trtkit.model.spec import ModelSpec


def _falcon(config: Config) -> ModelSpec:
    hidden = config.count("n_embed" if config.get("n_embed") else "hidden_size")
    heads, bias, alibi = config.count("num_attention_heads"), config.flag("bias"), config.flag("alibi")
    head_size = config.even_head_size(hidden, heads)
    block: Block
    if config.flag("new_decoder_architecture"):
        config.require({"parallel_attn": True})
        kv_heads = config.count("num_kv_heads", heads)
        block = "parallel" if config.count("num_ln_in_parallel_attn", 2) == 1 else "parallel_two_norms"
    else:
        kv_heads = 1 if config.flag("multi_query", True) else heads
        block = "parallel" if config.flag("parallel_attn", True) else "sequential"
    return ModelSpec(
        family="falcon",
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        layers=config.layers(),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        ffn_width=config.count("ffn_hidden_size", 4 * hidden),
        max_positions=config.count("max_position_embeddings", 2048),
        attention_scale=head_size**-0.5,
        block=block,
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        activation=config.activation("activation", "gelu"),
        gated=False,
        qkv_bias=bias,
        out_bias=bias,
        ffn_bias=bias,
        tied_head=config.flag("tie_word_embeddings", True),
        positions="alibi" if alibi else "rope",
        rope=None if alibi else read_rope(config, head_size),
    )


def _trtllm(spec: ModelSpec, config: Config) -> dict[str, Any]:
    return {
        "bias": spec.qkv_bias,
        "parallel_attention": spec.block != "sequential",
        "new_decoder_architecture": config.flag("new_decoder_architecture"),
        "num_ln_in_parallel_attn": config.get("num_ln_in_parallel_attn"),
    }


FALCON = Family(
    "falcon",
    "Falcon (multi-query, grouped, ALiBi)",
    _falcon,
    {
        "embedding": "word_embeddings",
        "attention_norm": ("input_layernorm", "ln_attn"),
        "qkv": grouped_qkv("self_attention.query_key_value"),
        "out": "self_attention.dense",
        "ffn_norm": ("post_attention_layernorm", "ln_mlp"),
        "ffn.up": "mlp.dense_h_to_4h",
        "ffn.down": "mlp.dense_4h_to_h",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    Trtllm(
        "FalconForCausalLM",
        _trtllm,
        gaps={"RoPE scaling": lambda spec: spec.rope is not None and spec.rope.scaling != "none"},
    ),
    layer_prefix="h",
    holder="transformer",
    inert=frozenset({"multi_query", "num_kv_heads", "num_key_value_heads", "num_ln_in_parallel_attn", "hidden_size"}),
    requires={"apply_residual_connection_post_layernorm": False},
)
