"""Tiny random Hugging Face models of every family, and transformers as the reference for them."""

import copy
import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load, save_file

from support.checkpoints import whole_weight
from support.plain_ops import plain_logits
from trtkit.convert.huggingface import HuggingFaceModel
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


def tiny_model(name, **settings):
    """In float32, with weights that any 16-bit type holds exactly, and large enough that a wrong detail shows."""
    model_type, usual = TINY_MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(usual | settings))
    return randomized(transformers.AutoModelForCausalLM.from_config(config, attn_implementation=_attention(config)))


def skip_if_transformers_fails(name, **settings):
    if not transformers.__version__.startswith("5.5."):
        return
    if name == "deepseek_v2":
        pytest.skip("this transformers fails on its own grouped routing of DeepSeek V2")
    if name == "gemma3" and settings.get("rope_scaling", {}).get("rope_type") == "yarn":
        pytest.skip("this transformers cannot make a config of Gemma 3 with YaRN")


def randomized(model):
    generator, model_type = torch.Generator().manual_seed(0), model.config.model_type
    for key, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim <= 1:
            is_gain = key.endswith("weight") and not model_type.startswith("gemma")
            values = (((values / 5 + is_gain) * 4096).round() / 4096).bfloat16()
        else:
            values = ((values * 1.5 / tensor.shape[-1] ** 0.5).clamp(-0.99, 0.99) * 256).round() / 256
        tensor.copy_(values)
    return model.eval()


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
                state[key] = np.empty(info.shape, np.float32)
            rows = state[key].T if run.conv1d else state[key].reshape(-1, *info.row_shape)
            rows[run.rows.start : run.rows.stop], values = values[: len(run.rows)], values[len(run.rows) :]
    return {key: torch.from_numpy(values) for key, values in state.items()}
