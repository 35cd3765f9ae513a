"""Granite: Llama or Mixtral with four multipliers. Granite 4 has Mamba-2 in most layers, and a shared expert."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family, Trtllm
from trtkit.model.families.llama import TENSORS, llama, local_experts, trtllm_biases
from trtkit.model.families.recurrent import IS_RECURRENT, mamba_tensors, with_step_limits
from trtkit.model.families.tensors import Spelling, fused_ffn, part
from trtkit.model.layers import Mamba2
from trtkit.model.spec import ModelSpec


def _granite(config: Config) -> ModelSpec:
    return replace(
        llama(config),
        attention_scale=config.number("attention_multiplier", 1.0),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


def _mamba(config: Config) -> Mamba2:
    config.require({"hidden_act": "silu"})  # the convolution's too
    heads, groups = config.count("mamba_n_heads", 128), config.count("mamba_n_groups", 1)
    head_size = config.even_head_size(config.count("mamba_expand", 2) * config.count("hidden_size"), heads)
    if config.get("mamba_d_head") != "auto":
        config.demand({"mamba_d_head": head_size})
    mamba = Mamba2(
        heads,
        head_size,
        groups,
        config.count("mamba_d_state", 256),
        config.count("mamba_d_conv", 4),
        conv_bias=config.flag("mamba_conv_bias", True),
        bias=config.flag("mamba_proj_bias"),
        norm_groups=groups,
    )
    return with_step_limits(mamba, config, "time_step_limit")


def _granite4(config: Config) -> ModelSpec:
    spec, shared_width = _granite(config), config.count("shared_intermediate_size", 1024)
    if not config.choice("position_embedding_type", {"rope": True, "nope": False}, "nope"):
        spec = replace(spec, rope=None)
    if config.count("num_local_experts", 8, least=0):
        spec = replace(spec, experts=replace(local_experts(config), shared_width=shared_width))
    else:
        spec = replace(spec, ffn_width=shared_width)
    is_mamba = config.choices("layer_types", IS_RECURRENT, ["mamba"] * spec.layers)
    attending = (layer for layer in range(spec.layers) if not is_mamba[layer])
    return replace(spec, mamba=_mamba(config) if any(is_mamba) else None).overriding(attending, mamba=None)


def _trtllm(spec: ModelSpec, config: Config) -> dict[str, Any]:
    return trtllm_biases(spec, config) | {
        "attention_multiplier": spec.attention_scale * spec.head_size**0.5,
        "embedding_multiplier": spec.embedding_scale,
        "residual_multiplier": spec.residual_scale,
        "output_multiplier_scale": spec.logit_scale,
    }


_MOE = "block_sparse_moe"
_STACKS, _SINGLE = f"{_MOE}.experts", f"{_MOE}.experts.{{expert}}"
# As released, as transformers 5 holds them, and as ModelOpt splits them.
_EXPERTS: dict[str, Spelling] = {
    "router": (f"{_MOE}.router.layer", f"{_MOE}.router"),
    "experts.gate": (part(f"{_MOE}.input_linear", 0, 2), part(f"{_STACKS}.gate_up_proj", 0, 2), f"{_SINGLE}.gate_proj"),
    "experts.up": (part(f"{_MOE}.input_linear", 1, 2), part(f"{_STACKS}.gate_up_proj", 1, 2), f"{_SINGLE}.up_proj"),
    "experts.down": (part(f"{_MOE}.output_linear"), part(f"{_STACKS}.down_proj"), f"{_SINGLE}.down_proj"),
}
_SHARED_MLP: dict[str, Spelling] = {
    **fused_ffn("shared_mlp.input_linear"),
    **fused_ffn("shared_mlp.input_linear", "shared"),
    **dict.fromkeys(("ffn.down", "shared.down"), "shared_mlp.output_linear"),
}

GRANITE = Family("granite", "Granite", _granite, TENSORS, Trtllm("GraniteForCausalLM", _trtllm))

GRANITE_MOE = Family(
    "granitemoe",
    "GraniteMoE",
    lambda config: replace(_granite(config), experts=local_experts(config)),
    TENSORS | _EXPERTS,
    Trtllm("GraniteMoeForCausalLM", _trtllm),
    foreign=frozenset({"mlp_bias"}),
)

GRANITE4 = Family(
    "granitemoehybrid",
    "Granite 4",
    _granite4,
    TENSORS | _EXPERTS | _SHARED_MLP | mamba_tensors("mamba"),
    inert=frozenset({
        "num_experts_per_tok", "mamba_chunk_size", "mamba_conv_bias", "mamba_d_conv", "mamba_d_head", "mamba_d_state",
        "mamba_expand", "mamba_n_groups", "mamba_n_heads", "mamba_proj_bias", "time_step_limit", "time_step_min",
        "time_step_max",
    }),
    foreign=frozenset({"mlp_bias"}),
)  # fmt: skip
