"""What the runtime costs around the kernels: scheduling, text, and the CPU's sampling.

python benchmarks/host.py
"""

import random
import time
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from trtkit.model.limits import Limits
from trtkit.runtime.engine import Engine
from trtkit.runtime.kv_cache.config import PoolConfig
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.sampling import sample
from trtkit.runtime.step import SamplingMetadata, StepOutput
from trtkit.runtime.text.detokenizer import Detokenizer
from trtkit.runtime.text.reply import Reply
from trtkit.runtime.text.tokenizer import Tokenizer

LENGTH = 128
TOKENS = range(1000, 30_000)


class InstantExecutor:
    pools, overlaps = (PoolConfig(100_000),), True
    supply = random.Random(0).choices(TOKENS, k=50_000)

    def submit(self, chunks):
        first, count = random.randrange(40_000), len([chunk for chunk in chunks if chunk.samples])
        return lambda: StepOutput(self.supply[first : first + count])


def microseconds_a_token(tokenizer, requests, params, streams):
    engine = Engine(InstantExecutor(), Limits(requests, 2048, 8192), vocab_size=TOKENS.stop)
    prompts = [random.choices(TOKENS, k=LENGTH) for _ in range(requests)]
    started, replies = time.perf_counter(), []
    for prompt in prompts:
        request = engine.prepare(prompt, params)
        on_piece = (lambda piece, request: None) if streams else None
        replies.append(Reply(request, params, 0, Detokenizer(tokenizer, params, continues=True), on_piece))
        engine.add(request)
    while engine.busy:
        engine.step()
    if not streams:
        for reply in replies:
            reply.output()
    return (time.perf_counter() - started) / (requests * LENGTH) * 1e6


def time_scheduling():
    tokenizer = Tokenizer(Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="tokenizer*")))
    cases = {
        "greedy": ({"temperature": 0}, False),
        "seeded": ({"seed": 1}, False),
        "stop strings": ({"temperature": 0, "stop": ["\0\0", "\1\1"]}, False),
        "streamed": ({"temperature": 0}, True),
    }
    print(f"Microseconds a request a step, {LENGTH} tokens in and out, for 1, 256 and 1,024 requests")
    for name, (options, streams) in cases.items():
        params = SamplingParams(max_tokens=LENGTH, **options)
        best = [min(microseconds_a_token(tokenizer, n, params, streams) for _ in range(5)) for n in (1, 256, 1024)]
        print(f"  {name:14}", *(f"{figure:6.2f}" for figure in best))


def time_sampling():
    noise = np.random.default_rng(0).standard_normal(150_000, np.float32)
    cases = {"greedy": {"temperature": 0}, "temperature": {}, "top-k 50": {"top_k": 50}, "top-p 0.9": {"top_p": 0.9}}
    print("Microseconds a sample from 150,000 logits, peaked and flat")
    for name, options in cases.items():
        sampling, figures = SamplingMetadata(SamplingParams(**options), 0.7, [0], 1), []
        for logits in (4 * noise, noise / 4):
            started = time.perf_counter()
            for _ in range(200):
                sample(logits, sampling)
            figures.append((time.perf_counter() - started) / 200 * 1e6)
        print(f"  {name:14}", *(f"{figure:6.0f}" for figure in figures))


if __name__ == "__main__":
    time_scheduling()
    time_sampling()
