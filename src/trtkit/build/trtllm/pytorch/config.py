"""An export's config.json, which both transformers and TensorRT-LLM's PyTorch backend must read as the same model."""

from __future__ import annotations

from typing import Any

from trtkit.build.trtllm.pytorch.support import unapplied_window
from trtkit.build.trtllm.settings import PYTORCH
from trtkit.model.families import Description
from trtkit.model.families.gemma import local_rope
from trtkit.model.families.portable import portable_config
from trtkit.model.families.rope import trtllm_scaling

# TensorRT-LLM obeys keys that transformers ignores, such as a leftover `rotary_pct`, so only these are carried over.
_COPIED = {
    "model_type", "dtype", "torch_dtype", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id",
    "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "hidden_act", "hidden_activation",
    "partial_rotary_factor", "sliding_window", "use_sliding_window", "max_window_layers", "layer_types",
    "query_pre_attn_scalar", "num_experts", "num_local_experts", "num_experts_per_tok", "norm_topk_prob",
}  # fmt: skip
_COPIED_FOR_DEEPSEEK = {
    "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "n_routed_experts",
    "n_shared_experts", "first_k_dense_replace", "routed_scaling_factor", "n_group", "topk_group",
    "moe_intermediate_size",
}  # fmt: skip


def exported_config(model: Description, dtype: str) -> dict[str, Any]:
    """Sizes come from the spec, which may have been padded. Keys that TensorRT-LLM demands are spelled out."""
    family, source, spec = model
    theirs = PYTORCH[family.model_type]
    copied = _COPIED | _COPIED_FOR_DEEPSEEK if spec.mla else _COPIED
    config = {key: value for key, value in portable_config(model, dtype).items() if key in copied}
    config |= {
        "architectures": [family.trtllm.architecture],
        "num_key_value_heads": spec.kv_heads,
        "intermediate_size": spec.ffn_width,
        "rms_norm_eps": spec.norm_eps,
        "attention_bias": spec.out_bias,
        "mlp_bias": spec.ffn_bias,
        **_positions(model),
    }
    # No layers that draft further tokens are exported.
    config |= {"moe_layer_freq": 1, "num_nextn_predict_layers": 0} if spec.mla else {"head_dim": spec.head_size}
    if experts := spec.experts:
        config[theirs.expert_width_key] = experts.width
        if experts.shared_gate:
            config["shared_expert_intermediate_size"] = experts.shared_width
    if theirs.has_local_rope:
        config["rope_local_base_freq"] = local_rope(spec, source).base
        config["layer_types"] = ["sliding_attention" if cache.window else "full_attention" for cache in spec.caches]
    return config


def _positions(model: Description) -> dict[str, Any]:
    _, source, spec = model
    rope = spec.rope
    assert rope
    scaling = trtllm_scaling(source, rope)
    keys: dict[str, Any] = {"rope_theta": rope.base, "max_position_embeddings": spec.max_positions}
    if scaling and rope.scaling == "longrope":  # transformers 4 demands these three keys and no others
        keys["original_max_position_embeddings"] = rope.original_length
        return keys | {"rope_scaling": {key: scaling[key] for key in ("type", "short_factor", "long_factor")}}
    # TensorRT-LLM lowers its own length to this, also where trtkit does not start it. LongRoPE's magnitude is derived
    # from it, and so it stays there.
    keys["max_position_embeddings"] = min(spec.max_positions, unapplied_window(spec) or spec.max_positions)
    if rope.scaling == "yarn" and not spec.mla:
        keys["disable_fuse_rope"] = True  # the attention kernel would misread YaRN's table
    return keys | {"rope_scaling": scaling and scaling | {"rope_type": rope.scaling}}
