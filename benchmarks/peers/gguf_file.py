"""Writes an engine's weights for llama.cpp: Q8_0 for each matrix that trtkit holds in 8 bits, bfloat16 for the rest.

It covers the families that the benchmark uses. The file has no vocabulary, since prompts are given as token ids.
"""

import re
from dataclasses import replace

import gguf
import numpy as np

from trtkit.kernels.panels import unpack
from trtkit.model.weights import inventory

NAMES = {
    "embedding": "token_embd", "positions": "position_embd", "final_norm": "output_norm", "head": "output",
    "attention_norm": "attn_norm", "qkv": "attn_qkv", "out": "attn_output", "ffn_norm": "ffn_norm",
    "router": "ffn_gate_inp",
    **{f"ffn.{part}": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"experts.{part}": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
}  # fmt: skip


def write_gguf(engine, path):
    spec = engine.spec
    writer = gguf.GGUFWriter(path, "granitemoe" if spec.experts else "llama" if spec.rope else "gpt2")
    describe(spec, writer)
    for name, info in inventory(spec).items():
        weight = engine.weights[name]
        values = replace(weight, values=unpack(weight.values, info.shape)).dequantized()
        kind = gguf.GGMLQuantizationType.F32
        if info.role in ("attention", "ffn", "head") or name == "embedding":
            kind = gguf.GGMLQuantizationType["BF16" if weight.scales is None else "Q8_0"]
        layer, part, bias = re.fullmatch(r"(?:layers\.(\d+)\.)?(.*?)(\.bias)?", name).groups()
        if part == "qkv" and spec.rope:
            values = with_rotary_pairs_adjacent(spec, values)
        stem = (f"blk.{layer}." if layer else "") + NAMES[part]
        tensors = {stem: values}
        # llama.cpp sizes its graph by the number of tensors, and with these three fused, experts overflow it.
        if part == "qkv" and spec.experts:
            ends = np.cumsum([spec.heads, spec.kv_heads]) * spec.head_size
            tensors = dict(zip([f"blk.{layer}.attn_{letter}" for letter in "qkv"], np.split(values, ends), strict=True))
        for stem, values in tensors.items():
            stored = gguf.quantize(np.ascontiguousarray(values), kind)
            writer.add_tensor(stem + (bias or ".weight"), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def describe(spec, writer):
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(spec.vocab_size)
    writer.add_context_length(spec.max_positions)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_block_count(spec.layers)
    writer.add_feed_forward_length(spec.experts.width if spec.experts else spec.ffn_width)
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_key_length(spec.head_size)
    writer.add_value_length(spec.head_size)
    writer.add_layer_norm_eps(spec.norm_eps)
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    if spec.rope:
        writer.add_rope_freq_base(spec.rope.base)
    if spec.experts:
        writer.add_expert_count(spec.experts.count)
        writer.add_expert_used_count(spec.experts.top_k)
        writer.add_attention_scale(spec.attention_scale)
        writer.add_embedding_scale(spec.embedding_scale)
        writer.add_residual_scale(spec.residual_scale)
        writer.add_logit_scale(1 / spec.logit_scale)


def with_rotary_pairs_adjacent(spec, qkv):
    rotated, values = np.split(qkv, [(spec.heads + spec.kv_heads) * spec.head_size])
    paired = rotated.reshape(-1, 2, spec.head_size // 2, spec.hidden_size).swapaxes(1, 2)
    return np.concatenate([paired.reshape(rotated.shape), values])
