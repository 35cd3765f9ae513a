"""Tokens a second on the CPU, through `LLM.generate`, beside llama.cpp with the same matrices in 8 bits.

python benchmarks/cpu.py LLAMA_BIN [--model MODEL] [--quant Q] [--layers L] [--threads N] [--cases 1x512+0 16x64+32]

LLAMA_BIN is the folder that holds llama-bench and llama-batched-bench. Needs the gguf package. A case is
REQUESTSxPROMPT+REPLY: it measures prefill if REPLY is 0, and decode otherwise.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

from trtkit import LLM, SamplingParams
from trtkit.kernels.cpu import default_threads
from trtkit.kernels.panels import unpack
from trtkit.model.engine import EngineFolder
from trtkit.model.weights import Weight, inventory

GGUF_NAMES = {
    "embedding": "token_embd", "positions": "position_embd", "final_norm": "output_norm", "head": "output",
    "attention_norm": "attn_norm", "qkv": "attn_qkv", "out": "attn_output", "ffn_norm": "ffn_norm",
    "router": "ffn_gate_inp",
    **{f"ffn.{part}": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"experts.{part}": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
}  # fmt: skip


def write_gguf(engine, path):
    """A model of the engine's shapes and formats, for timing: it has no vocabulary, and its heads are not reordered."""
    spec = engine.spec
    writer = gguf.GGUFWriter(path, "gpt2" if spec.positions == "learned" else "llama")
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
    if spec.experts:
        writer.add_expert_count(spec.experts.count)
        writer.add_expert_used_count(spec.experts.top_k)

    for name, info in inventory(spec).items():
        weight = engine.weights[name]
        values = Weight(unpack(weight.values, info.shape), weight.scales).dequantized()
        kind = gguf.GGMLQuantizationType.F32
        if info.role in ("attention", "ffn", "head"):
            kind = gguf.GGMLQuantizationType["BF16" if weight.scales is None else "Q8_0"]
        layer, part, bias = re.fullmatch(r"(?:layers\.(\d+)\.)?(.*?)(\.bias)?", name).groups()
        stem = (f"blk.{layer}." if layer else "") + GGUF_NAMES[part]
        writer.add_tensor(stem + (bias or ".weight"), gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def our_rate(llm, requests, prompt, reply):
    # New prompts each time, so that no prefix is reused.
    prompts = [random.choices(range(llm.spec.vocab_size), k=prompt) for _ in range(requests)]
    params = SamplingParams(max_tokens=reply + 1, temperature=0, ignore_eos=True)
    started, times, last_start = time.perf_counter(), [], {}
    for piece in llm.generate(prompts, params, stream=True):
        last_start.setdefault(piece.index, len(times))
        times.append(time.perf_counter())
    if not reply:
        return requests * prompt / (times[-1] - started)
    # From the step in which the last request got its first token.
    decoding = times[max(last_start.values()) :]
    return (len(decoding) - 1) / (decoding[-1] - decoding[0])


def peer_rate(folder, model, threads, attention, requests, prompt, reply):
    shared = ["-m", model, "-t", threads, "-fa", attention]
    if requests == 1:
        work = ["-p", 0, "-d", prompt, "-n", reply] if reply else ["-p", prompt, "-n", 0]
        return last_json([folder / "llama-bench", *shared, *work, "-r", 1, "-o", "jsonl"])["avg_ts"]
    work = ["-npl", requests, "-npp", prompt, "-ntg", reply, "-c", requests * (prompt + reply + 256), "-tb", threads]
    result = last_json([folder / "llama-batched-bench", *shared, *work, "--output-format", "jsonl"])
    return result["speed_tg" if reply else "speed_pp"]


def last_json(command):
    output = subprocess.run([str(word) for word in command], check=True, capture_output=True, text=True).stdout
    return json.loads(re.findall(r"^\{.*\}$", output, re.MULTILINE)[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_bin", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quant", default="int8")
    parser.add_argument("--layers", default="all")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", default=["1x512+0", "1x64+64", "16x64+32"])
    options = parser.parse_args()
    layers = None if options.quant == "none" else options.layers

    with (
        LLM(options.model, quant=options.quant, layers=layers, device="cpu", threads=options.threads) as llm,
        tempfile.TemporaryDirectory() as scratch,
    ):
        model = Path(scratch) / "model.gguf"
        write_gguf(EngineFolder(llm.folder), model)
        print(f"{options.model}, {llm.recipe}, {options.threads} threads; medians of {options.rounds} rounds")
        print("| Case | trtkit | llama.cpp, flash attention on | off | Ratio to the faster |\n|---|---|---|---|---|")
        our_rate(llm, 1, 64, 4)
        for case in options.cases:
            sizes = [int(size) for size in re.split("[x+]", case)]
            rounds = [
                [our_rate(llm, *sizes)]
                + [peer_rate(options.llama_bin, model, options.threads, mode, *sizes) for mode in ("on", "off")]
                for _ in range(options.rounds)
            ]
            ours, on, off = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {case} | {ours:.0f} | {on:.0f} | {off:.0f} | {ours / max(on, off):.2f} |", flush=True)


if __name__ == "__main__":
    main()
