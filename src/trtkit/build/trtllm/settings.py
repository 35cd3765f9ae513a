"""The settings of a `ModelSpec` that each of TensorRT-LLM's model classes honours.

Those classes ignore what they do not know, and hard-code some of the rest. So these are allow-lists: a setting that a
family does not list must have its default value, and a new field is refused until it is listed.
"""

from __future__ import annotations

from trtkit.model.settings import AllowList, any_value

_COMMON = any_value(
    "family", "vocab_size", "hidden_size", "layers", "heads", "kv_heads", "ffn_width", "max_positions", "norm_eps",
    "tied_head", "rope", "rope.base", "rope.factor", "rope.original_length", "rope.beta_slow", "rope.beta_fast",
    "rope.short_factors", "rope.long_factors", "rope.magnitude",
)  # fmt: skip
_EXPERTS = any_value("experts", "experts.count", "experts.top_k", "experts.width")
_DENSE_FIRST = {"overrides.experts": (None,)}  # which only the first layers of a DeepSeek model have
_WINDOWS = ("sliding_window", "overrides.sliding_window")
_BIASES = any_value("qkv_bias", "out_bias", "ffn_bias")
_SCALINGS = ("none", "linear", "llama3")
_GEMMA2 = any_value("embedding_scale", "attention_scale") | {"block": ("sandwich",)}
_GEMMA3 = _GEMMA2 | any_value("overrides.rope", "overrides.rope.base") | {"qk_norm": (True,), "rope.scaling": _SCALINGS}

_LLAMA = _COMMON | any_value("head_size", "activation", *_WINDOWS) | {"rope.scaling": (*_SCALINGS, "yarn")}
_QWEN_EXPERTS = _EXPERTS | any_value("experts.normalize", "experts.shared_width", "experts.shared_gate")
_GRANITE = _LLAMA | any_value(
    "qkv_bias", "out_bias", "attention_scale", "embedding_scale", "residual_scale", "logit_scale"
)
_GEMMA = _LLAMA | any_value("qkv_bias", "out_bias", "embedding_scale")
_GPT = _COMMON | _BIASES | any_value("activation") | {"norm": ("layer",), "gated": (False,)}
# The decoding kernel for interleaved RoPE leaves out YaRN's magnitude.
_GLM = _COMMON | _BIASES | any_value("rope.dims") | {"rope.interleaved": (True,), "rope.scaling": _SCALINGS}

ENGINES: dict[str, AllowList] = {
    "llama": _LLAMA | _BIASES,
    "mistral": _LLAMA,
    "mixtral": _LLAMA | _EXPERTS,
    "granite": _GRANITE | _BIASES,
    "granitemoe": _GRANITE | _EXPERTS,
    "qwen2": _LLAMA | any_value("qkv_bias"),
    "qwen2_moe": _LLAMA | any_value("qkv_bias") | _QWEN_EXPERTS,
    "qwen3": _LLAMA | {"qk_norm": (True,)},
    "qwen3_moe": _LLAMA | {"qk_norm": (True,)} | _QWEN_EXPERTS,
    "gemma": _GEMMA,
    "gemma2": _GEMMA | _GEMMA2 | any_value("attention_softcap", "logit_softcap"),
    "gemma3_text": _GEMMA | _GEMMA3 | any_value("logit_softcap"),  # with YaRN, its windowed layers lack RoPE tables
    "phi3": _COMMON | any_value("rope.dims", *_WINDOWS) | {"rope.scaling": ("none", "longrope")},
    "gpt2": _GPT | any_value("attention_scale") | {"positions": ("learned",)},
    "falcon": _GPT | {"positions": ("rope", "alibi"), "block": ("sequential", "parallel", "parallel_two_norms")},
    "chatglm": _GLM,
    "glm": _GLM,
    "deepseek": _LLAMA | _EXPERTS | any_value("experts.normalize", "experts.shared_width") | _DENSE_FIRST,
}

# Most classes apply no window, so the length is capped at it instead.
_PLAIN = _COMMON | any_value("head_size", *_WINDOWS)
# YaRN's table is laid out for latent attention, and the ordinary kernel misreads it. Only Qwen2 can go around that
# kernel, and Qwen3's own applies no scaling at all.
_SCALED = _PLAIN | {"rope.scaling": _SCALINGS}
_QWEN2 = _PLAIN | {"qkv_bias": (True,)}
_QWEN3 = _PLAIN | any_value("qkv_bias", "out_bias") | {"qk_norm": (True,)}

PYTORCH: dict[str, AllowList] = {
    "llama": _SCALED | _BIASES,
    "mistral": _SCALED,
    "mixtral": _SCALED | _EXPERTS,
    "qwen2": _QWEN2 | {"rope.scaling": ("none", "yarn")},
    "qwen2_moe": _QWEN2 | _QWEN_EXPERTS | {"experts.normalize": (False,)},
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3 | _EXPERTS,
    "gemma3_text": _PLAIN | _GEMMA3 | {"activation": ("gelu_tanh",)},
    "phi3": _COMMON | any_value("rope.dims", *_WINDOWS) | {"rope.scaling": ("none", "longrope")},
    "deepseek_v3": _COMMON
    | _EXPERTS
    | any_value("head_size", "attention_scale", "mla", "mla.q_lora_rank", "mla.qk_nope_head_dim", "mla.v_head_dim")
    | any_value("experts.scale", "experts.groups", "experts.top_groups", "experts.shared_width")
    | _DENSE_FIRST
    | {"rope.scaling": ("none", "yarn"), "rope.interleaved": (True,), "experts.scoring": ("sigmoid",)}
    | {"rope.dims": (64,), "mla.kv_lora_rank": (512,)},
}
