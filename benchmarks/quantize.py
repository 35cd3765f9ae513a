"""Times `convert` and `quantize` beside stock ModelOpt on a random Llama, and measures their peak memory.

    python benchmarks/quantize.py --shape 3b --scratch /big/disk
    python benchmarks/quantize.py --shape 7b --no-stock

Each run is a whole process, imports included, reading from a warm page cache. Stock ModelOpt loads the model, quantizes
its FFN and exports a TensorRT-LLM checkpoint; it needs about twice the model's size in memory.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from random_models import SHAPES, write_random_llama

STOCK = """
import sys, torch, transformers
import modelopt.torch.quantization as mtq
from modelopt.torch.export import export_tensorrt_llm_checkpoint

source, output, quant = sys.argv[1:]
settings = {"int8": {"num_bits": 8, "axis": 0}, "fp8": {"num_bits": (4, 3), "axis": None}}[quant]
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
patterns = {"default": {"enable": False}, "*mlp*weight_quantizer": settings | {"enable": True}}
mtq.quantize(model, {"quant_cfg": patterns, "algorithm": "max"})
export_tensorrt_llm_checkpoint(model, "llama", torch.bfloat16, export_dir=output, inference_tensor_parallel=1)
"""


def commands(source, output, quant, stock):
    """Python's arguments, by tool."""
    if quant == "none":
        return {"trtkit": ["-m", "trtkit", "convert", source, "-o", output]}
    ours = {"trtkit": ["-m", "trtkit", "quantize", source, "-o", output, "--quant", quant]}
    return ours | ({"ModelOpt": ["-c", STOCK, source, output, quant]} if stock else {})


def measure(arguments, output):
    """Seconds and peak resident MiB."""
    os.sync()  # the previous run's writes must not be charged to this one
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(f"The run failed with status {status}:\n{log.read().decode()}")
    shutil.rmtree(output)
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="3b")
    parser.add_argument("--quant", nargs="+", choices=("none", "int8", "fp8"), default=("none", "int8", "fp8"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-stock", action="store_true")
    parser.add_argument("--scratch", type=Path, help="a folder with room for the model twice")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        source, output = Path(scratch) / "model", Path(scratch) / "output"
        print(f"Llama {options.shape}: {write_random_llama(source, options.shape) / 1e9:.1f} GB of bfloat16")
        for quant in options.quant:
            tools = commands(source, output, quant, stock=not options.no_stock)
            runs = {tool: [] for tool in tools}
            for _ in range(options.repeats):
                for tool, arguments in tools.items():
                    runs[tool].append(measure(arguments, output))
            for tool, results in runs.items():
                seconds, peaks = zip(*results, strict=True)
                print(
                    f"{quant:5} {tool:9} {statistics.median(seconds):6.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
                    f"  peak {max(peaks):6.0f} MiB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
