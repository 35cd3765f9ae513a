"""Times `convert` and `quantize` beside stock ModelOpt on a random Llama, and measures their peak memory.

    python benchmarks/quantize.py --shape 3b --scratch /big/disk
    python benchmarks/quantize.py --shape 7b --no-stock

Each run is a whole process, imports included, reading from a warm page cache. Stock ModelOpt loads the model, quantizes
its FFN and exports a TensorRT-LLM checkpoint; it needs about twice the model's size in memory.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from trtkit.model.tensorfile import TensorInfo, TensorWriter
from trtkit.model.weights import BFLOAT16

# hidden, layers, heads, KV heads, FFN, vocabulary, tied head
SHAPES = {
    "360m": (960, 32, 15, 5, 2560, 49152, True),  # SmolLM2
    "3b": (3072, 28, 24, 8, 8192, 128256, True),  # Llama 3.2
    "7b": (4096, 32, 32, 32, 11008, 32000, False),  # Llama 2
}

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


def write_random_llama(folder, shape):
    hidden, layers, heads, kv_heads, width, vocabulary, tied = SHAPES[shape]
    config = {
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16", "hidden_size": hidden,
        "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "intermediate_size": width, "vocab_size": vocabulary, "tie_word_embeddings": tied,
    }  # fmt: skip
    kv = hidden // heads * kv_heads
    layer = {
        "self_attn.q_proj": (hidden, hidden), "self_attn.k_proj": (kv, hidden), "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden), "mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width), "input_layernorm": (hidden,), "post_attention_layernorm": (hidden,),
    }  # fmt: skip
    shapes = {f"model.layers.{index}.{name}": size for index in range(layers) for name, size in layer.items()}
    shapes |= {"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,)}
    shapes |= {} if tied else {"lm_head": (vocabulary, hidden)}
    tensors = {f"{name}.weight": TensorInfo(size, BFLOAT16) for name, size in shapes.items()}

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    writer, rng, block = TensorWriter(folder / "model.safetensors", tensors), np.random.default_rng(0), 1 << 20
    # Drawing billions of numbers would outlast the benchmark, so blocks are windows into one pool.
    pool = ((rng.standard_normal(2 * block, np.float32) / 50).view(np.uint32) >> 16).astype(BFLOAT16)
    for name, info in tensors.items():
        size = info.nbytes // 2
        for start in range(0, size, block):
            writer.write_flat(name, pool[rng.integers(block) :][: min(block, size - start)], start)
    return sum(info.nbytes for info in tensors.values())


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
