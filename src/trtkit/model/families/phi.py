"""Phi-3: Mistral with fused matrices, partial RoPE and LongRoPE."""

from __future__ import annotations

from typing import Any

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family, Trtllm
from trtkit.model.families.llama import TENSORS, windowed
from trtkit.model.families.tensors import fused_ffn
from trtkit.model.parallelism import Layout
from trtkit.model.spec import ModelSpec


def _trtllm(spec: ModelSpec, config: Config) -> dict[str, Any]:
    assert spec.rope
    keys: dict[str, Any] = {"rotary_pct": spec.rope.dims / spec.head_size}
    if spec.rope.scaling == "longrope":
        keys |= {
            "position_embedding_type": "long_rope",
            "rotary_scaling": None,
            "original_max_position_embeddings": spec.rope.original_length,
            "longrope_scaling_short_factors": spec.rope.short_factors,
            "longrope_scaling_long_factors": spec.rope.long_factors,
        }
    return keys


PHI3 = Family(
    "phi3",
    "Phi-3, Phi-3.5, Phi-4",
    windowed,
    TENSORS | {"qkv": "self_attn.qkv_proj"} | fused_ffn("mlp.gate_up_proj"),
    Trtllm("Phi3ForCausalLM", _trtllm, Layout(fused_gate_up=True), pipelines=False),
    defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    inert=frozenset({"original_max_position_embeddings"}),
    foreign=frozenset({"layer_types"}),
    partial_rope=True,
)
