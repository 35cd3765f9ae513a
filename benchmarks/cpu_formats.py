"""Times weight formats beside each other on the CPU, and beside what the processor and its memory can do.

    python benchmarks/cpu_formats.py
    python benchmarks/cpu_formats.py --model smollm2-1.7b --quant int8 int4 --rounds 5

The weights are random, in the shapes of real models. Every attention and FFN matrix has the format, and beside 4 bits
the head is INT8. Each round times every format, the read bandwidth and the instructions' peaks; figures are medians.

A share of the peak is the time that a step's products would take if only their multiply instructions counted, over the
time that it takes. Winograd's inner product, where it is used, can take that over 100%.
"""

import argparse
import ctypes
import math
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from statistics import median

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from trtkit import SamplingParams
from trtkit.bench.bandwidth import cpu_read_bandwidth
from trtkit.bench.benchmark import step_bytes
from trtkit.bench.random_weights import random_weights
from trtkit.kernels.cpu import Precision, default_threads
from trtkit.kernels.cpu.jit import emit
from trtkit.kernels.cpu.jit.target import host
from trtkit.kernels.cpu.memory import reserve, rounded_up
from trtkit.measure.speed import measure_speed
from trtkit.model.formats import MXFP4, quantized_formats
from trtkit.model.layers import Experts, Rope
from trtkit.model.limits import Limits
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import inventory
from trtkit.progress import progress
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
USUAL_QUANTS = {
    "smollm2-360m": ["none", "int8", "fp8", "int4", "nvfp4", "mxfp4"],
    "granite-1b-a400m": ["int8", "int4", "mxfp4"],
}
PREFILL, PROMPT, REPLY, REQUESTS = 256, 2, 24, 16
# Products in each 32-bit lane of one instruction.
PRODUCTS = {"float32": 1, "int16": 2, "int8": 4}
TILE_ROWS, TILE_VECTORS, PEAK_STEPS = 6, 2, 5_000_000


@cache
def peak_loop(inputs):
    """A linker that holds `loop(operands)`: a register tile's multiplying and adding, with nothing else to do."""
    module, lanes = ir.Module(), host().lanes
    function = ir.Function(module, ir.FunctionType(emit.VOID, [emit.ADDRESS]), "loop")
    builder, (operands,) = ir.IRBuilder(function.append_basic_block()), function.args
    operand = ir.VectorType(emit.ITEMS[inputs], lanes * PRODUCTS[inputs])
    halves = inputs == "int8" and not host().has_vnni
    kind = ir.VectorType(emit.I16, 2 * lanes) if halves else ir.VectorType(emit.I32, lanes)
    kind = operand if inputs == "float32" else kind
    add_products = {
        "float32": lambda total, first, second: emit.multiply_add(builder, first, second, total),
        "int16": lambda total, first, second: builder.add(total, emit.pair_products(builder, first, second)),
        "int8": lambda total, first, second: emit.add_quad_products(builder, total, first, second),
    }[inputs]
    totals = [[cgutils.alloca_once_value(builder, kind(None)) for _ in range(TILE_VECTORS)] for _ in range(TILE_ROWS)]
    with cgutils.for_range(builder, emit.I64(PEAK_STEPS)) as step:
        start = emit.offset(builder, operands, operand, builder.and_(step.index, emit.I64(15)))
        places = (emit.offset(builder, start, operand, at) for at in range(TILE_VECTORS + TILE_ROWS))
        weights = [emit.read(builder, next(places), operand) for _ in range(TILE_VECTORS)]
        for row, place in zip(totals, places, strict=True):
            value = emit.read(builder, place, operand)
            for total, weight in zip(row, weights, strict=True):
                builder.store(add_products(builder.load(total), weight, value), total)
    for at, total in enumerate(total for row in totals for total in row):
        emit.write(builder, emit.offset(builder, operands, kind, at), builder.load(total))
    builder.ret_void()

    parsed, machine = llvm.parse_assembly(str(module)), host().machine()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    linker = llvm.create_mcjit_compiler(parsed, machine)
    linker.finalize_object()
    return linker


def peak(inputs, threads):
    """Products a second."""
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(peak_loop(inputs).get_function_address("loop"))
    operands, times = [reserve(1024) for _ in range(threads)], []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(loop, [own.ctypes.data for own in operands]))
            times.append(time.perf_counter() - start)
    return threads * PEAK_STEPS * TILE_ROWS * TILE_VECTORS * host().lanes * PRODUCTS[inputs] / median(times)


def in_huge_pages(weights):
    """In one buffer, as an engine that is opened holds them."""
    room = reserve(sum(rounded_up(weight.values.nbytes, 64) for weight in weights.values()), np.uint8, huge_pages=True)
    for name, weight in weights.items():
        values = room[: weight.values.nbytes].view(weight.values.dtype).reshape(weight.values.shape)
        values[:], room = weight.values, room[rounded_up(values.nbytes, 64) :]
        weights[name] = replace(weight, values=values)
    return weights


class Candidate:
    def __init__(self, spec, quant, threads):
        recipe = Recipe(quant, "all", imported_format=MXFP4 if quant == MXFP4.name else None)
        self.spec, self.weights = spec, in_huge_pages(random_weights(spec, recipe.fitted(inventory(spec).values())))
        self.engine = open_engine(spec, self.weights, Limits(REQUESTS, 512, 512), "cpu", threads=threads)
        self.threads, self.rates = threads, defaultdict(list)

    def run_round(self):
        def speed(requests, prompt, reply):
            params = SamplingParams(max_tokens=reply, temperature=0, ignore_eos=True)
            return measure_speed(self.engine, self.spec.vocab_size, requests, prompt, params, runs=1)

        self.rates["prefill"].append(speed(1, PREFILL, 2).prefill_tokens_per_s)
        self.rates["alone"].append(speed(1, PROMPT, REPLY).decode_tokens_per_s)
        # Other guests of a cloud machine change the bandwidth from one second to the next.
        self.rates["bandwidth"].append(cpu_read_bandwidth(self.threads))
        self.rates["batched"].append(speed(REQUESTS, PROMPT, REPLY // 4).decode_tokens_per_s)

    def products(self, is_prompt):
        """For one token, by the type of their inputs."""
        spec, counts, mode = self.spec, Counter(), None
        modes, context = Precision(spec, self.weights).gemms, (PREFILL if is_prompt else PROMPT + REPLY // 4) / 2
        for name, info in inventory(spec).items():
            # A prompt's tokens do not need the head, nor what follows the last layer's keys and values.
            is_spared = is_prompt and (info.layer is None or (info.layer == spec.layers - 1 and info.kind != "qkv"))
            if info.is_multiplied and not is_spared:
                mode = modes.get(name, mode)  # an up projection has its gate's
                inputs = "int8" if mode.byte_quantizer else mode.input_dtype.name
                counts[inputs] += math.prod(info.shape[-2:]) * (spec.experts.top_k if info.routed else 1)
        in_attention = 2 * spec.layers * spec.heads * spec.head_size * context
        return counts + Counter({"int16" if host().multiplies_pairs else "float32": in_attention})

    def row(self, peaks):
        prefill, alone, batched = (median(self.rates[work]) for work in ("prefill", "alone", "batched"))
        of_prefill, of_batched = (
            rate * sum(count / peaks[inputs] for inputs, count in self.products(is_prompt).items())
            for rate, is_prompt in ((prefill, True), (batched, False))
        )
        read = step_bytes(self.spec, self.weights, 1, PROMPT + REPLY // 2)
        of_alone = median(read * np.array(self.rates["alone"]) / self.rates["bandwidth"])
        return f"{prefill:.0f} | {of_prefill:.0%} | {alone:.1f} | {of_alone:.0%} | {batched:.0f} | {of_batched:.0%}"


def compare(model, quants, threads, rounds):
    kinds = list(PRODUCTS) if host().multiplies_pairs else ["float32"]
    peaks = defaultdict(list)
    with ExitStack() as stack:
        candidates = {quant: Candidate(MODELS[model], quant, threads) for quant in quants}
        for candidate in candidates.values():
            stack.enter_context(closing(candidate.engine))
        advance = stack.enter_context(progress(f"Timing {model}", rounds * len(quants)))
        for _ in range(rounds):
            for candidate in candidates.values():
                candidate.run_round()
                advance(1)
            for inputs in kinds:
                peaks[inputs].append(peak(inputs, threads))

    peaks = {inputs: median(rates) for inputs, rates in peaks.items()}
    bandwidth = median(rate for candidate in candidates.values() for rate in candidate.rates["bandwidth"])
    of_peaks = ", ".join(f"{inputs} {rate / 1e9:.0f}" for inputs, rate in peaks.items())
    print(f"\n{model} on {threads} threads. Read bandwidth: {bandwidth / 1e9:.1f} GB/s. Peaks: {of_peaks} GMAC/s.\n")
    print(f"| Tokens/s | Prefill of {PREFILL} | Of peak | 1 request | Of bandwidth | {REQUESTS} requests | Of peak |")
    print("|---" * 7 + "|")
    for quant, candidate in candidates.items():
        print(f"| {'bfloat16' if quant == 'none' else quant} | {candidate.row(peaks)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(USUAL_QUANTS))
    parser.add_argument("--quant", nargs="+", choices=["none", *quantized_formats(), MXFP4.name])
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for model in options.model:
        compare(model, options.quant or USUAL_QUANTS.get(model, ["int8", "int4"]), options.threads, options.rounds)


if __name__ == "__main__":
    main()
