"""Ministral 3: Mistral with YaRN, and queries that grow with their position past the original length."""

from __future__ import annotations

from dataclasses import replace

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family
from trtkit.model.families.llama import TENSORS, windowed
from trtkit.model.families.rope import rope_fields, with_default_rope, without_rope_settings
from trtkit.model.spec import ModelSpec

_BETA, _LENGTH = "llama_4_scaling_beta", "original_max_position_embeddings"
_YARN = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "attention_factor": 1.0, _LENGTH: 16384, _BETA: 0.1}


def _ministral3(config: Config) -> ModelSpec:
    config = with_default_rope(config, _YARN)
    spec, settings = windowed(without_rope_settings(config, (_BETA, "max_position_embeddings"))), rope_fields(config)
    assert spec.rope
    if settings.get(_BETA, 0) == 0:
        return spec
    length = spec.rope.original_length or settings.count(_LENGTH)
    return replace(spec, rope=replace(spec.rope, query_scaling_beta=settings.number(_BETA), original_length=length))


MINISTRAL3 = Family(
    "ministral3",
    "Ministral 3",
    _ministral3,
    TENSORS,
    defaults={"head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5},
    foreign=frozenset({"layer_types"}),
)
