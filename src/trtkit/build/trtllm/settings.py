"""What each of TensorRT-LLM's model classes can do, by family: the settings that it honours, and its peculiarities.

Those classes ignore what they do not know, and hard-code some of the rest. So the settings are allow-lists: one that a
family does not list must have its default value, and a new field is refused until it is listed.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from trtkit.build.trtllm.formats import FP8_BLOCK_GEMM, FP8_CHANNEL_GEMM, INT4_GEMM, INT8_GEMM, TrtllmGemm
from trtkit.model.settings import AllowList, any_value


@dataclass(frozen=True)
class EngineClass:
    """A model class of the engine backend."""

    settings: AllowList
    fuses_all_reduce: Literal["never", "without a bias", "always"] = "never"  # with the residual add and the norm
    sums_parallel_biases: bool = False  # a parallel block adds its output biases on every rank, before the all-reduce


@dataclass(frozen=True)
class PytorchClass:
    """A model class of the PyTorch backend."""

    settings: AllowList
    # Where it applies no sliding window, the length is capped at the window instead.
    applies_windows: Literal["never", "if uniform, from 1.4", "always"] = "never"
    fuses_qk_norm: bool = False  # with RoPE, in a kernel that takes only bfloat16 and a few head sizes
    cannot_split: tuple[TrtllmGemm, ...] = ()  # the scales of the matrices that the family's files store fused
    mixes_formats: bool = True
    all_reduce_reads_input_scales: bool = False  # those of every gate and up, which one kept as floats lacks
    norms_read_nvfp4_scales: bool = False  # likewise, and no switch turns that off
    expert_width_key: str = "moe_intermediate_size"
    has_local_rope: bool = False  # a RoPE base of their own for the layers with a window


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
_BIASED_GPT = _GPT | dict.fromkeys(_BIASES, (True,))
# The decoding kernel for interleaved RoPE leaves out YaRN's magnitude.
_GLM = _COMMON | _BIASES | any_value("rope.dims") | {"rope.interleaved": (True,), "rope.scaling": _SCALINGS}

_PHI3 = _COMMON | any_value("rope.dims", *_WINDOWS) | {"rope.scaling": ("none", "longrope")}

ENGINES = {
    "llama": EngineClass(_LLAMA | _BIASES, fuses_all_reduce="always"),
    "mistral": EngineClass(_LLAMA),
    "mixtral": EngineClass(_LLAMA | _EXPERTS),
    "granite": EngineClass(_GRANITE | _BIASES),
    "granitemoe": EngineClass(_GRANITE | _EXPERTS),
    "qwen2": EngineClass(_LLAMA | any_value("qkv_bias")),
    "qwen2_moe": EngineClass(_LLAMA | any_value("qkv_bias") | _QWEN_EXPERTS),
    "qwen3": EngineClass(_LLAMA | {"qk_norm": (True,)}),
    "qwen3_moe": EngineClass(_LLAMA | {"qk_norm": (True,)} | _QWEN_EXPERTS),
    "gemma": EngineClass(_GEMMA),
    "gemma2": EngineClass(
        _GEMMA | _GEMMA2 | any_value("attention_softcap", "logit_softcap"), fuses_all_reduce="without a bias"
    ),
    # With YaRN, its windowed layers would lack RoPE tables.
    "gemma3_text": EngineClass(_GEMMA | _GEMMA3 | any_value("logit_softcap")),
    "phi3": EngineClass(_PHI3),
    "gpt2": EngineClass(_GPT | any_value("attention_scale") | {"positions": ("learned",)}),
    "falcon": EngineClass(
        _GPT | {"positions": ("rope", "alibi"), "block": ("sequential", "parallel", "parallel_two_norms")},
        sums_parallel_biases=True,
    ),
    "gpt_neox": EngineClass(_BIASED_GPT | any_value("rope.dims") | {"block": ("parallel_two_norms",)}),
    "opt": EngineClass(
        _BIASED_GPT
        | any_value("final_norm", "embedding_size")
        | {"positions": ("learned",), "block": ("sequential", "post_ln")}
    ),
    "chatglm": EngineClass(_GLM),
    "glm": EngineClass(_GLM),
    "deepseek": EngineClass(_LLAMA | _EXPERTS | any_value("experts.normalize", "experts.shared_width") | _DENSE_FIRST),
}

_PLAIN = _COMMON | any_value("head_size", *_WINDOWS)
# YaRN's table is laid out for MLA, and the ordinary kernel misreads it. Only Qwen2 can go around that
# kernel, and Qwen3's own applies no scaling at all.
_SCALED = _PLAIN | {"rope.scaling": _SCALINGS}
_QWEN2 = _PLAIN | {"qkv_bias": (True,)}
_QWEN3 = _PLAIN | any_value("qkv_bias", "out_bias") | {"qk_norm": (True,)}
_DEEPSEEK_V3 = (
    _COMMON
    | _EXPERTS
    | any_value("head_size", "attention_scale", "mla", "mla.q_lora_rank", "mla.qk_nope_head_dim", "mla.v_head_dim")
    | any_value("experts.scale", "experts.groups", "experts.top_groups", "experts.shared_width")
    | _DENSE_FIRST
    | {"rope.scaling": ("none", "yarn"), "rope.interleaved": (True,), "experts.scoring": ("sigmoid",)}
    | {"rope.dims": (64,), "mla.kv_lora_rank": (512,)}
)

PYTORCH = {
    "llama": PytorchClass(_SCALED | _BIASES, all_reduce_reads_input_scales=True, norms_read_nvfp4_scales=True),
    "mistral": PytorchClass(_SCALED, applies_windows="if uniform, from 1.4"),
    "mixtral": PytorchClass(
        _SCALED | _EXPERTS, applies_windows="if uniform, from 1.4", expert_width_key="intermediate_size"
    ),
    "qwen2": PytorchClass(_QWEN2 | {"rope.scaling": ("none", "yarn")}),
    "qwen2_moe": PytorchClass(_QWEN2 | _QWEN_EXPERTS | {"experts.normalize": (False,)}),
    "qwen3": PytorchClass(_QWEN3, fuses_qk_norm=True),
    "qwen3_moe": PytorchClass(_QWEN3 | _EXPERTS, fuses_qk_norm=True),
    "gemma3_text": PytorchClass(
        _PLAIN | _GEMMA3 | {"activation": ("gelu_tanh",)}, applies_windows="always", has_local_rope=True
    ),
    "phi3": PytorchClass(_PHI3, cannot_split=(INT8_GEMM, INT4_GEMM, FP8_CHANNEL_GEMM, FP8_BLOCK_GEMM)),
    "deepseek_v3": PytorchClass(_DEEPSEEK_V3, mixes_formats=False, norms_read_nvfp4_scales=True),
}
