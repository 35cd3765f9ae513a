"""What the generic shrinker cannot know: layer kinds that a default config leaves out, and sizes that must agree."""

# transformers lists these beside the decoders, but they are encoders, need one, or do not predict the next token.
NOT_DECODERS = """
bert-generation bigbird_pegasus blenderbot blenderbot-small blip cpmant diffusion_gemma florence2 gemma4_assistant
gemma4_unified_assistant marian musicgen musicgen_melody pegasus pi0 pi05 pix2struct plbart pp_formulanet prophetnet
shieldgemma2 t5gemma2 trocr udop vision-encoder-decoder whisper xlnet gpt-sw3
kyutai_speech_to_text pixtral speech_to_text_2 xlm-prophetnet
""".split()  # noqa: SIM905

_GEMMA_SHARED_KV = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_CONV_HYBRID = {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": ...}
_HEAD = {"head_dim": 32}
_MOE = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_ZAMBA = {"attention_hidden_size": ..., "attention_head_dim": ..., "hybrid_layer_ids": ...}
_ZAMBA |= {"layers_block_type": ["mamba", "hybrid"] * 2}
_MOLMO = {"adapter_config": {"vision_feature_layer": [1, 0]}}


def _mrope(*sections):
    """They add up to half of a head's rotated size."""
    return {"rope_parameters": {"mrope_section": list(sections)}}


HINTS = {
    "apertus1p5": {"audio_config": {"codebook_dim": 128}, "image_token_offset": 250, "audio_token_offset": 282},
    "bamba": {"attn_layer_indices": [1, 3]},
    "chameleon": {"vocabulary_map": {"<image>": 319, "IMGIMGAZ": 318}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [6, 5, 5]}}},
    "cosmos3_edge_text": _mrope(6, 5, 5),
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 128}},
    "deepseek_ocr2_text": _MOE | {"mlp_layer_types": ["dense", "sparse"] * 2},
    "deepseek_v2": _MOE,
    "blt": {"vocab_size": 320, **{f"{x}_config": {"vocab_size": 320} for x in ("patcher", "encoder", "decoder")}},
    "bloom": {"hidden_size": 128, "n_layer": 4},
    "dory": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    | {"n_input_layers": 1, "n_output_layers": 1, "n_recurrent_layers": 2},
    "dots1": _MOE,
    "emu3": {"vocabulary_map": {"<image>": 319, "<|extra_200|>": 318, "<|visual token 000000|>": 317}},
    "ernie4_5_vl_moe_text": _mrope(6, 6, 4) | {"moe_intermediate_size": [192, 64]},
    "falcon_h1": {"mamba_d_ssm": 256, "mamba_d_head": 32},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 32}},
    "gemma3n_text": _GEMMA_SHARED_KV,
    "gemma4_text": _GEMMA_SHARED_KV
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 192}
    | {"per_layer_config": ..., "global_head_dim": 64},
    "gemma4_unified_text": {"per_layer_config": ..., "global_head_dim": 64},
    "glm4v_moe_text": _mrope(2, 3, 3),
    "glm4v_text": _mrope(4, 6, 6),
    "glm5_next_text": {"index_kpool": 2},
    "glm_ocr_text": _mrope(4, 6, 6),
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2", "spatial_target_layers": []},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hrm_text": {"num_layers_per_stack": ..., "num_hidden_layers": 2},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD | {"num_experts": 4, "moe_topk": 2},
    "hunyuan_vl_text": _HEAD | _mrope(4, 4, 4, 4),
    "hy_v4_vl_text": _mrope(4, 2, 2),
    "jamba": {"use_mamba_kernels": False},
    "kolibri1_1": {"layer_types": ["sliding_attention", "indexed_attention"] * 2}
    | {"index_layers": [1], "index_num_heads": 2, "kv_source_layers": [0, 1, 2, 1]},
    "lfm2": _CONV_HYBRID,
    "lfm2_moe": _CONV_HYBRID,
    "llama4_text": {"moe_layers": [1, 3], "interleave_moe_layer_step": 2},
    "mamba2": {"num_heads": 8},
    "ministral": _HEAD,
    "mllama": {"vision_config": {"image_size": 28, "num_global_layers": 1, "intermediate_layers_indices": [0]}},
    "mllama_text_model": {"cross_attention_layers": [2]},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "muse_spark": {"audio_config": {"patch_sizes": [4, 4], "hidden_sizes": [64, 64], "depths": [1, 1]}},
    "nemotron": {"num_key_value_heads": 2},
    "nemo_speechlm": {"text_config": {"layers_block_type": ["mamba", "mlp", "attention", "moe"]}},
    "paddleocr_vl_text": _mrope(4, 6, 6),
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen2_5_omni_text": _mrope(4, 6, 6),
    "qwen2_5_vl_text": _mrope(4, 6, 6),
    "qwen2_vl_text": _mrope(4, 6, 6),
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2, "ple_layer_ids": [2], "eos_token_id": 1},
    "step3p5": {"sliding_window": 8},
    "vibevoice_asr": {f"{x}_tokenizer_encoder_config": {"num_filters": 2} for x in ("acoustic", "semantic")},
    "zamba": _ZAMBA | {"n_mamba_heads": 2, "use_mamba_kernels": False},
    "zamba2": _ZAMBA | {"mamba_headdim": ..., "kv_channels": ...},
}
