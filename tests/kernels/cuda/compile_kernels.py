"""Compiles, for a card that is not there, every kernel that real shapes launch, and prints what each needs.

Run as `compile_kernels.py SM SHARED_BYTES`, without TRITON_INTERPRET. Tensors are on torch's meta device.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from trtkit.kernels.cuda.decoder import CudaDecoder
from trtkit.kernels.cuda.sampling import sample
from trtkit.kernels.cuda.state import DeviceState
from trtkit.kernels.cuda.weights import Fetched, arrange
from trtkit.model.kv_cache import AUTO_KV, KvFormat
from trtkit.model.limits import Limits
from trtkit.model.spec import Experts, Latent, ModelSpec, Rope
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.step import Chunk, Draw, pack

LLAMA_8B = ModelSpec("llama", 128256, 4096, 1, 32, 8, 128, 14336, 8192, 128**-0.5, rope=Rope(128))
GEMMA_9B = replace(
    LLAMA_8B, hidden_size=3584, heads=16, head_size=256, rope=Rope(256), block="sandwich", activation="gelu_tanh",
    windows=(4096,), attention_cap=50.0, qk_norm=True,
)  # fmt: skip
DEEPSEEK_V3 = replace(
    LLAMA_8B, hidden_size=7168, heads=128, kv_heads=128, head_size=192, rope=Rope(64, interleaved=True),
    latent=Latent(1536, 512, 128, 128), experts=Experts(256, 8, 2048, scoring="sigmoid", groups=8, top_groups=4),
)  # fmt: skip
FALCON_7B = replace(
    LLAMA_8B, hidden_size=4544, heads=71, kv_heads=1, head_size=64, ffn_width=18176, rope=None, positions="alibi",
    block="parallel", norm="layer", activation="gelu", gated=False, ffn_bias=True,
)  # fmt: skip

# Each step is (requests, tokens of each), and perhaps a KV format.
CASES = [
    (LLAMA_8B, torch.int8, [(1, 1), (8, 1), (64, 1), (256, 1), (1, 4096)]),
    (GEMMA_9B, None, [(1, 1), (1, 4096)]),
    (DEEPSEEK_V3, torch.uint8, [(1, 1), (1, 4096)]),
    (FALCON_7B, torch.uint8, [(32, 1)]),
    (LLAMA_8B, torch.int8, [(8, 1, KvFormat("int8")), (1, 4096, KvFormat("fp8", (0.1,)))]),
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


def step(spec, quant, requests, tokens, kv_format=AUTO_KV):
    def fetch(info):
        if quant is None or info.role != "ffn":
            return Fetched(torch.empty(info.shape, dtype=torch.bfloat16, device="meta"))
        codes, scales = torch.empty(info.shape, dtype=quant, device="meta"), torch.empty(info.shape[:-1], device="meta")
        return Fetched(codes, scales, 0.1 if spec is FALCON_7B else None)

    limits = Limits(requests, 8192, 8192)
    state = DeviceState(spec, arrange(spec, fetch, shares_head=False), limits, 64, kv_format)
    draw = Draw(SamplingParams(), 0.5, [], 0)
    chunks = [Chunk(slot, 0, [0] * tokens, [0] * 256, draw) for slot in range(requests)]
    logits = CudaDecoder(state, limits).run(pack(chunks))
    sample(logits, logits.new_empty((requests, 6)), state.drawn)


if __name__ == "__main__":
    kernels = compile_instead_of_launching(*map(int, sys.argv[1:]))
    for spec, quant, steps in CASES:
        for arguments in steps:
            step(spec, quant, *arguments)
    print(json.dumps([(kernel.name, kernel.metadata.shared, len(kernel.asm["cubin"])) for kernel in kernels]))
