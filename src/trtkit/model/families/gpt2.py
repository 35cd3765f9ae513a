"""GPT-2: layer norms, biases, learned positions, and matrices stored as [in, out]."""

from __future__ import annotations

from typing import Any

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family, Trtllm
from trtkit.model.families.tensors import whole
from trtkit.model.spec import ModelSpec


def _gpt2(config: Config) -> ModelSpec:
    hidden, heads = config.count("n_embd"), config.count("n_head")
    head_size = config.even_head_size(hidden, heads)
    return ModelSpec(
        family="gpt2",
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        layers=config.layers("n_layer"),
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        ffn_width=config.count("n_inner", 4 * hidden),
        max_positions=config.count("n_positions", 1024),
        attention_scale=head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0,
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        activation=config.activation("activation_function", "gelu_new"),
        gated=False,
        qkv_bias=True,
        out_bias=True,
        ffn_bias=True,
        tied_head=config.flag("tie_word_embeddings", True),
        positions="learned",
    )


def _trtllm(spec: ModelSpec, config: Config) -> dict[str, Any]:
    keys = {"gpt_variant": "gpt2", "bias": True, "q_scaling": spec.head_size**-0.5 / spec.attention_scale}
    return keys | ({"hidden_act": "gelu_new"} if spec.activation == "gelu_tanh" else {})


GPT2 = Family(
    "gpt2",
    "GPT-2",
    _gpt2,
    {
        "embedding": "wte",
        "positions": "wpe",
        "attention_norm": "ln_1",
        "qkv": whole("attn.c_attn", conv1d=True),
        "out": whole("attn.c_proj", conv1d=True),
        "ffn_norm": "ln_2",
        "ffn.up": whole("mlp.c_fc", conv1d=True),
        "ffn.down": whole("mlp.c_proj", conv1d=True),
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    Trtllm("GPT2LMHeadModel", _trtllm),
    layer_prefix="h",
    holder="transformer",
    requires={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    ignored=lambda spec, config: ["h.*.attn.bias", "h.*.attn.masked_bias"],  # causal masks
)
