"""What the CPU kernels compute. The decoder refuses anything that is not listed here."""

from __future__ import annotations

from collections.abc import Iterable

from trtkit.kernels.panels import is_packable
from trtkit.model.formats import WeightFormat
from trtkit.model.settings import AllowList, also_by_layer, any_value, unlisted_setting
from trtkit.model.spec import ModelSpec

_ELEMENTS = ("float32", "bfloat16", "float16", "int8", "fp8", "int4", "fp4")
_GROUP_SCALE_TYPES = ("float", "e4m3", "e8m0")
_ACTIVATIONS = ("float", "fp8", "nvfp4")

_OF_THE_MODEL = {
    **any_value("family", "vocab_size", "hidden_size", "layers", "max_positions", "norm_eps", "tied_head"),
    **any_value("embedding_scale", "residual_scale", "logit_scale", "logit_softcap"),
    **any_value("final_norm", "embedding_size", "layer_embedding_size", "layer_scalar", "swiglu_limit", "swiglu_alpha"),
    "positions": ("rope", "learned", "alibi"),
}
_OF_EACH_LAYER = {
    "block": ("sequential", "sandwich", "parallel", "parallel_two_norms", "output_norms", "post_ln"),
    "norm": ("rms", "layer", "layer_no_bias"),
    **any_value("has_mixer", "has_ffn"),
    # Attention
    **any_value("heads", "kv_heads", "head_size", "attention_scale", "attention_softcap", "sliding_window"),
    **any_value("qk_norm", "qkv_bias", "out_bias"),
    **any_value("wide_qk_norm", "value_norm", "keys_as_values", "kv_source", "attention_sinks", "attention_gate"),
    **any_value("rope", "rope.dims", "rope.base", "rope.interleaved", "rope.factor", "rope.original_length"),
    **any_value("rope.beta_slow", "rope.beta_fast", "rope.short_factors", "rope.long_factors", "rope.magnitude"),
    **any_value("rope.truncate", "rope.still_pairs", "rope.query_scaling_beta"),
    "rope.scaling": ("none", "linear", "llama3", "yarn", "longrope"),
    **any_value("mla", "mla.q_lora_rank", "mla.kv_lora_rank", "mla.qk_nope_head_dim", "mla.v_head_dim", "mla.norm_eps"),
    # Recurrent mixers
    **any_value("delta_net", "delta_net.key_heads", "delta_net.value_heads", "delta_net.key_size"),
    **any_value("delta_net.value_size", "delta_net.conv_size"),
    **any_value("mamba", "mamba.heads", "mamba.head_size", "mamba.groups", "mamba.state_size", "mamba.conv_size"),
    **any_value("mamba.conv_bias", "mamba.bias", "mamba.norm_groups", "mamba.min_step", "mamba.max_step"),
    # FFN
    **any_value("ffn_width", "gated", "ffn_bias"),
    "activation": ("silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_swiglu"),
    **any_value("experts", "experts.count", "experts.top_k", "experts.width", "experts.normalize", "experts.scale"),
    **any_value("experts.groups", "experts.top_groups", "experts.shared_width", "experts.shared_gate"),
    **any_value("experts.router_bias", "experts.logit_scale", "experts.biased_choice", "experts.learned_scales"),
    **any_value("experts.bias", "experts.latent_size", "experts.own_norms"),
    "experts.scoring": ("softmax", "sigmoid"),
}
SETTINGS: AllowList = also_by_layer(_OF_THE_MODEL | _OF_EACH_LAYER, *_OF_EACH_LAYER)


def computes(weight_format: WeightFormat) -> bool:
    """Formats are claimed by their structure, with any groups, zero points, input factors and order of inputs."""
    return (
        weight_format.element in _ELEMENTS
        and weight_format.group_scale_type in _GROUP_SCALE_TYPES
        and weight_format.activations in _ACTIVATIONS
        and is_packable(weight_format)
        # NVFP4 inputs are rounded in their own order, and an index takes the columns out of it.
        and not (weight_format.activations == "nvfp4" and weight_format.has_group_index)
    )


def unsupported_on_cpu(spec: ModelSpec, formats: Iterable[WeightFormat] = ()) -> str | None:
    """The first setting or weight format that the kernels do not compute."""
    if unknown := [each for each in set(formats) if not computes(each)]:
        return f"{min(map(str, unknown))} weights"
    return unlisted_setting(spec, SETTINGS) or _unsupported_pair(spec)


def _unsupported_pair(spec: ModelSpec) -> str | None:
    """Settings that the kernels compute, but not together."""
    if spec.layer_embedding_size and spec.activation == "clamped_swiglu":
        return "per-layer embeddings and clamped_swiglu"
    for own in spec.attentions.values():
        is_shared = own.kv_source is not None
        if own.mla and (is_shared or own.output_gate or own.value_norm or own.keys_as_values or own.wide_qk_norm):
            return "MLA and a setting of ordinary attention"
        if is_shared and own.wide_qk_norm:
            return "kv_source and wide_qk_norm"
    if any(ffn.activation == "clamped_swiglu" and not ffn.gated for ffn in spec.ffns.values()):
        return "clamped_swiglu without a gate"
    return None
