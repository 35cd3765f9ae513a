"""SmolLM3: Llama, but that every fourth layer has no RoPE."""

from __future__ import annotations

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family
from trtkit.model.families.llama import TENSORS, llama
from trtkit.model.spec import ModelSpec


def _smollm3(config: Config) -> ModelSpec:
    spec, period = llama(config), config.count("no_rope_layer_interval", 4)
    # Despite its name, the list has 1 for a layer with RoPE.
    has_rope = config.get("no_rope_layers", [(layer + 1) % period != 0 for layer in range(spec.layers)])
    if not isinstance(has_rope, list) or len(has_rope) < spec.layers or any(x not in (0, 1) for x in has_rope):
        raise config.error(f"no_rope_layers must have 0 or 1 for each of {spec.layers} layers")
    is_windowed = config.flag("use_sliding_window")
    spec = spec.with_windows(config.windows(spec.layers, lambda layer: is_windowed and not has_rope[layer]))
    return spec.overriding((layer for layer in range(spec.layers) if not has_rope[layer]), rope=None)


SMOLLM3 = Family(
    "smollm3",
    "SmolLM3",
    _smollm3,
    TENSORS,
    defaults={
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
)
