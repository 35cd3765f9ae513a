"""Gemma 4: wider heads in the layers that see everything. By size: shared KV and per-layer embeddings, or experts."""

from __future__ import annotations

from dataclasses import replace

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family
from trtkit.model.families.gemma import SANDWICH_TENSORS
from trtkit.model.families.llama import with_attention_bias
from trtkit.model.families.rope import read_rope, rope_settings, with_rope
from trtkit.model.families.tensors import Spelling, ffn, part
from trtkit.model.layers import Experts, Rope
from trtkit.model.spec import ModelSpec

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPE = {
    _SLIDING: {"rope_type": "default", "rope_theta": 10000.0},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
# A multimodal folder's text_config may leave out every key that has its default value.
_DEFAULTS = {
    "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True,
}  # fmt: skip
_OF_EXPERTS = frozenset({"num_experts", "top_k_experts", "moe_intermediate_size"})


def _rope(config: Config, kind: str, head_size: int) -> Rope:
    by_kind = config.respelled(rope_parameters=config.get("rope_parameters", _ROPE)).section("rope_parameters")
    own = with_rope(config, by_kind.section(kind).fields)
    settings = rope_settings(own)
    base = settings.number("rope_theta")
    if settings.get("rope_type") != "proportional":
        settings.require({"partial_rotary_factor": 1.0})
        return read_rope(own, head_size)
    # The frequencies are those of the whole head, and only the fastest pairs turn.
    turning, factor = int(settings.number("partial_rotary_factor", 1.0) * head_size // 2), settings.number("factor", 1)
    if head_size % 2 or turning > head_size // 2:
        raise config.error(f"RoPE cannot rotate {2 * turning} of a head's {head_size} channels")
    rope = Rope(head_size, base, still_pairs=head_size // 2 - turning)
    return rope if factor == 1 else replace(rope, scaling="linear", factor=factor)


def _head_shapes(spec: ModelSpec, config: Config, kinds: list[str]) -> dict[str, tuple[int, int]]:
    """The KV heads and the head size of each kind of layer. transformers 5 now writes them layer by layer."""
    size, kv_heads = config.count("global_head_dim", 512), config.count("num_global_key_value_heads", spec.kv_heads)
    if not config.flag("attention_k_eq_v"):
        kv_heads = spec.kv_heads
    listed = config.section("per_layer_config")
    if "per_layer_config" not in config.fields:
        return {_SLIDING: (spec.kv_heads, spec.head_size), _FULL: (kv_heads, size)}
    by_layer = {key.lstrip("0") or "0": listed.section(key) for key in listed.fields}
    shapes: dict[str, tuple[int, int]] = {}
    for layer, kind in enumerate(kinds):
        own = by_layer.pop(str(layer), Config({}, config.owner))
        shape = own.count("num_key_value_heads", spec.kv_heads), own.count("head_dim", spec.head_size)
        if own.fields.keys() - own.read or shapes.setdefault(kind, shape) != shape:
            raise config.not_implemented("layers of one kind differ, or not only in their heads", "per_layer_config")
    if by_layer:
        raise config.error(f"per_layer_config has an entry for {min(by_layer)}, which is no layer")
    return shapes


def _experts(spec: ModelSpec, config: Config, dense_width: int) -> Experts | None:
    """The dense FFN runs beside them, as a shared expert."""
    if not config.flag("enable_moe_block"):
        return None
    return Experts(
        config.count("num_experts"),
        config.count("top_k_experts"),
        config.count("moe_intermediate_size"),
        shared_width=dense_width,
        logit_scale=spec.hidden_size**-0.5,
        learned_scales=True,
        own_norms=True,
    )


def _with_shared_kv(spec: ModelSpec, config: Config, kinds: list[str]) -> ModelSpec:
    """The last layers read the keys and values of the last layer of their kind that has any."""
    first = spec.layers - config.count("num_kv_shared_layers", 0, least=0, most=spec.layers - 1)
    sources = {kind: layer for layer, kind in enumerate(kinds[:first])}
    if lacking := set(kinds) - sources.keys():
        raise config.error(f"num_kv_shared_layers leaves no {min(lacking)} layer with keys and values of its own")
    sharing, width = range(first, spec.layers), spec.ffn_width * (1 + config.flag("use_double_wide_mlp"))
    for kind, source in sources.items():
        spec = spec.overriding((layer for layer in sharing if kinds[layer] == kind), kv_source=source)
    return spec.overriding(sharing, ffn_width=width, experts=_experts(spec, config, width))


def _gemma4(config: Config) -> ModelSpec:
    config.choice("use_bidirectional_attention", {"vision": None}, "vision")  # only images attend both ways
    spec = with_attention_bias(with_rope(config, {}))
    if layer_embedding_size := config.count("hidden_size_per_layer_input", 0, least=0):
        config.require({"vocab_size_per_layer_input": spec.vocab_size})
    usual = [_SLIDING if (layer + 1) % 6 else _FULL for layer in range(spec.layers)]
    # transformers makes the last layer see everything, whatever the list says.
    kinds = [*config.choices("layer_types", {kind: kind for kind in _ROPE}, usual)[:-1], _FULL]
    spec = replace(
        spec,
        block="sandwich",
        activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
        attention_scale=1.0,
        qk_norm=True,
        value_norm=True,
        experts=_experts(spec, config, spec.ffn_width),
        embedding_scale=spec.hidden_size**0.5,
        layer_embedding_size=layer_embedding_size,
        layer_scalar=True,
        logit_softcap=config.number("final_logit_softcapping", 0.0),
    ).with_windows([config.count("sliding_window") if kind == _SLIDING else 0 for kind in kinds])
    shapes, keys_as_values = _head_shapes(spec, config, kinds), config.flag("attention_k_eq_v")
    for kind in sorted(set(kinds)):
        kv_heads, size = shapes[kind]
        spec = spec.overriding(
            (layer for layer in range(spec.layers) if kinds[layer] == kind),
            kv_heads=kv_heads,
            head_size=size,
            rope=_rope(config, kind, size),
            keys_as_values=keys_as_values and kind == _FULL,
        )
    return _with_shared_kv(spec, config, kinds)


def _unused_projections(spec: ModelSpec, config: Config) -> list[str]:
    """The released files have key and value projections even in the layers that share another's."""
    sharing = (layer for layer, attention in spec.attentions.items() if attention.kv_source is not None)
    return [f"layers.{layer}.self_attn.[kv]_*" for layer in sharing]


_TENSORS: dict[str, Spelling] = {
    **SANDWICH_TENSORS,
    "scalar": "layer_scalar",
    "layer_embedding": "embed_tokens_per_layer",
    "layer_embedding_in": "per_layer_model_projection",
    "layer_embedding_norm": "per_layer_projection_norm",
    "embedding_gate": "per_layer_input_gate",
    "embedding_out": "per_layer_projection",
    "embedding_post_norm": "post_per_layer_input_norm",
    "router_norm": "router.scale",
    "router": "router.proj",
    "router.expert_scales": "router.per_expert_scale",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts.gate": (part("experts.gate_up_proj", 0, of=2), "experts.{expert}.gate_proj"),
    "experts.up": (part("experts.gate_up_proj", 1, of=2), "experts.{expert}.up_proj"),
    "experts.down": (part("experts.down_proj"), "experts.{expert}.down_proj"),
    "experts_post_norm": "post_feedforward_layernorm_2",
    **ffn("shared", "mlp"),
    "shared_post_norm": "post_feedforward_layernorm_1",
}

GEMMA4 = Family(
    "gemma4_text",
    "Gemma 4",
    _gemma4,
    _TENSORS,
    defaults=_DEFAULTS | {
        "max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
    },
    requires={"rope_scaling": None},
    inert=_OF_EXPERTS | {"vocab_size_per_layer_input"},
    foreign=frozenset({"hidden_act"}),
    outgrows_float16=True,
    partial_rope=True,
    ignored=_unused_projections,
)  # fmt: skip

GEMMA4_UNIFIED = replace(
    GEMMA4,
    model_type="gemma4_unified_text",
    title="Gemma 4 Unified",
    defaults=_DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024},
    foreign=GEMMA4.foreign | {"enable_moe_block", "hidden_size_per_layer_input"},
)
