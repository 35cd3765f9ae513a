"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from __future__ import annotations

from dataclasses import replace

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family
from trtkit.model.families.llama import TENSORS, local_experts, with_attention_bias
from trtkit.model.families.rope import rope_fields, with_default_rope, without_rope_settings
from trtkit.model.families.tensors import Rule, Span
from trtkit.model.spec import ModelSpec

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_GATE_UP, _DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


def _gpt_oss(config: Config) -> ModelSpec:
    config = with_default_rope(config, _YARN)
    spec = with_attention_bias(without_rope_settings(config, ["truncate"]))
    assert spec.rope
    return replace(
        spec,
        rope=replace(spec.rope, truncate=rope_fields(config).flag("truncate", True)),
        attention_sinks=True,
        activation="clamped_swiglu",
        swiglu_limit=config.number("swiglu_limit", 7.0),
        swiglu_alpha=config.number("swiglu_alpha", 1.702),
        experts=replace(local_experts(config), bias=True, router_bias=True),
    ).with_windows(config.windows(spec.layers, lambda layer: layer % 2 == 0))


def _transposed(module: str, index: int = 0, of: int = 1) -> Rule:
    """A stack of [in, out], in which the outputs of `of` matrices alternate."""

    def spans(spec: ModelSpec, shape: tuple[int, ...], matrix: int) -> list[Span]:
        count, height = shape[0], of * shape[1]
        rows = range(matrix * height + index, (matrix + 1) * height, of)
        return [Span(module, (count, height, shape[2]), rows, conv1d=True)]

    return spans


def _alternate_biases(index: int) -> Rule:
    def spans(spec: ModelSpec, shape: tuple[int, ...], matrix: int) -> list[Span]:
        count, width = shape[0], 2 * shape[1]
        return [Span(f"{_GATE_UP}_bias", (count, width), range(count), columns=range(index, width, 2))]

    return spans


GPT_OSS = Family(
    "gpt_oss",
    "gpt-oss",
    _gpt_oss,
    TENSORS | {
        "sinks": "self_attn.sinks",
        "router": "mlp.router",
        "experts.gate": _transposed(_GATE_UP, 0, of=2),
        "experts.gate.bias": _alternate_biases(0),
        "experts.up": _transposed(_GATE_UP, 1, of=2),
        "experts.up.bias": _alternate_biases(1),
        "experts.down": _transposed(_DOWN),
        "experts.down.bias": f"{_DOWN}_bias",
    },
    defaults={
        "head_dim": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0, "sliding_window": 128, "attention_bias": True, "num_local_experts": 128,
        "num_experts_per_tok": 4,
    },
    foreign=frozenset({"hidden_act"}),
)  # fmt: skip
