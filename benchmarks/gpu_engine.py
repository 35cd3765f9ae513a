"""Times whole engines beside the card's own limits. Run by gpu.py."""

import json
import sys
import time
from contextlib import closing
from dataclasses import asdict

import torch
import triton
from gpu_models import FULL, MODELS, ONE, USUAL, Workload

from trtkit.bench.bandwidth import gpu_copy_bandwidth
from trtkit.bench.benchmark import step_bytes
from trtkit.bench.random_weights import random_weights
from trtkit.measure.speed import measure_speed
from trtkit.model.families import describe
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.recipe import Recipe
from trtkit.runtime.device import open_engine
from trtkit.runtime.params import SamplingParams

HARDER = [
    Workload(64, 128, 128),
    Workload(1, 8192, 128),
    ONE._replace(sampling={"temperature": 0.8, "top_p": 0.9}),
    FULL._replace(sampling={"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5}),
    Workload(1024, 128, 128),  # more than a batch, so prompts join running replies
]
RUNS = {
    "targets": [("Llama-3.1-8B", Recipe("int8"), USUAL + HARDER), ("Llama-3.1-8B", Recipe("none"), USUAL)],
    "formats": [
        ("Llama-3.1-8B", recipe, USUAL) for recipe in (Recipe("fp8-w8a8", "all"), Recipe("int8", "all"), Recipe("fp8"))
    ],
    "4-bit": [
        *(("Llama-3.1-8B", Recipe(quant, "all"), USUAL) for quant in ("int4", "nvfp4", "nvfp4-w4a4")),
        ("Qwen1.5-MoE-A2.7B", Recipe("int4"), USUAL),
    ],
    "models": [("Qwen1.5-MoE-A2.7B", Recipe("int8"), USUAL), ("Llama-3.2-1B", Recipe("int8"), USUAL + HARDER)],
}


def time_engine(model, recipe, workloads, bandwidth):
    spec = describe(MODELS[model], model).spec
    weights, limits = random_weights(spec, recipe, shared=True), Limits(FULL.requests, 8448, 8192)
    kv_tokens = FULL.requests * (FULL.input_len + FULL.output_len + BLOCK_SIZE)
    job, start = {"model": model, "quant": recipe.quant, "layers": recipe.layers}, time.monotonic()
    # Opening an engine checks its kernels against the CPU's.
    with closing(open_engine(spec, weights, limits, "cuda", kv_cache_tokens=kv_tokens)) as engine:
        print(json.dumps(job | {"start_seconds": round(time.monotonic() - start, 1)}))
        for workload in workloads:
            requests, input_len, output_len, sampling = workload
            params = SamplingParams(max_tokens=output_len, **sampling or {"temperature": 0})
            speed = measure_speed(engine, spec.vocab_size, requests, input_len, params, 3 if requests <= 256 else 1)
            batch = min(requests, limits.max_batch_size)
            read = step_bytes(spec, weights, batch, input_len + output_len // 2) * speed.decode_tokens_per_s / batch
            share = {"decode_share_of_bandwidth": round(read / bandwidth, 3)}
            print(json.dumps(job | workload._asdict() | asdict(speed) | share))


def cublas_flops():
    left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    return 2 * 8192**3 / triton.testing.do_bench(lambda: left @ right.T, rep=300, return_mode="median") * 1e3


if __name__ == "__main__":
    bandwidth = gpu_copy_bandwidth()
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}
    ceilings = {"copy_gb_per_s": round(bandwidth / 1e9), "cublas_bfloat16_tflops": round(cublas_flops() / 1e12)}
    print(json.dumps(machine | ceilings))
    for run in RUNS[sys.argv[1]]:
        time_engine(*run, bandwidth)
