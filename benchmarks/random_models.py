"""Writes a Hugging Face folder of random weights, in the shape of a real model. It has no tokenizer."""

import json
import math
import re

import numpy as np

from trtkit.model.formats import BFLOAT16
from trtkit.storage.tensorfile import TensorInfo, TensorWriter

# hidden, layers, heads, KV heads, FFN, vocabulary, tied head
SHAPES = {
    "360m": (960, 32, 15, 5, 2560, 49152, True),  # SmolLM2
    "3b": (3072, 28, 24, 8, 8192, 128256, True),  # Llama 3.2
    "7b": (4096, 32, 32, 32, 11008, 32000, False),  # Llama 2
    "7b-quarter": (4096, 8, 32, 32, 11008, 32000, False),  # 8 of its 32 layers
    "0.5b": (896, 24, 14, 2, 4864, 151936, False),  # Qwen2.5, for its vocabulary
}
# What differs from transformers' default config, which is of a released model. Each keeps a few of its layers, of
# every kind, and a like part of the vocabulary, so that the head has its real share of the work.
SLICES = {
    "qwen3.5-9b": {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "vocab_size": 31040},  # of 32 layers
    "gpt-oss-20b": {  # of 24
        "model_type": "gpt_oss", "num_hidden_layers": 2, "vocab_size": 16768, "num_local_experts": 32,
    },
    "nemotron-h-8b": {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M-M-*", "vocab_size": 17664},  # of 52
}  # fmt: skip
_BLOCK = 1 << 20
_MXFP4_SCALE = 127 - 7  # 2 ** -7


def write_random_model(folder, name):
    return write_random_slice(folder, name) if name in SLICES else write_random_llama(folder, name)


def write_random_llama(folder, shape):
    hidden, layers, heads, kv_heads, width, vocabulary, tied = SHAPES[shape]
    config = {
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16", "hidden_size": hidden,
        "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "intermediate_size": width, "vocab_size": vocabulary, "tie_word_embeddings": tied,
    }  # fmt: skip
    kv = hidden // heads * kv_heads
    layer = {
        "self_attn.q_proj": (hidden, hidden), "self_attn.k_proj": (kv, hidden), "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden), "mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width), "input_layernorm": (hidden,), "post_attention_layernorm": (hidden,),
    }  # fmt: skip
    shapes = {f"model.layers.{index}.{name}": size for index in range(layers) for name, size in layer.items()}
    shapes |= {"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,)}
    shapes |= {} if tied else {"lm_head": (vocabulary, hidden)}
    tensors = {f"{name}.weight": TensorInfo(size, BFLOAT16) for name, size in shapes.items()}
    return write_folder(folder, config, tensors)


def write_random_slice(folder, name):
    """In the names and formats of the released files."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**SLICES[name])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    fields = config.to_diff_dict() | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    tensors = {key: TensorInfo(tuple(value.shape), BFLOAT16) for key, value in model.state_dict().items()}
    if config.model_type == "nemotron_h":
        pattern = SLICES[name]["hybrid_override_pattern"]
        fields |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        fields = {key: x for key, x in fields.items() if not re.search("expert|moe|block_type|_group$", key)}
        tensors = {key.replace("model.", "backbone.", 1): info for key, info in tensors.items()}
    if config.model_type == "gpt_oss":
        unconverted = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        fields["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": unconverted}
        for key in [key for key in tensors if ".experts." in key and key.endswith("_proj")]:
            experts, columns, rows = tensors.pop(key).shape
            tensors[f"{key}_blocks"] = TensorInfo((experts, rows, columns // 32, 16), np.dtype(np.uint8))
            tensors[f"{key}_scales"] = TensorInfo((experts, rows, columns // 32), np.dtype(np.uint8))
    return write_folder(folder, fields, tensors)


def write_folder(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    writer, rng = TensorWriter(folder / "model.safetensors", tensors), np.random.default_rng(0)
    # Drawing billions of numbers would outlast the benchmark, so blocks are windows into one pool.
    pools = {
        "norm": np.ones(2 * _BLOCK, BFLOAT16),
        "_blocks": rng.integers(256, size=2 * _BLOCK, dtype=np.uint8),
        "_scales": np.full(2 * _BLOCK, _MXFP4_SCALE, np.uint8),
        "": (rng.standard_normal(2 * _BLOCK, np.float32) / 50).astype(BFLOAT16),
    }
    for name, info in tensors.items():
        size, pool = math.prod(info.shape), next(pool for part, pool in pools.items() if part in name)
        for start in range(0, size, _BLOCK):
            writer.write_flat(name, pool[rng.integers(_BLOCK) :][: min(_BLOCK, size - start)], start)
    return sum(info.nbytes for info in tensors.values())
