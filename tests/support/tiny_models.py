"""Tiny random Hugging Face models of every family, and transformers as the reference for them."""

import copy
import json
import re
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load, save_file

from support.checkpoints import whole_weight
from support.plain_ops import plain_logits
from trtkit.convert.huggingface import HuggingFaceModel
from trtkit.model.weights import Weight, inventory
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.source import locate

WINDOW, ORIGINAL_LENGTH = 24, 32
TOKENS = np.random.default_rng(0).integers(3, 200, 70).tolist()  # these reach past both

_LLAMA = {
    "vocab_size": 200, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "intermediate_size": 256, "max_position_embeddings": 512, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
_STRETCHED = {"factor": 16.0, "original_max_position_embeddings": ORIGINAL_LENGTH}
_QWEN_MOE = _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_GEMMA = _LLAMA | {"head_dim": 48}
_GEMMA2 = _GEMMA | {"query_pre_attn_scalar": 40, "sliding_window": WINDOW}
_GEMMA3 = _GEMMA2 | {
    "num_hidden_layers": 3, "sliding_window_pattern": 3, "rope_theta": 5000.0, "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}  # fmt: skip
_GRANITE = _LLAMA | {
    "embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}  # fmt: skip
_FALCON = {key: value for key, value in _LLAMA.items() if key not in ("num_key_value_heads", "intermediate_size")}
_DEEPSEEK = _LLAMA | {
    "num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 48, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16,
    "v_head_dim": 32, "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64,
    "n_shared_experts": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5, "n_group": 4, "topk_group": 2,
}  # fmt: skip

# Name: (model type, settings).
TINY_MODELS = {
    "llama": ("llama", _LLAMA),
    "llama3": ("llama", _LLAMA | {
        "tie_word_embeddings": True, "head_dim": 48, "rope_theta": 500.0,
        "rope_scaling": _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    }),
    "llama_biases": ("llama", _LLAMA | {"attention_bias": True, "mlp_bias": True, "hidden_act": "relu"}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": WINDOW}),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", _LLAMA | {
        "use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1,
        "rope_scaling": _STRETCHED | {"rope_type": "yarn"},
    }),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 48, "tie_word_embeddings": True}),
    "qwen2_moe": ("qwen2_moe", _QWEN_MOE | {"shared_expert_intermediate_size": 160}),
    "qwen3_moe": ("qwen3_moe", _QWEN_MOE | {"head_dim": 48, "norm_topk_prob": True}),
    "gemma": ("gemma", _GEMMA | {"num_key_value_heads": 1}),
    "gemma2": ("gemma2", _GEMMA2 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3_multimodal": ("gemma3", {
        "text_config": _GEMMA3, "mm_tokens_per_image": 4,
        "vision_config": {
            "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
            "image_size": 8, "patch_size": 4,
        },
    }),
    "phi3": ("phi3", _LLAMA | {"sliding_window": WINDOW}),
    "phi3_longrope": ("phi3", _LLAMA | {
        "partial_rotary_factor": 0.75, "original_max_position_embeddings": ORIGINAL_LENGTH,
        "rope_scaling": {
            "type": "longrope", "short_factor": [1 + pair / 10 for pair in range(12)],
            "long_factor": [1.0 + pair for pair in range(12)],
        },
    }),
    "gpt2": ("gpt2", {
        "vocab_size": 201, "n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 512, "bos_token_id": 2,
        "eos_token_id": 2,
    }),
    "falcon_multi_query": ("falcon", _FALCON),
    "falcon_grouped": ("falcon", _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon_one_norm": ("falcon", _FALCON | {
        "new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1, "ffn_hidden_size": 192,
    }),
    "falcon_alibi": ("falcon", _FALCON | {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True}),
    "glm": ("glm", _LLAMA | {"head_dim": 32}),
    "glm4": ("glm4", _LLAMA | {"head_dim": 32}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v2": ("deepseek_v2", _DEEPSEEK | {"topk_method": "group_limited_greedy"}),
    "deepseek_v2_lite": ("deepseek_v2", _DEEPSEEK | {"q_lora_rank": None, "n_group": 1, "topk_group": 1}),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK | {
        "rope_scaling": _STRETCHED | {
            "type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 0.7,
        },
    }),
}  # fmt: skip

_YARN = _STRETCHED | {"rope_type": "yarn"}
_DELTA_NET = _LLAMA | {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 32,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32,
}  # fmt: skip
_DELTA_NET_MOE = _DELTA_NET | {
    "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 256,
}  # fmt: skip
_ROUTING = {
    "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 128, "routed_scaling_factor": 1.5,
    "n_group": 4, "topk_group": 2,
}  # fmt: skip
_NEMOTRON = {key: value for key, value in _LLAMA.items() if key != "num_hidden_layers"} | {
    "head_dim": 32, "mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16,
}  # fmt: skip
_GRANITE4 = _GRANITE | {
    "num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "mamba_n_heads": 8, "mamba_d_state": 16,
    "mamba_chunk_size": 16, "intermediate_size": 128, "shared_intermediate_size": 256,
}  # fmt: skip
_WINDOW_FIRST = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = _LLAMA | _WINDOW_FIRST | {
    "head_dim": 32, "global_head_dim": 64, "final_logit_softcapping": 4.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0},
    },
}  # fmt: skip
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_OPT = _FALCON | {"ffn_dim": 256}

# Most have arithmetic that only the CPU kernels have, so the tests of other backends do not go through them all.
RECENT_MODELS = {
    "qwen3_next": ("qwen3_next", _DELTA_NET_MOE | {"mlp_only_layers": [0], "attention_bias": True}),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET | {
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
    }),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET_MOE),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-M*-"}),
    "nemotron_h_moe": ("nemotron_h", _NEMOTRON | _ROUTING | {
        "hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 256,
    }),
    "nemotron_h_latent": ("nemotron_h", _NEMOTRON | _ROUTING | {
        "hybrid_override_pattern": "ME-", "moe_shared_expert_intermediate_size": 256, "moe_latent_size": 64,
        "use_bias": True, "use_conv_bias": False,
    }),
    "granite4": ("granitemoehybrid", _GRANITE4 | {
        "num_local_experts": 4, "num_experts_per_tok": 2, "position_embedding_type": "nope",
    }),
    "granite4_dense": ("granitemoehybrid", _GRANITE4 | {
        "num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope",
    }),
    "gpt_oss": ("gpt_oss", _LLAMA | {
        "head_dim": 32, "intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2,
        "sliding_window": WINDOW, "swiglu_limit": 2.0, "rope_theta": 500.0,
        "rope_scaling": _YARN | {"beta_fast": 4.0, "beta_slow": 1.0, "truncate": False},
    }),
    "gemma4": ("gemma4_text", _GEMMA4 | {
        "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2,
        "intermediate_size": 128, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 200,
    }),
    "gemma4_moe": ("gemma4_text", _GEMMA4 | _KEYS_AS_VALUES | {
        "hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2,
        "moe_intermediate_size": 128,
    }),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA4 | _KEYS_AS_VALUES),
    "opt": ("opt", _OPT),
    "opt_350m": ("opt", _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 64}),
    "gpt_neox": ("gpt_neox", _FALCON | {"intermediate_size": 512, "rotary_pct": 0.5, "rotary_emb_base": 500}),
    "glm4_moe": ("glm4_moe", _LLAMA | _ROUTING | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_lite": ("glm4_moe_lite", {key: x for key, x in _DEEPSEEK.items() if key != "first_k_dense_replace"}),
    "minimax_m2": ("minimax_m2", _LLAMA | {
        "head_dim": 32, "rotary_dim": 16, "intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2,
    }),
    "ministral3": ("ministral3", _LLAMA | {
        "head_dim": 32,
        "rope_parameters": _YARN | {
            "rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
        },
    }),
    "smollm3": ("smollm3", _LLAMA | {"no_rope_layer_interval": 2}),
    "olmo2": ("olmo2", _LLAMA),
    "olmo3": ("olmo3", _LLAMA | _WINDOW_FIRST | {"rope_theta": 500000.0, "rope_scaling": _YARN}),
    "ernie4_5": ("ernie4_5", _LLAMA | {"head_dim": 32, "use_bias": True}),
    "ernie4_5_moe": ("ernie4_5_moe", _LLAMA | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 128}),
    "cohere2": ("cohere2", _LLAMA | _WINDOW_FIRST | {"logit_scale": 0.25}),
}  # fmt: skip
_STORES_NORMS_LESS_ONE = re.compile(r"gemma(?!4)|qwen3_(next|5)|minicpm")


def tiny_model(name, **settings):
    """In float32, with weights that any 16-bit type holds exactly, and large enough that a wrong detail shows."""
    model_type, usual = (TINY_MODELS | RECENT_MODELS)[name]
    skip_if_transformers_lacks(model_type, usual | settings)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(usual | settings))
    return randomized(transformers.AutoModelForCausalLM.from_config(config, attn_implementation=_attention(config)))


def skip_if_transformers_lacks(model_type, settings):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type} model")
    if transformers.__version__.startswith("5.5.") and "-" in settings.get("hybrid_override_pattern", ""):
        pytest.skip("this transformers has no Nemotron-H with dense FFNs")


def skip_if_transformers_fails(name, **settings):
    if transformers.__version__.startswith(("4.", "5.5.")) and (name == "gpt_oss" or "mamba_n_groups" in settings):
        pytest.skip("this transformers ignores swiglu_limit, and the groups of Granite's gated norm")
    if not transformers.__version__.startswith("5.5."):
        return
    if name in ("minimax_m2", "olmo3"):
        pytest.skip("this transformers ignores MiniMax's rotary_dim, and stretches RoPE in OLMo 3's windows too")
    if name == "nemotron_h_moe":
        pytest.skip("this transformers loses Nemotron-H's state between the chunks of a prompt")
    if name == "deepseek_v2":
        pytest.skip("this transformers fails on its own grouped routing of DeepSeek V2")
    if name == "gemma3" and settings.get("rope_scaling", {}).get("rope_type") == "yarn":
        pytest.skip("this transformers cannot make a config of Gemma 3 with YaRN")


def randomized(model):
    generator, model_type = torch.Generator().manual_seed(0), model.config.model_type
    for key, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim <= 1 or key.endswith("correction_bias"):
            values = (((values / 5 + _usual_value(key, model_type)) * 4096).round() / 4096).bfloat16()
        else:
            values = ((values * 1.5 / tensor.shape[-1] ** 0.5).clamp(-0.99, 0.99) * 256).round() / 256
        tensor.copy_(values)
    return model.eval()


def _usual_value(vector, model_type):
    if vector.endswith("A_log"):
        return -2  # a state then lasts for tens of tokens
    if model_type.startswith("gemma4") and vector.endswith("k_norm.weight"):
        return 0.125  # it stands for the scale of attention's scores, which is otherwise 1
    if vector.endswith("correction_bias") and not model_type.startswith("deepseek"):
        return 1  # older transformers prefer an expert of an excluded group to one whose score is below zero
    if vector.endswith((".D", "sinks", "layer_scalar", "router.scale", "per_expert_scale", "linear_attn.norm.weight")):
        return 1
    return vector.endswith("weight") and not _STORES_NORMS_LESS_ONE.match(model_type)


def save_tiny_model(name, folder, dtype=torch.bfloat16, **settings):
    """Writes a Hugging Face folder without a tokenizer, and returns its path."""
    tiny_model(name, **settings).to(dtype).save_pretrained(folder)
    return folder


def edit_config(folder, remove=(), **settings):
    path = folder / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(config | settings))


@contextmanager
def edit_tensors(folder):
    """Yields the model's tensors by name, and saves what is in that dictionary afterwards."""
    path = folder / "model.safetensors"
    tensors = dict(sorted(load(path.read_bytes()).items()))  # `load` gives another order each time
    yield tensors
    save_file(tensors, path, metadata={"format": "pt"})


def stored_weights(checkpoint):
    """The bytes of every weight and its scales, for comparing checkpoints however they are split."""
    checkpoint = Checkpoint(checkpoint)
    weights = ((name, whole_weight(checkpoint, name)) for name in checkpoint.inventory)
    return {name: (w.values.tobytes(), w.scales is not None and w.scales.tobytes()) for name, w in weights}


def assert_close(logits, expected, tolerance=1e-2):
    """These models magnify the native kernels' 16-bit rounding to as much as half the default."""
    assert logits.shape == expected.shape
    assert np.abs(logits - expected).max() < tolerance * expected.std()


def assert_matches(checkpoint, reference, tokens=TOKENS):
    """The checkpoint, computed in plain NumPy, gives the logits of a transformers model."""
    checkpoint = Checkpoint(checkpoint)
    weights = {name: whole_weight(checkpoint, name) for name in checkpoint.inventory}
    assert_close(plain_logits(checkpoint.spec, weights, tokens), reference_logits(reference, tokens), 3e-3)


def assert_read_exactly(source, reference, tokens=TOKENS):
    """The weights that the family reads from a folder, computed in float64, give the logits of a transformers model."""
    model = HuggingFaceModel(locate(source))
    weights = {}
    for name, weight in inventory(model.spec).items():
        count, height, _ = weight.stack_shape
        matrices = [model.block(name, range(height), matrix).dequantized() for matrix in range(count)]
        weights[name] = Weight.floats(np.stack(matrices).reshape(weight.shape))
    assert_close(plain_logits(model.spec, weights, tokens), reference_logits(reference, tokens), 2e-4)


def reference_model(source, checkpoint=None):
    """float32 transformers for a Hugging Face folder or hub id; given a checkpoint, with its dequantized weights."""
    source = locate(source)
    config = transformers.AutoConfig.from_pretrained(source.folder)
    options = {"dtype": torch.float32, "attn_implementation": _attention(config)}
    if checkpoint is None:
        return transformers.AutoModelForCausalLM.from_pretrained(source.folder, **options).eval()
    checkpoint = Checkpoint(checkpoint)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = checkpoint.spec.tied_head
    state = _source_tensors(HuggingFaceModel(source), checkpoint)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return model_class.from_pretrained(None, config=config, state_dict=state, **options).eval()


def reference_logits(model, tokens):
    """[positions, vocabulary], as NumPy."""
    with torch.no_grad():
        return model(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()


def _attention(config):
    # Only eager attention applies soft caps, and in Falcon only SDPA applies ALiBi just once.
    return "sdpa" if config.model_type == "falcon" else "eager"


def _source_tensors(model, checkpoint):
    """Puts each row back where it was read from, so a row taken from the wrong place is still right here."""
    state = {}
    for (name, matrix), runs in model.runs.items():
        values = checkpoint.block(name, matrix=matrix).dequantized()
        if checkpoint.inventory[name].role == "norm":
            values = values - model.family.norm_offset
        if name.endswith(".key_up"):
            values = values.T
        for run in runs:
            key, info = run.tensor.name, run.tensor.info
            if name == "head" and model.spec.tied_head:
                key = "language_model." * key.startswith("language_model.") + "lm_head.weight"
            if key not in state:
                state[key] = np.zeros(info.shape, np.float32)
            rows = state[key].T if run.conv1d else state[key].reshape(-1, *info.row_shape)
            rows[run.rows.start : run.rows.stop], values = values[: len(run.rows)], values[len(run.rows) :]
    return {key: torch.from_numpy(values) for key, values in state.items()}
