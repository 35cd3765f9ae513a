"""Writes a Hugging Face folder of random weights, in the shape of a real model. It has no tokenizer."""

import json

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

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    writer, rng, block = TensorWriter(folder / "model.safetensors", tensors), np.random.default_rng(0), 1 << 20
    # Drawing billions of numbers would outlast the benchmark, so blocks are windows into one pool.
    pool = (rng.standard_normal(2 * block, np.float32) / 50).astype(BFLOAT16)
    ones = np.ones(2 * block, BFLOAT16)
    for name, info in tensors.items():
        size, values = info.nbytes // 2, ones if "norm" in name else pool
        for start in range(0, size, block):
            writer.write_flat(name, values[rng.integers(block) :][: min(block, size - start)], start)
    return sum(info.nbytes for info in tensors.values())
