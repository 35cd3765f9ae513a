"""Times weight formats beside each other on the CPU, with random weights in the shape of a real model.

    python benchmarks/cpu_formats.py
    python benchmarks/cpu_formats.py --model granite-1b-a400m --quant int8 int4 --runs 3

Every attention and FFN matrix has the format, and the head is INT8.
"""

import argparse
from contextlib import closing

from trtkit import SamplingParams
from trtkit.bench.bandwidth import cpu_read_bandwidth
from trtkit.bench.benchmark import step_bytes
from trtkit.bench.random_weights import random_weights
from trtkit.kernels.cpu import default_threads
from trtkit.measure.speed import measure_speed
from trtkit.model.formats import quantized_formats
from trtkit.model.layers import Experts, Rope
from trtkit.model.limits import Limits
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import inventory
from trtkit.runtime.device import open_engine


def llama(hidden_size, layers, kv_heads, ffn_width, experts=None):
    return ModelSpec(
        family="llama", vocab_size=49152, hidden_size=hidden_size, layers=layers, heads=hidden_size // 64,
        kv_heads=kv_heads, head_size=64, ffn_width=ffn_width, max_positions=1024, attention_scale=0.125, rope=Rope(64),
        experts=experts,
    )  # fmt: skip


MODELS = {
    "smollm2-360m": llama(960, 32, 5, 2560),
    "smollm2-1.7b": llama(2048, 24, 32, 8192),
    "granite-1b-a400m": llama(1024, 24, 8, 512, Experts(32, 8, 512)),
}
PREFILL, PROMPT, REPLY, REQUESTS = 256, 4, 24, 16


def row(spec, quant, threads, runs):
    weights = random_weights(spec, Recipe(quant, "all").fitted(inventory(spec).values()))
    with closing(open_engine(spec, weights, Limits(REQUESTS, 512, 512), "cpu", threads=threads)) as engine:

        def speed(requests, prompt, reply):
            params = SamplingParams(max_tokens=reply, temperature=0, ignore_eos=True)
            return measure_speed(engine, spec.vocab_size, requests, prompt, params, runs)

        prefill = speed(1, PREFILL, 2).prefill_tokens_per_s
        alone = speed(1, PROMPT, REPLY).decode_tokens_per_s
        bandwidth = cpu_read_bandwidth(threads)
        batched = speed(REQUESTS, PROMPT, REPLY // 3).decode_tokens_per_s
    share = step_bytes(spec, weights, 1, PROMPT + REPLY // 2) * alone / bandwidth
    return f"| {quant} | {prefill:.0f} | {alone:.1f} | {share:.0%} | {batched:.0f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="smollm2-360m")
    parser.add_argument("--quant", nargs="+", choices=quantized_formats(), default=["int8", "int4", "nvfp4"])
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--runs", type=int, default=2)
    options = parser.parse_args()

    print(f"| Tokens/s | Prefill of {PREFILL} | 1 request | Its share of read bandwidth | {REQUESTS} requests |")
    print("|---" * 5 + "|")
    for quant in options.quant:
        print(row(MODELS[options.model], quant, options.threads, options.runs), flush=True)


if __name__ == "__main__":
    main()
