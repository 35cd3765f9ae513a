"""Times the kernels of a recurrent layer beside its GEMMs on one core, with random weights in real shapes.

    python benchmarks/recurrent.py
    python benchmarks/recurrent.py --model nemotron-nano-9b --quant int4

A layer is its mixer and one FFN. Each launch is timed in its place in the step, so the caches are as they are in use.
"""

import argparse
import time
from collections import Counter
from copy import copy

from trtkit.bench.random_weights import random_weights
from trtkit.kernels.batch import StateStep
from trtkit.kernels.cpu import CpuDecoder
from trtkit.kernels.cpu.jit.threads import KernelThreads
from trtkit.model.formats import quantized_formats
from trtkit.model.layers import GatedDeltaNet, Mamba2
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import inventory
from trtkit.runtime.step import Chunk, pack


def recurrent(hidden_size, ffn_width, layers, **settings):
    """With enough layers that their weights do not stay in the cache."""
    return ModelSpec(
        family="hybrid", vocab_size=256, hidden_size=hidden_size, layers=layers, heads=1, kv_heads=1, head_size=64,
        ffn_width=ffn_width, max_positions=1024, attention_scale=0.125, **settings,
    )  # fmt: skip


MODELS = {
    "qwen3.5-0.8b": recurrent(1024, 3584, 3, delta_net=GatedDeltaNet(16, 16, 128, 128)),
    "qwen3.5-4b": recurrent(2560, 9216, 1, delta_net=GatedDeltaNet(16, 32, 128, 128)),
    "granite-4.0-h-1b": recurrent(1536, 4096, 2, mamba=Mamba2(48, 64, 1, 128)),
    "nemotron-nano-9b": recurrent(
        4480, 15680, 1, mamba=Mamba2(128, 80, 8, 128, norm_groups=8), gated=False, activation="relu2"
    ),
}
STEPS = {"Prefill of 256": (1, 256), "1 request": (1, 1), "16 requests": (16, 1)}  # requests, and tokens of each
KERNELS = ("convolve", "keep_inputs", "scan", "gated_norm")


class TimedLaunches:
    """Stands in for a decoder's threads."""

    def __init__(self, program):
        self.seconds, self._launches = Counter(), []
        for launch in program.launches:
            alone = copy(program)
            alone.launches = [launch]
            self._launches.append((launch.call.kernel.function.__name__, KernelThreads(alone, 1)))

    def run(self):
        self.seconds = Counter()
        for name, threads in self._launches:
            started = time.thread_time()
            threads.run()
            self.seconds[name if name in KERNELS else "rest"] += time.thread_time() - started


def rows(name, quant, runs):
    spec = MODELS[name]
    weights = random_weights(spec, Recipe(quant, "all").fitted(inventory(spec).values()))
    decoder = CpuDecoder(spec, weights, Limits(16, 1024, 512), 1, threads=1)

    def run(requests, tokens, start=8):
        table, own = [0] * (1024 // BLOCK_SIZE), list(range(tokens))
        states = [StateStep(slot, slot, start, [(start + tokens, slot)]) for slot in range(requests)]
        decoder.run(pack([Chunk(state.slot, start, own, [table], wants_logits=True, state=state) for state in states]))

    run(16, 8, start=0)
    timed = decoder._workers = TimedLaunches(decoder._workers._program)
    for step, (requests, tokens) in STEPS.items():
        rounds = [run(requests, tokens) or timed.seconds for _ in range(runs)]
        best = [min(seconds[part] for seconds in rounds) for part in (*KERNELS, "rest")]
        cells = " | ".join(f"{seconds / (requests * tokens * spec.layers) * 1e6:.1f}" for seconds in best)
        yield f"| {name} | {step} | {cells} | {1 - best[-1] / sum(best):.1%} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--quant", choices=quantized_formats(), default="int8")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    print(f"| µs a token and layer | Step | {' | '.join(KERNELS)} | The rest | The recurrent kernels' share |")
    print("|---" * (len(KERNELS) + 4) + "|")
    for name in options.model:
        print(*rows(name, options.quant, options.runs), sep="\n", flush=True)


if __name__ == "__main__":
    main()
