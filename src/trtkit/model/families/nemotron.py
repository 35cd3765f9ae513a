"""Nemotron-H: each layer is one of Mamba-2, attention without positions, an FFN, or experts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trtkit.model.families.config import ACTIVATIONS, MAX_REPEATS, Config
from trtkit.model.families.deepseek import INERT, read_experts
from trtkit.model.families.family import Family
from trtkit.model.families.recurrent import mamba_tensors, with_step_limits
from trtkit.model.families.tensors import ffn, part, separate_qkv
from trtkit.model.layers import Activation, Experts, Mamba2
from trtkit.model.spec import ModelSpec

# A layer's letter in `hybrid_override_pattern`, by its name in the list that transformers 5 writes instead.
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
_ACTIVATIONS: dict[str, Activation] = ACTIVATIONS | {"relu2": "relu2"}
# Older names, which overrule the newer in transformers.
_OLD_NAMES = {
    "mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit", "layer_types": "layers_block_type",
}  # fmt: skip


def _pattern(config: Config) -> str:
    listed, pattern = config.get("layers_block_type"), config.get("hybrid_override_pattern")
    if isinstance(listed, list):
        pattern = "".join(config.choices("layers_block_type", _LETTERS, listed))
    elif listed is not None:
        raise config.error("layers_block_type must be a list of names")
    if not isinstance(pattern, str) or not 0 < len(pattern) <= MAX_REPEATS or set(pattern) - set(_LETTERS.values()):
        raise config.error(f"hybrid_override_pattern must have M, *, - or E for each of 1 to {MAX_REPEATS} layers")
    return pattern


def _mamba(config: Config) -> Mamba2:
    groups = config.count("n_groups", 8)
    mamba = Mamba2(
        config.count("mamba_num_heads", 128),
        config.count("mamba_head_dim", 64),
        groups,
        config.count("ssm_state_size", 128),
        config.count("conv_kernel", 4),
        conv_bias=config.flag("use_conv_bias", True),
        bias=config.flag("use_bias"),
        norm_groups=groups,
    )
    return with_step_limits(mamba, config, "time_step_limit")


def _experts(config: Config) -> Experts:
    config.require({"mlp_bias": False})
    return replace(
        read_experts(config, grouped=True, scoring="sigmoid"),
        shared_width=config.count("moe_shared_expert_intermediate_size", 7688),
        latent_size=config.count("moe_latent_size", 0),
    )


def _nemotron_h(config: Config) -> ModelSpec:
    renamed = {new: config.get(old) for old, new in _OLD_NAMES.items() if config.get(old) is not None}
    config = config.respelled(**renamed)
    pattern, heads = _pattern(config), config.count("num_attention_heads")
    head_size = config.count("head_dim", config.count("attention_head_dim", 128))
    spec = ModelSpec(
        family="nemotron_h",
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        layers=len(pattern),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        ffn_width=config.count("intermediate_size"),
        max_positions=config.count("max_position_embeddings", 4096),
        attention_scale=head_size**-0.5,
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        activation=config.choice("mlp_hidden_act", _ACTIVATIONS, "relu2"),
        gated=False,
        ffn_bias=config.flag("mlp_bias"),
        tied_head=config.flag("tie_word_embeddings"),
        mamba=_mamba(config) if "M" in pattern else None,
        experts=_experts(config) if "E" in pattern else None,
    )
    differences: dict[str, dict[str, Any]] = {
        "M*": {"has_ffn": False}, "-E": {"has_mixer": False}, "*-E": {"mamba": None}, "M*-": {"experts": None},
    }  # fmt: skip
    for letters, settings in differences.items():
        spec = spec.overriding((layer for layer, letter in enumerate(pattern) if letter in letters), **settings)
    return spec


NEMOTRON_H = Family(
    "nemotron_h",
    "Nemotron-H, Nemotron Nano 2, Nemotron 3",
    _nemotron_h,
    {
        "embedding": ("embeddings", "embedding"),  # transformers 5.5 saves the second
        "attention_norm": "norm",
        "qkv": separate_qkv("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        "out": "mixer.o_proj",
        **mamba_tensors("mixer"),
        "ffn_norm": "norm",
        **ffn("ffn", "mixer"),
        "router": "mixer.gate",
        "router.choice_bias": "mixer.gate.e_score_correction_bias",
        "to_latent": "mixer.fc1_latent_proj",
        "experts.up": ("mixer.experts.{expert}.up_proj", part("mixer.experts.up_proj")),
        "experts.down": ("mixer.experts.{expert}.down_proj", part("mixer.experts.down_proj")),
        "from_latent": "mixer.fc2_latent_proj",
        **ffn("shared", "mixer.shared_experts"),
        "final_norm": "norm_f",
        "head": "lm_head",
    },
    defaults={
        "num_key_value_heads": 8, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688,
        "norm_topk_prob": True, "n_group": 1, "topk_group": 1,
    },
    requires={"mamba_hidden_act": "silu", "attention_bias": False, "sliding_window": None},
    inert=INERT | {
        "num_hidden_layers", "expand", "chunk_size", "time_step_min", "time_step_max", "time_step_floor",
        "mamba_proj_bias", "mamba_ssm_cache_dtype", "use_mamba_kernels", "residual_in_fp32", "rescale_prenorm_residual",
        "num_logits_to_keep", "moe_latent_size", "moe_shared_expert_intermediate_size", "moe_shared_expert_overlap",
        "mtp_layers_block_type", "mtp_hybrid_override_pattern",
    },
)  # fmt: skip
