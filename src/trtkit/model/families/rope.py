"""RoPE settings, from any of their spellings."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from trtkit.model.families.config import Config
from trtkit.model.layers import Rope

_GEOMETRY = ("rope_theta", "partial_rotary_factor")
_UNDERSTOOD = {
    *_GEOMETRY, "type", "rope_type", "factor", "original_max_position_embeddings", "attention_factor", "beta_fast",
    "beta_slow", "mscale", "mscale_all_dim", "truncate", "low_freq_factor", "high_freq_factor", "short_factor",
    "long_factor", "finetuned",
}  # fmt: skip
_ONLY_FOR_VLLM = ("attn_factor", "extrapolation_factor", "apply_yarn_scaling")  # transformers ignores them
# Dynamic scaling starts only past max_position_embeddings, where no engine goes.
_KINDS = {"default": "none", "dynamic": "none", "su": "longrope"} | {
    kind: kind for kind in ("linear", "llama3", "yarn", "longrope")
}


def rope_fields(config: Config) -> Config:
    """Every RoPE setting in one place. In a model with two kinds of layers, those of the layers that see everything."""
    parameters = config.section("rope_parameters")
    if "full_attention" in parameters.fields:
        parameters = parameters.section("full_attention")
    fields = {key: config.get(key) for key in _GEOMETRY}
    for spelling in (parameters.fields, config.section("rope_scaling").fields):
        fields |= dict(spelling) | ({"rope_type": spelling.get("rope_type", spelling.get("type"))} if spelling else {})
    return Config({key: value for key, value in fields.items() if key not in _ONLY_FOR_VLLM}, config.owner)


def rope_settings(config: Config) -> Config:
    """The same, if `read_rope` understands them all."""
    settings = rope_fields(config)
    if unknown := sorted(settings.fields.keys() - _UNDERSTOOD):
        raise config.not_implemented(f"the RoPE setting {unknown[0]} is not supported", unknown[0])
    return settings


def with_rope(config: Config, parameters: Mapping[str, Any]) -> Config:
    """With these RoPE settings and no others."""
    return config.respelled(rope_parameters=dict(parameters), **dict.fromkeys(("rope_scaling", *_GEOMETRY)))


def with_default_rope(config: Config, parameters: Mapping[str, Any]) -> Config:
    """For a family whose class stretches RoPE unless the config says otherwise."""
    is_given = config.get("rope_parameters") is not None or config.get("rope_scaling")
    return config if is_given else config.respelled(rope_parameters=dict(parameters))


def without_rope_settings(config: Config, keys: Collection[str]) -> Config:
    """Less those that a family reads for itself."""
    return with_rope(config, {key: value for key, value in rope_fields(config).fields.items() if key not in keys})


def read_rope(config: Config, head_size: int, interleaved: bool = False) -> Rope:
    settings = rope_settings(config)
    dims = int(head_size * settings.number("partial_rotary_factor", 1.0))
    if dims % 2 or not 0 < dims <= head_size:
        raise config.error(f"RoPE cannot rotate {dims} of a head's {head_size} channels")
    rope = Rope(dims, settings.number("rope_theta", 10000.0), interleaved)
    kind = settings.choice("rope_type", _KINDS, "default")
    if kind == "none":
        return rope
    if kind == "linear":
        return replace(rope, scaling="linear", factor=settings.number("factor"))

    length, key = config.count("max_position_embeddings"), "original_max_position_embeddings"
    original = config.count(key, settings.count(key, length))
    rope = replace(rope, original_length=original, factor=settings.number("factor", length / original))
    if kind == "llama3":
        slow, fast = settings.number("low_freq_factor"), settings.number("high_freq_factor")
        if fast <= slow:
            raise config.error("high_freq_factor must be greater than low_freq_factor")
        return replace(rope, scaling="llama3", factor=settings.number("factor"), beta_slow=slow, beta_fast=fast)
    # The first Phi-3 releases called LongRoPE "yarn".
    return _longrope(rope, settings) if kind == "longrope" or settings.get("long_factor") else _yarn(rope, settings)


def _yarn(rope: Rope, settings: Config) -> Rope:
    settings.require({"truncate": True})
    magnitude = yarn_gain(rope.factor)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        gains = [yarn_gain(rope.factor, settings.number(key)) for key in ("mscale", "mscale_all_dim")]
        magnitude = gains[0] / gains[1]
    return replace(
        rope,
        scaling="yarn",
        beta_slow=settings.number("beta_slow", 1.0),
        beta_fast=settings.number("beta_fast", 32.0),
        magnitude=settings.number("attention_factor", magnitude),
    )


def _longrope(rope: Rope, settings: Config) -> Rope:
    magnitude = longrope_gain(rope.factor, rope.original_length)
    return replace(
        rope,
        scaling="longrope",
        short_factors=settings.numbers("short_factor", rope.dims // 2),
        long_factors=settings.numbers("long_factor", rope.dims // 2),
        magnitude=settings.number("attention_factor", magnitude),
    )


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def longrope_gain(factor: float, original_length: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), max(original_length, 2)))


def trtllm_scaling(config: Config, rope: Rope) -> dict[str, Any] | None:
    """The source's scaling, such that TensorRT-LLM reads it as `rope`. It raises at "default" and "dynamic"."""
    if rope.scaling == "none":
        return None
    settings = rope_settings(config).fields
    fields = {key: value for key, value in settings.items() if key not in _GEOMETRY and value is not None}
    fields.pop("rope_type", None)
    if rope.original_length:  # it would assume other values for these than transformers does
        fields |= {"factor": rope.factor, "original_max_position_embeddings": rope.original_length}
    if rope.scaling == "yarn" and rope.factor > 1:
        # It ignores attention_factor, and always takes the ratio of the gains of mscale and mscale_all_dim.
        gain = rope.magnitude * yarn_gain(rope.factor, fields.get("mscale_all_dim", 0.0))
        if not math.isclose(gain, yarn_gain(rope.factor, fields.get("mscale", 1.0))):
            fields |= {"mscale": (gain - 1) / (yarn_gain(rope.factor) - 1), "attention_factor": rope.magnitude}
    return fields | {"type": rope.scaling}
