"""The text model inside a multimodal one. Without images or sound, it alone decides the logits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trtkit.model.families.config import Config
from trtkit.model.families.rope import rope_settings

# The models that hand text to their language model unchanged, each with the type that this has unless it names one.
# PaliGemma is not among them, as its prompts attend both ways, nor Granite Speech, which switches an adapter.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "idefics2": "mistral",
    **dict.fromkeys(
        ("llava", "llava_next", "llava_next_video", "vipllava", "video_llava", "idefics3", "smolvlm", "deepseek_vl"),
        "llama",
    ),
    **dict.fromkeys(("llava_onevision", "internvl", "got_ocr2", "ovis2", "qwen2_audio"), "qwen2"),
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    **dict.fromkeys(("qwen3_5", "minicpmv4_6", "minicpmv4_7", "minicpm_ocr"), "qwen3_5_text"),
    "qwen3_5_moe": "qwen3_5_moe_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "glm4v_moe": "glm4v_moe_text",
    "nemotron_h_omni": "nemotron_h",
    **dict.fromkeys(("aya_vision", "cohere2_vision"), "cohere2"),
}
# These give RoPE three positions, for time, height and width. In text all three are equal, which is plain RoPE.
_THREE_POSITIONS = {
    "qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3", "glm4v_moe_text": "glm4_moe",
}  # fmt: skip
# Settings of the text model that transformers' class for the whole model does not heed.
_OVERRULED: dict[str, Mapping[str, Any]] = {"cohere2_vision": {"logit_scale": 1.0}, "glm4v_moe": {"use_qk_norm": False}}
_INHERITED = ("quantization_config", "bos_token_id", "eos_token_id", "pad_token_id")

# A text_config may leave out every key that has the default of its own class.
_7B = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_QWEN = _7B | {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32}
_QWEN2_VL = {
    "vocab_size": 152064, "hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64,
    "num_key_value_heads": 8, "intermediate_size": 29568, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
    "max_window_layers": 80,
}  # fmt: skip
_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "llama": _7B | {"intermediate_size": 11008},
    "mistral": _7B | {"intermediate_size": 14336},
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3_vl_text": _QWEN | {"max_position_embeddings": 128000},
    "ministral3": _7B | {"vocab_size": 131072, "num_hidden_layers": 34, "intermediate_size": 14336},
    "qwen3_5_text": _7B | {"vocab_size": 248320, "num_attention_heads": 16, "intermediate_size": 12288},
    "qwen3_5_moe_text": {"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16},
    "glm4v_moe_text": {
        "vocab_size": 151424, "hidden_size": 4096, "num_hidden_layers": 46, "num_attention_heads": 96,
        "intermediate_size": 10944, "max_position_embeddings": 65536, "attention_bias": True, "rope_theta": 10000.0,
    },
    "nemotron_h": {
        "vocab_size": 131072, "hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 21504,
        "hybrid_override_pattern": "ME*-",
    },
    "cohere2": {
        "vocab_size": 256000, "hidden_size": 8192, "num_hidden_layers": 40, "num_attention_heads": 64,
        "intermediate_size": 22528,
    },
}  # fmt: skip


def text_model_fields(outer: Config) -> dict[str, Any]:
    """As the config.json of the text model alone would have them."""
    model_type = MULTIMODAL[outer.get("model_type")]
    # The first releases of some have the text model's settings under another name, or at the top.
    fields = dict(outer.section("text_config").fields or outer.section("llm_config").fields or outer.fields)
    if fields.get("model_type") not in (None, outer.get("model_type")):
        model_type = str(fields["model_type"])
    inherited = {key: outer.get(key) for key in _INHERITED if outer.get(key) is not None}
    fields = {**_DEFAULTS.get(model_type, {}), **inherited, **fields, "model_type": model_type}
    fields |= _OVERRULED.get(outer.get("model_type"), {})
    # transformers 4 heeds the text model's setting, and 5 the outer one. A head that is there and differs unties it.
    if outer.flag("tie_word_embeddings"):
        fields["tie_word_embeddings"] = True
    if model_type in _THREE_POSITIONS:
        text = Config(fields, outer.owner)
        fields |= {key: _one_position(text.section(key)) for key in ("rope_scaling", "rope_parameters")}
        fields["model_type"] = _THREE_POSITIONS[model_type]
        rope_settings(Config(fields, outer.owner)).number("rope_theta")  # releases differ in Qwen3-VL's default
    return fields


def _one_position(rope: Config) -> dict[str, Any] | None:
    settings = {key: value for key, value in rope.fields.items() if not key.startswith("mrope_")}
    return {key: "default" if value == "mrope" else value for key, value in settings.items()} or None
