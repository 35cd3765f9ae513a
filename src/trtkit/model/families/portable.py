"""A text model's config.json in a spelling that transformers 4 and 5 read alike."""

from __future__ import annotations

from typing import Any

from trtkit.model.families import Description
from trtkit.model.families.gemma import GEMMA3, local_rope
from trtkit.model.families.neox import GPT_NEOX
from trtkit.model.families.rope import rope_settings

_DROPPED = (
    "auto_map", "quantization_config", "rope_parameters", "text_config", "transformers_version", "vision_config",
)  # fmt: skip


def portable_config(model: Description, dtype: str) -> dict[str, Any]:
    """transformers 4, which TensorRT-LLM 1.2 pins, would ignore what 5 has renamed, and take defaults instead."""
    family, source, spec = model
    config = {key: value for key, value in source.fields.items() if key not in _DROPPED}
    config |= {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": spec.tied_head}
    if spec.experts and family.model_type.startswith("qwen"):
        config.pop("num_local_experts", None)
        config["num_experts"] = spec.experts.count
    if spec.rope and source.get("rope_parameters"):
        scaling = {key: value for key, value in rope_settings(source).fields.items() if value is not None}
        config |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
        if spec.rope.scaling == "longrope":  # transformers 4 demands these three keys and no others
            config["original_max_position_embeddings"] = spec.rope.original_length
            scaling = {
                "type": "longrope",
                "short_factor": scaling["short_factor"],
                "long_factor": scaling["long_factor"],
            }
        config["rope_scaling"] = None if scaling.get("rope_type") == "default" else scaling or None
        if family is GEMMA3:
            config["rope_local_base_freq"] = local_rope(spec, source).base
        if family is GPT_NEOX:
            settings = rope_settings(source)
            config["rotary_pct"] = settings.get("partial_rotary_factor", config["rotary_pct"])
            config["rotary_emb_base"] = spec.rope.base
    return config
