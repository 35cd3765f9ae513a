"""GLM: interleaved RoPE over half of each head, under its makers' names or under those of transformers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family, Trtllm
from trtkit.model.families.llama import TENSORS, like_llama
from trtkit.model.families.rope import read_rope
from trtkit.model.families.tensors import fused_ffn
from trtkit.model.layers import Rope
from trtkit.model.parallelism import Layout
from trtkit.model.spec import ModelSpec

_EARLY_VOCABULARY = 65024  # ChatGLM2 and 3
_DEFAULTS = {
    "head_dim": 128, "num_key_value_heads": 2, "max_position_embeddings": 131072, "rms_norm_eps": 1.5625e-07,
    "partial_rotary_factor": 0.5,
}  # fmt: skip
_TENSORS = TENSORS | fused_ffn("mlp.gate_up_proj")
_LAYOUT = Layout(fused_gate_up=True)


def _glm(config: Config) -> ModelSpec:
    spec = like_llama(config)
    rope = read_rope(config, spec.head_size, interleaved=True)
    return replace(spec, rope=rope, qkv_bias=config.flag("attention_bias", True))


def _version(config: Config) -> str:
    versions = {name: name for name in ("chatglm2", "chatglm3", "glm4")}
    if config.get("padded_vocab_size") != _EARLY_VOCABULARY:
        return config.choice("chatglm_version", versions, "glm4")
    named = next((name for name in versions if name in str(config.get("_name_or_path")).lower()), None)
    if not named and not config.get("chatglm_version") and config.get("rope_ratio", 1) != 1:
        raise config.error(
            'rope_ratio means different things in ChatGLM2 and 3. Add "chatglm_version": "chatglm2" or "chatglm3"'
        )
    return config.choice("chatglm_version", versions, named or "chatglm3")


def _chatglm(config: Config) -> ModelSpec:
    heads, head_size = config.count("num_attention_heads"), config.count("kv_channels")
    ratio, bias = config.number("rope_ratio", 1.0), config.flag("add_bias_linear")
    rope = Rope(head_size // 2, 10000.0 * ratio, interleaved=True)
    if _version(config) == "chatglm2" and ratio != 1:
        rope = replace(rope, base=10000.0, scaling="linear", factor=ratio)
    return ModelSpec(
        family="chatglm",
        vocab_size=config.count("padded_vocab_size"),
        hidden_size=config.count("hidden_size"),
        layers=config.layers("num_layers"),
        heads=heads,
        kv_heads=config.count("multi_query_group_num"),
        head_size=head_size,
        ffn_width=config.count("ffn_hidden_size"),
        max_positions=config.count("seq_length"),
        attention_scale=head_size**-0.5,
        norm_eps=config.number("layernorm_epsilon", 1e-5),
        qkv_bias=bias or config.flag("add_qkv_bias"),
        out_bias=bias,
        ffn_bias=bias,
        rope=rope,
    )


def _trtllm(spec: ModelSpec, config: Config) -> dict[str, Any]:
    assert spec.rope
    keys = {
        "chatglm_version": _version(config),
        "rotary_pct": spec.rope.dims / spec.head_size,
        "add_qkv_bias": spec.qkv_bias,
        "add_bias_linear": spec.out_bias,
        "rmsnorm": True,
    }
    if spec.rope.scaling == "linear":
        keys["rotary_scaling"] = {"type": "linear", "factor": spec.rope.factor}
    return keys


CHATGLM = Family(
    "chatglm",
    "ChatGLM2, ChatGLM3, GLM-4",
    _chatglm,
    {
        "embedding": "embedding.word_embeddings",
        "attention_norm": "input_layernorm",
        "qkv": "self_attention.query_key_value",
        "out": "self_attention.dense",
        "ffn_norm": "post_attention_layernorm",
        **fused_ffn("mlp.dense_h_to_4h"),
        "ffn.down": "mlp.dense_4h_to_h",
        "final_norm": "encoder.final_layernorm",
        "head": "output_layer",
    },
    Trtllm("ChatGLMModel", _trtllm, _LAYOUT, pipelines=False),
    layer_prefix="encoder.layers",
    holder="transformer",
    defaults={"multi_query_attention": False},
    requires={
        "position_encoding_2d": False,  # the first ChatGLM
        "multi_query_attention": True,
        "rmsnorm": True,
        "post_layer_norm": True,
        "apply_residual_connection_post_layernorm": False,
        "pre_seq_len": None,
        "quantization_bit": 0,
    },
    partial_rope=True,
)

GLM = Family(
    "glm",
    "GLM-4 (the -hf releases)",
    _glm,
    _TENSORS,
    Trtllm("ChatGLMModel", _trtllm, _LAYOUT, pipelines=False),
    defaults=_DEFAULTS,
    partial_rope=True,
)

GLM4 = Family(
    "glm4",
    "GLM-4-0414",
    lambda config: replace(_glm(config), block="sandwich"),
    _TENSORS | {"attention_post_norm": "post_self_attn_layernorm", "ffn_post_norm": "post_mlp_layernorm"},
    Trtllm("Glm4ForCausalLM", _trtllm, _LAYOUT, never="it lacks this architecture"),
    outgrows_float16=True,
    defaults=_DEFAULTS,
    partial_rope=True,
)
