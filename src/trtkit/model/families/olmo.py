"""OLMo 2 and 3 norm what attention and the FFN give, and not what they read. OLMo 3 adds sliding windows."""

from __future__ import annotations

from dataclasses import replace

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family
from trtkit.model.families.gemma import SANDWICH_TENSORS
from trtkit.model.families.llama import with_attention_bias
from trtkit.model.families.rope import read_rope, rope_settings, with_rope
from trtkit.model.spec import ModelSpec


def _olmo2(config: Config) -> ModelSpec:
    return replace(with_attention_bias(config), block="output_norms", qk_norm=True, wide_qk_norm=True)


def _olmo3(config: Config) -> ModelSpec:
    spec = _olmo2(config).with_windows(config.windows(config.layers(), lambda layer: (layer + 1) % 4 != 0))
    # Only the layers that see everything have their RoPE stretched.
    parameters = config.section("rope_parameters")
    local = {"rope_theta": parameters.get("rope_theta", config.get("rope_theta"))}
    local_config = with_rope(config, local | dict(parameters.section("sliding_attention").fields))
    rope_settings(local_config).require({"partial_rotary_factor": 1.0})
    windowed_layers = (layer for layer, attention in spec.attentions.items() if attention.window)
    return spec.overriding(windowed_layers, rope=read_rope(local_config, spec.head_size))


OLMO2 = Family("olmo2", "OLMo 2", _olmo2, SANDWICH_TENSORS, defaults={"rms_norm_eps": 1e-5})

OLMO3 = Family(
    "olmo3",
    "OLMo 3",
    _olmo3,
    SANDWICH_TENSORS,
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 500000.0, "sliding_window": 4096},
)
