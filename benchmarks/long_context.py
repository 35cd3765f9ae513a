"""Memory at length, the gaps that a long prompt causes in another reply, and the cost of a shared prefix.

python benchmarks/long_context.py memory|gaps|prefix
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from statistics import median

import numpy as np

from trtkit import LLM, SamplingParams
from trtkit.bench.random_weights import random_weights
from trtkit.model.layers import Rope
from trtkit.model.limits import Limits
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.runtime.device import open_engine

FIRST_TOKEN = SamplingParams(max_tokens=1, temperature=0)
SMALL = ModelSpec(
    family="llama", vocab_size=1024, hidden_size=128, layers=6, heads=2, kv_heads=2, head_size=64, ffn_width=512,
    max_positions=32_768, attention_scale=0.125, rope=Rope(64),
)  # fmt: skip
WINDOWS = {"full attention": (), "5 of 6 windowed": (1024,) * 5 + (0,), "all windowed": (1024,) * 6}
LENGTHS = (8000, 16_000, 32_000)
rng = np.random.default_rng()


def fresh(length):
    """A prompt that no cache has seen."""
    return rng.integers(100, 1024, size=length).tolist()


def peak_megabytes(windows, length):
    spec = SMALL.with_windows(windows)
    with closing(
        open_engine(spec, random_weights(spec, Recipe("int8", "all")), Limits(1, 32_768, 512), "cpu")
    ) as engine:
        engine.generate([fresh(length)], FIRST_TOKEN)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB


def memory(options):
    print(f"{'Peak MiB at':18}", *(f"{length:7}" for length in LENGTHS))

    def in_own_process(*arguments):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            return process.submit(peak_megabytes, *arguments).result()

    for name, windows in WINDOWS.items():
        in_own_process(windows, 1)  # compiles the kernels
        print(f"{name:18}", *(f"{in_own_process(windows, length):7.0f}" for length in LENGTHS), flush=True)


def beside_a_reply(engine, length):
    """Seconds to a long prompt's first token, and between the tokens of a reply that had begun."""
    times = []
    reply = engine.prepare(fresh(16), SamplingParams(temperature=0, ignore_eos=True))
    reply.listener = lambda token, reason: times.append(time.perf_counter())
    engine.add(reply)
    engine.step()
    long = engine.prepare(fresh(length), FIRST_TOKEN)
    engine.add(long)
    while not long.finish_reason:
        engine.step()
    engine.cancel(reply)
    return times[-1] - times[0], np.diff(times)


def gaps(options):
    with LLM(options.model, layers="all", prompt_lookup=False) as llm:
        scheduler, share = llm.engine.scheduler, llm.engine.prompt_share
        llm.generate(fresh(600), FIRST_TOKEN)
        print(f"A prompt of {options.length} beside a reply: seconds to its first token; the reply's gaps in ms")
        for name in ("whole steps", "shared steps") * options.rounds:
            scheduler.prompt_share = share if name == "shared steps" else None
            seconds, between = beside_a_reply(llm.engine, options.length)
            print(
                f"{name:14} {seconds:6.2f}  median {1000 * np.median(between):5.0f}  most {1000 * between.max():5.0f}"
            )


def prefix(options):
    def seconds(llm, requests, own):
        shared = fresh(1000)
        prompts, started = [shared + fresh(own) for _ in range(requests)], time.perf_counter()
        llm.generate(prompts, FIRST_TOKEN)
        return time.perf_counter() - started

    with LLM(options.model, layers="all") as llm:
        seconds(llm, 1, 1)
        print("Seconds to prefill a prefix of 1,000 tokens and some of each request's own")
        for own in (4, 16):
            one, many = zip(
                *((seconds(llm, 1, own), seconds(llm, 16, own)) for _ in range(options.rounds)), strict=True
            )
            ratio = median(np.divide(many, one))
            print(f"{own:3} own: 1 request {median(one):.2f}, 16 requests {median(many):.2f}, ratio {ratio:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["memory", "gaps", "prefix"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--length", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    {"memory": memory, "gaps": gaps, "prefix": prefix}[arguments.case](arguments)
