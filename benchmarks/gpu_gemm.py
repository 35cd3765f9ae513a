"""Times each way to multiply by Llama-3.1-8B's FFN matrices, and the tilings next to the chosen one. Run by gpu.py.

It shows where cuBLAS should take over, and which tiles to change. Its arguments are formats, as --quant spells them.
"""

import json
import sys
from dataclasses import asdict, replace
from functools import partial
from unittest.mock import patch

import torch
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from trtkit.kernels.cuda.gemm import gemv
from trtkit.kernels.cuda.gemm import kernel as gemm_kernel
from trtkit.kernels.cuda.gemm.cublas import cublas_gemm
from trtkit.kernels.cuda.gemm.matrix import Matrix
from trtkit.kernels.cuda.gemm.nibbles import Groups
from trtkit.model.formats import BF16, FORMATS, FP8_W8A8, INT8

SHAPES = {"gate_up": (28672, 4096), "down": (4096, 14336)}
TOKENS = [1, 256, 2048, 16, 64, 1024, 8192]


def random_matrix(name, quant):
    values, kind = torch.randn(SHAPES[name], device="cuda"), {"activation": "silu", "gated": True}
    kind = kind if name == "gate_up" else {}
    if quant == "none":
        return Matrix((values / 64).bfloat16(), BF16, **kind)
    values, scales = (30 * values).clamp(-127, 127), values.new_full((len(values),), 1 / 2000)
    if (own := FORMATS[quant]).bits == 4:
        rows, inputs = values.shape
        codes = torch.randint(-(2**15), 2**15, (rows, inputs // 4), dtype=torch.int16, device="cuda")
        group_scales = 1 + torch.rand((rows, own.groups(inputs)), device="cuda").half() / 2
        group_scales = (
            group_scales if own.is_integer else (256 * group_scales).to(torch.float8_e4m3fn).view(torch.int16)
        )
        groups = Groups(inputs, inputs // group_scales.shape[1], group_scales, None)
        return Matrix(codes, own, scales, groups=groups, **kind)
    if quant == "int8":
        return Matrix(values.to(torch.int8), INT8, scales, **kind)
    return Matrix(values.to(torch.float8_e4m3fn).view(torch.uint8), FP8_W8A8, scales, input_scale=0.02, **kind)


def neighbours(tiling, matrix):
    """With one size halved or doubled."""
    least = {"tokens": 16, "rows": 2, "inputs": 64, "warps": 1, "stages": 2, "prefetch": 16}
    least |= {"rows": 16 if matrix.gated else 8} if matrix.pack > 1 else {}
    least |= {} if matrix.activation else {"splits": 1}
    for field, size in asdict(tiling).items():
        for other in (size // 2, 2 * size):
            if size and field in least and other >= least[field] and (field != "tokens" or other <= 256):
                yield replace(tiling, **{field: other})


def microseconds(multiply, x, matrix):
    """`do_bench` empties the L2 cache between runs."""
    try:
        return round(1000 * do_bench(partial(multiply, x, matrix, x.dtype), rep=20, return_mode="median"), 1)
    except OutOfResources:
        return None


def compare(name, quant, tokens):
    matrix = random_matrix(name, quant)
    x = torch.randn(tokens, matrix.inputs, device="cuda").bfloat16()
    if tokens == 1:
        module, multiply, chosen = gemv, gemv.gemv, gemv.choose_tiling(matrix)
    else:
        chosen = gemm_kernel.choose_tiling(tokens, matrix, 1 if matrix.path.fp8_inputs else 2)
        module, multiply = gemm_kernel, gemm_kernel.gemm
    result = {"matrix": name, "quant": quant, "tokens": tokens, "tiling": asdict(chosen)}
    result |= {"kernel_us": microseconds(multiply, x, matrix), "cublas_us": microseconds(cublas_gemm, x, matrix)}
    for tiling in neighbours(chosen, matrix) if quant != "none" else ():
        with patch.object(module, "choose_tiling", return_value=tiling):
            [change] = asdict(tiling).items() - asdict(chosen).items()
            result["{}={}".format(*change)] = microseconds(multiply, x, matrix)
    return result


if __name__ == "__main__":
    for tokens in TOKENS:
        for name in SHAPES:
            for quant in sys.argv[1:]:
                print(json.dumps(compare(name, quant, tokens)))
