"""What each feature of a request costs on the CPU, as a share of the rate without it, and what starting costs.

    python benchmarks/features.py [MODEL]

Figures are medians of rounds that each time everything once, through `LLM.generate`.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from statistics import median

from trtkit import LLM, SamplingParams
from trtkit.progress import counted

REPLY, SCORED = 48, 1000
PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"enum": ["Paris", "Lima", "Oslo"]}}
# Too many to end within the reply.
PEOPLE = {"type": "array", "minItems": 20, "items": {"type": "object", "properties": PERSON, "required": [*PERSON]}}
DECODING = {
    "greedy": {"temperature": 0},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-k and penalties": {"temperature": 0.7, "top_k": 40, "repetition_penalty": 1.1, "presence_penalty": 0.5},
    "5 logprobs": {"temperature": 0, "logprobs": 5},
    "JSON schema": {"temperature": 0, "json_schema": PEOPLE},
    "regex": {"temperature": 0.7, "regex": "[A-Za-z ,.]{2000}"},
}


def rate(llm, requests, prompt, reply, **settings):
    """Tokens a second, of the prompts if they are longer than the replies. No prompt was seen before."""
    prompts = [random.choices(range(100, 30_000), k=prompt) for _ in range(requests)]
    ends = {} if settings.keys() & {"json_schema", "regex"} else {"ignore_eos": True}
    start = time.perf_counter()
    outputs = llm.generate(prompts, SamplingParams(max_tokens=reply, **ends, **settings))
    tokens = max(requests * prompt, sum(len(output.outputs[0].token_ids) for output in outputs))
    return tokens / (time.perf_counter() - start)


def time_features(llm, rounds):
    jobs = {
        (f"Decode, {requests} at once", name): ((requests, 2, REPLY), settings)
        for requests in (1, 16)
        for name, settings in DECODING.items()
    }
    for name, count in {"alone": None, "prompt logprobs": 0, "5 prompt logprobs": 5}.items():
        jobs[f"Prefill of {SCORED:,}", name] = (1, SCORED, 1), {"prompt_logprobs": count}
    rates = defaultdict(list)
    for job in counted([*jobs] * (rounds + 1), "Timing", len(jobs) * (rounds + 1)):
        sizes, settings = jobs[job]
        rates[job].append(rate(llm, *sizes, **settings))
    plain = {}
    for (work, name), found in rates.items():
        own = median(found[1:])
        print(f"{work:20} {name:20} {own:7.1f} tokens/s {own / plain.setdefault(work, own):5.0%}")


def first_token_seconds(engine, **environment):
    command = [sys.executable, "-m", "trtkit", "run", engine, "Hello", "--max-tokens", "1", "--device", "cpu"]
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | environment, capture_output=True, check=True)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with LLM(options.model, layers="all", device="cpu", prompt_lookup=False) as llm:
        time_features(llm, options.rounds)
    with tempfile.TemporaryDirectory() as empty:
        cold, warm = (first_token_seconds(llm.folder, NUMBA_CACHE_DIR=empty) for _ in range(2))
    print(f"trtkit run: {cold:.1f} s where it compiles the kernels, and {warm:.2f} s after that")


if __name__ == "__main__":
    main()
