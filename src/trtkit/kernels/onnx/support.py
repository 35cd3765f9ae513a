"""What the ONNX graph, and with it the `tensorrt` backend, can express. Anything else is refused."""

from __future__ import annotations

from trtkit.errors import TrtkitError, Unsupported
from trtkit.kernels.onnx.formats import nodes_for
from trtkit.model.recipe import Recipe
from trtkit.model.settings import AllowList, also_by_layer, any_value, unlisted_setting
from trtkit.model.spec import ModelSpec

_UNIFORM: AllowList = {
    **any_value("family", "vocab_size", "hidden_size", "layers", "max_positions", "norm_eps", "tied_head"),
    **any_value("embedding_scale", "residual_scale", "logit_scale", "logit_softcap"),
    "block": ("sequential", "sandwich", "parallel", "parallel_two_norms"),
    "norm": ("rms", "layer"),
    # Attention
    **any_value("heads", "kv_heads", "head_size", "attention_scale", "sliding_window"),
    **any_value("qk_norm", "qkv_bias", "out_bias"),
    # Positions
    "positions": ("rope", "learned", "alibi"),
    "rope.scaling": ("none", "linear", "llama3", "yarn", "longrope"),
    **any_value("rope", "rope.dims", "rope.base", "rope.interleaved", "rope.factor", "rope.original_length"),
    **any_value("rope.beta_slow", "rope.beta_fast", "rope.short_factors", "rope.long_factors", "rope.magnitude"),
    # FFN
    "activation": ("silu", "gelu", "gelu_tanh", "relu"),
    **any_value("ffn_width", "gated", "ffn_bias"),
}
# Layers cannot differ in their KV heads or head size, as the new keys and values of all of them are one tensor.
GRAPH_SETTINGS: AllowList = also_by_layer(
    _UNIFORM,
    *("block", "norm"),
    *("heads", "attention_scale", "sliding_window", "rope", "qk_norm", "qkv_bias", "out_bias"),
    *("activation", "ffn_width", "gated", "ffn_bias"),
)


def graph_obstacle(spec: ModelSpec, recipe: Recipe | None = None) -> Unsupported | None:
    gaps = _known_gaps(spec)
    if not gaps and (setting := unlisted_setting(spec, GRAPH_SETTINGS)):
        return Unsupported(f"its graph would ignore {setting}")
    lacking = gaps + _unlisted_formats(recipe or Recipe())
    return Unsupported(f"its graph has no {' or '.join(lacking)}") if lacking else None


def check_graph_support(spec: ModelSpec, recipe: Recipe) -> None:
    if obstacle := graph_obstacle(spec, recipe):
        raise TrtkitError(f"The tensorrt backend cannot take this model: {obstacle}.")


def overflow(cause: str) -> TrtkitError:
    return TrtkitError(
        f"The model overflows FP16, in which the graph for TensorRT computes: {cause}. "
        "--backend native runs it in bfloat16 or float32."
    )


def _known_gaps(spec: ModelSpec) -> list[str]:
    """Plainer words for the settings that models most often have, and the sizes that an allow-list cannot state."""
    attentions = list(spec.attentions.values())
    has_odd_heads = any(not x.mla and (x.heads == 1 or not 16 <= x.head_size <= 256) for x in attentions)
    gaps = {
        "latent attention": any(attention.mla for attention in attentions),
        "experts": any(layer.experts for layer in spec.layer_specs),
        # TensorRT has no fused attention kernel with one.
        "soft cap in attention": any(attention.softcap for attention in attentions),
        "kernel for one head, or a head size outside 16 to 256": has_odd_heads,
    }
    return [name for name, applies in gaps.items() if applies]


def _unlisted_formats(recipe: Recipe) -> list[str]:
    lacking = [f"{own} GEMM" for own in recipe.formats if nodes_for(own) is None]
    if recipe.kv_cache.quantized:
        lacking.append("8-bit KV cache")
    return lacking
