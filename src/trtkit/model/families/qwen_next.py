"""Qwen3-Next and Qwen3.5: three layers of Gated DeltaNet to one of gated attention, and norms stored less one."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family
from trtkit.model.families.llama import with_attention_bias
from trtkit.model.families.qwen import MOE_TENSORS, with_experts
from trtkit.model.families.recurrent import IS_RECURRENT
from trtkit.model.families.rope import without_rope_settings
from trtkit.model.families.tensors import Span, Spelling, concatenated, squeezed, ungrouped
from trtkit.model.layers import GatedDeltaNet
from trtkit.model.spec import ModelSpec

_DEFAULTS = {
    "head_dim": 256, "num_key_value_heads": 2, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
    "norm_topk_prob": True, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
}  # fmt: skip


def _hybrid(config: Config) -> ModelSpec:
    # Qwen3.5 gives RoPE three positions, which in text are equal.
    spec = with_attention_bias(without_rope_settings(config, ("mrope_section", "mrope_interleaved")))
    net = GatedDeltaNet(
        config.count("linear_num_key_heads", 16),
        config.count("linear_num_value_heads", 32),
        config.count("linear_key_head_dim", 128),
        config.count("linear_value_head_dim", 128),
        config.count("linear_conv_kernel_dim", 4),
    )
    period = config.count("full_attention_interval", 4)
    usual = ["linear_attention" if (layer + 1) % period else "full_attention" for layer in range(spec.layers)]
    attending = (layer for layer, is_net in enumerate(config.choices("layer_types", IS_RECURRENT, usual)) if not is_net)
    return replace(spec, qk_norm=True, attention_gate=True, delta_net=net).overriding(attending, delta_net=None)


def _hybrid_moe(config: Config) -> ModelSpec:
    if not config.count("num_experts", least=0):
        return _hybrid(config)
    return with_experts(_hybrid(config), config, config.count("shared_expert_intermediate_size"))


def _gated_qkv(spec: ModelSpec, shape: tuple[int, ...], matrix: int) -> list[Span]:
    """The query projection has each head's query and then its gate."""
    size, hidden = spec.head_size, shape[1]
    queries, gates = ungrouped("self_attn.q_proj", (2 * spec.heads * size, hidden), (size, size))
    keys_and_values = concatenated(("self_attn.k_proj", "self_attn.v_proj"), [spec.kv_heads * size] * 2, hidden)
    return queries + keys_and_values + gates


def _grouped_qkvz(spec: ModelSpec, shape: tuple[int, ...], matrix: int) -> list[Span]:
    """For each key head in turn: its query, its key, and the values and gates of the heads that it serves."""
    assert spec.delta_net
    keys, values = spec.delta_net.key_size, spec.delta_net.value_width // spec.delta_net.key_heads
    return list(chain(*ungrouped("linear_attn.in_proj_qkvz", shape, (keys, keys, values, values))))


def _grouped_ba(spec: ModelSpec, shape: tuple[int, ...], matrix: int) -> list[Span]:
    assert spec.delta_net
    served = spec.delta_net.value_heads // spec.delta_net.key_heads
    return list(chain(*ungrouped("linear_attn.in_proj_ba", shape, (served, served))))


def _separate_qkvz(spec: ModelSpec, shape: tuple[int, ...], matrix: int) -> list[Span]:
    assert spec.delta_net
    heights = (spec.delta_net.conv_width, spec.delta_net.value_width)
    return concatenated(("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"), heights, shape[1])


def _separate_ba(spec: ModelSpec, shape: tuple[int, ...], matrix: int) -> list[Span]:
    return concatenated(("linear_attn.in_proj_b", "linear_attn.in_proj_a"), [shape[0] // 2] * 2, shape[1])


_TENSORS: dict[str, Spelling] = MOE_TENSORS | {
    "qkv": _gated_qkv,
    "delta.qkvz": _separate_qkvz,
    "delta.ba": _separate_ba,
    "delta.conv": squeezed("linear_attn.conv1d", axis=1),
    "delta.a_log": "linear_attn.A_log",
    "delta.dt_bias": "linear_attn.dt_bias",
    "delta.norm": "linear_attn.norm",
    "delta.out": "linear_attn.out_proj",
}

QWEN3_NEXT = Family(
    "qwen3_next",
    "Qwen3-Next",
    _hybrid_moe,
    _TENSORS | {"delta.qkvz": _grouped_qkvz, "delta.ba": _grouped_ba},
    defaults=_DEFAULTS | {"num_experts": 512, "num_experts_per_tok": 10},
    requires={"hidden_act": "silu"},  # the convolution's too
    foreign=frozenset({"num_local_experts"}),
    partial_rope=True,
    norm_offset=1.0,
)

QWEN3_5 = replace(
    QWEN3_NEXT,
    model_type="qwen3_5_text",
    title="Qwen3.5",
    describe=_hybrid,
    tensors=_TENSORS,
    defaults=_DEFAULTS | {"num_key_value_heads": 4},
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    title="Qwen3.5-MoE",
    describe=_hybrid_moe,
    defaults=_DEFAULTS | {"num_experts": 256, "num_experts_per_tok": 8, "intermediate_size": 512},
    # Every layer has experts, and their weights are always normalized.
    foreign=QWEN3_NEXT.foreign | {"intermediate_size", "mlp_only_layers", "decoder_sparse_step", "norm_topk_prob"},
)
