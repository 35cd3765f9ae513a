"""Tests and times trtkit on a GPU of 80 GB, on random weights, in parts that each end within 8 minutes.

    python benchmarks/gpu.py results.jsonl [PART ...]

Each result is added to the file as soon as it is known. Without names, every part runs, the most telling first.
It needs no network and no installed trtkit: only torch, Triton, transformers, NumPy, numba, xxhash, rich and
safetensors, with pytest, pytest-xdist and hypothesis for the tests.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 470
# The tests go to workers one by one, since most of their time is compiling.
PYTEST = ["-m", "pytest", "-q", "--tb=short", "--dist=worksteal", "-n", str(min(12, os.cpu_count() or 1))]
FAMILIES = "tests/kernels/cuda/test_families.py"
# Each is a command for Python, whose results are the lines of JSON that it prints.
PARTS = {
    "targets": ["benchmarks/gpu_engine.py", "targets"],
    "kernel-tests": [*PYTEST, "tests/kernels/cuda", "--ignore", FAMILIES],
    "runtime-tests": [*PYTEST, FAMILIES, "tests/runtime/test_cuda_executor.py", "tests/runtime/test_cuda_check.py"],
    "peer": ["benchmarks/gpu_peer.py", "Llama-3.1-8B"],
    "gemm": ["benchmarks/gpu_gemm.py", "int8", "none", "fp8-w8a8"],
    "formats": ["benchmarks/gpu_engine.py", "formats"],
    "4-bit": ["benchmarks/gpu_engine.py", "4-bit"],
    "4-bit-gemm": ["benchmarks/gpu_gemm.py", "int4", "nvfp4"],
    "models": ["benchmarks/gpu_engine.py", "models"],
    "small-peer": ["benchmarks/gpu_peer.py", "Llama-3.2-1B"],
}


def run(part, output):
    def save(result):
        with output.open("a") as file:
            print(json.dumps({"part": part, **result}), file=file)

    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "src")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    command, start = [sys.executable, *PARTS[part]], time.monotonic()
    child = subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, preexec_fn=os.setsid
    )
    limit = threading.Timer(SECONDS, os.killpg, (child.pid, signal.SIGKILL))
    limit.start()
    try:
        for line in child.stdout:
            print(line, end="", flush=True)
            if line.startswith("{"):
                save(json.loads(line))
        child.wait()
    finally:
        limit.cancel()
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
    save({"exit_status": child.returncode, "seconds": round(time.monotonic() - start)})
    return child.returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    failed = [part for part in args.parts or PARTS if not run(part, args.output)]
    sys.exit(f"Failed or cut short: {', '.join(failed)}" if failed else 0)
