"""Times requests that use several LoRA adapters beside the same requests on an engine without any, on the CPU.

    python benchmarks/lora.py
    python benchmarks/lora.py --quant int4 --rank 64 --adapters 16

The weights are random, in the shape of a real model. Each adapter changes every attention and FFN matrix. The two
engines take their steps in turn, so that a machine whose speed drifts slows both alike.
"""

import argparse
import time
from contextlib import closing
from itertools import accumulate, pairwise

import numpy as np
from cpu_formats import MODELS as LARGER_MODELS
from cpu_formats import llama

from trtkit import SamplingParams
from trtkit.bench.random_weights import random_weights
from trtkit.kernels.cpu import default_threads
from trtkit.model.formats import quantized_formats
from trtkit.model.limits import Limits
from trtkit.model.lora import Lora, LowRankUpdate
from trtkit.model.recipe import Recipe
from trtkit.model.weights import inventory
from trtkit.runtime.device import open_engine

MODELS = {"smollm2-135m": llama(576, 30, 3, 1536), **LARGER_MODELS}
RNG = np.random.default_rng(0)


def random_update(rows, inputs, rank):
    def read():
        return tuple(RNG.standard_normal(shape, np.float32) / 50 for shape in ((rank, inputs), (len(rows), rank)))

    return LowRankUpdate(rows, rank, 1.0, read)


def random_lora(spec, rank):
    """Q, K and V each have factors of their own, as in PEFT."""
    qkv_heights = [heads * spec.head_size for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
    updates = {}
    for name, weight in inventory(spec).items():
        if weight.role in ("attention", "ffn") and not weight.routed:
            ends = accumulate(qkv_heights if weight.kind == "qkv" else weight.shape[:1], initial=0)
            updates[name] = [random_update(range(*run), weight.shape[1], rank) for run in pairwise(ends)]
    return Lora("random", updates)


def time_round(engines, options):
    """[engine, prefill or decode]: the seconds that its steps took."""
    params = SamplingParams(max_tokens=options.output_len, temperature=0, ignore_eos=True)
    prompts = RNG.integers(engines[0].vocab_size, size=(options.requests, options.input_len)).tolist()
    requests = [[engine.prepare(prompt, params) for prompt in prompts] for engine in engines]
    for number, request in enumerate(requests[1]):
        request.lora_id = 1 + number % options.adapters
    for engine, own in zip(engines, requests, strict=True):
        for request in own:
            engine.add(request)
    seconds = np.zeros((2, 2))
    while engines[0].busy:
        for index, engine in enumerate(engines):
            decodes, start = all(request.reply for request in requests[index]), time.perf_counter()
            engine.step()
            seconds[index, int(decodes)] += time.perf_counter() - start
            time.sleep(0.004)  # or this engine's threads would still be spinning during the other's step
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="smollm2-360m")
    parser.add_argument("--quant", choices=quantized_formats(), default="int8")
    parser.add_argument("--layers", choices=["ffn", "all"], default="ffn")
    counts = {"requests": 16, "adapters": 4, "rank": 16, "input-len": 64, "output-len": 48, "runs": 3}
    for name, default in (counts | {"threads": default_threads()}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    spec = MODELS[options.model]
    weights = random_weights(spec, Recipe(options.quant, options.layers).fitted(inventory(spec).values()))
    limits = Limits(options.requests, options.input_len + options.output_len, 512)
    loras = [random_lora(spec, options.rank) for _ in range(options.adapters)]
    with (
        closing(open_engine(spec, weights, limits, "cpu", threads=options.threads)) as base,
        closing(open_engine(spec, weights, limits, "cpu", threads=options.threads, loras=loras)) as adapted,
    ):
        engines = base, adapted
        time_round(engines, argparse.Namespace(**vars(options) | {"input_len": 1, "output_len": 2}))
        rounds = np.array([time_round(engines, options) for _ in range(options.runs)])

    print("| Tokens/s | Base | With adapters | Kept (rounds) |\n|---|---|---|---|")
    rows = {
        "Prefill": (options.input_len, rounds[..., 0]),
        "Decode": (options.output_len - 1, rounds[..., 1]),
        "Output, over the whole time": (options.output_len, rounds.sum(-1)),
    }
    for name, (tokens, seconds) in rows.items():
        rates, kept = np.median(options.requests * tokens / seconds, axis=0), seconds[:, 0] / seconds[:, 1]
        spread = f"{min(kept):.0%} to {max(kept):.0%}"
        print(f"| {name} | {rates[0]:,.0f} | {rates[1]:,.0f} | {np.median(kept):.0%} ({spread}) |")


if __name__ == "__main__":
    main()
