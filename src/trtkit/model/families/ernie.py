"""ERNIE 4.5: Llama with interleaved RoPE. Its experts are chosen by a softmax plus a learned bias."""

from __future__ import annotations

from dataclasses import replace

from trtkit.model.families.config import Config
from trtkit.model.families.deepseek import MOE_TENSORS
from trtkit.model.families.family import Family
from trtkit.model.families.llama import TENSORS, like_llama
from trtkit.model.families.rope import read_rope
from trtkit.model.families.tensors import squeezed
from trtkit.model.layers import Experts
from trtkit.model.spec import ModelSpec

_DEFAULTS = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "tie_word_embeddings": True}
_CHOICE_BIAS = "moe_statics.e_score_correction_bias"


def _ernie(config: Config) -> ModelSpec:
    spec, bias = like_llama(config), config.flag("use_bias")
    rope = read_rope(config, spec.head_size, interleaved=True)
    return replace(spec, rope=rope, qkv_bias=bias, out_bias=bias, ffn_bias=bias)


def _ernie_moe(config: Config) -> ModelSpec:
    spec, width = _ernie(config), config.count("moe_intermediate_size", 1536)
    moe = Experts(
        config.count("moe_num_experts", 64),
        config.count("moe_k", 6),
        width,
        shared_width=width * config.count("moe_num_shared_experts", 2, least=0),
        biased_choice=True,
    )
    first, last = config.count("moe_layer_start_index", 1, least=0), config.count("moe_layer_end_index", -1, least=-1)
    sparse, step = range(first, spec.layers if last == -1 else last + 1), config.count("moe_layer_interval", 1)
    dense = (layer for layer in range(spec.layers) if layer not in sparse or (layer + 1) % step)
    return replace(spec, experts=moe).overriding(dense, experts=None)


ERNIE = Family(
    "ernie4_5",
    "ERNIE 4.5",
    _ernie,
    TENSORS,
    defaults=_DEFAULTS | {"head_dim": 128, "num_key_value_heads": 2},
)

ERNIE_MOE = Family(
    "ernie4_5_moe",
    "ERNIE 4.5 MoE",
    _ernie_moe,
    MOE_TENSORS | {"router.choice_bias": (squeezed(f"mlp.{_CHOICE_BIAS}", 0), squeezed(f"mlp.gate.{_CHOICE_BIAS}", 0))},
    defaults=_DEFAULTS | {"num_key_value_heads": 4},
    requires={"use_bias": False, "moe_norm_min": 1e-12},
    inert=frozenset({"num_nextn_predict_layers", "num_mtp_layers"}),
    ignored=lambda spec, config: ["mtp_*"],  # the layer that drafts a further token
)
