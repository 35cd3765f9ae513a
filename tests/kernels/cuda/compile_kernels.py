"""Compiles, for a card that is not there, the kernels that real shapes launch, and prints what is found as JSON.

Run as `compile_kernels.py JOB SM SHARED_BYTES`, without TRITON_INTERPRET. Tensors are on torch's meta device.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from support.sass import early_writes
from trtkit.kernels.cuda.decoder import CudaDecoder
from trtkit.kernels.cuda.gemm import kernel as gemm_kernel
from trtkit.kernels.cuda.gemm.cublas import cublas_gemm
from trtkit.kernels.cuda.gemm.gemv import gemv
from trtkit.kernels.cuda.gemm.nibbles import read_records
from trtkit.kernels.cuda.penalties import penalize
from trtkit.kernels.cuda.sampling import sample
from trtkit.kernels.cuda.state import DeviceState
from trtkit.kernels.cuda.weights import Fetched, arrange
from trtkit.kernels.panels import stored_as
from trtkit.model.formats import BF16, FORMATS
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.kv_plan import LayerCache
from trtkit.model.layers import Experts, Mla, Rope
from trtkit.model.limits import Limits
from trtkit.model.spec import ModelSpec
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.step import Chunk, SamplingMetadata, pack

LLAMA_8B = ModelSpec("llama", 128256, 4096, 1, 32, 8, 128, 14336, 8192, 128**-0.5, rope=Rope(128))
GEMMA_9B = replace(
    LLAMA_8B, hidden_size=3584, heads=16, head_size=256, rope=Rope(256), block="sandwich", activation="gelu_tanh",
    sliding_window=4096, attention_softcap=50.0, qk_norm=True,
)  # fmt: skip
DEEPSEEK_V3 = replace(
    LLAMA_8B, hidden_size=7168, heads=128, kv_heads=128, head_size=192, rope=Rope(64, interleaved=True),
    mla=Mla(1536, 512, 128, 128), experts=Experts(256, 8, 2048, scoring="sigmoid", groups=8, top_groups=4),
)  # fmt: skip
FALCON_7B = replace(
    LLAMA_8B, hidden_size=4544, heads=71, kv_heads=1, head_size=64, ffn_width=18176, rope=None, positions="alibi",
    block="parallel", norm="layer", activation="gelu", gated=False, ffn_bias=True,
)  # fmt: skip
LIMITS = Limits(256, 8192, 8192)
SAMPLING = SamplingMetadata(SamplingParams(), 0.5, [], 0)

# A model, its FFN's format, its KV cache's, and steps of (requests, tokens of each).
CASES = [
    (LLAMA_8B, "int8", AUTO_KV, [(1, 1), (8, 1), (64, 1), (128, 1), (256, 1), (1, 4096), (1, 8192)]),
    (LLAMA_8B, "fp8-w8a8", KvFormat("fp8", (0.1,)), [(1, 1), (8, 1), (1, 4096)]),
    (LLAMA_8B, "fp8", KvFormat("int8"), [(32, 1)]),
    (GEMMA_9B, "none", AUTO_KV, [(1, 1), (1, 4096)]),
    (DEEPSEEK_V3, "fp8", AUTO_KV, [(1, 1), (16, 1), (1, 4096)]),
    (FALCON_7B, "fp8", AUTO_KV, [(32, 1), (1, 32)]),
]
# The FFN's first matrix in 4 bits: its format, how it is multiplied, and by how many tokens.
NIBBLE_CASES = [
    ("int4", gemm_kernel.gemm, 16),
    ("nvfp4-w4a4", gemm_kernel.gemm, 256),
    ("int4", cublas_gemm, 4096),
    ("nvfp4", gemv, 1),
]


def compile_instead_of_launching(sm, shared_bytes):
    torch.cuda.get_device_properties = lambda: SimpleNamespace(
        major=sm // 10, minor=sm % 10, multi_processor_count=132, shared_memory_per_block_optin=shared_bytes
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", sm, 32),
        )
    )
    kernels, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **options: kernels.append(run(*args, **options | {"warmup": True}))
    return kernels


def decoder_for(spec, quant, kv_format=AUTO_KV, roles=("ffn",)):
    def fetch(info):
        if quant == "none" or info.role not in roles:
            return Fetched(torch.empty(info.shape, dtype=torch.bfloat16, device="meta"), BF16)
        own, scales, groups = FORMATS.get(quant, quant), torch.empty(info.shape[:-1], device="meta"), None
        codes = torch.empty(info.shape, dtype=torch.int8 if quant == "int8" else torch.uint8, device="meta")
        if own.bits == 4:
            records = codes.new_empty(stored_as(own, info.shape)[0])
            codes, scales, groups = read_records(records, scales, own, info.shape[-1])
        return Fetched(codes, own, scales, 0.1 if own.quantizes_activations else None, groups)

    smoothing = (
        np.ones((spec.caches[0].heads, spec.caches[0].key_size), np.float32) if kv_format.dtype == "int8" else None
    )
    kv_plan = [LayerCache(kv_format.dtype, kv_format.scale_of(0), smoothing, smoothing)]
    return CudaDecoder(DeviceState(spec, arrange(spec, fetch, tied_head=False), LIMITS, 64, kv_plan), LIMITS)


def step(decoder, counts, start=0):
    return decoder.run(
        pack([Chunk(slot, start, [0] * count, [[0] * 256], [SAMPLING]) for slot, count in enumerate(counts)])
    )


def describe(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name]
        listing = subprocess.check_output(command, text=True) if "wgmma" in kernel.asm["ptx"] else ""
    # A loop waits for all but so many of its copies to shared memory. The wait after a loop is for all.
    in_flight = re.findall(r"async_wait.*num = (\d+)", kernel.asm["ttgir"])
    loops = "".join(re.findall(r"scf\.for.*?scf\.yield", kernel.asm["ttgir"], re.DOTALL))
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "early_writes": early_writes(listing),
        "copies_in_flight": max(map(int, in_flight), default=0),
        # Loads that a loop waits for at once, and tiles that it passes through shared memory.
        "detours": re.findall(r"tt\.load|ttg\.local_alloc", loops),
        "fp8_mma": bool(re.search(r"mma.*(e4m3|f8f6f4)", kernel.asm["ptx"])),
    }


def multiply_up(quant, multiply, tokens):
    matrix = decoder_for(LLAMA_8B, quant)._state.weights.matrices["layers.0.ffn.up"]
    multiply(torch.empty((tokens, matrix.inputs), dtype=torch.bfloat16, device="meta"), matrix, torch.bfloat16)


def real_shapes(kernels):
    """Each case's new kernels."""
    seen, described = set(), []

    def describe_new(quant):
        new = {kernel.hash: kernel for kernel in kernels if kernel.hash not in seen}
        described.extend(describe(kernel) | {"quant": quant} for kernel in new.values())
        seen.update(new)

    for spec, quant, kv_format, steps in CASES:
        decoder = decoder_for(spec, quant, kv_format)
        for requests, tokens in steps:
            logits = step(decoder, [tokens] * requests)
        sampled = logits.new_empty(1, dtype=torch.int32)
        penalize(logits, sampled, logits.new_empty((1, 5)))
        sample(logits, logits.new_empty((1, 6)), sampled)
        describe_new(quant)
    for quant, multiply, tokens in NIBBLE_CASES:
        multiply_up(quant, multiply, tokens)
        describe_new(quant)
    return described


@triton.jit
def _no_wait(codes, SM: triton.language.constexpr):
    return codes


def without_the_wait(kernels):
    gemm_kernel.after_wgmma = _no_wait
    multiply_up("int8", gemm_kernel.gemm, 256)
    return describe(kernels[0])


def missed_by_warm_up(_):
    """The variants that random steps ask Triton for, and the warm-up did not. Nothing is compiled."""
    asked, rng = set(), np.random.default_rng(0)
    triton.knobs.runtime.jit_cache_hook = lambda **call: asked.add(call["repr"] + str(call["key"])) or True
    missed = []
    small_experts = replace(
        LLAMA_8B, vocab_size=1000, hidden_size=1024, experts=Experts(512, 10, 512, shared_width=512)
    )
    for spec, quant in [(LLAMA_8B, "int8"), (small_experts, "fp8-w8a8"), (DEEPSEEK_V3, "nvfp4-w4a4")]:
        decoder = decoder_for(spec, quant, roles=("ffn", "attention"))
        decoder.warm_up(512, lambda _: None)
        warmed = asked.copy()
        assert warmed
        for _ in range(60):
            prompts = (2 ** rng.uniform(0, 11.9, rng.integers(3))).astype(int).tolist()
            step(decoder, [1] * int(2 ** rng.uniform(0, 7.9)) + prompts, start=int(rng.integers(4000)))
        missed += asked - warmed
    return missed


if __name__ == "__main__":
    job, sm, shared_bytes = sys.argv[1:]
    print(json.dumps(globals()[job](compile_instead_of_launching(int(sm), int(shared_bytes)))))
