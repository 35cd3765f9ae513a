"""Cohere 2: attention and FFN side by side, after a layer norm without a bias. Only layers with a window have RoPE."""

from __future__ import annotations

from dataclasses import replace

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family
from trtkit.model.families.llama import TENSORS, with_attention_bias
from trtkit.model.families.rope import read_rope
from trtkit.model.spec import ModelSpec


def _cohere2(config: Config) -> ModelSpec:
    spec, period = with_attention_bias(config), config.count("sliding_window_pattern", 4)
    spec = replace(
        spec,
        block="parallel",
        norm="layer_no_bias",
        norm_eps=config.number("layer_norm_eps", 1e-5),
        rope=read_rope(config, spec.head_size, interleaved=True),
        logit_scale=config.number("logit_scale", 0.0625),
    ).with_windows(config.windows(spec.layers, lambda layer: (layer + 1) % period != 0))
    return spec.overriding((layer for layer, attention in spec.attentions.items() if not attention.window), rope=None)


COHERE2 = Family(
    "cohere2",
    "Command R7B, Command A",
    _cohere2,
    TENSORS,
    defaults={"max_position_embeddings": 8192, "sliding_window": 4096, "tie_word_embeddings": True},
    inert=frozenset({"_sliding_window_pattern"}),
)
