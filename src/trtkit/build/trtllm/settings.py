"""The settings of a `ModelSpec` that each of TensorRT-LLM's model classes honours.

Those classes ignore what they do not know, and hard-code some of the rest. So these are allow-lists: a setting that a
family does not list must have its default value, and a new field is refused until it is listed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from trtkit.model.spec import ModelSpec

ANY = None
Honoured = Mapping[str, "tuple[object, ...] | None"]  # for each setting, the values that it may have


def _any(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, ANY)


_COMMON = _any(
    "family", "vocab_size", "hidden_size", "layers", "heads", "kv_heads", "ffn_width", "max_positions", "norm_eps",
    "tied_head", "rope", "rope.base", "rope.factor", "rope.original_length", "rope.beta_slow", "rope.beta_fast",
    "rope.short_factors", "rope.long_factors", "rope.magnitude",
)  # fmt: skip
_EXPERTS = _any("experts", "experts.count", "experts.top_k", "experts.width")
_BIASES = _any("qkv_bias", "out_bias", "ffn_bias")
_SCALINGS = ("none", "linear", "llama3")
_GEMMA2 = _any("embedding_scale", "attention_scale") | {"block": ("sandwich",)}
_GEMMA3 = _GEMMA2 | _any("window_rope", "window_rope.base") | {"qk_norm": (True,), "rope.scaling": _SCALINGS}

_LLAMA = _COMMON | _any("head_size", "activation", "windows") | {"rope.scaling": (*_SCALINGS, "yarn")}
_QWEN_EXPERTS = _EXPERTS | _any("experts.normalize", "experts.shared_width", "experts.shared_gate")
_GRANITE = _LLAMA | _any("qkv_bias", "out_bias", "attention_scale", "embedding_scale", "residual_scale", "logit_scale")
_GEMMA = _LLAMA | _any("qkv_bias", "out_bias", "embedding_scale")
_GPT = _COMMON | _BIASES | _any("activation") | {"norm": ("layer",), "gated": (False,)}
# The decoding kernel for interleaved RoPE leaves out YaRN's magnitude.
_GLM = _COMMON | _BIASES | _any("rope.dims") | {"rope.interleaved": (True,), "rope.scaling": _SCALINGS}

ENGINES: dict[str, Honoured] = {
    "llama": _LLAMA | _BIASES,
    "mistral": _LLAMA,
    "mixtral": _LLAMA | _EXPERTS,
    "granite": _GRANITE | _BIASES,
    "granitemoe": _GRANITE | _EXPERTS,
    "qwen2": _LLAMA | _any("qkv_bias"),
    "qwen2_moe": _LLAMA | _any("qkv_bias") | _QWEN_EXPERTS,
    "qwen3": _LLAMA | {"qk_norm": (True,)},
    "qwen3_moe": _LLAMA | {"qk_norm": (True,)} | _QWEN_EXPERTS,
    "gemma": _GEMMA,
    "gemma2": _GEMMA | _GEMMA2 | _any("attention_softcap", "logit_softcap"),
    "gemma3_text": _GEMMA | _GEMMA3 | _any("logit_softcap"),  # with YaRN, its windowed layers lack RoPE tables
    "phi3": _COMMON | _any("rope.dims", "windows") | {"rope.scaling": ("none", "longrope")},
    "gpt2": _GPT | _any("attention_scale") | {"positions": ("learned",)},
    "falcon": _GPT | {"positions": ("rope", "alibi"), "block": ("sequential", "parallel", "parallel_two_norms")},
    "chatglm": _GLM,
    "glm": _GLM,
    "deepseek": _LLAMA | _EXPERTS | _any("experts.normalize", "experts.shared_width", "experts.first_layer"),
}

# Most classes apply no window, so the length is capped at it instead.
_PLAIN = _COMMON | _any("head_size", "windows")
# YaRN's table is laid out for latent attention, and the ordinary kernel misreads it. Only Qwen2 can go around that
# kernel, and Qwen3's own applies no scaling at all.
_SCALED = _PLAIN | {"rope.scaling": _SCALINGS}
_QWEN2 = _PLAIN | {"qkv_bias": (True,)}
_QWEN3 = _PLAIN | _any("qkv_bias", "out_bias") | {"qk_norm": (True,)}

PYTORCH: dict[str, Honoured] = {
    "llama": _SCALED | _BIASES,
    "mistral": _SCALED,
    "mixtral": _SCALED | _EXPERTS,
    "qwen2": _QWEN2 | {"rope.scaling": ("none", "yarn")},
    "qwen2_moe": _QWEN2 | _QWEN_EXPERTS | {"experts.normalize": (False,)},
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3 | _EXPERTS,
    "gemma3_text": _PLAIN | _GEMMA3 | {"activation": ("gelu_tanh",)},
    "phi3": _COMMON | _any("rope.dims", "windows") | {"rope.scaling": ("none", "longrope")},
    "deepseek_v3": _COMMON
    | _EXPERTS
    | _any("head_size", "attention_scale", "mla", "mla.q_lora_rank", "mla.qk_nope_head_dim", "mla.v_head_dim")
    | _any("experts.scale", "experts.groups", "experts.top_groups", "experts.shared_width", "experts.first_layer")
    | {"rope.scaling": ("none", "yarn"), "rope.interleaved": (True,), "experts.scoring": ("sigmoid",)}
    | {"rope.dims": (64,), "mla.kv_lora_rank": (512,)},
}


def unhonoured(spec: ModelSpec, honoured: Honoured) -> str | None:
    """The first setting that the class would ignore, with its value."""
    for name, value, default in _settings(spec, spec):
        allowed = honoured.get(name, (default,))
        if allowed is not ANY and not any(_same(value, other) for other in allowed):
            return name if is_dataclass(value) else f"{name} = {value}"
    return None


def _settings(part: Any, spec: ModelSpec, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each field's dotted name, its value and its default."""
    # What a class works out from the other settings, unless it reads these.
    derived = {
        "head_size": spec.hidden_size / spec.heads,
        "attention_scale": spec.head_size**-0.5,
        "dims": spec.head_size,
        "norm_eps": spec.norm_eps,
    }
    for field in fields(part):
        value = getattr(part, field.name)
        yield prefix + field.name, value, derived.get(field.name, field.default)
        if is_dataclass(value):
            yield from _settings(value, spec, f"{prefix}{field.name}.")


def _same(value: object, other: object) -> bool:
    return math.isclose(value, other) if isinstance(value, float) and isinstance(other, float) else value == other
