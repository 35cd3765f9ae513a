"""Runs the GPU tests, then times trtkit beside transformers and the card's own limits, on random weights.

    python benchmarks/gpu.py results.json

It needs no network and no installed trtkit: only torch, Triton, transformers, NumPy, numba and safetensors,
with pytest, pytest-xdist and hypothesis for the tests.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "src"))

import torch  # noqa: E402
import triton  # noqa: E402

from trtkit.measure.bandwidth import gpu_copy_bandwidth  # noqa: E402
from trtkit.measure.benchmark import step_bytes  # noqa: E402
from trtkit.measure.random_weights import random_weights  # noqa: E402
from trtkit.measure.speed import measure_speed  # noqa: E402
from trtkit.model.families import describe  # noqa: E402
from trtkit.model.limits import Limits  # noqa: E402
from trtkit.model.recipe import Recipe  # noqa: E402
from trtkit.runtime.device import open_engine  # noqa: E402
from trtkit.runtime.params import SamplingParams  # noqa: E402

TESTS = ["tests/kernels/cuda", "tests/runtime/test_cuda_executor.py", "tests/runtime/test_cuda_check.py"]
LLAMA = {
    "model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8,
    "max_position_embeddings": 131072, "rope_theta": 500000.0,
}  # fmt: skip
MODELS = {
    "Llama-3.1-8B": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "Llama-3.2-1B": LLAMA | {
        "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True,
    },
    "Qwen1.5-MoE-A2.7B": {
        "model_type": "qwen2_moe", "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16, "num_experts": 60,
        "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
        "max_position_embeddings": 32768,
    },
}  # fmt: skip

# A workload is (requests, input length, output length, sampling).
ONE = (1, 128, 128, {})
PREFILLS = [(1, 2048, 2, {}), (1, 8192, 2, {})]
BATCHES = [(16, 128, 128, {}), (64, 128, 128, {}), (256, 128, 128, {})]
MANY = (1024, 128, 128, {})
HARDER = [(1, 8192, 128, {}), (1, 128, 128, {"temperature": 0.8, "top_p": 0.9})]
RUNS = [
    ("Llama-3.1-8B", Recipe("int8", "ffn"), [ONE, *HARDER, *PREFILLS, *BATCHES, MANY]),
    ("Llama-3.1-8B", Recipe("int8", "all"), [ONE, BATCHES[0], *PREFILLS]),
    ("Llama-3.1-8B", Recipe("fp8", "ffn"), [ONE, BATCHES[0], *PREFILLS]),
    ("Llama-3.1-8B", Recipe("none"), [ONE, BATCHES[0], *PREFILLS]),
    ("Llama-3.2-1B", Recipe("int8", "ffn"), [ONE, BATCHES[0], *PREFILLS, MANY]),
    ("Qwen1.5-MoE-A2.7B", Recipe("int8", "ffn"), [ONE, BATCHES[0], *PREFILLS, BATCHES[2]]),
]


def start_peer(config):
    job = {"config": config, "input_len": ONE[1], "output_len": ONE[2], "prefill_lens": [run[1] for run in PREFILLS]}
    command = [sys.executable, ROOT / "benchmarks/gpu_peer.py", json.dumps(job)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def time_peers(peers):
    ready = {model: peer.stdout.readline() for model, peer in peers.items()}
    outputs = {model: peer.communicate("\n")[0] for model, peer in peers.items() if ready[model]}
    return {model: json.loads(outputs.get(model) or "null") for model in peers}


def time_trtkit(model, recipe, workloads, bandwidth):
    spec = describe(MODELS[model], model).spec
    weights = random_weights(spec, recipe, shared=True)
    limits = Limits(max(workload[0] for workload in workloads), 8448, 8192)
    kv_tokens = max(requests * (input_len + output_len + 32) for requests, input_len, output_len, _ in workloads)
    with closing(open_engine(spec, weights, limits, "cuda", kv_cache_tokens=kv_tokens)) as engine:
        for requests, input_len, output_len, sampling in workloads:
            params = SamplingParams(max_tokens=output_len, **{"temperature": 0} | sampling)
            speed = measure_speed(engine, spec.vocab_size, requests, input_len, params, 3 if requests < 256 else 1)
            read = step_bytes(spec, weights, requests, input_len + output_len // 2)
            share = read * speed.decode_tokens_per_s / requests / bandwidth
            print(
                f"{model} {recipe.quant}/{recipe.layers}, {requests} x {input_len}/{output_len} {sampling or ''}: "
                f"prefill {speed.prefill_tokens_per_s:.0f}, decode {speed.decode_tokens_per_s:.0f} ({share:.0%}), "
                f"output {speed.output_tokens_per_s:.0f} tokens/s",
                flush=True,
            )
            job = {"requests": requests, "input_len": input_len, "output_len": output_len, "sampling": sampling}
            yield {"model": model, **asdict(recipe), **job, **asdict(speed), "share_of_bandwidth": round(share, 3)}


def cublas_flops():
    left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    return 2 * 8192**3 / triton.testing.do_bench(lambda: left @ right.T, rep=300, return_mode="median") * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()

    results = {"gpu": torch.cuda.get_device_name()} | {name: version(name) for name in ("torch", "transformers")}
    results["triton"] = triton.__version__
    # The peers compile while the tests run. Nothing is timed until both are done.
    peers = {} if args.no_peer else {model: start_peer(MODELS[model]) for model in args.models}
    if not args.no_tests:
        workers = str(max(1, min(10, (os.cpu_count() or 1) - 4)))
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", workers, *TESTS]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        results["tests_passed"] = subprocess.run(command, cwd=ROOT, env=environment).returncode == 0
    results["transformers_bfloat16"] = time_peers(peers)

    bandwidth = gpu_copy_bandwidth()
    results |= {"copy_gb_per_s": round(bandwidth / 1e9), "cublas_bfloat16_tflops": round(cublas_flops() / 1e12)}
    print(json.dumps(results, indent=1), flush=True)
    results["trtkit"] = []
    for model, recipe, workloads in RUNS:
        if model in args.models:
            results["trtkit"] += time_trtkit(model, recipe, workloads, bandwidth)
            args.output.write_text(json.dumps(results, indent=1))
    return 0 if results.get("tests_passed", True) else 1


if __name__ == "__main__":
    sys.exit(main())
