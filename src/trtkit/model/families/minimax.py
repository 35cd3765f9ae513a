"""MiniMax-M2: Mixtral with sigmoid routing, one norm over all queries and one over all keys, and partial RoPE."""

from __future__ import annotations

from dataclasses import replace

from trtkit.model.families.config import Config
from trtkit.model.families.deepseek import prediction_layers
from trtkit.model.families.family import Family
from trtkit.model.families.llama import TENSORS, like_llama, local_experts
from trtkit.model.families.tensors import experts
from trtkit.model.spec import ModelSpec


def _minimax_m2(config: Config) -> ModelSpec:
    share = config.count("rotary_dim", config.count("head_dim")) / config.count("head_dim")
    spec = like_llama(config.respelled(partial_rotary_factor=config.get("partial_rotary_factor", share)))
    return replace(spec, qk_norm=True, wide_qk_norm=True, experts=replace(local_experts(config), scoring="sigmoid"))


MINIMAX_M2 = Family(
    "minimax_m2",
    "MiniMax-M2",
    _minimax_m2,
    TENSORS
    | experts("block_sparse_moe", gate="w1", up="w3", down="w2")
    | {"router.choice_bias": ("block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias")},
    defaults={
        "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 196608, "rope_theta": 5e6,
        "num_local_experts": 256, "num_experts_per_tok": 8,
    },
    partial_rope=True,
    ignored=lambda spec, config: prediction_layers(spec, config, "num_mtp_modules"),
)  # fmt: skip
